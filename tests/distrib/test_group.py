"""The init functions: their arguments, a group of one, and how ranks on two hosts meet."""

import json
import re
import subprocess
import sys

import pytest
from support.scripts import QUICK_TORCH

from sshlaunch import distrib
from sshlaunch.errors import SshlaunchError

# Holds a port without ever answering, until its input ends.
SQUATTER = """
import socket, sys
with socket.create_server(("", int(sys.argv[1]))):
    print("ready", flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def start_rank(network, launch):
    """Starts a script by hand, as rank 0 on zeta or rank 1 on alpha, whose names resolve as Debian's do."""
    hosts = [
        network.add_host("zeta", etc_hosts="127.0.1.1 zeta\n10.77.0.3 alpha"),
        network.add_host("alpha", etc_hosts="127.0.1.1 alpha\n10.77.0.2 zeta", interface="ens5"),
    ]

    def start(rank, *args, env=None, **options):
        env = {"RANK": rank, "WORLD_SIZE": 2, "NUM_NODES": 2, **QUICK_TORCH, **(env or {})}
        return launch(*args, program=[sys.executable], prefix=hosts[rank].prefix, env=env, **options)

    return start


@pytest.fixture
def squat(start_rank):
    """Takes a port on rank 0's host for the rest of the test."""
    return lambda port: start_rank(0, "-c", SQUATTER, port, stdin=subprocess.PIPE).wait_for("ready")


def outputs(*runs):
    assert [run.wait().returncode for run in runs] == [0] * len(runs)
    return [run.out for run in runs]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: distrib.init(timeout=0), "timeout is 0 s"),
        (lambda: distrib.init(max_attempts=0), "attempts is 0"),
        (lambda: distrib.init_torch_distributed(port="x"), "port is 'x'"),
        (lambda: distrib.init_torch_distributed(port=65536), "port is 65536"),
    ],
)
def test_a_bad_argument_is_named(environ, call, message):
    with pytest.raises(SshlaunchError, match=message):
        call()


def test_the_other_two_functions_make_a_group_of_one(network, launch, script):
    train = script("""
        import logging, os, types
        import torch.distributed as dist
        from sshlaunch import distrib

        def timeout():
            import torch
            return dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout

        distrib.init_torch_distributed()
        print(dist.get_backend(), dist.get_world_size(), timeout())
        dist.destroy_process_group()

        os.environ.update(SUBMITIT_EXECUTOR="local", SUBMITIT_LOCAL_GLOBALID="1", SUBMITIT_LOCAL_NTASKS="2")
        logging.basicConfig(level="INFO")
        member = distrib.init_process_group(types.SimpleNamespace(use_submitit=False), logging.getLogger("mine"))
        assert member.group is dist.group.WORLD
        assert distrib.init_process_group({"use_submitit": False}) == member
        print(member.rank, member.size, member.device, timeout(), os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"])
        print(distrib.rank(), distrib.world_size())
        dist.destroy_process_group()
    """)
    run = launch.run(
        train,
        program=[sys.executable],
        prefix=network.prefix,
        env={"CUDA_VISIBLE_DEVICES": "", **QUICK_TORCH},
    )
    assert run.out.splitlines() == ["gloo 1 10:00:00", "0 1 cpu 0:15:00 1", "0 1"]
    assert "mine:Rank 0 of 1" in run.err


def test_all_ranks_move_from_a_busy_port_to_the_next(start_rank, squat, all_reduce, check_job):
    [first] = map(
        int, outputs(start_rank(1, "-c", "from sshlaunch.distrib import *; print(get_master_port())"))
    )
    squat(first)
    ranks = [start_rank(rank, all_reduce, env={"MASTER_ADDR": "zeta"}) for rank in (0, 1)]
    found = check_job(outputs(*ranks), "env", [(0, 0), (1, 0)])
    assert found[0]["port"] == str(first + 1)
    assert [report["interface"] for report in found] == ["eth0", "ens5"]


def test_a_file_leads_to_rank_0_even_if_an_earlier_job_left_one(start_rank, all_reduce, check_job, tmp_path):
    file = tmp_path / "meet"
    file.write_text(json.dumps(["zeta", 20000, "stale"]))
    ranks = [start_rank(rank, all_reduce, json.dumps({"rendezvous_file": str(file)})) for rank in (1, 0)]
    check_job(outputs(*ranks), "env", [(0, 0), (1, 0)])
    assert not file.exists()


def test_a_meeting_that_fails_says_why(start_rank, squat, script, tmp_path):
    train = script("""
        import os
        from sshlaunch import SshlaunchError, distrib

        def attempt(function, *args, **options):
            try:
                function(*args, **options)
            except SshlaunchError as error:
                print(" ".join(str(error).split()))

        attempt(distrib.init_torch_distributed, port="25000", max_attempt=1)
        attempt(distrib.init, timeout=0.1)
        attempt(distrib.init, rendezvous_file=f"{__file__}/meet")
        attempt(distrib.init, timeout=0.1, rendezvous_file=f"{__file__}.meet")
        os.environ["RANK"] = "1"
        attempt(distrib.init, timeout=0.1, rendezvous_file=f"{__file__}.meet")
        os.environ.update(RANK="0", MASTER_PORT="25000", TORCH_DISTRIBUTED_PORT_ATTEMPTS="2")
        attempt(distrib.init)
    """)
    squat(25000)
    [out] = outputs(start_rank(0, train, env={"MASTER_ADDR": "zeta"}))
    expected = [
        "none of the ports 25000: .*in use.* Set MASTER_PORT",
        r"at zeta:\d+ for ranks 1\.",
        "cannot write the rendezvous file",
        r"at zeta:\d+ for ranks 1\.",
        r"rank 1 waited 0\.1 s .* which all hosts must share",
        "at zeta:25000 in 2 of 2 attempts: .*in use",
    ]
    for pattern, line in zip(expected, out.splitlines(), strict=True):
        assert re.search(pattern, line)
    assert not list(tmp_path.glob("*.meet"))


@pytest.mark.integration
def test_a_given_port_is_tried_again_until_it_is_free(start_rank, script, all_reduce, check_job):
    # The port is freed at the first failure, so that the test depends on no timing.
    stubborn = script(f"""
        import runpy, socket, sys
        held = socket.create_server(("", 25000))

        def release(frame, event, function):
            if event == "c_call" and function.__name__ == "sleep" and "distrib" in frame.f_code.co_filename:
                held.close()
                print("released", flush=True)
                sys.setprofile(None)

        sys.setprofile(release)
        runpy.run_path({str(all_reduce)!r})
    """)
    env = {"MASTER_ADDR": "zeta", "MASTER_PORT": 25000}
    first = start_rank(0, stubborn, env=env)
    first.wait_for("released")
    found = check_job(outputs(first, start_rank(1, all_reduce, env=env)), "env", [(0, 0), (1, 0)])
    assert found[0]["port"] == "25000"
