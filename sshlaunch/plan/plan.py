"""The plan of one attempt: each node's commands, environment and ranks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..hosts import Host
from . import launchers
from .environment import unless_set
from .facts import Facts, Meeting, Unknown
from .request import JobRequest


@dataclass(frozen=True)
class Rank:
    rank: int
    command: list[str]
    env: Mapping[str, str]


@dataclass(frozen=True)
class Node:
    host: Host
    node_rank: int
    python: str
    folder: str
    env: Mapping[str, str] = field(repr=False)
    ranks: tuple[Rank, ...]
    # What starts the ranks. With None, the agent does.
    launcher: list[str] | None = None
    # Texts to write on the host first, by path.
    files: Mapping[str, str] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class Plan:
    nodes: tuple[Node, ...]
    meeting: Meeting | None = None
    attempt: int = 0
    # Whether each rank gets the hook that reports its stack.
    hook: bool = False
    # Whether a rank may be a shell script around the real program.
    wrapper: bool = True

    @property
    def world_size(self) -> int:
        return sum(len(node.ranks) for node in self.nodes)

    @property
    def hosts(self) -> dict[int, str]:
        """Each rank's host label."""
        return {rank.rank: node.host.label for node in self.nodes for rank in node.ranks}


def slots_of(host: Host, facts: Facts) -> int:
    visible = facts.visible_devices
    return host.slots or (facts.inspection.gpus if visible is None else len(visible)) or 1


def make_plan(
    request: JobRequest, facts: Mapping[Host, Facts], meeting: Meeting, run_id: str, attempt: int = 0
) -> Plan:
    """`facts` holds the job's hosts in the order of their node ranks."""
    slots = [slots_of(host, found) for host, found in facts.items()]
    nodes = [
        _node(request, host, found, node_rank, slots, meeting, run_id, attempt)
        for node_rank, (host, found) in enumerate(facts.items())
    ]
    spec = request.spec
    # The hook shows in PYTHONPATH until a Python removes it, so other programs get it only when it is needed.
    hook = not spec.no_python or spec.hang_timeout is not None
    return Plan(tuple(nodes), meeting, attempt, hook, spec.no_python)


def script_arguments(request: JobRequest, scratch: str) -> list[str]:
    path = _in_scratch(scratch, "hparams.json")
    return [*([] if request.hparams_file is None else [path]), *request.args]


def _in_scratch(scratch: str, name: str) -> str:
    return type(scratch)(f"{scratch}/{name}")


def _node(
    request: JobRequest,
    host: Host,
    facts: Facts,
    node_rank: int,
    all_slots: Sequence[int],
    meeting: Meeting,
    run_id: str,
    attempt: int,
) -> Node:
    spec, login = request.spec, facts.login
    launcher = launchers.LAUNCHERS[spec.launcher]
    slots, nodes, world_size = all_slots[node_rank], len(all_slots), sum(all_slots)
    automatic = {
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
        **({"OMP_NUM_THREADS": "1"} if slots > 1 else {}),
        **({"PYTHONUNBUFFERED": "1"} if spec.no_python else {}),
        **({"NCCL_IB_DISABLE": "0", "NCCL_NET_GDR_LEVEL": "2"} if spec.nccl_info else {}),
        **(launcher.across_hosts if nodes > 1 else {}),
        **meeting.interfaces.get(host.label, {}),
    }
    of_node = _strings(
        MASTER_ADDR=meeting.address,
        MASTER_PORT=meeting.port,
        WORLD_SIZE=world_size,
        ROLE_WORLD_SIZE=world_size,
        ROLE_NAME="default",
        LOCAL_WORLD_SIZE=slots,
        LOCAL_SIZE=slots,
        GPUS_PER_NODE=slots,
        GROUP_RANK=node_rank,
        NODE_RANK=node_rank,
        GROUP_WORLD_SIZE=nodes,
        NUM_NODES=nodes,
        TORCHELASTIC_RUN_ID=run_id,
        SSHLAUNCH_RUN_ID=run_id,
        TORCHELASTIC_RESTART_COUNT=attempt,
        TORCHELASTIC_MAX_RESTARTS=0,
        TORCHELASTIC_USE_AGENT_STORE=launcher.uses_torchrun,
    )
    if not launcher.uses_torchrun:
        automatic["TORCHELASTIC_SIGNALS_TO_HANDLE"] = "SIGTERM,SIGINT,SIGHUP,SIGQUIT"
    args = script_arguments(request, login.scratch)

    def rank(local_rank: int) -> Rank:
        number = sum(all_slots[:node_rank]) + local_rank
        # DeepSpeed's cross communicator joins the ranks that share a local rank.
        crossed = [index for index, count in enumerate(all_slots) if count > local_rank]
        env = _strings(
            RANK=number,
            ROLE_RANK=number,
            LOCAL_RANK=local_rank,
            CROSS_RANK=crossed.index(node_rank),
            CROSS_SIZE=len(crossed),
            TORCHELASTIC_ERROR_FILE=_in_scratch(login.scratch, f"error-{attempt}-{number}.json"),
        )
        return Rank(number, launchers.rank_command(spec, login.python, args, local_rank, slots), env)

    torchrun = launchers.torchrun_command(login, meeting, run_id, nodes, node_rank, slots)
    return Node(
        host,
        node_rank,
        login.python,
        facts.inspection.folder,
        env={**unless_set(automatic, login), **facts.env, **of_node},
        ranks=tuple(map(rank, range(slots))),
        launcher=torchrun if launcher.uses_torchrun else None,
        files={} if request.hparams_file is None else {args[0]: request.hparams_file},
    )


def _strings(**values: object) -> dict[str, str]:
    return {name: value if isinstance(value, Unknown) else str(value) for name, value in values.items()}
