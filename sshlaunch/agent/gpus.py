"""What nvidia-smi says of this host's GPUs."""

from __future__ import annotations

import re
import subprocess

# Without persistence mode the driver starts for each call, which takes seconds on a large host.
_TIMEOUT = 60


def count(environ: dict[str, str]) -> int:
    """How many GPUs the host has, whatever CUDA_VISIBLE_DEVICES says."""
    return len(re.findall(r"^GPU \d+:", smi(["-L"], environ), re.MULTILINE))


def smi(arguments: list[str], environ: dict[str, str]) -> str:
    """nvidia-smi's output, or nothing where it is not installed. The agent reaps it, so it has no status."""
    try:
        process = subprocess.Popen(
            ["nvidia-smi", *arguments],
            env=environ,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
    except OSError:
        return ""
    try:
        return process.communicate(timeout=_TIMEOUT)[0].decode("utf-8", "replace")
    except subprocess.TimeoutExpired:
        process.kill()
        raise OSError(f"nvidia-smi gave no answer in {_TIMEOUT} s, so the GPU driver is stuck") from None
