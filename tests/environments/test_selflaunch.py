"""maybe_run_training: a script that is its own launcher."""

import json
import sys

import pytest
from support import require_program

from sshlaunch import is_distributed_worker, maybe_run_training

integration = pytest.mark.integration
PYTHON = [sys.executable]

# The launching copy takes its keywords from a variable, and the ranks read theirs from the arguments.
SCRIPT = """
    import argparse, json, os, runpy
    from sshlaunch import maybe_run_training

    def train(lr, name):
        assert (lr, name) == (0.5, "a b")
        runpy.run_path("all_reduce.py")

    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float)
    parser.add_argument("--name")
    maybe_run_training(train, __file__, **json.loads(os.environ.get("HOW", "{}")), **vars(parser.parse_args()))
"""
ARGS = ["--lr", 0.5, "--name", "a b"]


def tf_config(kind):
    cluster = {"chief": ["zeta:2222"], "worker": ["alpha:2222"]}
    return json.dumps({"cluster": cluster, "task": {"type": kind, "index": 0}})


def test_a_rank_trains(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    assert not is_distributed_worker()
    monkeypatch.setenv("WORLD_SIZE", "1")
    calls = []
    maybe_run_training(lambda **kwargs: calls.append(kwargs), "unused", num_nodes=4, lr=0.5)
    assert is_distributed_worker() and calls == [{"lr": 0.5}]


@pytest.mark.parametrize(
    ("env", "how", "text"),
    [
        ({"TF_CONFIG": tf_config("worker")}, {"is_chief": True}, "TF_CONFIG makes this node 1"),
        ({}, {"num_nodes": 2}, "nothing names other hosts"),
        ({"SSHLAUNCH_HOSTFILE": "missing"}, {}, "missing"),
    ],
)
def test_what_cannot_work_is_refused(launch, env, how, text):
    call = f"import sshlaunch; sshlaunch.maybe_run_training(print, 'train', **{how})"
    run = launch.run("-c", call, program=PYTHON, env=env)
    assert run.returncode == 1 and "InputError" in run.err and text in run.err.splitlines()[-1]


@integration
def test_a_dotted_name_is_found_through_sys_path_and_a_failure_raises(launch, script):
    script("import os, sys\nprint(os.environ['WORLD_SIZE'], sys.argv[1:])\nsys.exit(7)", "src/pkg/train.py")
    path = script("""
        import sys, sshlaunch
        sys.path.append("src")
        try:
            sshlaunch.maybe_run_training(print, "pkg.train", set_python_path_in_subprocess=True, lr=-1)
        except sshlaunch.JobFailed as error:
            print("raised", error.result.returncode)
    """)
    assert launch.run(path, program=PYTHON).out == "[localhost:0] 1 ['--lr=-1']\nraised 7\n"


@integration
def test_on_one_node(network, at, script, all_reduce, check_sums):
    run = at(network.add_host("zeta"))(
        script(SCRIPT), *ARGS, program=PYTHON, env={"HOW": '{"nproc_per_node": 2}'}
    )
    check_sums([run], ["localhost"] * 2)


@integration
def test_over_a_hostfile(network, launch, script, all_reduce, check_sums):
    for name in ("zeta", "alpha", "unused"):
        network.add_host(name)
    # The function takes no SSH options, so this `ssh` supplies the test's configuration.
    ssh = script(f'#!/bin/sh\nexec {require_program("ssh")} -F {network.ssh_config} "$@"', "bin/ssh")
    ssh.chmod(0o755)
    env = {
        "SSHLAUNCH_HOSTFILE": network.hostfile,
        "HOW": '{"num_nodes": 2}',
        "PATH": f"{ssh.parent}:{launch.env['PATH']}",
    }
    check_sums(
        [launch(script(SCRIPT), *ARGS, program=PYTHON, prefix=network.prefix, env=env)], ["zeta", "alpha"]
    )


@integration
def test_with_a_chief_and_a_worker(network, at, script, all_reduce, check_sums):
    path, runs = script(SCRIPT), []
    for host, kind in [(network.add_host("alpha"), "worker"), (network.add_host("zeta"), "chief")]:
        env = {"TF_CONFIG": tf_config(kind), "HOW": json.dumps({"num_nodes": 2, "is_chief": kind == "chief"})}
        runs.append(at(host)(path, *ARGS, program=PYTHON, env=env))
    check_sums(runs, ["zeta", "alpha"])
