"""`--sync`: bringing the project's folder on each host up to date. agent/sync.py is the other end."""

from __future__ import annotations

import contextlib
import math
import os
import secrets
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from ..agent.tree import OURS, Entry
from ..agent.wire import CHUNK, Message
from ..hosts import Host
from ..plan.request import Request
from ..spec import ClusterSpec
from ..transport.stream import Unfit
from .fleet import Fleet
from .link import Link, Lost
from .shipment import Shipment, changed_here
from .supervisor import Supervisor
from .transfer import Meter, Piece, amount, batches, files, on_disk, pipeline, some, tell

_T = TypeVar("_T")
# Seconds for a step that touches only a few files. Comparing and sending take as long as they take.
_QUICK = 90.0
_shipments: weakref.WeakKeyDictionary[Supervisor, Shipment] = weakref.WeakKeyDictionary()


async def sync(
    supervisor: Supervisor, request: Request[ClusterSpec], links: Sequence[Link]
) -> list[tuple[Host, Exception]]:
    """Returns the hosts that did not get the files. On the others, they stay as they are until the run ends."""
    if supervisor not in _shipments:
        runs_folder = os.path.dirname(supervisor.log_dir or "")
        _shipments[supervisor] = Shipment(request, runs_folder, supervisor.emit, supervisor.prompter)
    shipment = _shipments[supervisor]
    delivery = _Delivery(supervisor.fleet, request, shipment)
    return await delivery.run([link for link in links if link not in shipment.served])


class _Delivery:
    def __init__(self, fleet: Fleet, request: Request[ClusterSpec], shipment: Shipment) -> None:
        self._fleet = fleet
        self._request = request
        self._shipment = shipment
        self._meter = Meter(fleet.emit, "syncing")
        self._failures: list[tuple[Host, Exception]] = []
        # Hosts whose folder is stale, or was, and the numbers of the files that each lacked.
        self._needed: dict[Link, list[int]] = {}
        self._ready: dict[Link, Message] = {}

    async def run(self, links: list[Link]) -> list[tuple[Host, Exception]]:
        roles = await self._visit(links)
        leaders = [link for link in roles if roles[link] == "lead"]
        followers = [link for link in roles if roles[link] == "follow"]
        if leaders:
            await self._shipment.prepare()
            # No host is kept locked while we wait for another, or two launches could deadlock.
            await self._each("comparing files", leaders, self._compare)
            await self._shipment.approve(self._entries(set().union(*self._needed.values())))
            # A host that joins later is not worth a question in the middle of the night.
            self._shipment.limit = math.inf
            self._meter = Meter(self._fleet.emit, "syncing")
            self._meter.total = sum(e.size for each in self._needed.values() for e in self._entries(each))
            await self._each("syncing", list(self._needed), self._update)
        if followers:
            await self._shipment.prepare()
            await self._each("syncing", followers, self._follow)
        await self._fleet.each("syncing", leaders, lambda link: link.request("sync.leave"), _QUICK)
        failed = {host for host, _ in self._failures}
        served = {link: role for link, role in roles.items() if link.host not in failed}
        self._shipment.served.update(served)
        lines = ((link.label, *line) for link, role in served.items() for line in self._describe(link, role))
        tell(self._fleet.emit, lines)
        return self._failures

    def _entries(self, numbers: Iterable[int]) -> list[Entry]:
        return [self._shipment.entries[number] for number in numbers]

    async def _each(
        self,
        doing: str,
        links: list[Link],
        action: Callable[[Link], Awaitable[_T]],
        limit: float | None = None,
    ) -> dict[Link, _T]:
        async def attempt(link: Link) -> _T:
            try:
                return await action(link)
            except Unfit as error:
                # The agent may live on, as in `exec`, and must not keep other launches waiting.
                with contextlib.suppress(Unfit, Lost):
                    await link.request("sync.release")
                raise Unfit(f"cannot sync to {self._request.folder_on(link.host)}: {error}") from None

        results, failures = await self._fleet.each(doing, links, attempt, limit)
        self._failures += failures
        return {link: results[link.host] for link in links if link.host in results}

    async def _visit(self, links: list[Link]) -> dict[Link, str]:
        request, token = self._request, secrets.token_hex(8)
        if request.source.route == "local" and all(
            request.folder_on(link.host) == request.folder for link in links
        ):
            return dict.fromkeys(links, "source")
        mode = (await on_disk(os.stat, request.folder)).st_mode & 0o777

        async def visit(link: Link) -> Any:
            folder = request.folder_on(link.host)
            try:
                return await link.request("sync.visit", folder=folder, mode=mode, token=token)
            except Unfit as error:
                raise Unfit(f"{error}. Name another folder with --workdir") from None

        named = request.spec.workdir or any(link.host.workdir for link in links)
        async with _marked(Path(request.folder, f"{OURS}-{token}")) if named else contextlib.nullcontext():
            return await self._each("syncing", links, visit, _QUICK)

    async def _compare(self, link: Link) -> None:
        listing = self._shipment.listing
        await pipeline(
            range(0, len(listing), CHUNK),
            lambda offset: link.request("sync.listing", listing[offset : offset + CHUNK], offset=offset),
            len(self._request.pool),
        )
        await self._begin(link, keep_locked=False)

    async def _follow(self, link: Link) -> None:
        # Where the first host of a disk has failed, the next one takes over.
        if not await link.request("sync.follow"):
            await self._compare(link)
            if link in self._needed:
                await self._update(link)

    async def _begin(self, link: Link, *, keep_locked: bool) -> None:
        reply = await link.request("sync.begin", keep_locked=keep_locked)
        if reply["state"] == "busy":
            changes = some(reply["changes"], reply["count"])
            raise Unfit(
                f"a run that is still alive uses it, and this one would change {changes}"
                "\nWait for that run or stop it, or give this one a folder of its own with --workdir"
            )
        if reply["state"] == "ready":
            self._needed.pop(link, None)
            self._ready[link] = reply
        else:
            self._needed[link] = reply["needed"]

    async def _update(self, link: Link) -> None:
        async def send(pieces: list[Piece]) -> None:
            data = await on_disk(self._shipment.read, pieces)
            await link.request("sync.put", data, pieces=pieces)
            self._meter.advance(len(data))

        # Another launch may have done the work by now.
        await self._begin(link, keep_locked=True)
        if link in self._needed:
            sizes = ((number, self._shipment.entries[number].size) for number in self._needed[link])
            await pipeline(batches(sizes), send, len(self._needed))
            reply = await link.request("sync.commit")
            if reply["state"] == "differs":
                raise changed_here(reply["path"])
            self._ready[link] = reply

    def _describe(self, link: Link, role: str) -> Iterator[tuple[str, str]]:
        folder, reply = self._request.folder_on(link.host), self._ready.get(link)
        if role == "source":
            yield "info", f"nothing to sync: {folder} is this very folder"
        elif reply is None:
            yield "info", f"{folder} is on a disk shared with another host"
        else:
            sent = self._entries(self._needed.get(link, ()))
            done = [f"sent {files(len(sent))} ({amount(sum(e.size for e in sent))})"] if sent else []
            done += [f"removed {files(reply['removed'])}"] if reply["removed"] else []
            state = "is synced" if link in self._needed else "is up to date"
            yield "info", f"{folder} {state}{': ' * bool(done)}{', '.join(done)}"
            if reply["kept"]:
                why = "left as they are, because --sync did not put them there or they were changed there"
                yield "warning", f"{why}: {some(reply['kept'])}. Delete them there to get yours"
            if not reply["locked"]:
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
