"""Scripts of our own that run as ranks. They travel as text, so hosts need only Python 3.8."""

from pathlib import Path


def source(name: str) -> str:
    return Path(__file__).with_name(f"{name}.py").read_text("utf-8")
