"""What the supervisor tells the console and the run folder, and how a run came out. All of it survives JSON."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol

from ..agent.stacks import Stack as Stack
from ..plan.plan import Plan

Reason = Literal["succeeded", "failed", "stopped", "unreachable", "unfit", "lost", "hung", "internal"]
Level = Literal["verbose", "info", "warning"]
# The exit status of the reason `internal`, which sysexits.h calls EX_SOFTWARE.
INTERNAL_ERROR = 70


@dataclass(frozen=True)
class StateChanged:
    """`state` is connect, check, start, watch, stop or restart."""

    state: str


@dataclass(frozen=True)
class Progress:
    """A line that only a terminal shows, until the next replaces it. Empty text takes it away."""

    text: str


@dataclass(frozen=True)
class Notice:
    level: Level
    text: str


@dataclass(frozen=True)
class AttemptStarted:
    plan: Plan


@dataclass(frozen=True)
class RankStarted:
    attempt: int
    rank: int
    host: str
    pid: int | None


@dataclass(frozen=True)
class Output:
    attempt: int
    rank: int
    host: str
    stream: str
    data: bytes


@dataclass(frozen=True)
class RankExited:
    attempt: int
    rank: int
    host: str
    # Negative for a signal, as in `subprocess`.
    returncode: int
    # Whether we had signalled it.
    signalled: bool = False
    # The last of its streams.
    out: str = field(default="", repr=False)
    err: str = field(default="", repr=False)
    oom_killed: bool = False
    # The size of /dev/shm and its free space, in bytes.
    shm: tuple[int, int] | None = None


@dataclass(frozen=True)
class HostSilent:
    host: str


@dataclass(frozen=True)
class HostAnswering:
    host: str


@dataclass(frozen=True)
class ConnectionLost:
    host: str
    why: str


@dataclass(frozen=True)
class HostReplaced:
    node_rank: int
    host: str
    replacement: str
    why: str


@dataclass(frozen=True)
class Problem:
    host: str
    text: str
    # The host that it could not reach, where either of the two may be at fault.
    peer: str | None = None


@dataclass(frozen=True)
class Bug:
    """An exception in sshlaunch itself."""

    where: str
    traceback: str


@dataclass(frozen=True)
class Outcome:
    reason: Reason
    returncode: int
    plan: Plan | None = None
    # In the order in which the supervisor heard of them.
    exits: tuple[RankExited, ...] = ()
    culprit: RankExited | None = None
    problems: tuple[Problem, ...] = ()
    stacks: Mapping[int, Stack] = field(default_factory=dict)
    # Hosts that may still run something of the job.
    unclean: tuple[Problem, ...] = ()
    # The ranks that got SIGKILL because their grace was over.
    killed: tuple[int, ...] = ()
    bug: Bug | None = None
    # What ended the run, in a few words, where the reason alone does not say.
    cause: str = ""
    # The run's attempts, this one included. Only a run's last outcome has them.
    attempts: tuple[Outcome, ...] = ()


@dataclass(frozen=True)
class AttemptEnded:
    outcome: Outcome


@dataclass(frozen=True)
class Restarting:
    """The attempt that came out so is not the last."""

    outcome: Outcome


HostEvent = HostSilent | HostAnswering | ConnectionLost | HostReplaced
Event = (
    StateChanged
    | Progress
    | Notice
    | AttemptStarted
    | RankStarted
    | Output
    | RankExited
    | AttemptEnded
    | Restarting
    | HostEvent
)


class Emit(Protocol):
    def __call__(self, event: Event, taken: Callable[[], None] | None = None, /) -> None:
        """A host sends more `Output` only as `taken` is called, which is how a slow console slows the ranks."""
