"""The folder that a `pull` or a `push` fills. Whatever the other side sends, nothing is written outside it.

The methods block. They raise OSError for trouble here, and ValueError for a reply that is unsound.
"""

from __future__ import annotations

import os
from typing import Container, Mapping, Sequence

from .tree import FILE, FOLDER, LINK, OURS, Entry, Piece, Tree, is_below


class Receiver:
    """The files go to `destination/label/name`, or straight into that folder if there is no name."""

    def __init__(self, destination: str, label: str, name: str) -> None:
        self.folder = os.path.join(destination, label)
        self.count = self.size = self.skipped = 0
        self.left_out: list[str] = []
        self.growing: list[str] = []
        self.torn: list[str] = []
        self._tree = Tree(destination)
        self._label = label
        self._name = name
        # A file waits here until it is whole.
        self._incoming = f"{label}/{OURS}-{os.urandom(8).hex()}"
        self._skipped_size = 0

    def open(self) -> bool:
        """Returns whether the folder is new."""
        os.makedirs(self._tree.root, exist_ok=True)
        is_new = self._tree.look(self._label) is None
        self._tree.make_folder(self._label)
        self._tree.make_folder(self._incoming, 0o700)
        return is_new

    def close(self) -> None:
        if self._tree.look(self._incoming) is not None:
            for name in self._tree.names(self._incoming):
                self._tree.remove(f"{self._incoming}/{name}")
            self._tree.remove(self._incoming, FOLDER)

    def admit(self, page: Sequence[Entry], start: int, skipped: Container[int] = ()) -> dict[int, Entry]:
        """Make the folders and links of a page of the sender's list. Returns the files to fetch, by number."""
        with self._tree.batch():
            return self._admit(page, start, skipped)

    def _admit(self, page: Sequence[Entry], start: int, skipped: Container[int]) -> dict[int, Entry]:
        wanted = {}
        for number, listed in enumerate(page, start):
            if number in skipped:
                continue
            entry = self._checked(listed)
            found = self._tree.look(entry.path)
            if entry.kind == FOLDER:
                self._tree.make_folder(entry.path, entry.mode & 0o777 | 0o700)
            elif entry.kind == FILE and found is not None and _stamp(found) == _stamp(entry):
                self.skipped += 1
                self._skipped_size += entry.size
            elif entry.kind == FILE:
                wanted[number] = entry
            elif entry.kind != LINK or not _stays_inside(entry):
                self.left_out.append(_shown(entry))
            elif found is None or found.content != entry.content:
                self._tree.make_link(self._staged(number), entry.content)
                self._tree.move(self._staged(number), entry.path)
        return wanted

    def take_skipped_size(self) -> int:
        size, self._skipped_size = self._skipped_size, 0
        return size

    def write(self, pieces: Sequence[Piece], data: bytes) -> None:
        self._tree.write([(self._staged(number), offset, length) for number, offset, length in pieces], data)

    def keep(self, fetched: Mapping[int, Entry], changed: Mapping[int, str]) -> None:
        """Give files their names. One that `changed` meanwhile is good only if it still begins with our copy."""
        with self._tree.batch():
            self._keep(fetched, changed)

    def _keep(self, fetched: Mapping[int, Entry], changed: Mapping[int, str]) -> None:
        for number, entry in fetched.items():
            staged = self._staged(number)
            if number in changed:
                if changed[number] != self._tree.digest(staged, entry.size) or self._would_lose(
                    entry, staged
                ):
                    self.torn.append(_shown(entry))
                    self._tree.remove(staged)
                    continue
                self.growing.append(_shown(entry))
            self._tree.set_mode(Entry(staged, *entry[1:]), entry.mtime_ns)
            self._tree.move(staged, entry.path)
            self.count += 1
            self.size += entry.size

    def _would_lose(self, entry: Entry, staged: str) -> bool:
        """A checkpoint that is being saved anew grows as a log does, but does not begin with the copy here."""
        here = self._tree.look(entry.path)
        if here is None or here.kind != FILE:
            return False
        return self._tree.digest(entry.path, here.size) != self._tree.digest(staged, here.size)

    def _staged(self, number: int) -> str:
        return f"{self._incoming}/{number}"

    def _checked(self, entry: Entry) -> Entry:
        """The entry with its path from the destination."""
        if entry.size < 0:
            raise ValueError("it is no list of files")
        if entry.path and not is_below(entry.path):
            raise ValueError(f"the name '{entry.path[:120]}' leads out of {self.folder}")
        path = "".join(f"/{part}" for part in (self._name, entry.path) if part)
        if f"/{OURS}" in path or not (path or entry.kind == FOLDER):
            raise ValueError(f"the name '{entry.path[:120]}' is not one that a file may have")
        return Entry(self._label + path, *entry[1:])


def _stamp(entry: Entry) -> tuple[str, int, int]:
    # Not every file system keeps nanoseconds.
    return entry.kind, entry.size, entry.mtime_ns // 1000


def _shown(entry: Entry) -> str:
    return entry.path.partition("/")[2]


def _stays_inside(link: Entry) -> bool:
    """We follow no link, but the user's next `cp` would. A `..` after a name could climb out of another link."""
    parts = [part for part in link.content.split("/") if part not in ("", ".")]
    ups = parts.count("..")
    return not link.content.startswith("/") and ".." not in parts[ups:] and ups < link.path.count("/")
