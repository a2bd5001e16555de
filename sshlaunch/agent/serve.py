"""The agent proper: it obeys the supervisor until that is gone, and then ends what it started."""

from __future__ import annotations

import os
import sys

from . import fencing, interfaces, machine, network, processes
from .attempt import Attempt
from .lean import TYPE_CHECKING, in_thread, signal
from .loop import Loop
from .preload import Warm
from .uplink import Uplink
from .wire import Message

if TYPE_CHECKING:
    from typing import Any, Callable

END_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
# A scheduler sends these to every process of a job. They are meant for the ranks.
IGNORED_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)


class Agent:
    def __init__(self, settings: Message, sources: dict[str, str], scratch: str) -> None:
        self._sources = sources
        self._scratch = scratch
        self._loop = Loop()
        self._uplink = Uplink(self._loop, settings, self._on_message, self._on_lost)
        self._attempt: Attempt | None = None
        self._warm: Warm | None = None
        self._warm_order: Message | None = None

    def run(self) -> None:
        self._loop.on_signals([signal.SIGCHLD], self._reap)
        self._loop.on_signals(END_SIGNALS, self._on_end_signal)
        # A handler rather than SIG_IGN, which the ranks would inherit.
        self._loop.on_signals(IGNORED_SIGNALS, lambda: None)
        self._loop.on_signals([fencing.RETIRE], self._uplink.lose)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        self._uplink.send(
            {
                "type": "hello",
                "hostname": os.uname().nodename,
                "python": sys.executable,
                "python_version": sys.version_info[:3],
                "environ": dict(os.environ),
                "nccl_conf": machine.nccl_conf_names(),
                "interfaces": interfaces.addresses(),
                "identity": fencing.identity(),
                "scratch": self._scratch,
            }
        )
        self._loop.run()

    def _on_message(self, message: Message, body: bytes) -> None:
        kind, attempt = message["type"], self._attempt
        if kind == "request":
            # On a thread: a dead file server or GPU driver must not hold up heartbeats and stop orders.
            in_thread(self._answer, message, body)
        elif kind == "start":
            network.stop_listening()
            self._attempt = Attempt(
                self._loop, self._uplink, message, self._scratch, self._sources, self._warm, self._done
            )
            self._attempt.start()
        elif kind == "preload":
            self._preload(message)
        elif attempt is None or attempt.number != message["attempt"]:
            pass
        elif kind == "signal":
            attempt.relay(getattr(signal, message["name"]))
        elif kind == "stop":
            attempt.stop(getattr(signal, message["name"]))
        elif kind == "dismiss":
            attempt.dismiss()
        elif kind == "release":
            attempt.release()
        elif kind == "kill":
            attempt.kill()

    def _preload(self, order: Message) -> None:
        if self._warm is not None and self._warm.alive:
            if order == self._warm_order:
                return
            processes.send(-self._warm.pid, signal.SIGKILL)
        self._warm_order = order
        self._warm = Warm(self._loop, self._uplink, order, self._scratch, self._sources)

    def _answer(self, request: Message, body: bytes) -> None:
        """Call the function that a request names. It takes the body as `data`, and may return bytes."""
        reply: Message = {"type": "reply", "id": request["id"]}
        data = b""
        try:
            value = self._handler(request["name"])(**request["args"], **({"data": body} if body else {}))
            if isinstance(value, bytes):
                data = value
            else:
                reply["value"] = value
        except Exception as error:
            reply["error"] = str(error) if isinstance(error, OSError) else f"{type(error).__name__}: {error}"
        self._loop.soon(lambda: self._uplink.send(reply, data))

    def _handler(self, name: str) -> Callable[..., Any]:
        if name == "ping":
            return lambda: None
        if name == "warmth" and self._warm is not None:
            return self._warm.ready
        if name == "stacks":
            from . import stacks

            attempt = self._attempt
            return lambda force: stacks.collect(dict(attempt.hooks) if attempt else {}, force)
        module, function = name.split(".")
        handler: Callable[..., Any] = getattr(__import__(module, globals(), level=1), function)
        return handler

    def _reap(self) -> None:
        for pid, returncode in processes.reap():
            if self._warm is not None and pid == self._warm.pid:
                self._warm.alive = False
            elif self._attempt is not None:
                self._attempt.on_exit(pid, returncode)

    def _on_end_signal(self) -> None:
        self._uplink.send({"type": "leaving"})
        if self._attempt is not None:
            self._attempt.stop(signal.SIGTERM)

    def _on_lost(self) -> None:
        if self._attempt is None:
            self._loop.running = False
        else:
            self._attempt.stop(signal.SIGTERM)
            self._attempt.release()

    def _done(self) -> None:
        self._attempt = None
        self._loop.running = not self._uplink.lost
