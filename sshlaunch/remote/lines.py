"""Joining a connection here to one that an agent holds. agent/lines.py is the other end."""

from __future__ import annotations

import asyncio
import contextlib

from ..agent import lines
from ..agent.wire import CHUNK
from ..errors import SshlaunchError
from .client import AgentClient


async def splice(
    client: AgentClient, number: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    """Until the far end is done, or either breaks."""

    async def outwards() -> None:
        with contextlib.suppress(SshlaunchError, OSError):
            while data := await reader.read(CHUNK):
                await client.call(lines.send, number=number, data=data)
        with contextlib.suppress(SshlaunchError):
            await client.call(lines.send, number=number, data=b"")

    sending = asyncio.ensure_future(outwards())
    try:
        with contextlib.suppress(SshlaunchError, OSError):
            while data := await client.call(lines.receive, number=number):
                writer.write(data)
                await writer.drain()
        with contextlib.suppress(SshlaunchError):
            await client.call(lines.close, number=number)
    finally:
        sending.cancel()
        writer.close()
