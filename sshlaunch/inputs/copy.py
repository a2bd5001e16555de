"""Where the copy of a project lives on the hosts."""

from __future__ import annotations

import functools
import hashlib
import os
import re
import socket


@functools.cache
def project_name(folder: str) -> str:
    """The same at every launch, and another for a folder of the same name elsewhere or on another machine."""
    real = os.path.realpath(folder)
    # Without the domain, which a laptop changes with its network.
    machine = socket.gethostname().partition(".")[0]
    tag = hashlib.sha256(os.fsencode(f"{machine}:{real}")).hexdigest()[:8]
    return f"{re.sub(r'[^A-Za-z0-9_.-]+', '_', os.path.basename(real))[:40]}-{tag}"


def copy_folder(folder: str) -> str:
    return f"~/sshlaunch/{project_name(folder)}"


def path_in_copy(path: str, folder: str) -> str:
    """An absolute path into the project becomes relative, so that it names the copy on each host."""
    if not os.path.isabs(path):
        return path
    parent, name = os.path.split(path)
    inner = os.path.relpath(os.path.join(os.path.realpath(parent), name), os.path.realpath(folder))
    # With ./, a program is not looked for on PATH.
    return path if inner.partition("/")[0] == ".." else f"./{inner}"
