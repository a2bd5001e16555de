import functools
import importlib.util
import json
import re
from pathlib import Path

import pytest
from support import require
from support.scripts import REPORT

# Each rank adds its own bit, so the sum shows that all took part, and each once.
ALL_REDUCE = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    total = torch.tensor(2 ** dist.get_rank())
    dist.all_reduce(total)
    print(f"rank {dist.get_rank()} of {dist.get_world_size()}: sum {int(total)}")
    dist.destroy_process_group()
"""


@pytest.fixture
def report(script):
    return script(REPORT)


@pytest.fixture
def all_reduce(script):
    return script(ALL_REDUCE, "all_reduce.py")


@pytest.fixture
def examples():
    return Path(__file__).parents[2] / "examples"


@pytest.fixture
def needs():
    """Takes a package of the integration extra, which stays out of the test's own process."""
    return lambda name: require(importlib.util.find_spec(name), f"needs {name}, of the integration extra")


@pytest.fixture
def at(launch, tmp_path):
    """`at(host)` is `launch` on a host of a network, as a platform would run it there: without SSH."""
    return lambda host: functools.partial(launch, prefix=[*host.prefix, "env", "-C", tmp_path])


@pytest.fixture
def plan(launch):
    """Takes options, and returns the dry run's JSON. A dry run neither resolves nor dials a name."""

    def dry_run(*options, **how):
        run = launch.run("--dry-run", "--json", *options, "-m", "train", **how)
        assert run.returncode == 0
        return json.loads(run.out)

    return dry_run


@pytest.fixture
def check_sums():
    """Asserts that runs of `all_reduce` were one job, whose ranks were on the given hosts."""

    def check(runs, hosts):
        assert [run.wait().returncode for run in runs] == [0] * len(runs)
        size = len(hosts)
        expected = [
            f"[{host}:{rank}] rank {rank} of {size}: sum {2**size - 1}" for rank, host in enumerate(hosts)
        ]
        found = [line for run in runs for line in run.out.splitlines() if ": sum " in line]
        assert sorted(found) == sorted(expected)

    return check


@pytest.fixture
def check_training():
    """Asserts that an example's framework saw one job of that size, and left equal weights everywhere."""

    def check(run, size, steps):
        assert run.wait(170).returncode == 0
        found = re.findall(r":(\d)\] rank (\d) of (\d): (\d+) steps, weights sum to (\d+\.\d+)", run.out)
        assert sorted(tuple(map(int, row[:4])) for row in found) == [(n, n, size, steps) for n in range(size)]
        assert len({row[4] for row in found}) == 1

    return check
