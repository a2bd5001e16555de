"""`--sync` and `--snapshot`: bringing the project's folder on each host up to date. agent/sync.py is the other end."""

from __future__ import annotations

import contextlib
import math
import os
import secrets
import shlex
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from ..agent import snapshots
from ..agent import sync as theirs
from ..agent.tree import OURS, Entry, Piece, Tree
from ..agent.wire import CHUNK
from ..inputs.spec import CommandSpec
from ..remote.client import AgentClient
from ..remote.failures import Failure
from ..remote.group import CALL_LIMIT, AgentGroup
from ..runs.events import Level, Notice, SnapshotUsed
from ..textfile import printable
from ..transport.stream import Lost, Unfit
from .shipment import Shipment, changed_here
from .transfer import Meter, amount, batches, files, on_disk, pipeline, some

_T = TypeVar("_T")


async def sync_project(
    agents: AgentGroup, shipment: Shipment, clients: Sequence[AgentClient]
) -> list[Failure]:
    """Returns the hosts that did not get the files. On the others, they stay as they are while their agents live."""
    request = agents.request
    clients = [client for client in clients if client not in shipment.served]
    if request.snapshots:
        return await _use_snapshots(agents, clients)
    failures: list[Failure] = []
    if not (request.spec.snapshot or agents.snapshots):
        delivery = _Delivery(agents, shipment)
        failures = await delivery.run(clients)
        if not delivery.in_use:
            return failures
        text = f"a run that is still alive uses the copy, and this one would change {delivery.in_use}"
        text = printable(f"{text}. It gets a snapshot instead")
        if isinstance(request.spec, CommandSpec):
            copy = request.folder_on(clients[0].host)
            cure = f"To add or remove files in the copy itself, use --no-sync --workdir {shlex.quote(copy)}"
            agents.emit(Notice("warning", f"{text}. {printable(cure)}"))
        else:
            agents.emit(Notice("info", text))
        clients = [one for one in clients if one not in shipment.served and one.host not in dict(failures)]

    async def place(client: AgentClient) -> None:
        is_named = client.host.workdir or request.spec.workdir
        usual = [request.folder_on(client.host), *([] if is_named else [request.copy])]
        try:
            agents.snapshots[client.label] = await client.call(
                snapshots.place, usual=usual, run_id=shipment.run_id
            )
        except Unfit as error:
            raise Unfit(f"cannot make a snapshot: {error}. Name another folder with --workdir") from None
        agents.emit(SnapshotUsed(client.label, agents.snapshots[client.label]))

    placed, more = await agents.each("syncing", clients, place, CALL_LIMIT)
    return failures + more + await _Delivery(agents, shipment).run(agents.of(placed))


async def warn_of_old_copy(agents: AgentGroup, client: AgentClient) -> None:
    """For a run that ships nothing, and that the user has sent into a copy."""
    folder, here = agents.folder_on(client.host), Tree(agents.request.folder)
    if not (client.host.workdir or agents.request.spec.workdir):
        return

    def is_edited(entry: Entry) -> bool:
        with contextlib.suppress(OSError):
            found = here.look(entry.path)
            if found is not None and found.kind == entry.kind:
                is_small = found.size < 1 << 20
                return found.size != entry.size or (
                    is_small and here.digest(entry.path, found.size) != entry.content
                )
        return False

    found, _ = await agents.each(
        "checking", [client], lambda one: one.call(theirs.shipped, folder=folder), CALL_LIMIT
    )
    if edited := await on_disk(lambda: [one.path for one in found.get(client.host, ()) if is_edited(one)]):
        text = f"{folder} was made by --sync, and lacks your edits to {some(edited)}. Add --sync to ship them"
        agents.tell([(client.label, "warning", text)], once=True)


async def _use_snapshots(agents: AgentGroup, clients: Sequence[AgentClient]) -> list[Failure]:
    async def use(client: AgentClient) -> None:
        # A host that is new to the run may share a disk with the others.
        folder = agents.snapshots.setdefault(client.label, next(iter(agents.request.snapshots.values())))
        await client.call(snapshots.use, folder=folder)
        agents.emit(SnapshotUsed(client.label, folder))

    return (await agents.each("checking", clients, use, CALL_LIMIT))[1]


