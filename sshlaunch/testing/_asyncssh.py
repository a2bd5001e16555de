"""AsyncSSH as a host's server, for machines where OpenSSH's is missing or unusable."""

from __future__ import annotations

import importlib.util
import json
import sys
from pathlib import Path

from sshlaunch.testing._files import HostFiles
from sshlaunch.testing._server import LOOPBACK, ServerError


def asyncssh_command(host: HostFiles, port: int) -> list[str]:
    """Write the server's settings and return the command to run."""
    if importlib.util.find_spec("asyncssh") is None:
        raise ServerError("AsyncSSH is not installed (pip install asyncssh, or sshlaunch's `testing` extra).")
    settings = host.folder / "asyncssh.json"
    settings.write_text(
        json.dumps(
            {
                "address": LOOPBACK,
                "port": port,
                "host_keys": [str(key) for key in host.host_keys],
                "authorized_keys": str(host.authorized_keys),
                "env": host.env,
            }
        )
    )
    return [sys.executable, str(Path(__file__).with_name("_asyncssh_server.py")), str(settings)]
