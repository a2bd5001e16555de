"""A script that serves SSH with AsyncSSH, and runs commands the way sshd does.

Usage: python _asyncssh_server.py SETTINGS.json

A command runs as `shell -c command`, in a new session, on three pipes. When its channel or
connection goes, the pipes close and nothing else happens: in particular, it gets no signal.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import json
import os
import pwd
import signal
import sys
from pathlib import Path

import asyncssh

_CHUNK = 65536
_ACCOUNT = pwd.getpwuid(os.geteuid())


class _Login(asyncssh.SSHServer):
    def __init__(self, authorized_keys: str) -> None:
        self._authorized_keys = authorized_keys

    def connection_made(self, conn: asyncssh.SSHServerConnection) -> None:
        self._connection = conn

    def begin_auth(self, username: str) -> bool:
        keys = None
        if username == _ACCOUNT.pw_name:
            # Like sshd, read the file at each login, and take a missing or empty one as a refusal.
            with contextlib.suppress(OSError, ValueError):
                keys = asyncssh.read_authorized_keys(self._authorized_keys)
        self._connection.set_authorized_keys(keys or asyncssh.SSHAuthorizedKeys())
        return True

    def public_key_auth_supported(self) -> bool:
        return True


def _login_environment(channel: asyncssh.SSHServerProcess[bytes]) -> dict[str, str]:
    shell = _ACCOUNT.pw_shell
    if os.path.basename(shell) in ("nologin", "false") or not os.access(shell, os.X_OK):
        shell = "/bin/sh"
    client_address, client_port = channel.get_extra_info("peername")
    address, port = channel.get_extra_info("sockname")
    return {
        "USER": _ACCOUNT.pw_name,
        "LOGNAME": _ACCOUNT.pw_name,
        "SHELL": shell,
        "PATH": "/usr/local/bin:/usr/bin:/bin",
        "SSH_CLIENT": f"{client_address} {client_port} {port}",
        "SSH_CONNECTION": f"{client_address} {client_port} {address} {port}",
    }


async def _feed(source: asyncssh.SSHReader[bytes], pipe: asyncio.StreamWriter) -> None:
    with contextlib.closing(pipe), contextlib.suppress(OSError, asyncssh.Error):
        while not source.at_eof():
            # AsyncSSH delivers these requests as exceptions in the stream.
            with contextlib.suppress(
                asyncssh.SignalReceived, asyncssh.BreakReceived, asyncssh.TerminalSizeChanged
            ):
                pipe.write(await source.read(_CHUNK))
                await pipe.drain()


async def _relay(descriptor: int, target: asyncssh.SSHWriter[bytes]) -> None:
    reader = asyncio.StreamReader()
    with open(descriptor, "rb", buffering=0) as pipe:
        transport, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(reader), pipe
        )
        with contextlib.closing(transport), contextlib.suppress(OSError, asyncssh.Error):
            while data := await reader.read(_CHUNK):
                target.write(data)
                await target.drain()


async def _session(extra_env: dict[str, str], channel: asyncssh.SSHServerProcess[bytes]) -> None:
    env = _login_environment(channel) | extra_env
    # Pipes of our own, because asyncio offers no way to close a child's output while the child lives.
    (out, child_out), (err, child_err) = os.pipe(), os.pipe()
    relays = asyncio.gather(_relay(out, channel.stdout), _relay(err, channel.stderr))
    try:
        child = await asyncio.create_subprocess_exec(
            env["SHELL"],
            *([] if channel.command is None else ["-c", channel.command]),
            stdin=asyncio.subprocess.PIPE,
            stdout=child_out,
            stderr=child_err,
            env=env,
            cwd=env["HOME"],
            start_new_session=True,
        )
    except OSError as error:
        channel.stderr.write(f"{env['SHELL']}: {error.strerror}\n".encode())
        channel.exit(1)
        return
    finally:
        os.close(child_out)
        os.close(child_err)

    assert child.stdin is not None
    feeder = asyncio.create_task(_feed(channel.stdin, child.stdin))
    closed = asyncio.create_task(channel.wait_closed())
    closed.add_done_callback(lambda _: relays.cancel())
    status = await child.wait()
    feeder.cancel()
    await asyncio.gather(relays, return_exceptions=True)
    if status < 0:
        channel.exit_with_signal(signal.Signals(-status).name.removeprefix("SIG"))
    else:
        channel.exit(status)


async def _serve(settings_file: Path) -> None:
    settings = json.loads(settings_file.read_text())
    server = await asyncssh.listen(
        settings["address"],
        settings["port"],
        server_factory=functools.partial(_Login, settings["authorized_keys"]),
        server_host_keys=settings["host_keys"],
        process_factory=functools.partial(_session, settings["env"]),
        encoding=None,
        allow_pty=False,
        agent_forwarding=False,
        gss_host=None,
    )
    print(f"Server listening on {settings['address']} port {settings['port']}.", flush=True)
    await server.wait_closed()


if __name__ == "__main__":
    asyncio.run(_serve(Path(sys.argv[1])))
