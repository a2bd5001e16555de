"""The files of the local project that `--sync` ships, and their digests."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ..agent.tree import FILE, FOLDER, LINK, OURS, Entry, Tree, describe, digest, portable_target
from ..errors import InputError
from ..inputs.copy import project_name
from ..textfile import printable
from .ignore import IGNORE_FILE, Rules, rules_above

_NEVER = (".git", ".ssh", "__pycache__")
# A folder with one of these is a virtual environment, a conda environment, or a copy that we made.
_FOREIGN = ("pyvenv.cfg", "conda-meta", OURS)
# On a file system with coarse times, a file this young can change again and keep them.
_YOUNG_NS = 2 * 10**9


class Project:
    """`entries` lists a folder before what is in it. `on_step` may raise, to cut the work short."""

    def __init__(self, folder: str, runs_folder: str, on_step: Callable[[int], None]) -> None:
        self.tree = Tree(os.path.realpath(folder))
        self._folder = folder
        self._runs_folder = os.path.realpath(runs_folder)
        self._on_step = on_step
        self._outputs = _our_outputs()
        self._stamps: dict[str, str] = {}
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self._cache_file = Path(cache, "sshlaunch", f"{project_name(folder)}.json")
        self._cache = self._load_cache()
        with _reading():
            self.entries = self._list("", rules_above(self.tree.root)) or []

    @property
    def unseen(self) -> list[Entry]:
        """The files that no earlier sync has met at this size. Known without reading any."""
        files = (entry for entry in self.entries if entry.kind == FILE)
        return [entry for entry in files if self._cache.get(entry.path, [None])[0] != entry.size]

    def read_digests(self) -> None:
        cache = {}
        for index, entry in enumerate(self.entries):
            if entry.kind == FILE:
                stamp = self._stamps[entry.path]
                _, known_stamp, content = self._cache.get(entry.path, (0, "", ""))
                if not stamp or stamp != known_stamp:
                    with _reading(), self.tree.opened(entry.path) as fd:
                        content = digest(fd, entry.size, self._on_step)
                self.entries[index] = entry._replace(content=content)
                cache[entry.path] = (entry.size, stamp, content)
        if cache != self._cache:
            self._save_cache(cache)

    def _list(self, path: str, rules: Rules) -> list[Entry] | None:
        """What is shipped of a folder. None if that is nothing, though it is not empty."""
        place = os.path.join(self.tree.root, path) if path else self.tree.root
        with os.scandir(place) as scan:
            children = sorted(scan, key=lambda child: child.name)
        names = {child.name for child in children}
        is_run = os.path.dirname(place) == self._runs_folder and "run.json" in names
        if path and (is_run or not names.isdisjoint(_FOREIGN)):
            return None
        rules = rules.inside(place)
        entries = []
        for child in children:
            self._on_step(0)
            left_out = child.name in _NEVER or child.name.startswith(OURS)
            if not (left_out or rules.ignore(child.path, child.is_dir(follow_symlinks=False))):
                # An editor's scratch file may be gone already.
                with contextlib.suppress(FileNotFoundError):
                    entries += self._entries_of(os.path.join(path, child.name), child, rules)
        return entries if entries or not children else None

    def _entries_of(self, path: str, child: os.DirEntry[str], rules: Rules) -> list[Entry]:
        status = child.stat(follow_symlinks=False)
        entry = describe(path, status)._replace(mtime_ns=0)
        if entry.kind == FOLDER:
            inner = self._list(path, rules)
            return [] if inner is None else [entry, *inner]
        if entry.kind == LINK:
            target = portable_target(os.path.join(self._folder, path), self._folder)
            return [entry._replace(mode=0o777, content=target)]
        if entry.kind != FILE or (status.st_dev, status.st_ino) in self._outputs:
            return []
        young = time.time_ns() - status.st_ctime_ns < _YOUNG_NS
        stamp = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        self._stamps[path] = "" if young else stamp
        return [entry]

    def _load_cache(self) -> dict[str, tuple[int, str, str]]:
        try:
            stored = json.loads(self._cache_file.read_bytes())
            return {path: (size, stamp, content) for path, (size, stamp, content) in stored.items()}
        except (OSError, ValueError, TypeError, AttributeError):
            return {}

    def _save_cache(self, cache: dict[str, tuple[int, str, str]]) -> None:
        """It only saves time, so a full or read-only home is no error."""
        with contextlib.suppress(OSError):
            self._cache_file.parent.mkdir(0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._cache_file.parent) as scratch:
                new = Path(scratch, "new")
                new.write_text(json.dumps(cache))
                new.replace(self._cache_file)


def _our_outputs() -> set[tuple[int, int]]:
    """With `> log` or nohup, our own words would make every launch a change of the project."""
    found = set()
    for fd in (1, 2):
        with contextlib.suppress(OSError):
            status = os.fstat(fd)
            found.add((status.st_dev, status.st_ino))
    return found


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        what = printable(str(error.filename or "a file"))
        raise InputError(f"--sync cannot read {what}: {error.strerror}. List it in {IGNORE_FILE}") from None
