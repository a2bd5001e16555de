"""One attempt across all nodes: start it, watch it, stop it, and say how it came out."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import signal
import time
from collections.abc import Callable

from ..agent.processes import KILL_WAIT
from ..agent.wire import Message
from ..diagnosis import culprit
from ..hosts import fold, name_ranks
from ..inputs.spec import ClusterSpec
from ..plan.plan import Node, Plan
from ..remote.client import AgentClient, Lost
from ..remote.group import AgentGroup
from ..runs.events import (
    AttemptEnded,
    AttemptStarted,
    Notice,
    Outcome,
    Output,
    Problem,
    RankExited,
    RankStarted,
    Reason,
    Stack,
    StateChanged,
)
from ..transport.bootstrap import last_lines

# While only victims have died, the culprit gets this long to finish dying and so leave its evidence.
_SETTLE = 5.0
# After SIGKILL: the agent's own wait for it to work, and time for its answer.
_LAST_WORD = KILL_WAIT + 2


class Attempt:
    """With `independent`, ranks have nothing to do with each other, and one's failure stops no other."""

    def __init__(
        self,
        agents: AgentGroup,
        plan: Plan,
        spec: ClusterSpec,
        *,
        hang_timeout: float | None = None,
        independent: bool = False,
    ) -> None:
        self._agents = agents
        self._emit = agents.emit
        self._plan = plan
        self._spec = spec
        self._hang_timeout = hang_timeout
        self._independent = independent
        self._nodes = {agents.clients[node.host]: node for node in plan.nodes}
        # The hosts that have not yet said that they are clean.
        self._busy = set(self._nodes)
        self._awaited = set(plan.hosts)
        self._running: set[int] = set()
        self._exits: list[RankExited] = []
        self._problems: list[Problem] = []
        self._unclean: list[Problem] = []
        self._leftovers: dict[str, list[str]] = {}
        self._stacks: dict[int, Stack] = {}
        self._verdict: Outcome | None = None
        self._dismissed = self._released = self._killed = False
        self._last_output = time.monotonic()
        self._timers: list[asyncio.TimerHandle | asyncio.Task[None]] = []
        self._over = asyncio.Event()
        # For a restart: hosts that could not confirm their clean-up, whose agents were told to end, and that
        # have processes left, by the states of those.
        self.unconfirmed: set[AgentClient] = set()
        self.leaving: set[AgentClient] = set()
        self.survivors: dict[AgentClient, set[str]] = {}

    async def run(self) -> Outcome:
        self._emit(StateChanged("start"))
        self._emit(AttemptStarted(self._plan))
        self._agents.listener = self._on_message
        for client, node in self._nodes.items():
            client.send(self._start_order(node))
        for client in [client for client in self._nodes if not client.alive]:
            self._on_lost(client)
        if self._hang_timeout is not None:
            self._timers.append(asyncio.create_task(self._watch_for_hang(self._hang_timeout)))
        try:
            await self._over.wait()
        finally:
            self._agents.listener = None
            for timer in self._timers:
                timer.cancel()
        if self._leftovers and self._verdict is None:
            names = sorted({name for names in self._leftovers.values() for name in names})
            hosts = fold(client.label for client in self._nodes if client.label in self._leftovers)
            text = f"ended what the job left running on {hosts}: {', '.join(names[:8])}"
            self._emit(Notice("info", text))
        outcome = self._outcome()
        self._emit(AttemptEnded(outcome))
        return outcome

    def interrupt(self, number: signal.Signals) -> None:
        """The user's stop. Ctrl-C during a stop, whatever began that, skips the grace."""
        if self._verdict is None and not self._released:
            # Ranks that had failed already are the better reason.
            failed = not self._independent and any(ended.returncode for ended in self._exits)
            self._stop("failed" if failed else "stopped", 128 + number, number.name, number)
        elif number == signal.SIGTERM and self._verdict is not None and self._was_terminated():
            self._verdict = Outcome("stopped", 128 + number, cause=number.name)
            self._problems.clear()
        elif number == signal.SIGINT:
            self._kill()

    def relay(self, number: signal.Signals) -> None:
        self._order("signal", name=number.name)

    async def stacks(self, *, force: bool) -> dict[int, Stack]:
        """Where each running rank is. A rank that does not say has an empty stack."""
        clients = [client for client in self._nodes if client.alive]
        answers, _ = await self._agents.each(
            "collecting stacks", clients, lambda client: client.request("stacks", force=force), 6
        )
        found = {rank: frames for answer in answers.values() for rank, frames in answer}
        return {rank: tuple(map(tuple, found.get(rank, ()))) for rank in sorted(self._running)}

    def _was_terminated(self) -> bool:
        """A scheduler sends SIGTERM to every process of a job, and the hosts' may get here before ours."""
        first = next((ended for ended in self._exits if ended.returncode), None)
        if self._verdict is not None and self._verdict.reason == "lost":
            return bool(self.leaving)
        return first is not None and not first.signalled and first.returncode == -signal.SIGTERM

    def _start_order(self, node: Node) -> Message:
        return {
            "type": "start",
            "attempt": self._plan.attempt,
            "folder": node.folder,
            "env": node.env,
            "files": node.files,
            "launcher": node.launcher,
            "ranks": [dataclasses.asdict(rank) for rank in node.ranks],
            "grace": self._spec.grace,
            "hook": self._plan.hook,
        }

    def _order(self, kind: str, **fields: object) -> None:
        for client in self._busy:
            client.send({"type": kind, "attempt": self._plan.attempt, **fields})

    def _later(self, seconds: float, callback: Callable[[], None]) -> None:
        self._timers.append(asyncio.get_running_loop().call_later(seconds, callback))

    def _on_message(self, client: AgentClient, message: Message, body: bytes) -> bool:
        kind, attempt = message.pop("type"), message.pop("attempt", self._plan.attempt)
        if client not in self._busy or attempt != self._plan.attempt:
            return False
        if kind == "output":
            self._last_output = time.monotonic()
            taken = functools.partial(client.acknowledge, len(body))
            self._emit(Output(attempt, message["rank"], client.label, message["stream"], body, taken))
        elif kind == "started":
            self._on_start(RankStarted(attempt, host=client.label, **message))
        elif kind == "exited":
            self._on_exit(RankExited(attempt, host=client.label, **message))
        elif kind == "launcher_exited" and self._dismissed and not message["returncode"]:
            self._release()
        elif kind in ("launcher_exited", "leaving") and not (self._unfinished(client) or self._dismissed):
            # Its part of the job is done, so it may go.
            self.leaving |= {client} if kind == "leaving" else set()
            client.send({"type": "release", "attempt": attempt})
        elif kind == "launcher_exited":
            self._on_launcher_exit(client, message["returncode"], message["output"])
        elif kind == "leaving":
            self.leaving.add(client)
            self._host_failed(client, "lost", "its agent was told to end")
        elif kind == "lost":
            self._on_lost(client)
        elif kind == "done":
            self._on_done(client, message)
        return True

    def _unfinished(self, client: AgentClient) -> set[int]:
        return {rank.rank for rank in self._nodes[client].ranks} & (self._running | self._awaited)

    def _on_start(self, started: RankStarted) -> None:
        self._last_output = time.monotonic()
        self._awaited.discard(started.rank)
        self._running.add(started.rank)
        self._emit(started)
        if not self._awaited and self._verdict is None:
            self._emit(StateChanged("watch"))

    def _on_exit(self, ended: RankExited) -> None:
        self._running.discard(ended.rank)
        self._exits.append(ended)
        self._emit(ended)
        if ended.returncode != 0 and self._verdict is None and not self._independent:
            if culprit.is_cause(ended):
                self._stop("failed", 1, f"rank {ended.rank} on {ended.host} failed")
            else:
                self._later(_SETTLE, functools.partial(self._stop, "failed", 1, "ranks lost a peer"))
        self._release_if_idle()

    def _on_launcher_exit(self, client: AgentClient, returncode: int, output: str) -> None:
        how = f"exit code {returncode}" if returncode >= 0 else signal.Signals(-returncode).name
        errors = [line for line in output.splitlines() if line[:1].isalpha()]
        said = last_lines("\n".join(errors), 2) if returncode >= 0 else ""
        reason: Reason = "unfit" if self._unfinished(client) & self._awaited and returncode >= 0 else "lost"
        self._host_failed(client, reason, f"torchrun ended with {how}\n{said}".strip())

    def _on_lost(self, client: AgentClient) -> None:
        unfinished = self._unfinished(client)
        self._running -= unfinished
        self._awaited -= unfinished
        self._busy.discard(client)
        self.unconfirmed.add(client)
        wait = self._spec.lost_timeout + self._spec.grace
        text = f"it could not confirm its clean-up. Its agent, if alive, does that within {wait:g} s of losing contact"
        self._unclean.append(Problem(client.label, text))
        if unfinished:
            self._host_failed(client, "lost", str(client.failure))
        self._release_if_idle()
        if not self._busy:
            self._over.set()

    def _on_done(self, client: AgentClient, message: Message) -> None:
        if message["leftovers"]:
            self._leftovers[client.label] = message["leftovers"]
        for left in message["survivors"]:
            self.survivors.setdefault(client, set()).add(left["state"])
            stuck = "it is stuck in the kernel" if left["state"] == "D" else "it may belong to another user"
            self._unclean.append(
                Problem(client.label, f"pid {left['pid']} ({left['name']}) survived SIGKILL: {stuck}")
            )
        self._busy.discard(client)
        if not self._busy:
            self._over.set()

    def _host_failed(self, client: AgentClient, reason: Reason, text: str) -> None:
        if self._verdict is None or self._verdict.reason == "lost":
            self._problems.append(Problem(client.label, text))
        if not self._independent:
            self._stop(reason, 255, f"{client.label} {'was lost' if reason == 'lost' else 'could not start'}")

    def _stop(self, reason: Reason, returncode: int, cause: str, number: int = signal.SIGTERM) -> None:
        """The first call gives the verdict."""
        if self._verdict is not None:
            return
        self._verdict = Outcome(reason, returncode, cause=cause)
        self._emit(StateChanged("stop"))
        grace = self._spec.grace
        self._order("stop", name=signal.Signals(number).name)
        patience = f"{grace:g} s to exit (Ctrl-C kills at once)"
        if reason == "stopped":
            self._emit(Notice("info", f"{cause}: stopping; ranks have {patience}"))
        else:
            verdict, notice = (
                self._verdict,
                Notice("info", f"{cause}: stopping the rest; they have {patience}"),
            )
            self._later(1, lambda: self._emit(notice) if self._verdict is verdict else None)
        self._later(grace, functools.partial(self._kill, f" after the grace of {grace:g} s"))
        self._release_if_idle()

    def _release_if_idle(self) -> None:
        """Only now may hosts end torchrun, whose store the last ranks of other hosts may have needed."""
        if self._running or (self._awaited and self._verdict is None):
            return
        succeeded = self._verdict is None and not any(ended.returncode for ended in self._exits)
        if succeeded and self._plan.partial and self._plan.nodes[0].launcher:
            # Of the nodes that others supervise, only torchrun knows when they are done.
            self._dismissed = True
            self._order("dismiss")
            waiting = Notice("info", "this node's ranks are done; torchrun waits for the other nodes")
            self._later(_SETTLE, lambda: self._emit(waiting))
        elif succeeded or self._verdict is not None or self._independent:
            self._release()
        else:
            self._stop("failed", 1, "ranks lost a peer")

    def _release(self) -> None:
        if not self._released:
            self._released = True
            self._order("release")
            if self._verdict is None:
                self._later(self._spec.grace + KILL_WAIT, self._kill)

    def _kill(self, when: str = "") -> None:
        if not self._killed:
            self._killed = True
            heard = [
                client.label
                for client in self._nodes
                if client in self._busy and not self._agents.is_silent(client)
            ]
            if self._running or (heard and self._spec.grace):
                whom = name_ranks(self._running) if self._running else f"what the ranks left on {fold(heard)}"
                self._emit(Notice("warning", f"sending SIGKILL to {whom}{when}"))
            self._order("kill")
            self._later(_LAST_WORD, lambda: self._give_up(self._busy))
        self._give_up({client for client in self._busy if self._agents.is_silent(client)})

    def _give_up(self, clients: set[AgentClient]) -> None:
        for client in list(clients):
            client.fail(Lost("it did not answer the order to kill"))

    async def _watch_for_hang(self, timeout: float) -> None:
        while self._verdict is None and not self._released:
            await asyncio.sleep(min(1, timeout / 10))
            # Ranks that have not started, wait for our console or cannot be heard are not the ones that hang.
            if self._awaited or any(
                client.throttled or self._agents.is_silent(client) for client in self._busy
            ):
                self._last_output = time.monotonic()
            elif time.monotonic() - self._last_output > timeout and not any(
                e.returncode for e in self._exits
            ):
                # An outage that is too young to be announced looks the same, so all hosts must answer first.
                quiet_since = self._last_output
                await self._agents.each("checking", list(self._busy), lambda client: client.request("ping"))
                if self._last_output == quiet_since and self._running and self._verdict is None:
                    self._stacks = await self.stacks(force=True)
                    self._stop("hung", 124, f"no rank has written for {timeout:g} s (--hang-timeout)")

    def _outcome(self) -> Outcome:
        verdict = self._verdict
        if verdict is None:
            worst = max(map(culprit.exit_status, self._exits), default=0)
            reason: Reason = "lost" if self._problems else "failed" if worst else "succeeded"
            verdict = Outcome(reason, 255 if self._problems else worst)
        if verdict.reason == "failed" and not self._independent:
            blamed = culprit.find_culprit(self._exits)
            status = 1 if blamed.signalled else culprit.exit_status(blamed) or 1
            verdict = dataclasses.replace(verdict, culprit=blamed, returncode=status)
        return dataclasses.replace(
            verdict,
            plan=self._plan,
            exits=tuple(self._exits),
            problems=tuple(self._problems),
            stacks=self._stacks,
            unclean=tuple(self._unclean),
        )
