"""Reading and writing below one folder, in a way that no name and no link can lead out of.

Both ends of `--sync` and of `pull` use it.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from typing import Any, Callable, Iterator, NamedTuple, Sequence, Tuple

from .wire import CHUNK

# What sshlaunch keeps in a folder for itself has a name that begins so. It is never copied.
OURS = ".sshlaunch-sync"
FILE, FOLDER, LINK, SPECIAL = "file", "folder", "link", "special"

_KINDS = {stat.S_IFREG: FILE, stat.S_IFDIR: FOLDER, stat.S_IFLNK: LINK}


# A file's number in a list, an offset and a length.
Piece = Tuple[int, int, int]


class Entry(NamedTuple):
    path: str
    kind: str
    mode: int
    size: int
    mtime_ns: int
    # A link's target, or a file's digest once that is known.
    content: str


def describe(path: str, status: os.stat_result, content: str = "") -> Entry:
    kind = _KINDS.get(stat.S_IFMT(status.st_mode), SPECIAL)
    size = status.st_size if kind == FILE else 0
    return Entry(path, kind, status.st_mode & 0o777, size, status.st_mtime_ns, content)


def is_below(path: str) -> bool:
    return "\0" not in path and all(part not in ("", ".", "..") for part in path.split("/"))


def portable_target(link: str, root: str) -> str:
    """A link's target, made relative if it names a place in `root` that the copy will have elsewhere."""
    target = os.readlink(link)
    for top in (root, os.path.realpath(root)):
        if (target + "/").startswith(top + "/"):
            return os.path.relpath(root + target[len(top) :], os.path.dirname(link))
    return target


def sha256(data: bytes = b"") -> Any:
    """Imported only now: loading OpenSSL would cost every host 5 ms at every launch."""
    import hashlib

    return hashlib.sha256(data)


def digest_of(data: bytes) -> str:
    return str(sha256(data).hexdigest()[:32])


def digest(fd: int, size: int, on_read: Callable[[int], None] = lambda _: None) -> str:
    """Of the first `size` bytes only, so that a log may go on growing."""
    state = sha256()
    for offset in range(0, size, CHUNK):
        data = os.pread(fd, min(CHUNK, size - offset), offset)
        state.update(data)
        on_read(len(data))
    return str(state.hexdigest()[:32])


class Tree:
    """Paths are relative to `root`. The root may be a link; nothing below it is followed."""

    def __init__(self, root: str) -> None:
        self.root = root

    def look(self, path: str) -> Entry | None:
        try:
            with self._parent(path) as (folder, name):
                status = os.stat(name, dir_fd=folder, follow_symlinks=False)
                target = os.readlink(name, dir_fd=folder) if stat.S_ISLNK(status.st_mode) else ""
                return describe(path, status, target)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def names(self, path: str) -> list[str]:
        with self.opened(path, os.O_DIRECTORY) as fd:
            return os.listdir(fd)

    def open(self, path: str, flags: int = os.O_RDONLY) -> int:
        with self._parent(path) as (folder, name):
            # Without O_NONBLOCK, a file that has turned into a named pipe would hang us.
            return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=folder)

    @contextlib.contextmanager
    def opened(self, path: str, flags: int = os.O_RDONLY) -> Iterator[int]:
        fd = self.open(path, flags)
        try:
            yield fd
        finally:
            os.close(fd)

    def digest(self, path: str, size: int) -> str:
        with self.opened(path) as fd:
            return digest(fd, size)

    def read(self, path: str, offset: int, length: int) -> bytes:
        with self.opened(path) as fd:
            return os.pread(fd, length, offset)

    def write(self, pieces: Sequence[tuple[str, int, int]], data: bytes) -> None:
        """Deal `data` out to pieces of files, each a path, an offset and a length."""
        start = 0
        for path, offset, length in pieces:
            with open(self.open(path, os.O_WRONLY | os.O_CREAT), "wb") as file:
                file.seek(offset)
                file.write(data[start : start + length])
            start += length

    def make_folder(self, path: str, mode: int = 0o777) -> None:
        with self._parent(path) as (folder, name):
            with contextlib.suppress(FileExistsError):
                os.mkdir(name, mode, dir_fd=folder)
            os.close(_enter(folder, name))

    def make_link(self, path: str, target: str) -> None:
        with self._parent(path) as (folder, name):
            os.symlink(target, name, dir_fd=folder)

    def set_mode(self, entry: Entry, mtime_ns: int | None = None) -> None:
        with self.opened(entry.path) as fd:
            # We have to be able to fill and to empty a folder.
            os.fchmod(fd, entry.mode & 0o777 | (0o700 if entry.kind == FOLDER else 0o400))
            if mtime_ns is not None:
                os.utime(fd, ns=(mtime_ns, mtime_ns))

    def move(self, path: str, new_path: str) -> None:
        with self._parent(path) as (folder, name), self._parent(new_path) as (new_folder, new_name):
            os.replace(name, new_name, src_dir_fd=folder, dst_dir_fd=new_folder)

    def remove(self, path: str, kind: str = FILE) -> None:
        with contextlib.suppress(FileNotFoundError), self._parent(path) as (folder, name):
            (os.rmdir if kind == FOLDER else os.unlink)(name, dir_fd=folder)

    @contextlib.contextmanager
    def _parent(self, path: str) -> Iterator[tuple[int, str]]:
        if not is_below(path):
            raise OSError(errno.EINVAL, "this name leads out of the folder", path)
        *parents, name = path.split("/")
        folder = os.open(self.root, os.O_DIRECTORY)
        try:
            for parent in parents:
                outer, folder = folder, _enter(folder, parent)
                os.close(outer)
            yield folder, name
        except OSError as error:
            raise OSError(error.errno, error.strerror, os.path.join(self.root, path)) from None
        finally:
            os.close(folder)


def _enter(folder: int, name: str) -> int:
    try:
        return os.open(name, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
    except OSError as error:
        if error.errno in (errno.ELOOP, errno.ENOTDIR):
            raise OSError(errno.ENOTDIR, f"{name} is a link or a file, where a folder has to be") from None
        raise
