"""On a terminal, a usage error that every rank prints is shown once."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator

from ..hosts import name_ranks

_START = re.compile(rb"(?im)^usage: ")
# After this, what a rank has written is shown although the rank goes on.
_PATIENCE, _LONGEST = 2.0, 256 * 1024


class UsageErrors:
    """Holds back a rank's lines from one that begins with "usage: " until the rank exits."""

    def __init__(self) -> None:
        self._held: dict[int, tuple[float, bytes]] = {}
        self._ranks: dict[bytes, list[int]] = {}

    def take(self, rank: int, lines: bytes) -> bytes:
        """Returns those to show now."""
        if rank in self._held:
            self._held[rank] = self._held[rank][0], self._held[rank][1] + lines
            return b""
        start = _START.search(lines)
        if start is None:
            return lines
        self._held[rank] = time.monotonic(), lines[start.start() :]
        return lines[: start.start()]

    def overdue(self) -> list[int]:
        held = self._held.items()
        return [
            rank
            for rank, (since, text) in held
            if time.monotonic() > since + _PATIENCE or len(text) > _LONGEST
        ]

    def release(self, rank: int) -> bytes:
        _, text = self._held.pop(rank, (0, b""))
        ranks = self._ranks.setdefault(text, []) if text else []
        ranks.append(rank)
        return b"" if ranks[1:] else text

    def repeats(self) -> Iterator[str]:
        found, self._ranks = self._ranks, {}
        for first, *others in found.values():
            if others:
                yield f"{name_ranks(others)} printed the same usage message as rank {first}"
