"""LocalCluster."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal

from sshlaunch.errors import InputError, SshlaunchError
from sshlaunch.testing._asyncssh import asyncssh_command
from sshlaunch.testing._files import ClientFiles, HostFiles
from sshlaunch.testing._openssh import check_login, sshd_command
from sshlaunch.testing._server import LOOPBACK, ServerError, serve_on_loopback

_COMMANDS: dict[str, Callable[[HostFiles, int], list[str]]] = {
    "openssh": sshd_command,
    "asyncssh": asyncssh_command,
}
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")
_MAX_HOSTS = 256


class LocalCluster:
    """Real SSH servers on 127.0.0.1 that stand in for the hosts of a cluster.

        with LocalCluster(2) as cluster:
            launch_dist("train.py", hostfile=cluster.hostfile, ssh_config=cluster.ssh_config)

    Each host has its own port, keys, HOME and TMPDIR, and runs commands as the current user. It
    needs no root, and does not use ~/.ssh. Leaving the block ends the servers and whatever still
    runs on them, and removes the files. The servers also end if this process is killed.

    Args:
        hosts: How many hosts (node1, node2, ...), or their names, or a mapping of name to slots.
        slots: The slots of each host, unless `hosts` is a mapping.
        server: "openssh", "asyncssh" (from the `testing` extra), or "auto" for the first of these
            that works here.
    """

    def __init__(
        self,
        hosts: int | Mapping[str, int] | Sequence[str] = 2,
        *,
        slots: int = 1,
        server: Literal["auto", "openssh", "asyncssh"] = "auto",
    ) -> None:
        if server not in ("auto", *_COMMANDS):
            raise InputError(f"server must be 'auto', 'openssh' or 'asyncssh', not {server!r}.")
        self._slots = _slots_by_name(hosts, slots)
        self._kinds = list(_COMMANDS) if server == "auto" else [server]
        self._client: ClientFiles | None = None
        self._cleanup = contextlib.ExitStack()

    @property
    def hosts(self) -> list[str]:
        """The hosts' names, in the order of the hostfile."""
        return list(self._slots)

    @property
    def hostfile(self) -> Path:
        """A hostfile that lists the hosts, for `-H` or `hostfile=`."""
        return self._running().hostfile

    @property
    def ssh_config(self) -> Path:
        """The SSH settings that reach them, for `-F` or `ssh_config=`. Plain `ssh -F` takes it too."""
        return self._running().ssh_config

    def __enter__(self) -> LocalCluster:
        if self._client is not None:
            raise SshlaunchError("This LocalCluster is already running. Make another for a second cluster.")
        if sys.platform != "linux":
            raise SshlaunchError("LocalCluster needs Linux, as sshlaunch's hosts do.")
        problems = []
        for kind in self._kinds:
            try:
                self._start(kind)
            except ServerError as error:
                problems.append(str(error))
            else:
                return self
        raise SshlaunchError("\n".join(["LocalCluster has no SSH server that works here.", *problems]))

    def __exit__(self, *exc_info: object) -> None:
        self._client = None
        self._cleanup.close()

    def _start(self, kind: str) -> None:
        with contextlib.ExitStack() as cleanup:
            folder = tempfile.TemporaryDirectory(prefix="sshlaunch-")
            client = ClientFiles(Path(cleanup.enter_context(folder)).absolute())
            for index, (name, slots) in enumerate(self._slots.items()):
                host = HostFiles(client, name)
                server = serve_on_loopback(host, functools.partial(_COMMANDS[kind], host))
                cleanup.callback(server.stop)
                if kind == "openssh" and index == 0:
                    check_login(client, host, server.port)
                client.register(host, LOOPBACK, server.port, slots)
            self._client, self._cleanup = client, cleanup.pop_all()

    def _running(self) -> ClientFiles:
        if self._client is None:
            raise SshlaunchError("This LocalCluster is not running. Use `with LocalCluster() as cluster:`.")
        return self._client


def _slots_by_name(hosts: int | Mapping[str, int] | Sequence[str], slots: int) -> dict[str, int]:
    if isinstance(hosts, str | bool) or not isinstance(hosts, int | Mapping | Sequence):
        raise InputError(f"hosts must be a number, a list of names or a dict of slots, not {hosts!r}.")
    count = hosts if isinstance(hosts, int) else len(hosts)
    if not 1 <= count <= _MAX_HOSTS:
        raise InputError(f"A LocalCluster has 1 to {_MAX_HOSTS} hosts, not {count}.")
    names = [f"node{number}" for number in range(1, count + 1)] if isinstance(hosts, int) else hosts
    result: dict[str, int] = {}
    for name in names:
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise InputError(f"{name!r} is not a host name. Use letters, digits, '.', '-' and '_'.")
        if name in result:
            raise InputError(f"The host {name!r} is named twice.")
        result[name] = hosts[name] if isinstance(hosts, Mapping) else slots
        if type(result[name]) is not int or result[name] < 1:
            raise InputError(f"The slots of {name} must be a whole number from 1 up, not {result[name]!r}.")
    return result
