"""`exec -b`: each distinct output once, under the hosts that gave it."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from ..hosts import fold
from .lines import Lines

_BLOCK = 1 << 20


def folded(logs: Mapping[str, Path]) -> Iterator[bytes]:
    """Whole lines, from each host's log. Nothing is held in memory, so outputs may be of any size."""
    groups: dict[bytes, list[str]] = {}
    for host, path in logs.items():
        digest = hashlib.sha256()
        for block in _blocks(path):
            digest.update(block)
        groups.setdefault(digest.digest(), []).append(host)
    groups.pop(hashlib.sha256().digest(), None)
    for hosts in groups.values():
        yield f"---- {fold(hosts)} ({len(hosts)}) ----\n".encode()
        lines = Lines()
        yield from map(lines.feed, _blocks(logs[hosts[0]]))
        yield lines.flush()


def _blocks(path: Path) -> Iterator[bytes]:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        yield from iter(lambda: file.read(_BLOCK), b"")
