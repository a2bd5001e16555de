"""Connections on this host, to a port or to a control socket, whose other end is at the supervisor's side."""

from __future__ import annotations

import contextlib
import itertools
import socket

_lines: dict[int, socket.socket] = {}
_numbers = itertools.count()


def add(line: socket.socket) -> int:
    number = next(_numbers)
    _lines[number] = line
    return number


def open_port(port: int) -> int:
    return add(socket.create_connection(("localhost", port)))


def send(number: int, data: bytes) -> None:
    """No data means that no more will come."""
    line = _lines.get(number)
    if line is not None:
        line.sendall(data) if data else line.shutdown(socket.SHUT_WR)


def receive(number: int) -> bytes:
    """No data means the end."""
    with contextlib.suppress(KeyError, OSError):
        return _lines[number].recv(1 << 20)
    return b""


def close(number: int) -> None:
    with contextlib.suppress(KeyError, OSError), _lines.pop(number) as line:
        line.shutdown(socket.SHUT_RDWR)


CALLS = (open_port, send, receive, close)
