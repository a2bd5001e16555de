"""The files of a throw-away cluster: what its client needs, and a folder for each host."""

from __future__ import annotations

import os
import pwd
from collections.abc import Sequence
from pathlib import Path

from sshlaunch.errors import SshlaunchError
from sshlaunch.testing._keys import make_key, public_key


def quote(value: str | Path) -> str:
    """`value` as one word of an OpenSSH configuration file."""
    escaped = str(value).replace("\\", "\\\\").replace('"', '\\"')
    return f'"{escaped}"'


def quote_literal(path: Path) -> str:
    """The same, for the keywords that expand %-tokens."""
    return quote(path).replace("%", "%%")


class ClientFiles:
    """A user key, and the hostfile, ssh_config and known_hosts that lead to the hosts."""

    def __init__(self, folder: Path) -> None:
        try:
            self.user = pwd.getpwuid(os.geteuid()).pw_name
        except KeyError:
            raise SshlaunchError(
                f"SSH needs a user name, and uid {os.geteuid()} has none. Add it to /etc/passwd."
            ) from None
        self.folder = folder
        self.key = make_key(folder / "user_key")
        self.hostfile = folder / "hostfile"
        self.ssh_config = folder / "ssh_config"
        self.known_hosts = folder / "known_hosts"
        self.hostfile.touch()
        self.known_hosts.touch()
        # These cover every name, so that even a mistyped host never leads to ~/.ssh.
        self.ssh_config.write_text(
            _block(
                "*",
                f"User {quote(self.user)}",
                f"IdentityFile {quote_literal(self.key)}",
                "IdentitiesOnly yes",
                "IdentityAgent none",
                f"UserKnownHostsFile {quote_literal(self.known_hosts)}",
                "GlobalKnownHostsFile /dev/null",
                "StrictHostKeyChecking yes",
            )
        )

    def register(
        self, host: HostFiles, address: str, port: int, slots: int, ssh_options: Sequence[str] = ()
    ) -> None:
        """Add a host that is listening to all three files."""
        with self.hostfile.open("a") as hostfile:
            hostfile.write(f"{host.name} slots={slots}\n")
        known_as = address if port == 22 else f"[{address}]:{port}"
        with self.known_hosts.open("a") as known_hosts:
            known_hosts.writelines(f"{known_as} {public_key(key)}\n" for key in host.host_keys)
        # The first value of a keyword wins, so `Host *` has to stay last.
        block = _block(host.name, *ssh_options, f"HostName {address}", f"Port {port}")
        self.ssh_config.write_text(f"{block}\n{self.ssh_config.read_text()}")


class HostFiles:
    """One host's keys, home, temporary folder and server log."""

    def __init__(self, client: ClientFiles, name: str, key_types: Sequence[str] = ("ed25519",)) -> None:
        self.name = name
        self.folder = client.folder / "hosts" / name
        self.home = self.folder / "home"
        self.tmp = self.folder / "tmp"
        self.log = self.folder / "server.log"
        self.authorized_keys = self.folder / "authorized_keys"
        self.home.mkdir(parents=True)
        self.tmp.mkdir()
        self.authorized_keys.write_text(public_key(client.key) + "\n")
        self.host_keys = [make_key(self.folder / f"host_key_{kind}", kind) for kind in key_types]
        # What its sessions get on top of a login environment. A home of its own keeps the user's
        # rc files from running.
        self.env = {"HOME": str(self.home), "TMPDIR": str(self.tmp)}


def _block(pattern: str, *lines: str) -> str:
    return f"Host {pattern}\n" + "".join(f"    {line}\n" for line in lines)
