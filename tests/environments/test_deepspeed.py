"""DeepSpeed's command lines and conventions, and real ZeRO jobs."""

import json
import sys

import pytest
from support.scripts import reports, running

integration = pytest.mark.integration
DEEPSPEED = ("--launcher", "deepspeed")

# Runs a script without DeepSpeed's shared-memory extension, which takes minutes to compile and serves one host only.
UNCOMPILED = """
    import os, runpy, deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    if os.environ["RANK"] == os.environ.get("FAILING"):
        deepspeed.DeepSpeedEngine.step = lambda self: 1 / 0
    runpy.run_path(os.environ["EXAMPLE"], run_name="__main__")
"""


@pytest.fixture
def zero(network, launch, script, needs, examples):
    """Starts the example on two hosts."""
    needs("deepspeed")
    for name in ("zeta", "alpha"):
        network.add_host(name, private_dirs=["/dev/shm"])
    example = f"EXAMPLE={examples / 'train_deepspeed.py'}"
    return lambda *options: launch(*options, "--env", example, script(UNCOMPILED), on=network)


def test_its_filters_counts_and_variables(cluster, launch, report):
    options = [
        "--hostfile",
        cluster.hostfile,
        "--include=zeta:1@alpha",
        "--num_nodes=2",
        "--master_addr=127.0.0.1",
    ]
    found = reports(launch(*DEEPSPEED, *options, report, "--deepspeed", "ds.json", on=cluster))
    names = ("CUDA_VISIBLE_DEVICES", "CROSS_RANK", "CROSS_SIZE", "LOCAL_SIZE", "MASTER_ADDR")
    assert [tuple(map(rank["env"].get, names)) for rank in found] == [
        ("1", "0", "2", "1", "127.0.0.1"),
        (None, "1", "2", "1", "127.0.0.1"),
    ]
    assert [rank["argv"][1:] for rank in found] == [["--local_rank=0", "--deepspeed", "ds.json"]] * 2


def test_its_other_options(cluster, launch, report):
    options = ["--exclude", "alpha", "--num_gpus", 2, "--ssh_port", cluster["zeta"].port]
    found = reports(launch(*DEEPSPEED, *options, "--module", "train", on=cluster))
    assert [rank["argv"][1:] for rank in found] == [["--local_rank=0"], ["--local_rank=1"]]
    options = ["--hostfile", cluster.hostfile, "--no_ssh", "--node_rank=1", "--master_addr=127.0.0.1"]
    options += ["--master_port=29400", "--no_python", "--no_local_rank"]
    run = launch.run(*DEEPSPEED, *options, "sh", "-c", "echo $RANK $WORLD_SIZE $MASTER_PORT")
    assert run.out == "[alpha:2] 2 3 29400\n"


def test_deepspeed_env_is_read_from_home_and_then_here(cluster, launch, script, report):
    (launch.home / ".deepspeed_env").write_text("A=home\nB=home\nC=home\n")
    script("# tuning\nexport B='here $A'\nC=here\nD=$HOME/cache\n", ".deepspeed_env")
    run = launch(*DEEPSPEED, "--env", "C=given", report, on=cluster)
    env = reports(run)[2]["env"]
    assert [env[name] for name in "ABCD"] == ["home", "here $A", "given", f"{cluster['alpha'].home}/cache"]
    assert run.err.count("reading variables from") == 2


def test_ds_env_file_names_another(plan, launch, script, report):
    script("A=default", ".deepspeed_env")
    script("B=named", "other.env")
    assert plan(env={"DS_ENV_FILE": "other.env"})["nodes"][0]["env"].keys() & {"A", "B"} == {"B"}
    run = launch.run(report, env={"DS_ENV_FILE": "missing"})
    assert run.returncode == 2 and "DS_ENV_FILE names 'missing'" in run.err


@integration
def test_ranks_get_what_deepspeeds_own_launcher_gives(network, at, needs, script):
    needs("deepspeed")
    path = script("""
        import json, os, sys
        names = "RANK LOCAL_RANK WORLD_SIZE LOCAL_SIZE CROSS_RANK CROSS_SIZE MASTER_ADDR MASTER_PORT".split()
        os.write(1, f"GOT {json.dumps([sys.argv, [os.environ[name] for name in names]])}\\n".encode())
    """)
    hostfile = script("zeta slots=2\nalpha slots=2\n", "hostfile")
    options = ["--hostfile", hostfile, "--no_ssh", "--node_rank=1", "--master_addr=zeta", path, "--lr", "a b"]
    network.add_host("zeta")
    here = at(network.add_host("alpha"))
    runs = [
        here(*DEEPSPEED, *options),
        here(*options, program=[sys.executable, "-m", "deepspeed.launcher.runner"]),
    ]
    ours, theirs = (
        sorted(
            json.loads(line.partition("GOT ")[2]) for line in run.wait().out.splitlines() if "GOT " in line
        )
        for run in runs
    )
    assert len(ours) == 2 and ours == theirs


@integration
@pytest.mark.parametrize("options", [DEEPSPEED, ()], ids=["deepspeed", "default"])
def test_zero_trains_on_two_hosts(zero, check_training, options):
    run = zero(*options)
    check_training(run, size=2, steps=8)
    assert "rank 1 of 2" in (run.folder / "attempt-0" / "rank-1.out").read_text()


@integration
def test_a_failure_in_a_zero_job_is_reported_and_cleaned_up(zero, network):
    run = zero(*DEEPSPEED, "--env", "FAILING=1").wait(170)
    assert run.returncode == 1 and not running(network)
    assert "ZeroDivisionError" in run.err.rpartition("sshlaunch: rank 1 on alpha")[2]
