"""Shell completion, generated from the same parsers as `--help`."""

from __future__ import annotations

import argparse
from typing import Any

import shtab

from ..errors import InputError
from . import parser

_SHELLS = ("bash", "zsh")


def completion_script(shell: str) -> str:
    if shell not in _SHELLS:
        raise InputError(f"--completion: expected one of {', '.join(_SHELLS)}, got {shell!r:.40}")
    root = _annotated("run")
    commands = root.add_subparsers()
    for name in parser.COMMANDS:
        about = parser.COMMANDS[name].text.about.partition("\n")[0].partition(". ")[0]
        own = _annotated(name)
        rest: Any = own.add_argument("words", nargs=argparse.REMAINDER)
        rest.complete = shtab.FILE
        commands.add_parser(name, parents=[own], add_help=False, help=about)
    return str(shtab.complete(root, shell)) + _ALSO_FILES.get(shell, "")


def _annotated(name: str) -> argparse.ArgumentParser:
    built = parser.build(name)
    actions: list[Any] = built._actions
    for action in actions:
        kind = {"FILE": shtab.FILE, "PATH": shtab.FILE, "DIR": shtab.DIRECTORY}.get(action.metavar)
        if kind:
            action.complete = kind
    return built


# The first word may be a script as well as a command, which argparse has no way to say.
_ALSO_FILES = {
    "bash": "\ncomplete -o default -o filenames -F _shtab_sshlaunch sshlaunch\n",
    "zsh": """
functions[_shtab_sshlaunch_words]=$functions[_shtab_sshlaunch]
_shtab_sshlaunch() { [[ $PREFIX = -* ]] || _files; _shtab_sshlaunch_words "$@"; }
""",
}
