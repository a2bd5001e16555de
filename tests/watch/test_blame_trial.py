"""Real gloo jobs, each with a known fault. The trials take the kinds in turn, and draw all else from their number.

SSHLAUNCH_BLAME_TRIALS asks for more than one of each kind.
"""

import json
import os
import random

import pytest
from support.scripts import QUICK_TORCH, ready

JOB = """
    import ctypes, datetime, json, os, sys, time, torch, torch.distributed as dist
    plan, rank, size = json.loads(sys.argv[1]), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    patience = datetime.timedelta(seconds=4)

    def fault(moment):
        if moment == plan["moment"] and rank in plan["ranks"]:
            exec(plan["fault"])

    def gather(own):
        dist.all_gather([own.clone() for _ in range(size)], own)

    def train():
        groups = [(ranks, dist.new_group(ranks, timeout=patience)) for ranks in plan["groups"]]
        for step in range(10**6):
            fault(f"{step} groups")
            for ranks, group in groups:
                rank in ranks and dist.all_reduce(torch.ones(100), group=group)
            fault(f"{step} world")
            [dist.all_reduce, lambda _: dist.barrier(), gather][step % 3](torch.ones(1000))
            step == 3 and print("ready", os.getpid())
            time.sleep(0.01)

    fault("init")
    # On a busy machine, even a sound start can take longer than the patience.
    dist.init_process_group("gloo", timeout=patience if plan["moment"] == "init" else 15 * patience)
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(patience)
    try:
        train()
    except RuntimeError:
        if plan["style"] != "silent":
            raise
        sys.exit(1)
    finally:
        if plan["style"] == "tidy":
            dist.destroy_process_group()
            time.sleep(rank in plan["ranks"])
"""
STUCK = ["time.sleep(600)", "ctypes.CDLL(None).sleep(600)", "while True: time.sleep(0.01)"]
FAULTS = {
    "crash": [
        "raise ValueError('bad batch')",
        "ctypes.string_at(0)",
        "os.kill(os.getpid(), 9)",
        "sys.exit(3)",
    ],
    "early exit": ["sys.exit(0)", "sys.exit(0)", "os._exit(0)"],
    "one stuck": [*STUCK, "ctypes.PyDLL(None).sleep(600)"],
    "two stuck": STUCK,
    "sub-groups": [*STUCK, "sys.exit(0)", "raise ValueError('bad batch')"],
    "dead host": ["pass"],
}


@pytest.mark.trial
@pytest.mark.parametrize("seed", range(max(len(FAULTS), int(os.environ.get("SSHLAUNCH_BLAME_TRIALS", "0")))))
def test_the_culprit_is_named(request, launch, script, leaks, seed):
    chance, kind = random.Random(seed), list(FAULTS)[seed % len(FAULTS)]
    size = chance.randint(3 if kind in ("two stuck", "sub-groups") else 2, 8)
    order = chance.sample(range(size), size)
    has_groups = kind == "sub-groups" or (size > 2 and chance.random() < 0.3)
    plan = {
        "ranks": sorted(order[: 1 + (kind == "two stuck")]),
        "fault": chance.choice(FAULTS[kind]),
        "moment": "init"
        if chance.random() < 0.1
        else f"{chance.randint(0, 20)} {chance.choice(['groups', 'world'])}",
        # Halves, or a chain of pairs in which a rank waits for one that waits for another.
        "groups": chance.choice([[order[::2], order[1::2]], [order[n : n + 2] for n in range(size - 1)]])
        * has_groups,
        "style": chance.choice(["plain", "tidy", "silent"]),
    }
    print(kind, size, plan)
    words = ["--preload", "torch.distributed", "--grace", 1, script(JOB), json.dumps(plan)]
    options = {"env": QUICK_TORCH, "prefix": ["prlimit", "--core=0"]}
    if kind != "dead host":
        record = launch.run("--nproc-per-node", size, *words, **options).record
        if kind == "two stuck" and has_groups and record["suspects"] in ([rank] for rank in plan["ranks"]):
            # In sub-groups, it can be that nobody gets as far as waiting for the other one.
            plan["ranks"] = record["suspects"]
        assert (record["reason"], record["suspects"]) == ("failed", plan["ranks"])
        # One rank's silent failure after the other's os._exit(0) could as well be its own.
        if (size, plan["fault"], plan["style"]) == (2, "os._exit(0)", "silent") and record["culprit"] is None:
            pytest.skip("the evidence does not decide, and the report says so")
        assert record["culprit"] == {"rank": plan["ranks"][0], "host": "localhost"}
        return
    leaks.allow_files("sshlaunch-*")
    network = request.getfixturevalue("network")
    dead = chance.choice(
        [network.add_host("a", slots=size // 2), network.add_host("b", slots=size - size // 2)]
    )
    run = launch(*words, on=network, **options)
    ready(run, size)
    chance.choice([dead.link_down, dead.drop_packets, dead.stop])()
    record = run.wait().record
    dead.stop()
    assert (record["reason"], record["culprit"], record["suspects"]) == ("lost", None, [])
    assert record["report"].startswith(f"{dead.name} was lost")
