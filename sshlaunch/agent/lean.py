"""What the agent takes from the C modules below json, socket, signal, threading and contextlib.

Those bring in re, enum, collections and more, which together cost a host three times as much as starting
Python. So the modules that every launch needs import none of them, nor typing or subprocess, and a test
holds them to that. The modules of `--sync`, `pull`, `check` and `stacks` are free to.
"""

from __future__ import annotations

import _socket
import _thread

__all__ = ["TYPE_CHECKING", "Socket", "from_json", "in_thread", "signal", "suppress", "to_json"]

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from contextlib import suppress
    from typing import Any, Callable
else:
    # The same functions, with plain numbers for signals.
    import _signal as signal

    class suppress:
        def __init__(self, *kinds):
            self._kinds = kinds

        def __enter__(self):
            pass

        def __exit__(self, kind, error, traceback):
            return isinstance(error, self._kinds)


class Socket(_socket.socket):
    def __enter__(self) -> Socket:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def accept(self) -> Socket:
        fd, _ = self._accept()  # type: ignore[attr-defined]
        return Socket(self.family, self.type, self.proto, fd)


def in_thread(function: Callable[..., object], *args: object) -> None:
    """Nothing waits for the thread, not even the end of the process."""
    _thread.start_new_thread(function, args)


class _JsonRules:
    strict = True
    object_hook = object_pairs_hook = array_hook = None
    parse_int = int
    parse_float = parse_constant = float


def _not_json(value: object) -> None:
    raise TypeError(f"a {type(value).__name__} cannot be sent as JSON")


def _codec() -> tuple[Any, Any]:
    """The C functions are private and do change. Where they are not as we know them, `json` it is."""
    with suppress(Exception):
        c = __import__("_json")
        scan = c.make_scanner(_JsonRules)
        encode = c.make_encoder(
            None, _not_json, c.encode_basestring_ascii, None, ":", ",", False, False, True
        )
        sample = '{"b":[1,0.5,"\\u00e9"],"a":null}'
        if "".join(encode(scan(sample, 0)[0], 0)) == sample:
            return scan, encode
    import json

    return json.JSONDecoder().raw_decode, json.JSONEncoder(separators=(",", ":")).iterencode


_scan, _encode = _codec()


def to_json(value: object) -> bytes:
    """One line of ASCII."""
    return "".join(_encode(value, 0)).encode("ascii")


def from_json(data: bytes | bytearray) -> Any:
    """Raises ValueError unless `data` is one value in ASCII."""
    text = data.decode("ascii").strip()
    try:
        value, end = _scan(text, 0)
    # SystemError is what some versions make of a syntax error while `json` has not been imported.
    except (StopIteration, RecursionError, SystemError):
        raise ValueError("not JSON") from None
    if end != len(text):
        raise ValueError("text after the JSON")
    return value
