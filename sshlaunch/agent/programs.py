"""Finding and starting programs. `subprocess` is too costly to import; see `lean`."""

from __future__ import annotations

import errno
import os

from .lean import signal, suppress


def find(program: str, env: dict[str, str], folder: str) -> str | None:
    """The file that a shell in `folder` would run."""
    places = [""] if "/" in program else env.get("PATH", os.defpath).split(os.pathsep)
    paths = (os.path.join(folder, place, program) for place in places)
    return next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), None)


def start(
    command: list[str], env: dict[str, str], folder: str, streams: tuple[int | None, int | None, int | None]
) -> int:
    """Start a program in a new session, and return its pid. A stream that is None is /dev/null.

    Raises OSError if it cannot be started.
    """
    path = command[0] if "/" in command[0] else find(command[0], env, folder)
    if path is None:
        raise OSError(errno.ENOENT, os.strerror(errno.ENOENT), command[0])
    # The child says here why it failed. A successful exec closes it.
    heard, said = os.pipe()
    with open(heard, "rb", 0) as complaint:
        with open(said, "wb", 0):
            pid = os.fork()
            if pid == 0:
                try:
                    _become(path, command, env, folder, streams)
                except OSError as error:
                    os.write(said, b"%d %d" % (error.errno or errno.EINVAL, error.filename == folder))
                except ValueError:
                    os.write(said, b"%d 0" % errno.EINVAL)
                finally:
                    os._exit(127)
        failure = complaint.read(32)
    if failure:
        with suppress(ChildProcessError):
            os.waitpid(pid, 0)
        number, in_folder = map(int, failure.split())
        raise OSError(number, os.strerror(number), folder if in_folder else command[0])
    return pid


def withhold_descriptors() -> None:
    """Keep what the login left open from the programs that we start. Python's own are withheld already."""
    with suppress(OSError):
        for fd in map(int, os.listdir("/dev/fd")):
            with suppress(OSError):
                os.set_inheritable(fd, fd <= 2)


def _become(
    path: str, command: list[str], env: dict[str, str], folder: str, streams: tuple[int | None, ...]
) -> None:
    os.setsid()
    os.chdir(folder)
    null = os.open(os.devnull, os.O_RDWR)
    for target, fd in enumerate(streams):
        os.dup2(null if fd is None else fd, target)
    # Python ignores these, and a program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execve(path, command, env)
