"""The frames that an agent and its supervisor exchange. docs/architecture.md lists the messages.

A frame is two big-endian 32-bit lengths, a JSON object with a "type", and a body of raw bytes.
"""

from __future__ import annotations

import struct

from .lean import TYPE_CHECKING, from_json, to_json

if TYPE_CHECKING:
    from typing import Any, Dict

    Message = Dict[str, Any]
else:
    Message = dict

# The agent writes this before its first frame, so that nothing a login or `--setup` prints is taken for one.
READY = b"<sshlaunch-agent-ready>\n"
MAX_FRAME = 64 * 1024 * 1024
# The most raw bytes that a sender puts in one frame. Larger values go as several requests.
CHUNK = 256 * 1024

_LENGTHS = struct.Struct("!II")


class WireError(Exception):
    """The bytes received are not frames."""


def encode(message: Message, body: bytes = b"") -> bytes:
    header = to_json(message)
    return b"".join((_LENGTHS.pack(len(header), len(body)), header, body))


class Decoder:
    """Cuts a byte stream into frames, wherever the reads happen to split it."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[tuple[Message, bytes]]:
        buffer = self._buffer
        buffer += data
        frames = []
        while len(buffer) >= _LENGTHS.size:
            header_size, body_size = _LENGTHS.unpack_from(buffer)
            if header_size + body_size > MAX_FRAME:
                raise WireError(f"expected a frame, got {bytes(buffer[:80])!r}")
            body_start = _LENGTHS.size + header_size
            end = body_start + body_size
            if len(buffer) < end:
                break
            frames.append((_parse(buffer[_LENGTHS.size : body_start]), bytes(buffer[body_start:end])))
            del buffer[:end]
        return frames


def _parse(header: bytearray) -> Message:
    try:
        message = from_json(header)
    except ValueError:
        message = None
    if not isinstance(message, dict) or not isinstance(message.get("type"), str):
        raise WireError(f"expected a message, got {bytes(header[:80])!r}")
    return message


def beat_interval(lost_timeout: float) -> float:
    """How often each side tells the other that it is alive."""
    return min(3.0, lost_timeout / 10)
