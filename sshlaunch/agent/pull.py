"""A host's side of `pull`: list a file or a folder, and read out what the supervisor asks for."""

from __future__ import annotations

import contextlib
import glob
import os
import re
from typing import NamedTuple, Sequence

from . import snapshots
from .tree import FILE, FOLDER, LINK, OURS, SPECIAL, Entry, Piece, Tree, describe, portable_target

# A page is what the supervisor holds, and what an interrupted pull loses.
_PAGE_ENTRIES, _PAGE_BYTES = 1000, 64 << 20

_root = ""
_tree = Tree("")
# Paths are relative to the root, which comes first and has the path "".
_entries: list[Entry] = []
_cut_short: set[int] = set()
# The links of a snapshot that stand for a part of the usual folder, by path, with the folder that has that part.
_linked: dict[str, Tree] = {}


class Found(NamedTuple):
    root: str
    # Which of the places it is, and the later ones that exist too.
    choice: int
    others: list[str]
    size: int
    unreadable: list[str]
    # Whether the root is only the folder in which a pattern has its matches.
    is_glob: bool = False


def find(places: Sequence[str]) -> Found | None:
    """List the first of these that exists, or that is a pattern with a match."""
    global _root
    for choice, place in enumerate(map(os.path.expanduser, places)):
        try:
            top = describe("", os.stat(place))
        except (FileNotFoundError, NotADirectoryError):
            if found := _find_matches(place, choice):
                return found
            continue
        if top.kind == SPECIAL:
            raise OSError(f"{place} is a device, pipe or socket. Name a file or a folder")
        _root = os.path.abspath(place) if ".." not in place.split("/") else os.path.realpath(place)
        # The user named it, so a link to it is followed.
        _tree.root = _root if top.kind == FOLDER else os.path.dirname(os.path.realpath(_root))
        unreadable = _list([top])
        size = sum(entry.size for entry in _entries)
        later = [os.path.expanduser(other) for other in places[choice + 1 :]]
        others = [other for other in later if os.path.exists(other) and not os.path.samefile(other, place)]
        return Found(_root, choice, others, size, unreadable)
    return None


def page(start: int) -> list[Entry]:
    entries, size = [], 0
    for entry in _entries[start : start + _PAGE_ENTRIES]:
        entries.append(entry)
        size += entry.size
        if size >= _PAGE_BYTES:
            break
    return entries


def read(pieces: Sequence[Piece]) -> bytes:
    """Always as many bytes as were asked for. `changed` tells which of them are no good."""
    parts = []
    with _tree.batch():
        for number, offset, length in pieces:
            try:
                tree, path = _source(number)
                data = tree.read(path, offset, length)
            except FileNotFoundError:
                data = b""
            if len(data) < length:
                _cut_short.add(number)
            parts.append(data.ljust(length, b"\0"))
    return b"".join(parts)


def changed(numbers: Sequence[int]) -> dict[int, str]:
    """Those files that are not as they were listed, each with the digest of what it begins with now."""
    found = {}
    with _tree.batch():
        for number in numbers:
            tree, path = _source(number)
            then, now = _entries[number], tree.look(path)
            if now is None or now.kind != FILE or number in _cut_short:
                found[number] = ""
            elif (now.size, now.mtime_ns) != (then.size, then.mtime_ns):
                found[number] = tree.digest(now.path, then.size)
    return found


def digests(numbers: Sequence[int]) -> list[str]:
    with _tree.batch():
        return [Tree.digest(*_source(number), _entries[number].size) for number in numbers]


def _find_matches(pattern: str, choice: int) -> Found | None:
    """From the last folder that exists as it is written, as that may have a [ in its name."""
    global _root
    root, rest = os.path.abspath(pattern), ""
    while not os.path.isdir(root):
        root, name = os.path.split(root)
        rest = os.path.join(name, rest) if rest else name
    matches = (
        glob.glob(os.path.join(glob.escape(root), rest), recursive=True) if re.search(r"[*?[]", rest) else []
    )
    tops: dict[str, Entry] = {}
    folders: dict[str, Entry] = {}
    for path in sorted({os.path.relpath(match, root) for match in matches} - {"."}):
        parents = ["/".join(path.split("/")[:count]) for count in range(1, path.count("/") + 1)]
        # What lies in a folder that matches is listed with that, and no link of the user's is followed.
        with contextlib.suppress(FileNotFoundError):
            if not any(one in tops or _describe(one, f"{root}/{one}", root).kind == LINK for one in parents):
                tops[path] = _describe(path, f"{root}/{path}", root)
                folders.update(
                    (one, describe(one, os.stat(f"{root}/{one}"))) for one in parents if one not in folders
                )
    if not tops:
        return None
    _root = _tree.root = root
    _entries.extend(folders.values())
    unreadable = _list(list(tops.values())[::-1])
    return Found(_root, choice, [], sum(entry.size for entry in _entries), unreadable, True)


def _source(number: int) -> tuple[Tree, str]:
    path = top = _entries[number].path
    while _linked and top:
        if top in _linked:
            return _linked[top], os.path.basename(top) + path[len(top) :]
        top = os.path.dirname(top)
    return _tree, path or os.path.basename(os.path.realpath(_root))


def _list(waiting: list[Entry]) -> list[str]:
    """Fill `_entries`, a folder before what is in it. Returns the paths that we may not read."""
    unreadable = []
    while waiting:
        entry = waiting.pop()
        place = f"{_root}/{entry.path}" if entry.path else _root
        access = {FILE: os.R_OK, FOLDER: os.R_OK | os.X_OK}.get(entry.kind)
        if access and not os.access(place, access):
            unreadable += [place] if os.path.exists(place) else []
            continue
        _entries.append(entry)
        if entry.kind == FOLDER:
            waiting += _children(entry.path, place)
    return unreadable


def _children(path: str, place: str) -> list[Entry]:
    """A running job may delete an old checkpoint at any moment."""
    try:
        names = sorted((name for name in os.listdir(place) if not name.startswith(OURS)), reverse=True)
    except FileNotFoundError:
        return []
    entries = []
    for name in names:
        with contextlib.suppress(FileNotFoundError):
            entries.append(_describe(f"{path}/{name}" if path else name, f"{place}/{name}", _root))
    return entries


def _describe(path: str, place: str, root: str) -> Entry:
    entry = describe(path, os.lstat(place))
    if entry.kind == LINK and (target := snapshots.linked_to(place)):
        _linked[path] = Tree(os.path.dirname(target))
        entry, place = describe(path, os.lstat(target)), target
    return entry._replace(content=portable_target(place, root)) if entry.kind == LINK else entry


CALLS = (find, page, read, changed, digests)
