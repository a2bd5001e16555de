"""A host's side of `push`."""

from __future__ import annotations

import contextlib
import os
from typing import Mapping, NamedTuple, Sequence

from .receiver import Receiver
from .tree import OURS, Entry, Piece

_receiver: Receiver
_wanted: dict[int, Entry] = {}
_card = ""


class Summary(NamedTuple):
    folder: str
    sent: int
    size: int
    skipped: int
    left_out: list[str]
    torn: list[str]


def begin(working: Sequence[str], destination: str, name: str, token: str) -> bool:
    """The first of the `working` folders that exists, or else the last. Returns False if another host has the disk."""
    global _receiver, _card
    starts = [os.path.expanduser(folder) for folder in working]
    folder = os.path.join(next(filter(os.path.isdir, starts), starts[-1]), os.path.expanduser(destination))
    os.makedirs(os.path.realpath(folder), exist_ok=True)
    try:
        open(card := f"{folder}/{OURS}-{token}", "x").close()
    except FileExistsError:
        return False
    _card, _receiver = card, Receiver(*os.path.split(os.path.realpath(folder)), name)
    _receiver.open()
    return True


def admit(page: Sequence[Sequence[object]], start: int) -> list[int]:
    _wanted.clear()
    _wanted.update(_receiver.admit([Entry._make(fields) for fields in page], start))
    return list(_wanted)


def write(pieces: Sequence[Piece], data: bytes) -> None:
    _receiver.write(pieces, data)


def keep(changed: Mapping[str, str]) -> None:
    _receiver.keep(_wanted, {int(number): digest for number, digest in changed.items()})


def end() -> Summary:
    tidy()
    got = _receiver
    return Summary(got.folder, got.count, got.size, got.skipped, got.left_out, got.torn)


def tidy() -> None:
    """Also as the agent ends."""
    with contextlib.suppress(OSError):
        if _card:
            _receiver.close()
            os.remove(_card)


CALLS = (begin, admit, write, keep, end)
