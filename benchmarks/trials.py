"""One measurement of each kind. Each proves that the work was done before it returns a figure."""

import os
import re
import resource
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from benchmarks.delay import DistantRig
from benchmarks.launchers import SSHLAUNCH, Launcher, sshlaunch
from benchmarks.rig import Rig
from benchmarks.running import BadRun, Run

# Figures by name. model.UNITS lists the names.
Sample = dict[str, float]

_FLOOD_LINES = 1_000_000
_LINE_BYTES = 100
_SETTLE_SECONDS = 1
_QUIET_SECONDS = 10


def empty(rig: Rig, launcher: Launcher, slots: int, *, watch: bool = False) -> Sample:
    with rig.run(launcher(rig, slots, [_workload("empty")])) as run:
        seconds = run.finish(watch=watch)
        _from_every_rank(run, "ran", rig, slots)
    return {"time": seconds, **(run.peaks if watch else {})}


def all_reduce(rig: Rig, launcher: Launcher, slots: int) -> Sample:
    with rig.run(launcher(rig, slots, [_workload("all_reduce")])) as run:
        seconds = run.finish()
        _sums(run, rig, slots)
    return {"time": seconds}


def restart(rig: Rig, launcher: Launcher, slots: int) -> Sample:
    with rig.run(launcher(rig, slots, [_workload("all_reduce"), str(rig.scratch / "failed")])) as run:
        run.finish()
        failures = _reports(run, "failing")
        run.expect(len(failures) == 1, f"{len(failures)} planned failures, not 1")
        # The hosts share a kernel, and with it the monotonic clock.
        recovered = max(float(report["time"]) for report in _sums(run, rig, slots))
    return {"time": recovered - float(failures[0]["time"])}


def command(rig: Rig, tool: Callable[[Rig, str], list[str]]) -> Sample:
    # `true` leaves no proof that it ran. This is a builtin too, and its value differs by host.
    with rig.run(tool(rig, "echo home=$HOME")) as run:
        seconds = run.finish()
        homes = sorted(re.findall(r"home=(\S+)", run.stdout.read_text()))
        run.expect(homes == [str(rig[name].home) for name in rig.names], "not every host answered once")
    return {"time": seconds}


def flood(rig: Rig, launcher: Launcher, prefix: str, *, logs: bool) -> Sample:
    """`prefix` is what the launcher puts before a line, in terms of {host} and {rank}."""
    with rig.run(launcher(rig, 1, [_workload("flood"), str(_FLOOD_LINES)])) as run:
        seconds = run.finish(watch=True)
        output, size = run.stdout.read_bytes(), 0
        for rank, host in enumerate(rig.names):
            line = f"{prefix.format(host=host, rank=rank)}{host.ljust(_LINE_BYTES - 1, '.')}\n".encode()
            run.expect(output.count(line) == _FLOOD_LINES, f"lines of {host} are missing or broken")
            size += len(line) * _FLOOD_LINES
        run.expect(len(output) == size, f"{len(output)} bytes of output, not {size}")
        if logs:
            sizes = [log.stat().st_size for log in rig.scratch.rglob("rank-*.out")]
            run.expect(sizes == [_FLOOD_LINES * _LINE_BYTES] * len(rig.names), f"logs of {sizes} bytes")
    return {"time": seconds, "memory": run.peaks["memory"]}


def survives(rig: Rig, launcher: Launcher, slots: int, *, max_files: int | None = None) -> Sample:
    """Here a failure is the result, where elsewhere it spoils one."""
    limit = []
    if max_files:
        limit = ["prlimit", f"--nofile={max_files}"]
        for host in rig.hosts.values():
            resource.prlimit(host.pid, resource.RLIMIT_NOFILE, (max_files, max_files))
    try:
        return empty(rig, lambda *job: [*limit, *launcher(*job)], slots, watch=True) | {"failures": 0}
    except BadRun as error:
        print(f"A launch failed: {error}", file=sys.stderr)
        return {"failures": 1}


def quiet(rig: Rig, launcher: Launcher, slots: int) -> Sample:
    with rig.run(launcher(rig, slots, [_workload("idle")])) as run:
        ranks = _wait_for_ranks(run, rig, slots)
        time.sleep(_SETTLE_SECONDS)
        supervisor = psutil.Process(run.pid)
        supervisor.cpu_percent()
        time.sleep(_QUIET_SECONDS)
        cpu = supervisor.cpu_percent()
        hosts = [_host_memory(run, rig[rank["host"]].process(int(rank["pid"]))) for rank in ranks[::slots]]
        _interrupt(run, rig, slots)
    return {"cpu": cpu} | {name: statistics.median(host[name] for host in hosts) for name in hosts[0]}


