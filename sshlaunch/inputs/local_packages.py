"""The packages that a --deps file takes from the project itself. An environment must never keep an old one."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Iterable, Iterator

# A relative path, in a line of a requirements file or in a table of uv's.
_NAMED = re.compile(
    r"(?m)^\s*(?:(?P<flag>-e|--editable|-f|--find-links)[\s=]*(?:file:)?(?!/|\S+://)|(?=\.|[\w.-]+/|\S+\.whl))"
    r"(?P<line>[^\s\[;=][^\n\[;]*)"
    r"|file:(?!/)(?P<url>[^\s\[;\"']+)"
    r"""|\b(?P<key>path|editable|directory|registry|find-links|url) *= *\[?\s*"(?!/|\."|\S+://)"""
    r'(?P<value>[^"]+)"(?P<rest>.*)'
)
_SOURCES = (".py", ".pyx", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".rs", ".toml", ".cfg")
_ARCHIVES = (".whl", ".gz", ".zip")
# Larger files are told apart by their size and time.
_MOST_READ = 4 << 20


def named_in(texts: Iterable[str], folder: str) -> list[tuple[str, bool]]:
    """Each path, and whether it is installed as editable."""
    return [
        (
            os.path.normpath(os.path.join(folder, (found["line"] or found["url"] or found["value"]).strip())),
            found["flag"] in ("-e", "--editable")
            or found["key"] == "editable"
            or bool(re.search(r"editable *= *true", found["rest"] or "")),
        )
        for text in texts
        for found in _NAMED.finditer(text)
    ]


def import_root(package: str) -> str:
    source = os.path.join(package, "src")
    return source if os.path.isdir(source) and not os.path.exists(f"{source}/__init__.py") else package


def fingerprint(packages: Iterable[tuple[str, bool]]) -> str:
    """Empty if there are none. An editable package is imported from the run's own copy, so its code is left out."""
    state, has_any = hashlib.sha256(), False
    for top, is_editable in packages:
        has_any = True
        build_files = (f"{top}/{name}" for name in ("pyproject.toml", "setup.cfg", "setup.py"))
        for path in build_files if is_editable else _files(top) if os.path.isdir(top) else [top]:
            with contextlib.suppress(OSError):
                found = os.stat(path)
                state.update(os.fsencode(f"{os.path.relpath(path, top)}:{found.st_size}:"))
                if found.st_size > _MOST_READ or not os.path.isfile(path):
                    state.update(b"%d" % found.st_mtime_ns)
                    continue
                with open(path, "rb") as file:
                    state.update(file.read())
    return state.hexdigest() if has_any else ""


def _files(top: str) -> Iterator[str]:
    """Data can be huge, so the search ends at the second folder in a row that has no code."""
    barren = set()
    for folder, below, names in os.walk(top):
        code = sorted(
            name for name in names if name.endswith(_SOURCES + (_ARCHIVES if folder == top else ()))
        )
        if not code:
            barren.add(folder)
        is_end = "pyvenv.cfg" in names or {folder, os.path.dirname(folder)} <= barren
        below[:] = [] if is_end else sorted(name for name in below if name[0] != "." and name != "build")
        yield from (os.path.join(folder, name) for name in code if not is_end)
