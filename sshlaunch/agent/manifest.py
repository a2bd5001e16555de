"""The record of what `--sync` has put in a folder, and from it, what the next one may change."""

from __future__ import annotations

import contextlib
import json
import os
from typing import Iterable, Sequence

from .tree import FILE, FOLDER, OURS, Entry, Tree

_PATH = f"{OURS}/manifest.json"
_TYPES = [str, str, int, int, int, str]


def load(tree: Tree) -> list[Entry]:
    """Nothing, if the record is lost: then no file counts as ours, which destroys none."""
    try:
        with open(tree.open(_PATH), "rb") as file:
            records = [Entry(*fields) for fields in json.load(file)]
    except (FileNotFoundError, ValueError, TypeError):
        return []
    return records if all(list(map(type, record)) == _TYPES for record in records) else []


def save(tree: Tree, records: Iterable[Entry]) -> None:
    with open(tree.open(f"{_PATH}.new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), "w") as file:
        file.write(json.dumps(list(records)))
        file.flush()
        os.fsync(file.fileno())
    tree.move(f"{_PATH}.new", _PATH)


class Difference:
    """What it takes to turn a folder into `wanted`, which lists a folder before what is in it.

    A path has two records, its old one and its new one, if a sync was cut short.
    """

    def __init__(self, tree: Tree, wanted: Sequence[Entry]) -> None:
        self._tree = tree
        self.records = load(tree)
        self._known: dict[str, list[Entry]] = {}
        for record in self.records:
            self._known.setdefault(record.path, []).append(record)
        # The innermost come first.
        self.remove: dict[str, Entry] = {}
        self.put: list[Entry] = []
        self.chmod: list[Entry] = []
        # Paths that differ from `wanted` and are not ours to touch.
        self.kept: list[str] = []
        # The records that stay true.
        self.lasting: list[Entry] = []
        self._find_removals({entry.path: entry.kind for entry in wanted})
        blocked: set[str] = set()
        # Nothing has to be looked for in a folder that is yet to be made.
        absent: set[str] = set()
        for entry in wanted:
            parent = entry.path.rpartition("/")[0]
            if self.put and self.put[-1].path == parent:
                absent.add(parent)
            if parent in absent:
                self.put.append(entry)
            elif parent in blocked:
                blocked.add(entry.path)
            elif not self._place(entry):
                blocked.add(entry.path)
                self.kept.append(entry.path)
                self.lasting += self._known.get(entry.path, [])

    @property
    def changes(self) -> list[str]:
        """Files before folders, as they tell a reader more."""
        entries = sorted([*self.put, *self.chmod, *self.remove.values()], key=lambda e: e.kind == FOLDER)
        return list(dict.fromkeys(entry.path for entry in entries))

    @property
    def only_restores(self) -> bool:
        """Whether all that differs is that files which were shipped in this very version are gone."""
        shipped = {(record.path, record.content) for record in self.records}
        missing = all(
            (entry.path, entry.content) in shipped and not self._tree.look(entry.path) for entry in self.put
        )
        return missing and not (self.chmod or self.remove)

    def _find_removals(self, kinds: dict[str, str]) -> None:
        for path in sorted({record.path for record in self.records if record.kind != kinds.get(record.path)})[
            ::-1
        ]:
            found = self._tree.look(path)
            if found is None or found.kind == kinds.get(path):
                continue
            record = self._record_of(found, trust_times=False)
            if record is None:
                self.kept += [] if path in kinds else [path]
            elif found.kind != FOLDER or all(f"{path}/{n}" in self.remove for n in self._tree.names(path)):
                self.remove[path] = record
            elif path not in kinds:
                self.lasting.append(record)

    def _place(self, entry: Entry) -> bool:
        """Returns False if something that is not ours is in the way."""
        found = None if entry.path in self.remove else self._tree.look(entry.path)
        if found is None:
            self.put.append(entry)
            return True
        if found.kind != entry.kind:
            return False
        known = self._known.get(entry.path)
        # The usual case, and worth a short way: it is as we left it, and as it is wanted.
        if entry.kind == FILE and known == [(*found[:5], entry.content)] and found.mode == entry.mode:
            self.lasting += known
            return True
        record = self._record_of(found, trust_times=True)
        if record is None:
            return found.size == entry.size and self._content(found) == entry.content
        if record.content != entry.content:
            # Times are good enough to leave a file alone, but not to destroy one.
            if self._record_of(found, trust_times=False) is None:
                return False
            self.put.append(entry)
            return True
        if entry.mode not in (record.mode, found.mode):
            self.chmod.append(entry)
        self.lasting.append(Entry(*entry[:4], found.mtime_ns if found.kind == FILE else 0, entry.content))
        return True

    def _record_of(self, found: Entry, *, trust_times: bool) -> Entry | None:
        """The record by which this is ours, and as we left it."""
        alike = [r for r in self._known.get(found.path, []) if (r.kind, r.size) == (found.kind, found.size)]
        if trust_times and found.kind == FILE and [r.mtime_ns for r in alike] == [found.mtime_ns]:
            return alike[0]
        content = self._content(found) if alike else None
        return next((record for record in alike if record.content == content), None)

    def _content(self, found: Entry) -> str | None:
        with contextlib.suppress(PermissionError, FileNotFoundError):
            return self._tree.digest(found.path, found.size) if found.kind == FILE else found.content
        return None
