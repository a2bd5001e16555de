"""A random fault at a random moment. Whatever it is, the run ends, says so truly, and leaves nothing.

SSHLAUNCH_CHAOS_ROUNDS sets the number of rounds. A round's seed is its number, so `-k` can repeat one.
"""

import contextlib
import os
import random
import signal
import subprocess

import psutil
import pytest
from support import wait_for
from support.scripts import reset_connection, running

JOB = """
    import fcntl, os, signal, subprocess, sys, time
    if sys.argv[1] == "torch":
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
    lock = open("lock" + os.environ["RANK"], "w")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        open("overlap", "w")
    if sys.argv[1] == "stubborn":
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGUSR1, lambda *_: 1 / 0)
    for alone in (False, True):
        subprocess.Popen(["sleep", "600"], start_new_session=alone, pass_fds=[lock.fileno()])
    for step in range(60):
        print("step", step, "." * 2000)
        dist.all_reduce(torch.ones(9)) if sys.argv[1] == "torch" else None
        time.sleep(0.02)
    dist.destroy_process_group() if sys.argv[1] == "torch" else None
"""
GAVE_UP = {"lost", "unreachable", "unfit"}


def kill(text, number=signal.SIGKILL, which=-1):
    def fault(run, host):
        with contextlib.suppress(IndexError, psutil.NoSuchProcess):
            sorted(running(host, text), key=lambda process: process.pid)[which].send_signal(number)

    return fault


def ctrl_c_twice(run, host):
    run.send(signal.SIGINT)
    pause(run, 0.1)
    run.send(signal.SIGINT)


def short_outage(run, host):
    host.drop_packets()
    pause(run, 0.5)
    host.restore()


def pause(run, seconds):
    with contextlib.suppress(subprocess.TimeoutExpired):
        run.process.wait(seconds)


# Each with the reasons that it may give the run. A fault that comes too late leaves it a success.
FAULTS = {
    "ctrl-c": (lambda run, host: run.send(signal.SIGINT), {"stopped"}),
    "ctrl-c twice": (ctrl_c_twice, {"stopped"}),
    "sigterm": (lambda run, host: run.send(signal.SIGTERM), {"stopped"}),
    "sighup": (lambda run, host: run.send(signal.SIGHUP), {"stopped"}),
    "launcher killed": (lambda run, host: run.send(signal.SIGKILL), {None}),
    "rank killed": (kill("train.py"), {"failed", "unfit"}),
    "rank raises": (kill("train.py", signal.SIGUSR1), {"failed", "unfit"}),
    "agent killed": (kill("sys.stdin.buffer"), GAVE_UP),
    "keeper killed": (kill("sys.stdin.buffer", which=0), GAVE_UP),
    "torchrun killed": (kill("torch.distributed.run"), GAVE_UP),
    "connection reset": (lambda run, host: reset_connection(host), GAVE_UP),
    "cable cut": (lambda run, host: host.drop_packets(), GAVE_UP),
    "short outage": (short_outage, set()),
}


@pytest.mark.parametrize("seed", range(int(os.environ.get("SSHLAUNCH_CHAOS_ROUNDS", "5"))))
def test_round(network, launch, script, tmp_path, record_property, seed):
    chance = random.Random(seed)
    name = chance.choice(list(FAULTS))
    fault, reasons = FAULTS[name]
    [kind] = chance.choices(["plain", "stubborn", "torch"], [14, 5, 1])
    [how] = chance.choices(["--launcher=direct", "--preload=json", "--launcher=torchrun"], [14, 4, 1])
    how = "--launcher=torchrun" if name == "torchrun killed" else how
    restarts, early = chance.choice([0, 2]), chance.random() < 0.3
    hosts = [network.add_host(label, slots=2) for label in ("a", "b", "spare")]
    victim = chance.choice(hosts[:2])
    times = ["--lost-timeout", 4, "--grace", 1, "--connect-timeout", 5]
    options = [
        how,
        "--transport",
        chance.choice(["fabric", "openssh"]),
        "--num-nodes",
        2,
        "--max-restarts",
        restarts,
    ]
    print(f"{name} on {victim.name}, {'early' if early else 'late'}, with a {kind} script")

    run = launch(*options, *times, script(JOB), kind, on=network)
    events = run.folder / "events.jsonl"
    wait_for(lambda: ('"connect"' if early else '"watch"') in events.read_text(), 90)
    pause(run, chance.uniform(0.05, 1.3))
    fault(run, victim)
    reason = run.wait(120).record["reason"]
    record_property("outcome", f"{name}: {reason}")

    wait_for(lambda: running(network) == [], 30)
    assert not (tmp_path / "overlap").exists()
    # Peers that lose a rank may be heard of before its host is.
    assert reason in reasons | {"succeeded"} | (
        {"failed"} if kind == "torch" and reasons & GAVE_UP else set()
    )
    assert reason is None or run.returncode in (run.record["returncode"], *(-n for n in signal.Signals))
    assert "sshlaunch/" not in run.err.replace("sshlaunch/runs", "")
    if restarts and not early and not reasons & {"stopped", None}:
        assert reason == "succeeded"
    if reason == "failed" and name.startswith("rank"):
        assert run.record["culprit"]["host"] == victim.name
    if name == "cable cut":
        victim.stop()
