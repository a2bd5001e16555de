"""Finding Python's traceback in the last of a rank's standard error."""

from __future__ import annotations

import itertools
import re

# torch puts this before each line of an uncaught exception once the process group is up.
_RANK_PREFIX = re.compile(r"^\[rank\d+\]: ?", re.MULTILINE)
_START = "Traceback (most recent call last):"
_JOINTS = ("During handling of the above exception", "The above exception was the direct cause")
_ASIDE = "Exception ignored"
# How torch's C++ side begins its log lines and its last words, and how faulthandler begins.
_FROM_C = re.compile(r"\[[EWF]\d* |terminate called|Fatal Python error")
_CRASH = "Fatal Python error: "


def clean_lines(text: str) -> list[str]:
    """As a terminal would show them: without colours, and of a progress bar only its last state."""
    text = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", text).replace("\r\n", "\n")
    return [_RANK_PREFIX.sub("", line.rstrip("\r").rpartition("\r")[2]) for line in text.split("\n")]


def last_traceback(text: str) -> list[str]:
    """The lines from the start of the last chain of exceptions to the end, or none."""
    lines = clean_lines(text)
    for index in reversed(range(len(lines))):
        if lines[index].endswith(_START) and not lines[index].endswith("Original " + _START):
            before = next((line for line in reversed(lines[max(0, index - 2) : index]) if line), "")
            if not before.startswith((*_JOINTS, _ASIDE)):
                return [_START, *lines[index + 1 :]]
    # One so long that its start is no longer in the tail.
    first = next((index for index, line in enumerate(lines[:5]) if line.startswith('  File "')), None)
    cut = first is not None and len(lines) > 100
    return [_START, "  ...", *lines[first:]] if cut else []


def own_traceback(out: str, err: str) -> tuple[str, list[str]]:
    """The stream that says most about a rank's end, and its traceback. Some scripts log errors to stdout."""
    for stream, text in (("err", err), ("out", out)):
        if traceback := last_traceback(text):
            return stream, traceback
    return ("err" if err.strip() or not out.strip() else "out"), []


def lines_after(traceback: list[str]) -> int:
    """How much follows the last frame. A lot means that the rank caught this error, and went on."""
    # A watchdog that aborts a rank which has raised and then hung is no sign of going on.
    traceback = list(itertools.takewhile(lambda line: not _FROM_C.match(line), traceback))
    frames = [index for index, line in enumerate(traceback) if line.startswith('  File "')]
    return sum(bool(line.strip()) for line in traceback[frames[-1] if frames else 0 :])


def split_crash(lines: list[str]) -> tuple[list[str], list[str]]:
    """What the rank wrote, and then where faulthandler says that it crashed."""
    start = next(
        (index for index in reversed(range(len(lines))) if lines[index].startswith(_CRASH)), len(lines)
    )
    return lines[:start], lines[start:]


def root_error(traceback: list[str]) -> str:
    """The message of the chain's first exception."""
    message: list[str] = []
    for line in traceback[1:]:
        if line.startswith(_JOINTS) or len(message) == 6 or (message and line.startswith(("[", _ASIDE))):
            break
        if message or (line and not line[0].isspace()):
            message.append(line)
    return "\n".join(message).strip()
