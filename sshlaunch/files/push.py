"""`push`: copying data or a checkpoint to the hosts. It is `pull` with the two ends swapped."""

from __future__ import annotations

import dataclasses
import os
import secrets
from collections.abc import Iterator

from ..agent import pull as source
from ..agent import push as theirs
from ..agent.tree import Piece
from ..errors import InputError
from ..hosts import fold
from ..remote.client import AgentClient
from ..remote.failures import outcome_of
from ..remote.group import CALL_LIMIT, AgentGroup
from ..runs.events import Level, Outcome, Problem
from ..textfile import printable
from ..transport.stream import Unfit
from .transfer import Meter, amount, batches, files, name_of, on_disk, pipeline, some


async def push(agents: AgentGroup, path: str, destination: str) -> Outcome:
    request, token, meter = agents.request, secrets.token_hex(8), Meter(agents.emit, "pushing")
    try:
        found = await on_disk(source.find, [path])
    except OSError as error:
        raise InputError(printable(f"cannot push {path}: {error}")) from None
    if found is None or found.unreadable:
        why = f"you may not read {some(found.unreadable)}" if found else "there is no such file or folder"
        raise InputError(f"cannot push {printable(path)}: {why}. Check the path")
    name = "" if found.is_glob else name_of(path)
    if name and os.path.isdir(os.path.expanduser(path)):
        # On a host, that folder may be a link or another disk.
        destination, name = os.path.join(destination, name), ""

    async def begin(client: AgentClient) -> bool:
        is_named = client.host.workdir or request.spec.workdir
        working = [request.folder_on(client.host), *([] if is_named else [request.copy])]
        try:
            return await client.call(
                theirs.begin, working=working, destination=destination, name=name, token=token
            )
        except Unfit as error:
            raise Unfit(f"cannot write there: {error}. Name another DEST") from None

    async def send(client: AgentClient) -> theirs.Summary:
        async def write(pieces: list[Piece]) -> None:
            data = await on_disk(source.read, pieces)
            await client.call(theirs.write, pieces=pieces, data=data)
            meter.advance(len(data))

        start = 0
        while page := source.page(start):
            wanted = await client.call(theirs.admit, page=[list(entry) for entry in page], start=start)
            await pipeline(
                batches((number, page[number - start].size) for number in wanted), write, len(leaders)
            )
            changed = await on_disk(source.changed, wanted)
            await client.call(
                theirs.keep, changed={str(number): digest for number, digest in changed.items()}
            )
            start += len(page)
        return await client.call(theirs.end)

    await agents.connect(request.pool.hosts)
    failures = agents.failures(request.pool.hosts)
    leads, more = await agents.each("pushing", agents.alive, begin, CALL_LIMIT)
    leaders = agents.of(host for host in leads if leads[host])
    done, most = await agents.each("pushing", leaders, send)
    agents.tell((host.label, *line) for host, summary in done.items() for line in _describe(summary))
    agents.tell(
        (host.label, "info", "on a disk shared with another host") for host in leads if not leads[host]
    )
    torn = [
        Problem(host.label, f"changed here during the copy: {some(one.torn)}")
        for host, one in done.items()
        if one.torn
    ]
    bad = outcome_of(failures + more + most) or (Outcome("failed", 1) if torn else None)
    if bad is None:
        return Outcome("succeeded", 0, cause=f"pushed {path} to {fold(host.label for host in leads)}")
    return dataclasses.replace(bad, problems=(*bad.problems, *torn), cause="not everything was pushed")


def _describe(summary: theirs.Summary) -> Iterator[tuple[Level, str]]:
    rest = f"; {summary.skipped:,} already there" if summary.skipped else ""
    yield "info", f"sent {files(summary.sent)} ({amount(summary.size)}) into {summary.folder}{rest}"
    if summary.left_out:
        yield "warning", f"left out special files and links that lead outside: {some(summary.left_out)}"
