"""A host's side of `--sync`. The supervisor calls `visit`, and then `follow` or `begin` to `commit`.

Two locks guard a folder. Whoever compares or writes has the gate, alone. Whoever runs there shares the
use lock until the agent ends, and a writer needs that one alone too. The kernel frees both, however we end.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import json
import os
import shutil
import time
import zlib
from typing import Literal, NamedTuple, Sequence

from . import manifest, snapshots, stuck
from .tree import FILE, FOLDER, LINK, OURS, Entry, Piece, Tree, digest, sha256

# Files wait here until all have come, so that a broken connection leaves the old version whole.
_INCOMING = f"{OURS}/incoming"
_DAY_NS = 86400 * 10**9


Role = Literal["source", "lead", "follow"]


class Ready(NamedTuple):
    """The folder is up to date, but for the paths that were `kept` as they are."""

    kept: list[str]
    removed: int
    locked: bool


class Busy(NamedTuple):
    """A live run uses the folder. These are the first of the paths that would change."""

    changes: list[str]
    total: int


class Stale(NamedTuple):
    # The numbers of the files that have to be sent.
    needed: list[int]


class Differs(NamedTuple):
    """A file came with other content than was announced."""

    path: str


class _Visit:
    def __init__(self, root: str, token: str) -> None:
        self.tree = Tree(root)
        self.tree.make_folder(OURS)
        self.tree.make_folder(_INCOMING)
        self.card = f"{OURS}/visit-{token}"
        self.gate = self.tree.open(f"{OURS}/gate.lock", os.O_RDWR | os.O_CREAT)
        self.use = self.tree.open(f"{OURS}/use.lock", os.O_RDWR | os.O_CREAT)
        self.can_lock = True
        self.listing: dict[int, bytes] = {}
        self.wanted: list[Entry] = []

    def lock(self, fd: int, how: int) -> bool:
        try:
            fcntl.flock(fd, how)
        except (BlockingIOError, PermissionError):
            return False
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            self.can_lock = False
        return True


_visit: _Visit


def visit(folder: str, mode: int, token: str) -> Role:
    """Find this host's role: "source" if the folder is the user's own, else "lead" or "follow".

    Of the hosts that share a disk, one is first to leave a card with this sync's token. A lasting id would
    not do: it is copied with the disk when a machine is cloned.
    """
    global _visit
    root = os.path.abspath(os.path.expanduser(folder))
    with stuck.waiting_for(f"the folder {root}"):
        if os.path.exists(os.path.join(root, f"{OURS}-{token}")):
            return "source"
        os.makedirs(root, mode | 0o700, exist_ok=True)
        _visit = _Visit(root, token)
    try:
        os.close(_visit.tree.open(_visit.card, os.O_WRONLY | os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return "follow"
    return "lead"


def follow() -> bool:
    """Use the folder as it is, if a host on the same disk has brought it up to date."""
    is_done = _visit.tree.read(_visit.card, 0, 1) != b""
    return is_done and _visit.lock(_visit.use, fcntl.LOCK_SH | fcntl.LOCK_NB)


def listing(offset: int, data: bytes) -> None:
    _visit.listing[offset] = data


def begin(keep_locked: bool) -> Ready | Busy | Stale:
    """Compare. With `keep_locked`, a stale folder stays ours alone, for `put` and `commit`."""
    with _visit.tree.batch():
        return _begin(keep_locked)


def _begin(keep_locked: bool) -> Ready | Busy | Stale:
    if not _visit.wanted:
        packed = b"".join(data for _, data in sorted(_visit.listing.items()))
        _visit.wanted = [Entry(*fields) for fields in json.loads(zlib.decompress(packed))]
        if snapshots.is_snapshot(_visit.tree.root):
            _visit.wanted = [snapshots.anchored(entry, _visit.tree.root) for entry in _visit.wanted]
    _visit.lock(_visit.gate, fcntl.LOCK_EX)
    difference = manifest.Difference(_visit.tree, _visit.wanted)
    if not difference.changes:
        return _finish(difference, difference.lasting)
    if not _visit.lock(_visit.use, fcntl.LOCK_EX | fcntl.LOCK_NB):
        if difference.only_restores:
            # The live run has deleted those itself, and it runs this very code.
            return _finish(difference, difference.records)
        unlock()
        return Busy(difference.changes[:100], len(difference.changes))
    files = {_staged(entry): entry for entry in difference.put if entry.kind == FILE}
    for name in _visit.tree.names(_INCOMING):
        path = f"{_INCOMING}/{name}"
        if path in files and _has_come(files[path]):
            del files[path]
        else:
            _visit.tree.remove(path)
    sources = snapshots.sources(_visit.tree.root) if snapshots.is_snapshot(_visit.tree.root) else []
    needed = set(files.values())
    for source in sources:
        with source.batch():
            needed = {entry for entry in needed if not _take_from(source, entry)}
    if not keep_locked:
        unlock()
    return Stale([n for n, entry in enumerate(_visit.wanted) if entry in needed])


def put(pieces: Sequence[Piece], data: bytes) -> None:
    _visit.tree.write([(_staged(_visit.wanted[n]), offset, length) for n, offset, length in pieces], data)


def commit() -> Ready | Differs:
    with _visit.tree.batch():
        return _commit(_visit.tree)


def _commit(tree: Tree) -> Ready | Differs:
    # Anew, because an upload can take long enough for a file to appear that is not ours.
    difference = manifest.Difference(tree, _visit.wanted)
    added = []
    for entry in difference.put:
        if entry.kind == LINK:
            tree.make_link(_staged(entry), entry.content)
        elif entry.kind == FILE:
            try:
                with tree.opened(_staged(entry)) as fd:
                    status = os.fstat(fd)
                    if (status.st_size, digest(fd, entry.size)) != (entry.size, entry.content):
                        return Differs(entry.path)
                    os.fchmod(fd, entry.mode | 0o400)
            except FileNotFoundError:
                raise OSError(f"{entry.path} was changed there during the sync. Try again") from None
            entry = Entry(*entry[:4], status.st_mtime_ns, entry.content)
        added.append(entry)
    # First, so that wherever we are cut short, the next sync knows both versions for ours.
    manifest.save(tree, dict.fromkeys([*difference.records, *added]))
    for entry in difference.remove.values():
        tree.remove(entry.path, entry.kind)
    for entry in difference.put:
        if entry.kind == FOLDER:
            tree.make_folder(entry.path, 0o700)
            tree.set_mode(entry)
        else:
            tree.move(_staged(entry), entry.path)
    for entry in difference.chmod:
        tree.set_mode(entry)
    return _finish(difference, difference.lasting + added)


def unlock() -> None:
    _visit.lock(_visit.use, fcntl.LOCK_UN)
    _visit.lock(_visit.gate, fcntl.LOCK_UN)


def leave() -> None:
    """Take our card away, and those of syncs that were cut short long ago."""
    tree = _visit.tree
    tree.remove(_visit.card)
    for name in tree.names(OURS):
        card = tree.look(f"{OURS}/{name}") if name.startswith("visit-") else None
        if card is not None and card.mtime_ns < time.time_ns() - _DAY_NS:
            tree.remove(card.path)


def shipped(folder: str) -> list[Entry]:
    """The files that a sync has put in a folder, as they were then."""
    with stuck.waiting_for(f"the folder {folder}"), contextlib.suppress(OSError):
        return [entry for entry in manifest.load(Tree(os.path.expanduser(folder))) if entry.kind == FILE][
            :20_000
        ]
    return []


def _finish(difference: manifest.Difference, records: list[Entry]) -> Ready:
    if difference.changes or (records != difference.records and set(records) != set(difference.records)):
        manifest.save(_visit.tree, records)
    for name in _visit.tree.names(_INCOMING):
        _visit.tree.remove(f"{_INCOMING}/{name}")
    if snapshots.is_snapshot(_visit.tree.root):
        snapshots.link_the_rest(_visit.tree.root, _visit.wanted)
    _visit.lock(_visit.use, fcntl.LOCK_SH)
    _visit.tree.write([(_visit.card, 0, 1)], b"!")
    _visit.lock(_visit.gate, fcntl.LOCK_UN)
    removed = [entry for entry in difference.remove.values() if entry.kind != FOLDER]
    return Ready(difference.kept, len(removed), _visit.can_lock)


def _staged(entry: Entry) -> str:
    """Named so that the next sync finds what an interrupted one has brought."""
    return _staged_at(entry.path)


@functools.lru_cache(maxsize=None)
def _staged_at(path: str) -> str:
    return f"{_INCOMING}/{sha256(os.fsencode(path)).hexdigest()[:32]}"


def _take_from(source: Tree, entry: Entry) -> bool:
    """A copy and no hard link, as a job may write to its files."""
    with contextlib.suppress(OSError):
        found = source.look(entry.path)
        if found is not None and (found.kind, found.size) == (FILE, entry.size):
            shutil.copyfile(f"{source.root}/{entry.path}", f"{_visit.tree.root}/{_staged(entry)}")
            if _has_come(entry):
                return True
            _visit.tree.remove(_staged(entry))
    return False


def _has_come(entry: Entry) -> bool:
    found = _visit.tree.look(_staged(entry))
    whole = found is not None and (found.kind, found.size) == (FILE, entry.size)
    return whole and _visit.tree.digest(_staged(entry), entry.size) == entry.content


CALLS = (shipped, visit, follow, listing, begin, put, commit, unlock, leave)
