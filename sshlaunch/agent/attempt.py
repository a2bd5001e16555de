"""One attempt on this host: from starting its ranks until nothing of it is left."""

from __future__ import annotations

import os
import time

from . import machine, processes
from .callers import Callers, Hook, write_file
from .child import Child
from .lean import TYPE_CHECKING, Socket, signal
from .pipes import OutputPipe
from .preload import Warm
from .uplink import Uplink
from .wire import Message

if TYPE_CHECKING:
    from typing import Any

    from .loop import Callback, Loop

# How long the processes that ranks leave behind get between SIGTERM and SIGKILL.
_LINGER_AFTER_STOP = 0.5
_LINGER_AFTER_SUCCESS = 3.0
_POLL = 0.02
# Each attempt has a new torchrun, which knows nothing of the others.
_NOT_TORCHRUNS = ("TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS", "TORCHELASTIC_ERROR_FILE")


class Attempt:
    """Its end has three steps: the ranks exit, what they left gets SIGTERM, and the rest gets SIGKILL."""

    def __init__(
        self,
        loop: Loop,
        uplink: Uplink,
        order: Message,
        scratch: str,
        sources: dict[str, str],
        warm: Warm | None,
        done: Callback,
    ) -> None:
        self._loop = loop
        self._uplink = uplink
        self._order = order
        self._scratch = scratch
        self._warm = warm
        self._spare = warm.pid if warm else None
        self._on_done = done
        self._env = {**os.environ, **order["env"]}
        self._ranks: dict[int, Child] = {}
        self._launcher: Child | None = None
        self._launcher_env: dict[str, str] = {}
        self._shims: dict[int, Socket] = {}
        self._oom_kills = machine.oom_kills()
        self._stop_signal: int | None = None
        self._signalled: set[int] = set()
        self._released = False
        self._sweep_deadline: float | None = None
        self._kill_deadline: float | None = None
        self._leftovers: list[str] = []
        self._done = False
        self.number: int = order["attempt"]
        self.hooks: dict[int, Hook] = {}
        self._callers = Callers(loop, scratch, sources, self._on_call)

    def start(self) -> None:
        # Made and filled anew for each attempt: a cleaner of temporary files may have come by since the last.
        os.makedirs(self._scratch, 0o700, exist_ok=True)
        if self._order["hook"] or self._order["launcher"]:
            self._callers.open()
        for path, text in self._order["files"].items():
            write_file(path, text)
        if self._order["launcher"] is None:
            for rank in self._order["ranks"]:
                self._start_rank(rank, {})
            if self._warm is not None:
                self._warm.let_go()
            return
        # PET_* variables are torchrun's options by another route, and could undo the plan.
        self._launcher_env = {name: value for name, value in self._env.items() if not name.startswith("PET_")}
        env = self._launcher_env
        if self._order["ranks"][0]["rank"] != 0:
            env = self._callers.hooked({**env, "SSHLAUNCH_AWAIT_STORE": "1"})
        pipe = OutputPipe(self._loop, self._uplink, None)
        command = self._order["launcher"]
        # A scheduler sends these to every process of a job. torchrun would die of them, so it inherits a mask.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGUSR1, signal.SIGUSR2))
        try:
            self._launcher = Child(command, env, self._order["folder"], pipe, pipe)
        except OSError as error:
            self._send("launcher_exited", returncode=127, output=f"could not start {command[0]}: {error}")
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def relay(self, number: int) -> None:
        """Signal each rank but not its group: DataLoader workers would die of SIGUSR1."""
        for child in self._living():
            processes.send(child.pid, number)

    def stop(self, number: int) -> None:
        """Signal each rank's group, once, and start the grace period.

        Workers are left out. torch raises in a rank whose DataLoader worker dies, so it could never save.
        """
        if self._stop_signal is not None:
            return
        self._stop_signal = number
        ranks = {child.pid for child in self._living()}
        members = [found for found in processes.descendants(self._spare) if found.group in ranks]
        self._signalled = ranks | {found.pid for found in members if not processes.is_worker(found)}
        for child in self._living():
            child.signalled = True
        for pid in self._signalled:
            processes.send(pid, number)
        # The supervisor's own order comes first, and is announced. This is for when it cannot.
        self._loop.later(self._order["grace"] + 0.5, self.kill)

    def dismiss(self) -> None:
        """Let torchrun see its ranks succeed, so that it waits for the other nodes and then exits."""
        for connection in self._shims.values():
            connection.close()

    def release(self) -> None:
        """No other host needs this one any more: clean up as soon as the ranks are gone."""
        if not self._released:
            self._released = True
            self._poll()

    def kill(self) -> None:
        if self._kill_deadline is None and not self._done:
            self._kill_deadline = time.monotonic() + processes.KILL_WAIT
            for child in self._living():
                child.signalled = True
                processes.send(-child.pid, signal.SIGKILL)
            self.release()

    def on_exit(self, pid: int, returncode: int) -> None:
        if self._launcher is not None and pid == self._launcher.pid:
            self._launcher.ended()
            if not self._ending:
                self._send("launcher_exited", returncode=returncode, output=self._launcher.err.tail)
        for rank, child in self._ranks.items():
            if pid == child.pid and child.alive:
                child.ended()
                self._send_exit(rank, returncode, child.signalled, child.out.tail, child.err.tail)

    @property
    def _ending(self) -> bool:
        return self._released or self._stop_signal is not None

    def _living(self) -> list[Child]:
        return [child for child in self._ranks.values() if child.alive]

    def _send(self, kind: str, **fields: Any) -> None:
        self._uplink.send({"type": kind, "attempt": self.number, **fields})

    def _send_exit(self, rank: int, returncode: int, signalled: bool, out: str, err: str) -> None:
        fields = {"oom_killed": machine.oom_kills() > self._oom_kills, "shm": machine.disk_space("/dev/shm")}
        self._send(
            "exited", rank=rank, returncode=returncode, signalled=signalled, out=out, err=err, **fields
        )

    def _on_call(self, message: Message, connection: Socket) -> None:
        if message["type"] == "hook":
            rank = self._order["ranks"][0]["rank"] + message["local_rank"]
            replaced = self.hooks.get(rank)
            self.hooks[rank] = Hook(message["pid"], connection)
            if replaced is not None:
                replaced.connection.close()
            return
        self._shims[message["pid"]] = connection
        if not self._ending:
            changed = dict(message["env"].items() - self._launcher_env.items())
            from_launcher = {name: value for name, value in changed.items() if name not in _NOT_TORCHRUNS}
            self._start_rank(self._order["ranks"][int(message["env"]["LOCAL_RANK"])], from_launcher)

    def _start_rank(self, rank: Message, from_launcher: dict[str, str]) -> None:
        env = {**self._env, **rank["env"], **from_launcher}
        if self._order["hook"] and self._warm is None:
            env = self._callers.hooked(env)
        header = {"type": "output", "attempt": self.number, "rank": rank["rank"]}
        out, err = (
            OutputPipe(self._loop, self._uplink, {**header, "stream": name}) for name in ("out", "err")
        )
        try:
            child = Child(rank["command"], env, self._order["folder"], out, err, self._warm)
        except OSError as error:
            self._send("started", rank=rank["rank"], pid=None)
            self._send_exit(rank["rank"], 127, False, "", f"could not start {rank['command'][0]}: {error}")
        else:
            self._ranks[rank["rank"]] = child
            self._send("started", rank=rank["rank"], pid=child.pid)

    def _poll(self) -> None:
        now = time.monotonic()
        if self._kill_deadline is not None:
            left = processes.kill_descendants(self._spare)
            if not (left or self._living()) or now > self._kill_deadline:
                self._finish(left)
                return
        elif not self._living():
            left = processes.descendants(self._spare)
            if not left:
                self._finish([])
                return
            if self._sweep_deadline is None and not self._still_saving(left):
                self._sweep(left)
            elif self._sweep_deadline is not None and now > self._sweep_deadline:
                self.kill()
        self._loop.later(_POLL, self._poll)

    def _still_saving(self, left: list[processes.Process]) -> bool:
        """A wrapper, such as a shell script, dies of the stop signal at once. The grace is for what it ran."""
        number = self._stop_signal
        return number is not None and any(
            found.pid in self._signalled and found.state != "Z" and found.catches(number) for found in left
        )

    def _sweep(self, left: list[processes.Process]) -> None:
        linger = _LINGER_AFTER_SUCCESS if self._stop_signal is None else _LINGER_AFTER_STOP
        self._sweep_deadline = time.monotonic() + min(linger, self._order["grace"])
        ours = set(self._shims) | ({self._launcher.pid} if self._launcher else set())
        for process in left:
            if process.pid in ours or process.parent in ours:
                processes.send(process.pid, signal.SIGKILL)
            elif process.state != "Z":
                self._leftovers.append(process.name)
                processes.send(process.pid, signal.SIGTERM)

    def _finish(self, left: list[processes.Process]) -> None:
        self._done = True
        self._callers.close()
        for child in [*self._ranks.values(), *([self._launcher] if self._launcher else [])]:
            child.close()
        survivors = [{"pid": process.pid, "name": process.name, "state": process.state} for process in left]
        self._send("done", leftovers=self._leftovers, survivors=survivors)
        self._on_done()
