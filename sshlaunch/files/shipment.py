"""The project as one run ships it. It is read once, so that a host that joins late gets the same files."""

from __future__ import annotations

import asyncio
import collections
import json
import math
import os
import threading
import weakref
import zlib
from collections.abc import Collection

from ..agent.tree import Entry, Piece
from ..errors import InputError
from ..inputs.copy import path_in_copy
from ..inputs.request import Request
from ..inputs.spec import ClusterSpec, JobSpec
from ..remote.client import AgentClient
from ..runs.background import in_thread
from ..runs.events import Emit, Notice, Progress
from ..textfile import excerpt, printable, quoted
from ..transport.prompts import Prompter
from ..transport.stream import Unfit
from .ignore import IGNORE_FILE
from .project import Project
from .transfer import Meter, amount, files

_LIMIT_VARIABLE, _LIMIT_MB = "SSHLAUNCH_SYNC_LIMIT", 1000
# What a file counts as at least, so that a data set of tiny files is huge too.
_LEAST_WEIGHT = 10_000


class Shipment:
    """`project` is given where it has been read already."""

    def __init__(
        self,
        request: Request[ClusterSpec],
        run_id: str,
        emit: Emit,
        prompter: Prompter,
        project: Project | None,
    ) -> None:
        self.entries: list[Entry] = []
        # The entries as they travel. Empty until `prepare` has run.
        self.listing = b""
        self.served: weakref.WeakSet[AgentClient] = weakref.WeakSet()
        self.limit = _read_limit()
        self._request = request
        self.run_id = run_id
        self._project = project
        self._emit = emit
        self._prompter = prompter

    async def prepare(self) -> None:
        if self.listing:
            return
        meter, over = Meter(self._emit, "reading the project"), threading.Event()

        def on_step(size: int) -> None:
            if over.is_set():
                raise asyncio.CancelledError
            meter.advance(size)

        try:
            project = self._project = self._project or await in_thread(Project, self._request, on_step)
            # Or the question about a forgotten data set would come only after all of it has been read.
            await self.approve(project.unseen)
            await in_thread(self._seal, project)
        finally:
            over.set()
            self._emit(Progress(""))

    async def approve(self, entries: Collection[Entry]) -> None:
        """Ask if these are huge. Raises InputError unless they may be sent."""
        weight = sum(max(entry.size, _LEAST_WEIGHT) for entry in entries)
        if weight <= self.limit:
            return
        size = amount(sum(entry.size for entry in entries))
        facts = f"--sync would send {size} in {files(len(entries))}. The biggest:\n{biggest(entries)}"
        cure = f"List what the hosts do not need in {IGNORE_FILE}"
        answer = await in_thread(self._prompter.confirm, f"{facts}\n{cure}. Send it all?")
        if answer is None:
            raise InputError(f"{facts}\n{cure}, or allow it with {_LIMIT_VARIABLE}={math.ceil(weight / 1e6)}")
        if not answer:
            raise InputError(f"nothing was sent. {cure}")
        self.limit = math.inf

    def read(self, pieces: list[Piece]) -> bytes:
        """The host checks these against the digests."""
        assert self._project is not None
        with self._project.tree.batch():
            return self._read(self._project, pieces)

    def _read(self, project: Project, pieces: list[Piece]) -> bytes:
        parts = []
        for number, offset, length in pieces:
            path = self.entries[number].path
            try:
                parts.append(project.read(path, offset, length))
            except OSError:
                raise changed_here(path) from None
            if len(parts[-1]) < length:
                raise changed_here(path)
        return b"".join(parts)

    def _seal(self, project: Project) -> None:
        project.read_digests()
        self.entries = project.entries
        self.listing = zlib.compress(json.dumps(self.entries).encode(), 1)
        spec, folder = self._request.spec, self._request.folder
        if isinstance(spec, JobSpec) and not spec.module:
            script = os.path.normpath(path_in_copy(str(spec.training_script), folder))
            is_here = not os.path.isabs(script) and os.path.isfile(os.path.join(folder, script))
            if is_here and not any(entry.path == script for entry in self.entries):
                why = f"it is ignored or outside {folder}. `!PATTERN` in {IGNORE_FILE} brings back what is ignored"
                self._emit(Notice("warning", printable(f"--sync does not ship {script}: {why}")))


def changed_here(path: str) -> Unfit:
    return Unfit(
        f"{excerpt(path)} has changed on this machine since the run began, so the hosts' files would differ"
        f"\nStart the run again. If the file keeps changing, list it in {IGNORE_FILE}"
    )


def biggest(entries: Collection[Entry]) -> str:
    """By top-level name, which is what one would ignore."""
    groups: dict[str, list[Entry]] = collections.defaultdict(list)
    for entry in entries:
        groups["".join(entry.path.partition("/")[:2])].append(entry)
    weights = {name: sum(max(e.size, _LEAST_WEIGHT) for e in group) for name, group in groups.items()}
    lines = []
    for name in sorted(groups, key=lambda name: -weights[name])[:5]:
        group = groups[name]
        what = excerpt(group[0].path) if len(group) == 1 else f"{excerpt(name)} ({files(len(group))})"
        lines.append(f"  {amount(sum(entry.size for entry in group)):>9}  {what}")
    return "\n".join(lines)


def _read_limit() -> float:
    text = os.environ.get(_LIMIT_VARIABLE, "").strip() or str(_LIMIT_MB)
    if not text.isdecimal():
        raise InputError(f"{_LIMIT_VARIABLE} is {quoted(text)}. Expected a number of megabytes, such as 5000")
    return float(text) * 1e6
