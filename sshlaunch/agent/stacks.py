"""Asking the ranks' hooks where they are."""

from __future__ import annotations

import contextlib
import re
import selectors
import signal
import socket
import threading
import time
from typing import NamedTuple, Tuple

from . import processes

# A rank's frames as (file, line, function), innermost first.
Stack = Tuple[Tuple[str, int, str], ...]

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_ZYGOTE = re.compile(r"/sshlaunch-\w+/zygote\.py$")
# A hook has one line, so two questions at once would take each other's answers.
_asking = threading.Lock()


class Hook(NamedTuple):
    """The thread in a rank that tells where the rank is."""

    pid: int
    connection: socket.socket


def collect(hooks: dict[int, Hook], force: bool) -> dict[int, Stack]:
    """Each rank's main thread. The stack is empty where there was no answer.

    `force` signals the ranks that do not answer. That cuts short a sleep in C, so it is only for a job that
    is about to be stopped.
    """
    answers = {rank: bytearray() for rank in hooks}
    with _asking, selectors.DefaultSelector() as waiting:
        for rank, hook in hooks.items():
            # The loop may close a connection at any moment.
            with contextlib.suppress(OSError, ValueError, KeyError):
                _discard_late_answers(hook.connection)
                hook.connection.send(b"?")
                waiting.register(hook.connection, selectors.EVENT_READ, rank)
        _listen(waiting, hooks, answers, 2.0)
        if force and waiting.get_map():
            for key in waiting.get_map().values():
                processes.send(hooks[key.data].pid, signal.SIGURG)
            _listen(waiting, hooks, answers, 1.0)
    return {rank: _frames(answer) for rank, answer in answers.items()}


def _discard_late_answers(connection: socket.socket) -> None:
    with contextlib.suppress(BlockingIOError):
        while connection.recv(65536, socket.MSG_DONTWAIT):
            pass


def _listen(
    waiting: selectors.BaseSelector, hooks: dict[int, Hook], answers: dict[int, bytearray], seconds: float
) -> None:
    deadline = time.monotonic() + seconds
    while waiting.get_map() and time.monotonic() < deadline:
        for key, _ in waiting.select(deadline - time.monotonic()):
            try:
                data = hooks[key.data].connection.recv(65536)
            except OSError:
                data = b""
            answers[key.data] += data
            if not data or b"\0" in data:
                waiting.unregister(key.fd)


def _frames(answer: bytearray) -> Stack:
    # A signal that frees the GIL brings two answers. The first is from where the rank was stuck.
    first = next((part for part in answer.split(b"Stack (most recent call first):") if part), b"")
    found = _FRAME.findall(first.decode("utf-8", "replace"))
    return tuple((file, int(line), function) for file, line, function in found if not _ZYGOTE.search(file))
