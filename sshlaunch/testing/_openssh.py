"""OpenSSH's sshd as a host's server: finding it, configuring it, and trying whether it works here."""

from __future__ import annotations

import functools
import logging
import os
import shutil
import socket
import subprocess
from collections.abc import Sequence

from sshlaunch.testing._files import ClientFiles, HostFiles, quote, quote_literal
from sshlaunch.testing._server import LOOPBACK, ServerError

_SBIN = ("/usr/local/sbin", "/usr/sbin", "/sbin")
_LOGIN_TIMEOUT = 30
_LOGIN_LOG = logging.getLogger(__name__)
# paramiko logs a failure with its traceback, and we report it ourselves.
_LOGIN_LOG.addHandler(logging.NullHandler())


def find_program(name: str) -> str | None:
    """The absolute path of a program, also where only root's PATH would find it."""
    found = shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), *_SBIN]))
    return found and os.path.abspath(found)


def sshd_command(
    host: HostFiles, port: int, options: Sequence[str] = (), addresses: Sequence[str] = (LOOPBACK,)
) -> list[str]:
    """Write the host's sshd_config, in which `options` override ours, and return the command to run."""
    sshd = find_program("sshd")
    if sshd is None:
        raise ServerError("OpenSSH's sshd is not installed (on Debian and Ubuntu: openssh-server).")
    ours = [
        f"Port {port}",
        *(f"ListenAddress {address}" for address in addresses),
        *(f"HostKey {quote(key)}" for key in host.host_keys),
        f"AuthorizedKeysFile {quote_literal(host.authorized_keys)}",
        "SetEnv " + " ".join(quote(f"{name}={value}") for name, value in host.env.items()),
        "PidFile none",
        # It would refuse any key kept under a world-writable /tmp.
        "StrictModes no",
        "PasswordAuthentication no",
        "KbdInteractiveAuthentication no",
        "PermitUserRC no",
        "UseDNS no",
    ]
    if _has_penalties(sshd):
        # All clients share one address, so a few refused logins would lock out the rest.
        ours.append("PerSourcePenalties no")
    # The first value of a keyword wins, but a Match block takes in every line after it.
    match = next((i for i, line in enumerate(options) if line.lower().startswith("match ")), len(options))
    config = host.folder / "sshd_config"
    config.write_text("\n".join([*options[:match], *ours, *options[match:], ""]))
    return [sshd, "-D", "-f", str(config), "-E", str(host.log)]


@functools.cache
def _has_penalties(sshd: str) -> bool:
    command = [sshd, "-t", "-f", os.devnull, "-h", os.devnull, "-o", "PerSourcePenalties=no"]
    return b"Bad configuration option" not in subprocess.run(command, capture_output=True).stderr


def check_login(client: ClientFiles, host: HostFiles, port: int) -> None:
    """Raise ServerError unless a command runs.

    An sshd that starts may still be useless: to a locked account, to one whose shell is nologin, or
    in a container that forbids its sandbox.
    """
    import paramiko

    try:
        with (
            socket.create_connection((LOOPBACK, port), _LOGIN_TIMEOUT) as connection,
            paramiko.Transport(connection) as transport,
        ):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            transport.set_log_channel(_LOGIN_LOG.name)
            key = paramiko.Ed25519Key.from_private_key_file(str(client.key))
            transport.connect(username=client.user, pkey=key)
            channel = transport.open_session(timeout=_LOGIN_TIMEOUT)
            channel.settimeout(_LOGIN_TIMEOUT)
            channel.set_combine_stderr(True)
            channel.exec_command("echo logged in")
            said = channel.makefile("rb").read().decode(errors="replace")
    except (paramiko.SSHException, OSError, EOFError) as error:
        said = str(error)
    if "logged in" not in said:
        log = host.log.read_text(errors="replace").strip()
        raise ServerError(f"OpenSSH's sshd does not run commands for {client.user}: {said.strip()}\n{log}")
