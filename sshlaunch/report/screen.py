"""Prefixed lines on one outlet. In a terminal, unfinished lines stay live below the finished ones."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Hashable

from .outlet import Outlet

_RESET = b"\x1b[0m"
# From the second column: erasing down from the top left corner makes tmux save the screen to its history.
_ERASE = b"\r\x1b[K\x1b[C\x1b[J\r"
_MOST_LIVE = 8
# Everything that moves the cursor or changes the terminal. Colours are left alone.
_CONTROL = re.compile(
    rb"\x1b\[[0-?]*[ -/]*[@-ln-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)?|\x1b(?!\[[0-9;:]*m)"
    rb"|[\x00-\x08\x0b-\x1a\x1c-\x1f\x7f]|\xc2[\x80-\x9f]"
)
# The bytes 0x80 to 0x9f where they are no part of a UTF-8 character, as surrogateescape decodes them.
_LONE_C1 = re.compile("[\udc80-\udc9f]+")


class Screen:
    def __init__(self, outlet: Outlet) -> None:
        self.outlet = outlet
        self.is_live = outlet.is_terminal and os.environ.get("TERM") != "dumb"
        self._colours = self.is_live and not os.environ.get("NO_COLOR")
        self._live: dict[Hashable, list[bytes]] = {}
        self._drawn = b""

    def styled(self, text: str, style: str) -> bytes:
        data = text.encode("utf-8", "backslashreplace")
        return b"\x1b[%sm%s%s" % (style.encode(), data, _RESET) if self._colours and style else data

    def write(self, prefix: bytes, lines: bytes, taken: Callable[[], None] | None = None) -> None:
        """`lines` is empty, or ends in a newline."""
        if lines:
            lines = self._tamed(lines)
            end = _RESET if self.is_live and b"\x1b" in lines else b""
            lines = prefix + lines[:-1].replace(b"\n", end + b"\n" + prefix) + end + b"\n"
            if self._drawn:
                lines, self._drawn = _ERASE + lines, b""
        self.outlet.put(lines, taken)

    def set_live(self, key: Hashable, prefix: bytes, lines: bytes) -> None:
        if lines.strip():
            self._live[key] = [prefix + self._tamed(line[:2000]) for line in lines.split(b"\n")]
        else:
            self._live.pop(key, None)

    def draw(self, *, hidden: bool = False) -> None:
        """Bring the live lines up to date."""
        if not self.is_live or not (self.outlet.idle or hidden):
            return
        room = _MOST_LIVE
        if self._live and self.outlet.fd is not None:
            try:
                room = min(room, (os.get_terminal_size(self.outlet.fd).lines or 24) - 2)
            except OSError:
                return
        lines = [] if hidden else [line for some in self._live.values() for line in some][: max(1, room)]
        picture = b"\n".join(line + _RESET if b"\x1b" in line else line for line in lines)
        if picture != self._drawn:
            self._drawn = picture
            # Unwrapped, so that each takes one row. The cursor goes back to the first, so that erasing from
            # there can never take away what another program, such as tee, has printed since.
            back = b"\r" + (b"\x1b[%dA" % (len(lines) - 1) if len(lines) > 1 else b"")
            self.outlet.put(_ERASE + (b"\x1b[?7l%s\x1b[?7h%s" % (picture, back) if picture else b""))

    def _tamed(self, data: bytes) -> bytes:
        return without_controls(data) if self.outlet.is_terminal else data


def without_controls(data: bytes) -> bytes:
    try:
        data.decode()
    except UnicodeError:
        # These go first: taking out what lies between 0xc2 and one of them would make it a control again.
        data = _LONE_C1.sub("", data.decode(errors="surrogateescape")).encode(errors="surrogateescape")
    return _CONTROL.sub(b"", data)
