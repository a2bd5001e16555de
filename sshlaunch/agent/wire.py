"""Messages as bytes. A frame is two big-endian 32-bit lengths, the message as JSON, and its `data` as it is."""

from __future__ import annotations

import json
import struct
from typing import Any

from . import codec
from .protocol import FromAgent, ToAgent

MAX_FRAME = 64 * 1024 * 1024
# The most raw bytes that a sender puts in one frame. Larger values go as several calls.
CHUNK = 256 * 1024

_LENGTHS = struct.Struct("!II")


class WireError(Exception):
    """The bytes received are not frames."""


def encode(message: ToAgent | FromAgent) -> bytes:
    record: Any = message
    body = getattr(record, "data", None) or b""
    fields = codec.to_json(record._replace(data=b"") if body else record)
    header = json.dumps(fields, separators=(",", ":")).encode("ascii")
    return b"".join((_LENGTHS.pack(len(header), len(body)), header, body))


class Decoder:
    """Cuts a byte stream into messages of the type `expected`, wherever the reads happen to split it.

    Raises WireError for what is no frame, and WrongType for a frame that breaks the protocol.
    """

    def __init__(self, expected: object) -> None:
        self._expected = expected
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        buffer = self._buffer
        buffer += data
        messages = []
        while len(buffer) >= _LENGTHS.size:
            header_size, body_size = _LENGTHS.unpack_from(buffer)
            if header_size + body_size > MAX_FRAME:
                raise WireError(f"expected a frame, got {bytes(buffer[:80])!r}")
            body_start = _LENGTHS.size + header_size
            end = body_start + body_size
            if len(buffer) < end:
                break
            message = codec.from_json(self._expected, _parse(buffer[_LENGTHS.size : body_start]))
            messages.append(message._replace(data=bytes(buffer[body_start:end])) if body_size else message)
            del buffer[:end]
        return messages


def _parse(header: bytearray) -> object:
    try:
        return json.loads(header.decode("ascii"))
    except (ValueError, RecursionError):
        raise WireError(f"expected a message, got {bytes(header[:80])!r}") from None
