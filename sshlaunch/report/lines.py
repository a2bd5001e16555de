"""Cutting one rank's stream into whole lines for the console, in bounded memory."""

from __future__ import annotations

import re

# A longer line is shown in pieces. The log has it whole.
MAX_LINE = 256 * 1024

_UP = b"\x1b[A"
# tqdm draws an inner bar by going down some lines, redrawing, and coming back up.
_INNER_BAR = re.compile(rb"(\n{1,20})(\r[^\n\x1b]*(?:\x1b\[[0-9;]*m[^\n\x1b]*)*)(?:\x1b\[A)+")
_MAYBE_INNER_BAR = re.compile(rb"\r[^\r\n]+\n{1,20}(?:\r[^\n]*)?\Z")


class Lines:
    """A carriage return starts a line again, so of a progress bar only the latest state is kept."""

    def __init__(self) -> None:
        self._pending = b""
        self.has_inner_bars = False
        # The latest state of each, by how many lines down it is.
        self._inner: dict[int, bytes] = {}

    @property
    def inner_bars(self) -> list[bytes]:
        return [bar for _, bar in sorted(self._inner.items()) if bar.strip()] if self.unfinished else []

    @property
    def unfinished(self) -> bytes:
        return _last_state(self._pending.lstrip(b"\n").partition(b"\n")[0])

    @property
    def is_bar(self) -> bool:
        return b"\r" in self._pending

    def feed(self, data: bytes) -> bytes:
        """The lines that `data` completes, each with its newline."""
        text = self._pending + data
        end = len(text)
        if b"\r" in text:
            if _UP in text:
                self.has_inner_bars = True
                text = _INNER_BAR.sub(self._take_inner_bar, text)
            # A newline after a bar may be its end or the way to an inner one. What comes next tells.
            undecided = _MAYBE_INNER_BAR.search(text, max(0, len(text) - 2048))
            end = undecided.start() if undecided else len(text)
        return self._cut(text, text.rfind(b"\n", 0, end) + 1)

    def settle(self) -> bytes:
        """Nothing has come for a moment, so a newline that was held back did end its line."""
        return self._cut(self._pending, self._pending.rfind(b"\n") + 1)

    def flush(self) -> bytes:
        """Everything, with the unfinished line ended."""
        lines = self.settle()
        last, self._pending, self._inner = self.unfinished, b"", {}
        return lines + (last + b"\n" if last.strip() else b"")

    def _take_inner_bar(self, found: re.Match[bytes]) -> bytes:
        self._inner[len(found[1])] = _last_state(found[2])
        return b""

    def _cut(self, text: bytes, end: int) -> bytes:
        lines, rest = text[:end], text[end:]
        if b"\r" in lines:
            lines = b"\n".join(map(_last_state, lines.split(b"\n")))
        if b"\n" not in rest:
            rest = rest[max(0, rest.rstrip(b"\r").rfind(b"\r")) :]
        while len(rest) > MAX_LINE:
            size = next(
                (size for size in range(MAX_LINE, MAX_LINE - 4, -1) if rest[size] >> 6 != 2), MAX_LINE
            )
            lines += b"\n".join(map(_last_state, rest[:size].split(b"\n"))) + b"\n"
            rest = rest[size:]
        self._pending = rest
        return lines


def _last_state(line: bytes) -> bytes:
    return line.rstrip(b"\r").rpartition(b"\r")[2]
