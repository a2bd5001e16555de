"""Words that end up in the place of the script, out of habit or by a slip."""

from __future__ import annotations

import re

_SLIPS = {
    "run|check|exec|pull|ps|logs|stacks|stop": "A command has to be the first word: sshlaunch {word} [OPTIONS]",
    "help": "For help, use --help",
    r"(.*/)?python[\d.]*": "Name only your script: sshlaunch starts Python, and --python chooses which",
    "torchrun|deepspeed": "Name only your script: sshlaunch takes the place of {word}",
}


def meant_by(script: str) -> str | None:
    """The cure, for a script that does not exist."""
    return next(
        (cure.format(word=script) for slip, cure in _SLIPS.items() if re.fullmatch(slip, script)), None
    )
