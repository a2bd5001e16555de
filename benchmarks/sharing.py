"""What it costs to wait for GPUs, and how soon those that come free are in use again."""

import re
import time
from pathlib import Path

import psutil

from benchmarks.launchers import sshlaunch
from benchmarks.rig import Rig
from benchmarks.running import Run
from benchmarks.trials import Sample

_SCRIPT = str(Path(__file__).with_name("workloads") / "holder.py")
_SETTLE_SECONDS, _WAIT_SECONDS = 3, 30


def next_in_line(rig: Rig) -> Sample:
    """One job has the whole pool, and another waits for it. The hosts share a kernel, and so the monotonic clock."""
    ranks, finish = 2 * len(rig.names), rig.scratch / "finish"
    command = sshlaunch("--launcher=direct", f"--gpus={ranks}", "--wait")(rig, 2, [_SCRIPT, str(finish)])
    with rig.run(command) as first:
        first.wait_until(lambda: len(_times(first, "began")) == ranks)
        theirs = set(rig.processes())
        (rig.scratch / "second").mkdir()
        with Run([*rig.prefix, *command], rig.env, rig.scratch / "second") as second:
            second.wait_until(lambda: "waiting for" in second.stderr.read_text())
            time.sleep(_SETTLE_SECONDS)
            groups = [psutil.Process(second.pid)], set(rig.processes()) - theirs
            before = [sum(map(_cpu_seconds, group)) for group in groups]
            time.sleep(_WAIT_SECONDS)
            here, there = (
                sum(map(_cpu_seconds, group)) - old for group, old in zip(groups, before, strict=True)
            )
            finish.touch()
            first.finish()
            second.finish()
            second.expect(len(_times(second, "began")) == ranks, "not every rank ran")
            return {
                "time": max(_times(second, "began")) - max(_times(first, "ended")),
                "cpu": 100 * (here + there) / _WAIT_SECONDS,
                "host_cpu": 100 * there / _WAIT_SECONDS / len(rig.names),
            }


def _times(run: Run, event: str) -> list[float]:
    return [float(at) for at in re.findall(rf"{event} (\S+)\n", run.stdout.read_text())]


def _cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:4])
