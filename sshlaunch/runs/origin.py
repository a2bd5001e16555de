"""What a run records of how it was started, without its secrets, and reading that back."""

from __future__ import annotations

import dataclasses
import os
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..hosts import Host
from ..inputs.request import Request, read_request
from ..inputs.secrets import HIDDEN, shown_environment, stored_arguments
from ..inputs.selection import HostSelection
from ..inputs.settings import from_folder
from ..inputs.spec import SSH, ClusterSpec

_LOGIN = ("name", "label", "user", "port", "python")
FOR_LOGINS = [
    *(key for key, one in ClusterSpec.options().items() if one.group == SSH),
    "setup",
    "wrap",
    "python",
]
_GIT_PATIENCE = 3
# A variable that shell text or a container's option sets. Options have lower-case keys too, as in --mount type=bind.
_ASSIGNED = re.compile(
    r"""(?:(?:^|[;&|\n])[ \t]*|\b(?:export|env)[\s=]+|(?<![\w-])-e[\s=]?|(?<![\w-])(?=[A-Z_][A-Z0-9_]*=))["']?"""
    r"""(\w+)=(?!=)("[^"]*"|'[^']*'|[^\s;&|]*)"""
)
_REFERENCE = re.compile(r"\$\w+|\$\{\w+\}")


def describe(request: Request[ClusterSpec]) -> dict[str, Any]:
    spec = request.spec
    return {
        "name": spec.name,
        "folder": request.folder,
        "git": _git(request.folder),
        "options": {key: _stored(key, value) for key, value in spec.given.items() if key in spec.options()},
        "route": request.selection.route,
        "logins": [{key: getattr(host, key) for key in _LOGIN} for host in request.selection.everyone],
    }


def is_hidden(value: object) -> bool:
    return HIDDEN in str(value)


def request_to_hosts(
    record: Mapping[str, Any], folders: Mapping[str, str], given: Mapping[str, Any]
) -> Request[ClusterSpec]:
    """For logging in again to these hosts of a run, each with its folder. The first release recorded only labels."""
    recorded, start = record.get("options", {}), Path(record.get("folder", ""))
    options = {key: from_folder(key, recorded[key], start) for key in FOR_LOGINS if key in recorded}
    request = read_request(
        ClusterSpec(**{key: one for key, one in options.items() if not is_hidden(one)} | dict(given))
    )
    logins = {login["label"]: login for login in record.get("logins", ())}
    hosts = [
        Host(**logins.get(label, {"name": label, "label": label}), workdir=folders[label])
        for label in folders
    ]
    route = "local" if record.get("route") == "local" else "ssh"
    lacking = [
        ClusterSpec.options()[key].long_flag
        for key in options
        if is_hidden(options[key]) and key not in given
    ]
    why = f"run {record['run_id']} did not store its {' or '.join(lacking)}, which may hold a secret"
    return dataclasses.replace(
        request,
        selection=HostSelection(tuple(hosts), route),
        folder=record.get("folder", request.folder),
        notes=(("warning", f"{why}. sshlaunch logs in without that"),) if lacking else (),
    )


def _stored(key: str, value: Any) -> Any:
    if isinstance(value, tuple):
        # A dict of hyperparameters is on record as the arguments that it gave, so only its place is kept.
        return [{} if isinstance(one, dict) else _stored(key, one) for one in value]
    if not isinstance(value, str):
        return value
    if key == "env":
        name, has_value, text = value.partition("=")
        return f"{name}={shown_environment({name: text})[name]}" if has_value else name
    is_plain = value.isidentifier() if key == "notify" else stored_arguments([value]) == [value]
    if key in ("setup", "wrap"):
        # A variable that is set there is no less secret than one that --env sets.
        for name, text in _ASSIGNED.findall(value):
            literal = text if text.startswith("'") else _REFERENCE.sub("", text.strip('"'))
            is_plain &= not is_hidden(shown_environment({name: literal}))
    return value if is_plain else HIDDEN


def _git(folder: str) -> dict[str, Any] | None:
    """As for `git describe`, only a file that Git tracks makes the tree dirty."""
    if not any(os.path.exists(place / ".git") for place in (Path(folder), *Path(folder).parents)):
        return None
    command = [
        "git",
        "--no-optional-locks",
        "status",
        "--porcelain=v2",
        "--branch",
        "--no-ahead-behind",
        "-uno",
    ]
    try:
        lines = subprocess.run(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_GIT_PATIENCE,
            check=True,
        ).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return None
    commit = next((line.split()[2].decode() for line in lines if line.startswith(b"# branch.oid ")), "")
    return {"commit": commit if commit.isalnum() else None, "dirty": any(line[:1] != b"#" for line in lines)}
