"""The agent proper: it obeys the supervisor until that is gone, and then ends what it started."""

from __future__ import annotations

import os
import signal
import sys
import threading
from typing import Any, Callable, Mapping, Sequence

from . import (
    blobs,
    fencing,
    health,
    interfaces,
    kernel_log,
    machine,
    network,
    probe,
    processes,
    protocol,
    pull,
    stuck,
    sync,
)
from .attempt import Attempt
from .evidence import Evidence
from .loop import Loop, start_thread
from .pipes import OutputPipe
from .preload import Zygote
from .scratch import Scratch
from .uplink import Uplink
from .usage import RankUsage

END_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
# A scheduler sends these to every process of a job. They are meant for the ranks.
IGNORED_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)

# What a `Call` may ask for. Arguments are plain JSON, but for `data`. OSError means that the host is at fault.
FUNCTIONS: tuple[Callable[..., Any], ...] = (
    *(blobs.write, blobs.size, blobs.read),
    *(probe.inspect, health.examine, health.clock, kernel_log.gpu_errors, fencing.end_predecessor),
    *(machine.first_folder, machine.leave_mark, machine.has_mark, machine.remove_mark),
    *(network.own_address, network.route_to, network.listen, network.stop_listening, network.reach),
    *(pull.find, pull.page, pull.read, pull.changed),
    *(sync.visit, sync.follow, sync.listing, sync.begin, sync.put, sync.commit, sync.unlock, sync.leave),
)


class Agent:
    def __init__(self, settings: protocol.Settings, scratch: Scratch, wrapper: protocol.Wrapper) -> None:
        self._scratch = scratch
        self._wrapper = wrapper
        self._is_sampling = settings["sampling"]
        self._loop = Loop()
        self._uplink = Uplink(self._loop, settings, self._on_message, self._on_lost)
        self._attempt: Attempt | None = None
        self._zygote: Zygote | None = None
        self._zygote_made_for: object = None
        methods: tuple[Callable[..., Any], ...] = (
            self.examine,
            self.count_collectives,
            self.measure,
            self.step_length,
            self.preload,
            self.await_preload,
        )
        self._functions = {protocol.name_of(function): function for function in (*FUNCTIONS, *methods)}

    def run(self) -> None:
        threading.excepthook = self._on_bug
        self._loop.on_signals([signal.SIGCHLD], self._reap)
        self._loop.on_signals(END_SIGNALS, self._on_end_signal)
        # A handler rather than SIG_IGN, which the ranks would inherit.
        self._loop.on_signals(IGNORED_SIGNALS, lambda: None)
        self._loop.on_signals([fencing.RETIRE], self._uplink.lose)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        info = protocol.AgentInfo(
            hostname=os.uname().nodename,
            python=sys.executable,
            python_version=tuple(sys.version_info[:3]),
            environ=dict(os.environ),
            nccl_conf=frozenset(machine.nccl_conf_names()),
            interfaces=tuple(interfaces.addresses()),
            scratch=self._scratch.path,
            identity=fencing.identity(),
            speeds=interfaces.speeds(),
            wrapper=self._wrapper,
        )
        self._uplink.send(info)
        self._loop.run()

    def examine(self, history: bool, force: bool) -> list[Evidence]:
        attempt = self._attempt
        return attempt.witnesses.examine(history=history, force=force) if attempt else []

    def count_collectives(self) -> dict[int, int | None]:
        attempt = self._attempt
        return attempt.witnesses.count_collectives() if attempt else {}

    def measure(self) -> list[RankUsage]:
        attempt = self._attempt
        return attempt.measure() if attempt else []

    def step_length(self) -> int | None:
        attempt = self._attempt
        return attempt.witnesses.step_length() if attempt else None

    def preload(
        self, modules: Sequence[str], command: Sequence[str], env: Mapping[str, str], folder: str
    ) -> None:
        """Start a zygote, unless there is one for just this. A folder that was made anew is another folder."""
        folder = os.path.expanduser(folder)
        with stuck.waiting_for(f"the folder {folder}"):
            wanted = modules, command, env, os.stat(folder).st_ino
        if self._zygote is not None:
            if self._zygote.alive and wanted == self._zygote_made_for:
                return
            self._zygote.kill()
        self._zygote = Zygote(
            modules, command, env, folder, self._scratch, OutputPipe(self._loop, self._uplink)
        )
        self._zygote_made_for = wanted

    def await_preload(self) -> list[str]:
        assert self._zygote is not None
        return self._zygote.ready()

    def _on_message(self, message: protocol.Beat | protocol.Call | protocol.AttemptOrder) -> None:
        attempt = self._attempt
        if isinstance(message, protocol.Beat):
            if attempt is not None and message.round is not None:
                attempt.sampler.begin_round(message.round)
        elif isinstance(message, protocol.Call):
            # On a thread: a dead file server or GPU driver must not hold up heartbeats and stop orders.
            try:
                start_thread(self._answer, message)
            except OSError as error:
                self._uplink.send(protocol.Refusal(message.id, str(error)))
        elif isinstance(message, protocol.Start):
            network.stop_listening()
            self._attempt = Attempt(
                self._loop, self._uplink, message, self._scratch, self._zygote, self._done
            )
            self._attempt.start()
            if self._is_sampling:
                self._attempt.sampler.cover_start()
        elif attempt is None or attempt.number != message.attempt:
            pass
        elif isinstance(message, protocol.Relay):
            attempt.relay(signal.Signals[message.signal])
        elif isinstance(message, protocol.Stop):
            attempt.stop(signal.Signals[message.signal], message.grace)
        elif isinstance(message, protocol.FinishLauncher):
            attempt.finish_launcher()
        elif isinstance(message, protocol.DebugCommand):
            attempt.prompts.answer(message)
        elif isinstance(message, protocol.CleanUp):
            attempt.clean_up()
        else:
            _: protocol.Kill = message
            attempt.kill()

    def _answer(self, call: protocol.Call) -> None:
        answer: protocol.FromAgent
        try:
            data = {} if call.data is None else {"data": call.data}
            value = self._functions[call.function](**call.arguments, **data)
            answer = (
                protocol.Reply(call.id, None, value)
                if isinstance(value, bytes)
                else protocol.Reply(call.id, value)
            )
        except (OSError, MemoryError) as error:
            answer = protocol.Refusal(call.id, str(error) or "it is out of memory")
        self._loop.soon(lambda: self._uplink.send(answer))

    def _on_bug(self, error: threading.ExceptHookArgs) -> None:
        import traceback

        bug = protocol.Bug(
            "".join(traceback.format_exception(error.exc_type, error.exc_value, error.exc_traceback))
        )
        self._loop.soon(lambda: self._uplink.send(bug))

    def _reap(self) -> None:
        for pid, returncode in processes.reap():
            if self._attempt is not None:
                self._attempt.starter.reaped(pid, returncode)

    def _on_end_signal(self) -> None:
        self._uplink.send(protocol.Terminated())
        if self._attempt is not None:
            self._attempt.stop(signal.SIGTERM)

    def _on_lost(self) -> None:
        if self._attempt is None:
            self._loop.running = False
        else:
            self._attempt.stop(signal.SIGTERM)
            self._attempt.clean_up()

    def _done(self) -> None:
        self._attempt = None
        self._loop.running = not self._uplink.lost
