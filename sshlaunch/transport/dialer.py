"""Choosing the transport for each host, and getting a shell through it."""

from __future__ import annotations

import collections
import random
import shutil
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ..hosts import Host
from ..spec import ClusterSpec
from . import bootstrap, openssh_client, settings
from .askpass import Askpass
from .gate import Gate
from .known_hosts import KnownHosts
from .process import ProcessStream
from .prompts import Prompter
from .settings import Settings
from .stream import Abort, Dropped, NeedsOpenSsh, Stream, Unreachable

if TYPE_CHECKING:
    from .keys import Keyring

_TRIES = 7
# Takes "verbose" or "warning", and the text.
Note = Callable[[str, str], None]


class Dialer:
    """What the connections of one run share. Each host's thread calls `open_shell`."""

    def __init__(self, spec: ClusterSpec, prompter: Prompter, *, local: bool) -> None:
        self._spec = spec
        self._local = local
        self._lock = threading.Lock()
        self._gates: dict[str, Gate] = collections.defaultdict(Gate)
        self._askpass: Askpass | None = None
        self._keyring: Keyring | None = None
        self._resolving = threading.Semaphore(8)
        self.prompter = prompter
        self.known = KnownHosts()

    def open_shell(self, host: Host, abort: Abort, note: Note) -> Stream:
        """A stream to a shell on the host that has shown its marker and waits for one line."""
        found = None
        if not self._local:
            with self._resolving:
                abort.sleep(0)
                found = settings.resolve(host, self._spec)
        if found is None or found.is_this_machine:
            note("verbose", "this machine, without SSH")
            return self._greeted(
                ProcessStream(["/bin/sh", "-c", bootstrap.COMMAND], None, is_client=False), abort
            )
        with self._lock:
            gate = self._gates[found.proxy.split(",")[0] if found.proxy else f"{found.hostname} {found.port}"]
        tries = 0
        while True:
            try:
                with gate.enter(abort):
                    return self._connect(found, abort, note)
            except Dropped:
                tries += 1
                if tries == _TRIES:
                    raise
                abort.sleep(random.SystemRandom().uniform(0.5, 1.5) * 0.05 * 2**tries)

    def rest(self) -> None:
        """Drop what only connecting needs, so that a supervisor that is killed later leaves no files."""
        with self._lock:
            askpass, self._askpass = self._askpass, None
        if askpass is not None:
            askpass.close()

    def _connect(self, found: Settings, abort: Abort, note: Note) -> Stream:
        if self._spec.transport == "openssh":
            return self._by_openssh(found, abort, note, "--transport says so")
        reason = openssh_client.needed_for(found, self.known)
        if reason is not None:
            return self._by_openssh(found, abort, note, reason)
        # paramiko takes a good part of a second to import, and a local run never needs it.
        from . import fabric_client, keys

        with self._lock:
            keyring = self._keyring = self._keyring or keys.Keyring(self.prompter)
        timeout = self._spec.connect_timeout
        try:
            stream = fabric_client.open_shell(
                found, self.known, keyring, timeout, abort, lambda text: note("warning", text)
            )
        except NeedsOpenSsh as error:
            return self._by_openssh(found, abort, note, str(error))
        except keys.Refused as error:
            # Only by other methods: a refused key is never offered again.
            methods = openssh_client.usable_methods(error.methods, found, self.prompter)
            if not methods or self._spec.transport == "fabric":
                raise
            return self._by_openssh(found, abort, note, f"the login needs {' or '.join(methods)}", methods)
        note("verbose", f"{found.where}, by Fabric")
        return self._greeted(stream, abort)

    def _by_openssh(
        self, found: Settings, abort: Abort, note: Note, reason: str, methods: Sequence[str] = ()
    ) -> Stream:
        if self._spec.transport == "fabric":
            raise Unreachable(f"Fabric cannot serve this host, as {reason}. Use --transport auto")
        if shutil.which("ssh") is None:
            raise Unreachable(f"the ssh program is needed, as {reason}. Install the OpenSSH client")
        with self._lock:
            abort.sleep(0)
            askpass = self._askpass = self._askpass or Askpass()
        login = openssh_client.Login(found, self._spec, self.known, self.prompter)
        stream = self._greeted(login.open_shell(askpass, methods), abort, login.explain)
        note("verbose", f"{found.where}, by the system's ssh, as {reason}")
        return stream

    def _greeted(
        self, stream: Stream, abort: Abort, explain: Callable[[str], Unreachable] | None = None
    ) -> Stream:
        # Twice the time, as it has to cover the login shell's start-up files, and ssh's own handshakes.
        timeout = 2 * self._spec.connect_timeout + 1
        abort.by(stream.abort)
        try:
            bootstrap.await_marker(stream, bootstrap.SHELL_READY, timeout, lambda: self.prompter.busy)
        except bootstrap.NoMarker as failure:
            abort.by(None)
            stream.close()
            if failure.ended and explain is not None:
                raise explain(stream.errors or failure.noise) from None
            said = bootstrap.last_lines(f"{failure.noise}\n{stream.errors}")
            what = "ended" if failure.ended else f"did nothing for {timeout:g} s (twice --connect-timeout)"
            raise Unreachable(
                f"the login shell {what} before running our command. "
                f"Check that `ssh HOST true` works and waits for no input\n{said}".strip()
            ) from None
        return stream
