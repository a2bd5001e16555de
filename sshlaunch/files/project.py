"""The files of the local project that `--sync` ships, and their digests."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ..agent.tree import FILE, FOLDER, LINK, OURS, Entry, Tree, describe, digest, digest_of, portable_target
from ..errors import InputError
from ..inputs.copy import project_name
from ..inputs.request import Request
from ..inputs.spec import ClusterSpec
from ..runs.folder import RunFolder
from ..textfile import printable
from .ignore import IGNORE_FILE, Rules, rules_above

_NEVER = (".git", ".ssh", "__pycache__")
# A folder with one of these is a virtual environment, a conda environment, or a copy that we made.
_FOREIGN = ("pyvenv.cfg", "conda-meta", OURS)
# On a file system with coarse times, a file this young can change again and keep them.
_YOUNG_NS = 2 * 10**9
# So much of a project is held as it is. The largest files beyond that are only checked for a change.
_MOST_HELD = 256 << 20


class Project:
    """`entries` lists a folder before what is in it. `on_step` may raise, to cut the work short."""

    def __init__(
        self, request: Request[ClusterSpec], on_step: Callable[[int], None] = lambda _: None
    ) -> None:
        folder, runs_folder = request.folder, RunFolder.new(request.spec.log_dir).path.parent
        self.left_out: list[str] = []
        # Where each file that is held begins, in a temporary one.
        self._held: dict[str, int] = {}
        self._holder = -1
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

    @classmethod
    def held(cls, request: Request[ClusterSpec]) -> Project:
        """As it is now, whatever becomes of its files."""
        project, offset = cls(request), 0
        with _reading(), project.tree.batch(), tempfile.TemporaryFile() as holder:
            for index, entry in sorted(enumerate(project.entries), key=lambda pair: pair[1].size):
                if entry.kind == FILE and offset + entry.size <= _MOST_HELD:
                    data = project.tree.read(entry.path, 0, entry.size)
                    project.entries[index] = entry._replace(size=len(data), content=digest_of(data))
                    project._held[entry.path], offset = offset, offset + holder.write(data)
            project._holder = os.dup(holder.fileno())
        return project

    def close(self) -> None:
        holder, self._holder, self._held = self._holder, -1, {}
        if holder >= 0:
            os.close(holder)

    def read(self, path: str, offset: int, length: int) -> bytes:
        if path in self._held:
            return os.pread(self._holder, length, self._held[path] + offset)
        return self.tree.read(path, offset, length)

    @property
    def unseen(self) -> list[Entry]:
        """The files that no earlier sync has met at this size. Known without reading any."""
        files = (entry for entry in self.entries if entry.kind == FILE)
        return [entry for entry in files if self._cache.get(entry.path, [None])[0] != entry.size]

    def read_digests(self) -> None:
        with _reading(), self.tree.batch():
            self._read_digests()

    def _read_digests(self) -> None:
        cache = {}
        for index, entry in enumerate(self.entries):
            if entry.kind == FILE:
                stamp = self._stamps[entry.path]
                _, known_stamp, content = self._cache.get(entry.path, (0, "", ""))
                if entry.content:
                    content = entry.content
                elif not stamp or stamp != known_stamp:
                    with self.tree.opened(entry.path) as fd:
                        content = digest(fd, entry.size, self._on_step)
                self.entries[index] = Entry(*entry[:4], 0, content)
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
        entries: list[Entry] = []
        self._on_step(0)
        for child in children:
            inner, before = f"{path}/{child.name}" if path else child.name, len(entries)
            left_out = child.name in _NEVER or child.name.startswith(OURS)
            if not (left_out or rules.ignore(child.path, child.is_dir(follow_symlinks=False))):
                # An editor's scratch file may be gone already.
                with contextlib.suppress(FileNotFoundError):
                    entries += self._entries_of(inner, child, rules)
            if len(entries) == before and not child.name.startswith((OURS, "__pycache__")):
                self.left_out.append(inner + "/" * child.is_dir(follow_symlinks=False))
        return entries if entries or not children else None

    def _entries_of(self, path: str, child: os.DirEntry[str], rules: Rules) -> list[Entry]:
        status = child.stat(follow_symlinks=False)
        entry = describe(path, status)
        if entry.kind == FOLDER:
            inner = self._list(path, rules)
            return [] if inner is None else [entry._replace(mtime_ns=0), *inner]
        if entry.kind == LINK:
            target = portable_target(os.path.join(self._folder, path), self._folder)
            return [entry._replace(mode=0o777, mtime_ns=0, content=target)]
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
