"""`pull`: copying results back from the hosts. agent/pull.py is the other end, and is not trusted."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import dataclasses
import os
from collections.abc import Awaitable, Iterator, Mapping
from pathlib import Path

from ..agent import pull as theirs
from ..agent.receiver import Receiver
from ..agent.tree import FILE, FOLDER, Entry, Piece
from ..errors import InputError
from ..hosts import Host, fold
from ..inputs.copy import path_in_copy
from ..inputs.request import Request
from ..inputs.spec import ClusterSpec
from ..remote.client import AgentClient
from ..remote.failures import outcome_of
from ..remote.group import AgentGroup
from ..runs.events import Level, Notice, Outcome, Problem
from ..textfile import printable
from ..transport.stream import Unfit
from .ignore import IGNORE_FILE
from .transfer import Meter, amount, batches, files, name_of, on_disk, pipeline, some


class _Missing(Unfit):
    """The host has no such path."""


async def pull(agents: AgentGroup, path: str, destination: str, *, merge: bool) -> Outcome:
    request = agents.request
    destination = os.path.expanduser(destination)
    await on_disk(_check_destination, destination)
    await agents.connect(request.pool.hosts)
    failures, meter = agents.failures(request.pool.hosts), Meter(agents.emit, "pulling")
    pulls = {client.host: _Pull(request, client, path, meter) for client in agents.alive}
    found, more = await agents.each("pulling", agents.alive, lambda client: pulls[client.host].find())
    if merge and (conflicts := await _share_out(agents, {host: pulls[host] for host in found})):
        cause = "nothing was pulled, as hosts have different files under one name. Pull without --merge"
        return Outcome("failed", 1, problems=conflicts, cause=cause)

    def run(client: AgentClient) -> Awaitable[None]:
        place = os.path.split(os.path.realpath(destination)) if merge else (destination, client.label)
        return pulls[client.host].run(*place)

    done, most = await agents.each("pulling", agents.of(found), run)
    more += most
    agents.tell((host.label, *line) for host in pulls for line in pulls[host].remarks())
    missing = [Problem(host.label, str(error)) for host, error in more if isinstance(error, _Missing)]
    bad = outcome_of(failure for failure in failures + more if not isinstance(failure[1], _Missing))
    gaps = [Problem(host.label, text) for host in done for text in pulls[host].gaps()]
    if bad is None and not done:
        return Outcome("failed", 1, problems=tuple(missing), cause=f"no host has {path}")
    if missing:
        # No failure: as a rule, only the first rank saves.
        agents.tell((problem.host, "warning", f"there is no {path}") for problem in missing)
    summary = _summary({host: pulls[host].target for host in done}, destination, merge)
    if bad is None and not gaps:
        return Outcome("succeeded", 0, cause=summary)
    if done:
        agents.emit(Notice("info", printable(summary)))
    outcome = bad or Outcome("failed", 1)
    return dataclasses.replace(
        outcome, problems=(*outcome.problems, *gaps), cause="not everything was pulled"
    )


class _Pull:
    """The copy from one host."""

    def __init__(self, request: Request[ClusterSpec], client: AgentClient, path: str, meter: Meter) -> None:
        self._request = request
        self._client = client
        self._path = path
        self._meter = meter
        self._root = ""
        self._others: list[str] = []
        self._fell_back = False
        self._unreadable: list[str] = []
        self._name = name_of(path)
        self._is_from_copy = False
        # The numbers of the entries that another host supplies.
        self.spared: set[int] = set()
        self.target = Receiver("", "", "")

    async def listing(self) -> list[Entry]:
        entries: list[Entry] = []
        while page := await self._client.call(theirs.page, start=len(entries)):
            entries += page
        return entries

    async def run(self, parent: str, folder: str) -> None:
        self.target = Receiver(parent, folder, self._name)
        try:
            try:
                await on_disk(self._open)
                await self._copy_pages()
            finally:
                await on_disk(self.target.close)
        except OSError as error:
            place = printable(f"{error.filename or self.target.folder}: {error.strerror}")
            raise Unfit(f"cannot write {place}. Clear the way, or name another DEST") from None
        except (ValueError, OverflowError) as error:
            raise Unfit(f"its reply was refused: {printable(str(error))}") from None

    def remarks(self) -> Iterator[tuple[Level, str]]:
        if self._root:
            yield "info" if self._fell_back else "verbose", f"found {self._root}"
        for other in self._others:
            yield "warning", f"took {self._root}, but there is also {other}. For that, add --sync"
        if self.target.left_out:
            yield (
                "warning",
                f"left out special files and links that lead outside: {some(self.target.left_out)}",
            )
        if self.target.growing:
            yield "warning", f"still being written, and copied only so far: {some(self.target.growing)}"

    def gaps(self) -> list[str]:
        texts = [f"no permission there to read {some(self._unreadable)}"] if self._unreadable else []
        if self.target.torn:
            texts.append(f"changed or deleted there during the copy: {some(self.target.torn)}. Pull again")
        return texts

    def _open(self) -> None:
        """--sync is kept from shipping the results back to every host."""
        folder = Path(self.target.folder)
        is_in_project = folder.resolve().is_relative_to(os.path.realpath(self._request.folder))
        if self.target.open() and self._is_from_copy and is_in_project:
            with contextlib.suppress(FileExistsError), (folder / IGNORE_FILE).open("x") as file:
                file.write("# Made by `sshlaunch pull`, so that --sync does not ship these files back.\n*\n")

    async def find(self) -> None:
        request, host = self._request, self._client.host
        folders = [request.folder_on(host)]
        if not (host.workdir or request.spec.workdir or request.spec.sync):
            # Nobody remembers to repeat --sync.
            folders.append(request.copy)
        places = [os.path.join(folders[0], self._path) if not self._path.startswith("~") else self._path]
        inner = await on_disk(path_in_copy, self._path, request.folder)
        if not inner.startswith(("/", "~")) and (request.spec.sync or len(folders) > 1):
            places.insert(0 if request.spec.sync else 1, os.path.join(folders[-1], inner))
        found = await self._client.call(theirs.find, places=places)
        if found is None:
            shown = " or ".join(dict.fromkeys(map(os.path.normpath, places)))
            raise _Missing(f"there is no {shown}. Check the path, or name the job's --workdir")
        self._root, self._unreadable = found.root, found.unreadable
        self._others = [] if request.spec.sync else found.others
        self._fell_back = not request.spec.sync and bool(found.choice)
        self._meter.total += found.size
        self._is_from_copy = request.spec.ships or self._fell_back
        self._name = "" if found.is_glob else self._name

    async def _copy_pages(self) -> None:
        """The host packs the next page while we deal with this one."""
        start, page = 0, await self._client.call(theirs.page, start=0)
        while page:
            following = asyncio.ensure_future(self._client.call(theirs.page, start=start + len(page)))
            try:
                await self._fetch(await on_disk(self.target.admit, page, start, self.spared))
                self._meter.advance(self.target.take_skipped_size(), moved=False)
                start, page = start + len(page), await following
            finally:
                following.cancel()
                await asyncio.gather(following, return_exceptions=True)

    async def _fetch(self, wanted: dict[int, Entry]) -> None:
        async def fetch(pieces: list[Piece]) -> None:
            data = await self._client.call(theirs.read, pieces=pieces)
            await on_disk(self.target.write, pieces, data)
            self._meter.advance(len(data))

        if wanted:
            sizes = ((number, entry.size) for number, entry in wanted.items())
            await pipeline(batches(sizes), fetch, len(self._request.pool))
            changed = await self._client.call(theirs.changed, numbers=list(wanted))
            await on_disk(self.target.keep, wanted, changed)


async def _share_out(agents: AgentGroup, pulls: Mapping[Host, _Pull]) -> tuple[Problem, ...]:
    """Have each path come from the first host that has it. Returns those on which hosts disagree."""
    listings = await agents.all(
        "comparing files", agents.of(pulls), lambda client: pulls[client.host].listing()
    )
    owners: dict[str, dict[Host, int]] = collections.defaultdict(dict)
    for host, entries in listings.items():
        for number, entry in enumerate(entries):
            owners[entry.path][host] = number

    async def with_digests(client: AgentClient) -> None:
        entries = listings[client.host]
        numbers = [
            number for number, one in enumerate(entries) if one.kind == FILE and len(owners[one.path]) > 1
        ]
        for number, digest in zip(numbers, await client.call(theirs.digests, numbers=numbers), strict=False):
            entries[number] = entries[number]._replace(content=digest)

    await agents.all("comparing files", agents.of(pulls), with_digests)
    conflicts: dict[Host, list[str]] = collections.defaultdict(list)
    for path, numbers in owners.items():
        versions = [listings[host][number] for host, number in numbers.items()]
        for host, number in list(numbers.items())[1:]:
            if versions[0].kind != FOLDER:
                pulls[host].spared.add(number)
        if len({(one.kind, one.size, one.content) for one in versions}) > 1:
            for host in numbers:
                conflicts[host].append(path or "that file")
    return tuple(Problem(host.label, some(paths)) for host, paths in conflicts.items())


def _check_destination(destination: str) -> None:
    path = Path(destination).absolute()
    there = next(place for place in (path, *path.parents) if os.path.lexists(place))
    if not (os.path.isdir(there) and os.access(there, os.W_OK | os.X_OK)):
        raise InputError(
            f"cannot pull into {printable(destination)}: {printable(str(there))} is no folder that you may write to"
        )


def _summary(targets: dict[Host, Receiver], destination: str, merge: bool) -> str:
    count, size = sum(x.count for x in targets.values()), sum(x.size for x in targets.values())
    skipped = sum(target.skipped for target in targets.values())
    labels = [host.label for host in targets]
    folder = os.path.join(destination, "" if merge else labels[0] if len(labels) == 1 else "HOST", "")
    rest = f"; {skipped:,} already there" if skipped else ""
    return f"pulled {files(count)} ({amount(size)}) from {fold(labels)} into {folder}{rest}"