def ddp(rig: Rig, launcher: Launcher, slots: int) -> Sample:
    with rig.run(launcher(rig, slots, [_workload("ddp")])) as run:
        run.finish()
        reports = _from_every_rank(run, "trained", rig, slots)
    return {
        "time": float(reports[0]["step"]),
        "cpu": max(float(report["cpu"]) for report in reports),
        "slowdown": float(reports[0]["slowdown"]),
    }


def tail(rig: Rig) -> Sample:
    """Four ranks write 1 GB in all, and the last lines are then asked for."""
    lines = 10**9 // _LINE_BYTES // len(rig.names)
    with rig.run(
        sshlaunch("--launcher=direct", "--show-ranks=999")(rig, 1, [_workload("flood"), str(lines)])
    ) as job:
        job.finish()
        job.expect(
            sum(log.stat().st_size for log in rig.scratch.rglob("rank-*.out")) == 10**9, "not 1 GB of logs"
        )
        began = time.monotonic()
        shown = subprocess.run(
            [SSHLAUNCH, "logs", "--tail=1000", "--timestamps"], env=rig.env, capture_output=True
        )
        seconds = time.monotonic() - began
        job.expect(shown.stdout.count(b"...\n") == 1000, f"not 1000 lines: {shown.stderr!r}")
    return {"time": seconds}


def stop(rig: Rig, launcher: Launcher, slots: int) -> Sample:
    with rig.run(launcher(rig, slots, [_workload("idle")])) as run:
        _wait_for_ranks(run, rig, slots)
        time.sleep(_SETTLE_SECONDS)
        return {"time": _interrupt(run, rig, slots)}


def distant(near: DistantRig, far: DistantRig, launcher: Launcher, slots: int) -> Sample:
    fast, slow = (empty(rig, launcher, slots)["time"] for rig in (near, far))
    round_trip = far.round_trip() - near.round_trip()
    return {"time": slow, "undelayed": fast, "rtt": round_trip, "round_trips": (slow - fast) / round_trip}


def help_text(rig: Rig) -> Sample:
    return _offline(rig, [SSHLAUNCH, "--help"], "usage: sshlaunch")


def bare_python(rig: Rig) -> Sample:
    return _offline(rig, [sys.executable, "-c", "pass"], "")


def _offline(rig: Rig, argv: Sequence[str], opening: str) -> Sample:
    # It connects to nothing, and entering the namespaces would add milliseconds that flatter the ratio.
    with rig.run(argv, inside=False) as run:
        seconds = run.finish()
        run.expect(run.stdout.read_text().startswith(opening), f"the output does not open with {opening!r}")
    return {"time": seconds}


def _workload(name: str) -> str:
    return str(Path(__file__).with_name("workloads") / f"{name}.py")


def _reports(run: Run, what: str) -> list[dict[str, str]]:
    """The workloads' lines `WHAT rank=0 host=...` in rank order, whatever a launcher put before them."""
    lines = re.findall(rf"\b{what} (rank=.*)\n", run.stdout.read_text(errors="replace"))
    reports = [dict(word.split("=") for word in line.split()) for line in lines]
    return sorted(reports, key=lambda report: int(report["rank"]))


def _from_every_rank(run: Run, what: str, rig: Rig, slots: int) -> list[dict[str, str]]:
    reports = _reports(run, what)
    expected = list(enumerate(name for name in rig.names for _ in range(slots)))
    got = [(int(report["rank"]), report["host"]) for report in reports]
    run.expect(got == expected, f"not one {what!r} from each rank on its host: {len(got)} of {len(expected)}")
    return reports


def _sums(run: Run, rig: Rig, slots: int) -> list[dict[str, str]]:
    reports = _from_every_rank(run, "reduced", rig, slots)
    total = sum(range(1, len(reports) + 1))
    run.expect(all(int(report["sum"]) == total for report in reports), f"a sum is not {total}")
    return reports


def _wait_for_ranks(run: Run, rig: Rig, slots: int) -> list[dict[str, str]]:
    run.wait_until(lambda: len(_reports(run, "ready")) >= slots * len(rig.names))
    return _from_every_rank(run, "ready", rig, slots)


def _interrupt(run: Run, rig: Rig, slots: int) -> float:
    sent = time.monotonic()
    os.kill(run.pid, signal.SIGINT)
    run.finish(128 + signal.SIGINT)
    _from_every_rank(run, "stopped", rig, slots)
    return run.ended - sent


def _host_memory(run: Run, rank: psutil.Process) -> Sample:
    agent, keeper, above = rank.parents()[:3]
    as_designed = agent.exe() == keeper.exe() == rank.exe() != above.exe()
    run.expect(as_designed, "a rank's ancestors are not one agent and one keeper")
    sample = {}
    for name, process in (("agent", agent), ("keeper", keeper)):
        memory = process.memory_full_info()
        sample |= {f"{name}_rss": memory.rss / 1e6, f"{name}_pss": memory.pss / 1e6}
    return sample
