"""How ranks find rank 0 when they cannot know which port it got.

A store's client cannot go looking: it would hang on a stranger's port, or join another job's store.
So rank 0 first listens with a plain socket and greets callers with the job's token. Each rank answers
with its number and waits. When all are there, rank 0 puts the store on that port and lets them go.
"""

from __future__ import annotations

import contextlib
import selectors
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..errors import SshlaunchError
from ..hosts import fold_numbers

_GO = b"!"
_RANK_BYTES = 4
_GREETING_TIMEOUT = 1.0


class RendezvousError(SshlaunchError, RuntimeError):
    """The ranks did not meet."""


class Venue(NamedTuple):
    """Where rank 0 may be, and the greeting that proves it."""

    address: str
    port: int
    token: str


def listen(port: int) -> socket.socket:
    """Bind as torch's store will: on every address of both families."""
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(("", port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both)


@contextlib.contextmanager
def gathered(listener: socket.socket, venue: Venue, world_size: int, deadline: float) -> Iterator[None]:
    """Wait for all other ranks, close `listener`, and hold them until the block has succeeded."""
    present: dict[int, socket.socket] = {}
    with contextlib.ExitStack() as callers:
        with listener, selectors.DefaultSelector() as selector:
            selector.register(listener, selectors.EVENT_READ)
            while len(present) < world_size - 1:
                if time.monotonic() >= deadline:
                    raise RendezvousError(
                        f"rank 0 waited in vain at {venue.address}:{venue.port} for ranks "
                        f"{fold_numbers(set(range(1, world_size)) - set(present))}. "
                        "Check that they started and can reach that port, or raise the timeout"
                    )
                for key, _ in selector.select(deadline - time.monotonic()):
                    with contextlib.suppress(ConnectionError):
                        if key.data is None:
                            caller = callers.enter_context(listener.accept()[0])
                            caller.sendall(venue.token.encode())
                            selector.register(caller, selectors.EVENT_READ, caller)
                        else:
                            selector.unregister(key.data)
                            if 0 < (rank := _read_rank(key.data)) < world_size:
                                present[rank] = key.data
                            else:
                                key.data.close()
        yield
        for caller in present.values():
            with caller, contextlib.suppress(ConnectionError):
                caller.sendall(_GO)


def report(venues: Callable[[], Sequence[Venue]], rank: int, deadline: float) -> Venue | None:
    """Try the venues until rank 0 answers at one and lets us go. None if the time runs out."""
    for _ in _rounds(deadline):
        for venue in venues():
            with contextlib.suppress(OSError):
                if _report_at(venue, rank, deadline):
                    return venue
    return None


def _report_at(venue: Venue, rank: int, deadline: float) -> bool:
    token = venue.token.encode()
    with socket.create_connection(venue[:2], _GREETING_TIMEOUT) as connection:
        with connection.makefile("rb") as stream:
            if stream.read(len(token)) != token:
                return False
        connection.sendall(rank.to_bytes(_RANK_BYTES, "big"))
        connection.settimeout(max(deadline - time.monotonic(), _GREETING_TIMEOUT))
        return connection.recv(1) == _GO


def _read_rank(caller: socket.socket) -> int:
    answer = caller.recv(_RANK_BYTES)
    return int.from_bytes(answer, "big") if len(answer) == _RANK_BYTES else -1


def _rounds(deadline: float) -> Iterator[None]:
    pause = 0.02
    while time.monotonic() < deadline:
        yield
        time.sleep(pause)
        pause = min(pause * 1.2, 1.0)
