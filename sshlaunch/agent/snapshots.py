"""A host's side of `--snapshot`: folders that each hold the project for one run. sync.py fills them.

They lie inside the project's usual folder, so that what a job writes lands on the disk that it always did.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
from typing import NamedTuple, Sequence

from . import manifest, stuck
from .tree import FILE, FOLDER, LINK, OURS, Entry, Tree

_PARENT = f"{OURS}-snapshots"
# How many earlier snapshots are searched for a file, before it is sent.
_EARLIER = 3


class Removable(NamedTuple):
    """`kept` counts the files that a job has written or changed there."""

    path: str
    size: int
    kept: int


def place(usual: Sequence[str], run_id: str) -> str:
    """In the first of these folders that exists. Otherwise the last is made."""
    folders = [os.path.abspath(os.path.expanduser(folder)) for folder in usual]
    with stuck.waiting_for(f"the folder {folders[0]}"):
        parent = os.path.join(next(filter(os.path.isdir, folders), folders[-1]), _PARENT)
        os.makedirs(parent, exist_ok=True)
        with contextlib.suppress(FileExistsError), open(f"{parent}/.gitignore", "x") as file:
            file.write("*\n")
    return f"{parent}/{run_id}"


def use(folder: str) -> None:
    """Keep `clean` away from an earlier run's snapshot, for as long as the agent lives."""
    try:
        lock = Tree(folder).open(f"{OURS}/use.lock", os.O_RDWR)
    except FileNotFoundError:
        raise OSError(f"the snapshot {folder} is not there. To run today's code, add --snapshot") from None
    with contextlib.suppress(OSError):
        fcntl.flock(lock, fcntl.LOCK_SH)


def is_snapshot(folder: str) -> bool:
    return os.path.basename(os.path.dirname(folder)) == _PARENT


def sources(folder: str) -> list[Tree]:
    """Where the files of a new snapshot may be on this host already."""
    parent, name = os.path.split(folder)
    earlier = sorted(
        (other for other in os.listdir(parent) if other not in (name, ".gitignore")), reverse=True
    )
    return [Tree(f"{parent}/{other}") for other in earlier[:_EARLIER]] + [Tree(_usual(folder))]


def anchored(link: Entry, folder: str) -> Entry:
    """A link that climbs out of the project has to start from the usual folder."""
    target = os.path.normpath(os.path.join(os.path.dirname(link.path), link.content))
    is_outside = link.kind == LINK and target.partition("/")[0] == ".."
    return link._replace(content=os.path.join(_usual(folder), target)) if is_outside else link


def link_the_rest(folder: str, shipped: Sequence[Entry]) -> None:
    """Data and results, but not what an earlier sync has shipped to the usual folder and the project has lost since."""
    usual = _usual(folder)
    old = {entry.path for entry in manifest.load(Tree(usual))}

    def is_old(path: str) -> bool:
        place = f"{usual}/{path}"
        names = (
            os.listdir(place) if path in old and os.path.isdir(place) and not os.path.islink(place) else []
        )
        return path in old and all(name == "__pycache__" or is_old(f"{path}/{name}") for name in names)

    have = {entry.path for entry in shipped}
    for parent in ["", *(f"{entry.path}/" for entry in shipped if entry.kind == FOLDER)]:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            for name in os.listdir(f"{usual}/{parent}"):
                path = parent + name
                if not (path in have or name.startswith((OURS, "__pycache__")) or is_old(path)):
                    with contextlib.suppress(FileExistsError):
                        os.symlink(f"{usual}/{path}", f"{folder}/{path}")


def linked_to(link: str) -> str | None:
    """The place in the usual folder, if this is one of the links that `link_the_rest` has made."""
    usual, inside, rest = link.partition(f"/{_PARENT}/")
    target = f"{usual}/{rest.partition('/')[2]}"
    return target if inside and os.path.islink(link) and os.readlink(link) == target else None


def clean(folders: Sequence[str], remove: bool) -> list[Removable]:
    """Those of these snapshots that are there, and that no run uses."""
    found = []
    for folder in filter(is_snapshot, folders):
        tree = Tree(folder)
        with contextlib.suppress(BlockingIOError, FileNotFoundError), tree.opened(
            f"{OURS}/use.lock", os.O_RDWR
        ) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            found.append(_clean(tree, remove))
    return found


def _clean(tree: Tree, remove: bool) -> Removable:
    shipped = {entry.path: entry for entry in manifest.load(tree)}
    ours, kept = [], 0

    def visit(parent: str) -> None:
        nonlocal kept
        for name in os.listdir(f"{tree.root}/{parent}"):
            found, record = tree.look(parent + name), shipped.get(parent + name)
            if found is None or found.path == OURS:
                continue
            if found.kind == FOLDER:
                visit(f"{found.path}/")
                ours.extend([found] if record or name == "__pycache__" else [])
            elif _is_ours(tree, found, record):
                ours.append(found)
            else:
                kept += 1

    visit("")
    for entry in ours if remove else ():
        # A folder that still holds something stays.
        with contextlib.suppress(OSError):
            tree.remove(entry.path, entry.kind)
    if remove:
        shutil.rmtree(f"{tree.root}/{OURS}", ignore_errors=True)
        with contextlib.suppress(OSError):
            os.rmdir(tree.root)
    return Removable(tree.root, sum(entry.size for entry in ours), kept)


def _is_ours(tree: Tree, found: Entry, record: Entry | None) -> bool:
    if found.kind == LINK:
        return found.content in (f"{_usual(tree.root)}/{found.path}", record and record.content)
    if found.path.endswith(".pyc") and os.path.basename(os.path.dirname(found.path)) == "__pycache__":
        return True
    is_alike = record is not None and (found.kind, found.size) == (FILE, record.size)
    return is_alike and record is not None and tree.digest(found.path, found.size) == record.content


def _usual(folder: str) -> str:
    return os.path.dirname(os.path.dirname(folder))


CALLS = (place, use, clean)