class _Delivery:
    def __init__(self, agents: AgentGroup, shipment: Shipment) -> None:
        # What this run would change, if another that is alive uses the folder. Then only a source counts as served.
        self.in_use = ""
        self._agents = agents
        self._request = agents.request
        self._shipment = shipment
        self._meter = Meter(agents.emit, "syncing")
        self._failures: list[Failure] = []
        self._roles: dict[AgentClient, theirs.Role] = {}
        # Hosts whose folder is stale, or was, and the numbers of the files that each lacked.
        self._needed: dict[AgentClient, list[int]] = {}
        self._ready: dict[AgentClient, theirs.Ready] = {}

    async def run(self, clients: list[AgentClient]) -> list[Failure]:
        roles = self._roles = await self._visit(clients)
        leaders = [client for client in roles if roles[client] == "lead"]
        followers = [client for client in roles if roles[client] == "follow"]
        if leaders:
            await self._shipment.prepare()
            # No host is kept locked while we wait for another, or two launches could deadlock.
            await self._each("comparing files", leaders, self._compare)
        if leaders and not self.in_use:
            await self._shipment.approve(self._entries(set().union(*self._needed.values())))
            # A host that joins later is not worth a question in the middle of the night.
            self._shipment.limit = math.inf
            self._meter = Meter(self._agents.emit, "syncing")
            self._meter.total = sum(e.size for each in self._needed.values() for e in self._entries(each))
            await self._each("syncing", list(self._needed), self._update)
        if followers and not self.in_use:
            await self._shipment.prepare()
            await self._each("syncing", followers, self._follow)
        await self._agents.each("syncing", leaders, lambda client: client.call(theirs.leave), CALL_LIMIT)
        failed = {host for host, _ in self._failures}
        served = {client: role for client, role in roles.items() if client.host not in failed}
        if self.in_use:
            await self._each("syncing", leaders + followers, lambda client: client.call(theirs.unlock))
            served = {client: role for client, role in served.items() if role == "source"}
        self._shipment.served.update(served)
        lines = (
            (client.label, *line) for client, role in served.items() for line in self._describe(client, role)
        )
        self._agents.tell(lines)
        return self._failures

    def _entries(self, numbers: Iterable[int]) -> list[Entry]:
        return [self._shipment.entries[number] for number in numbers]

    async def _each(
        self,
        doing: str,
        clients: list[AgentClient],
        action: Callable[[AgentClient], Awaitable[_T]],
        limit: float | None = None,
    ) -> dict[AgentClient, _T]:
        async def attempt(client: AgentClient) -> _T:
            try:
                return await action(client)
            except Unfit as error:
                # The agent may live on, as in `exec`, and must not keep other launches waiting.
                with contextlib.suppress(Unfit, Lost):
                    if client in self._roles:
                        await client.call(theirs.unlock)
                raise Unfit(f"cannot sync to {self._agents.folder_on(client.host)}: {error}") from None

        results, failures = await self._agents.each(doing, clients, attempt, limit)
        self._failures += failures
        return {client: results[client.host] for client in clients if client.host in results}

    async def _visit(self, clients: list[AgentClient]) -> dict[AgentClient, theirs.Role]:
        request, token = self._request, secrets.token_hex(8)
        if request.selection.route == "local" and all(
            self._agents.folder_on(client.host) == request.folder for client in clients
        ):
            return dict.fromkeys(clients, "source")
        mode = (await on_disk(os.stat, request.folder)).st_mode & 0o777

        async def visit(client: AgentClient) -> theirs.Role:
            folder = self._agents.folder_on(client.host)
            try:
                return await client.call(theirs.visit, folder=folder, mode=mode, token=token)
            except Unfit as error:
                raise Unfit(f"{error}. Name another folder with --workdir") from None

        named = request.spec.workdir or any(client.host.workdir for client in clients)
        named = named and not self._agents.snapshots
        async with _marked(Path(request.folder, f"{OURS}-{token}")) if named else contextlib.nullcontext():
            return await self._each("syncing", clients, visit, CALL_LIMIT)

    async def _compare(self, client: AgentClient) -> None:
        listing = self._shipment.listing
        await pipeline(
            range(0, len(listing), CHUNK),
            lambda offset: client.call(theirs.listing, offset=offset, data=listing[offset : offset + CHUNK]),
            len(self._request.pool),
        )
        await self._begin(client, keep_locked=False)

    async def _follow(self, client: AgentClient) -> None:
        # Where the first host of a disk has failed, the next one takes over.
        if not await client.call(theirs.follow):
            await self._compare(client)
            if client in self._needed:
                await self._update(client)

    async def _begin(self, client: AgentClient, *, keep_locked: bool) -> None:
        reply = await client.call(theirs.begin, keep_locked=keep_locked)
        if isinstance(reply, theirs.Busy):
            self.in_use = some(reply.changes, reply.total)
            self._needed.pop(client, None)
        elif isinstance(reply, theirs.Ready):
            self._needed.pop(client, None)
            self._ready[client] = reply
        else:
            self._needed[client] = reply.needed

    async def _update(self, client: AgentClient) -> None:
        async def send(pieces: list[Piece]) -> None:
            data = await on_disk(self._shipment.read, pieces)
            await client.call(theirs.put, pieces=pieces, data=data)
            self._meter.advance(len(data))

        # Another launch may have done the work by now.
        await self._begin(client, keep_locked=True)
        if client in self._needed:
            sizes = ((number, self._shipment.entries[number].size) for number in self._needed[client])
            await pipeline(batches(sizes), send, len(self._needed))
            reply = await client.call(theirs.commit)
            if isinstance(reply, theirs.Differs):
                raise changed_here(reply.path)
            self._ready[client] = reply

    def _describe(self, client: AgentClient, role: str) -> Iterator[tuple[Level, str]]:
        folder, reply = self._agents.folder_on(client.host), self._ready.get(client)
        if role == "source":
            yield "info", f"nothing to sync: {folder} is this very folder"
        elif reply is None:
            yield "info", f"{folder} is on a disk shared with another host"
        else:
            sent = self._entries(self._needed.get(client, ()))
            done = [f"sent {files(len(sent))} ({amount(sum(e.size for e in sent))})"] if sent else []
            done += [f"removed {files(reply.removed)}"] if reply.removed else []
            state = (
                "is this run's snapshot"
                if client.label in self._agents.snapshots
                else "is synced"
                if client in self._needed
                else "is up to date"
            )
            yield "info", f"{folder} {state}{': ' * bool(done)}{', '.join(done)}"
            if reply.kept:
                why = "left as they are, because --sync did not put them there or they were changed there"
                yield "warning", f"{why}: {some(reply.kept)}. Delete them there to get yours"
            if not reply.locked:
                yield "warning", f"the disk of {folder} has no locks: do not sync there while a run is alive"


@contextlib.asynccontextmanager
async def _marked(mark: Path) -> AsyncIterator[None]:
    """A host that finds the mark is looking at our own folder, under whatever path it has mounted that."""
    try:
        with contextlib.suppress(OSError):
            await on_disk(mark.touch)
        yield
    finally:
        with contextlib.suppress(OSError):
            await on_disk(mark.unlink)
