"""Starting the command as a fork of a Python that has imported it already.

The imports are most of what a short launch costs. The fork is a process like any other, with its own session, streams
and variables, and it runs `python -m sshlaunch` to its end. This file is also the program that makes the forks.
"""

import ctypes
import fcntl
import gc
import importlib
import os
import pickle
import pkgutil
import runpy
import select
import signal
import socket
import subprocess
import sys
import termios
import time
from dataclasses import dataclass


@dataclass
class Order:
    """With `beside`, the command enters the network, host name and mounts of that process."""

    args: list
    env: dict
    cwd: str
    has_terminal: bool
    beside: int | None


class Fork:
    """As much of Popen as a command without pipes needs."""

    stdin = stdout = stderr = returncode = None

    def __init__(self, pid):
        self.pid = pid

    def poll(self):
        if self.returncode is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self.returncode = os.waitstatus_to_exitcode(status) if pid else None
        return self.returncode

    def wait(self, timeout):
        if self.poll() is None:
            with open(os.pidfd_open(self.pid), "rb", buffering=0) as ended:
                select.select([ended], [], [], timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("sshlaunch", timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)


class WarmPython:
    """`env` is what the interpreter starts with. This process must be a subreaper, to become the forks' parent."""

    def __init__(self, env):
        self._line, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, __file__], env=env, cwd="/", stdin=theirs, start_new_session=True
            )

    def start(self, order, streams):
        """`streams` are three descriptors."""
        with open(os.memfd_create("order"), "w+b") as file:
            pickle.dump(vars(order), file)
            file.seek(0)
            socket.send_fds(self._line, [b"."], [*streams, file.fileno()])
        return Fork(int(self._line.recv(100)))

    def close(self):
        self._line.close()
        self._process.wait()


def _import_the_command():
    import sshlaunch
    from sshlaunch.transport import bundle

    for package in ("cli", "launch", "transport"):
        for found in pkgutil.iter_modules([f"{sshlaunch.__path__[0]}/{package}"]):
            importlib.import_module(f"sshlaunch.{package}.{found.name}")
    bundle._modules()
    gc.freeze()


def _serve():
    """Returns only in a fork, with its order."""
    line = socket.socket(fileno=0)
    while fds := socket.recv_fds(line, 1, 4)[1]:
        reader, writer = os.pipe()
        if not (middle := os.fork()):
            if os.fork():
                os._exit(0)
            line.detach()
            with open(fds[3], "rb", closefd=False) as file:
                order = Order(**pickle.load(file))
            _settle(order, fds[:3])
            os.write(writer, b"%d" % os.getpid())
            for fd in (*fds, reader, writer):
                os.close(fd)
            return order
        for fd in (*fds, writer):
            os.close(fd)
        os.waitpid(middle, 0)
        with open(reader, "rb", buffering=0) as pid:
            line.send(pid.read(100) or b"the fork has failed")
    sys.exit()


def _settle(order, streams):
    """Become what Popen and a new interpreter would have made."""
    os.setsid()
    for kind in ("net", "uts", "mnt") if order.beside else ():
        with open(f"/proc/{order.beside}/ns/{kind}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0, f"cannot enter {namespace.name}"
    os.chdir(order.cwd)
    os.environ.clear()
    os.environ.update(order.env)
    time.tzset()
    sys.argv[1:], sys.path[0] = order.args, os.getcwd()
    for number, (name, fd) in enumerate(zip(("stdin", "stdout", "stderr"), streams, strict=True)):
        os.dup2(fd, number)
        old, by_line = getattr(sys, name), name == "stderr" or os.isatty(number)
        new = open(number, old.mode, 1 if by_line else -1, old.encoding, old.errors, "\n", closefd=False)  # noqa: SIM115
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)
    if order.has_terminal:
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)


if __name__ == "__main__":
    _import_the_command()
    _serve()
    runpy.run_module("sshlaunch", run_name="__main__", alter_sys=True)
