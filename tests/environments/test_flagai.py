"""FlagAI's launchers, called as its trainers call them."""

import json
import sys

import pytest
from support.scripts import reports

# As FlagAI's trainers do, it launches itself unless it is told not to, and knows each of its arguments.
TRAINER = """
    import argparse, json, os, sys
    from sshlaunch import launch_dist

    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--local_rank", "--local-rank", type=int)
    parser.add_argument("--not_call_launch", action="store_true")
    parser.add_argument("--lr", type=float)
    parser.add_argument("--name")
    if parser.parse_args().not_call_launch:
        print(json.dumps({"argv": sys.argv[1:], "env": dict(os.environ)}))
    else:
        defaults = dict(num_nodes=1, gpus_per_node=1, master_addr="localhost", hostfile="hostfile", nccl_info=False)
        launch_dist(training_script=sys.argv[0], **defaults | json.loads(os.environ["HOW"]))
"""

PLAIN = """
    import argparse, json
    parser = argparse.ArgumentParser()
    parser.add_argument("--gpu_nums", type=int, required=True)
    parser.add_argument("--local_rank", type=int, required=True)
    print(json.dumps(vars(parser.parse_args())))
"""


@pytest.fixture
def trainer(launch, script):
    # Written once, as several may be running from it.
    path = script(TRAINER)

    def start(prefix=(), **how):
        env = {"HOW": json.dumps(how, default=str)}
        return launch(path, program=[sys.executable], prefix=prefix, env=env)

    return start


@pytest.mark.parametrize(
    ("launcher", "flag", "level"),
    [
        pytest.param("distributed_torch", "--local-rank", "2", marks=pytest.mark.integration),
        ("distributed_deepspeed", "--local_rank", None),
    ],
)
def test_a_trainer_relaunches_itself_on_two_hosts(network, trainer, script, launcher, flag, level):
    zeta = network.add_host("zeta")
    network.add_host("alpha")
    script("zeta slots=4\nalpha slots=4\n", "hostfile")
    script('{"lr": 1e-5}', "config.json")
    how = {"num_nodes": 2, "gpus_per_node": 2, "master_port": 17750, "ssh_config": network.ssh_config}
    how |= {
        "training_script_paras": ["--training_script_config", "config.json"],
        "training_paras": ["--name", "a b"],
    }
    found = reports(trainer(network.prefix, launcher=launcher, **how))
    rest = ["--lr", "1e-05", "--name", "a b", "--not_call_launch"]
    assert [rank["argv"] for rank in found] == [[f"{flag}={local}", *rest] for local in (0, 1, 0, 1)]
    names = ("MASTER_ADDR", "MASTER_PORT", "NCCL_NET_GDR_LEVEL")
    assert {tuple(map(rank["env"].get, names)) for rank in found} == {(zeta.address, "17750", level)}


def test_with_one_node_the_default_hostfile_may_be_missing(trainer):
    how = {"launcher": "distributed_deepspeed", "training_paras": None}
    [found] = reports(trainer(**how, training_script_paras="--name='a b'"))
    assert found["argv"] == ["--local_rank=0", "--name=a b", "--not_call_launch"]
    for run in (trainer(**how, num_nodes=2), trainer(**how, hostfile="mine"), trainer(launcher="direct")):
        assert run.wait().returncode == 1 and "InputError" in run.err and "starting" not in run.err


def test_several_nodes_come_from_the_default_hostfile(plan, script):
    script("a slots=1\nb slots=1\n", "hostfile")
    options = ["--launcher", "distributed_torch", "--num-nodes", 2]
    found = plan(*options, env={"NCCL_NET_GDR_LEVEL": "SYS"})["nodes"]
    assert [(node["host"], node["env"]["NCCL_NET_GDR_LEVEL"]) for node in found] == [
        ("a", "SYS"),
        ("b", "SYS"),
    ]
    [alone] = plan("--launcher", "distributed_torch")["nodes"]
    assert alone["host"] == "localhost" and "NCCL_NET_GDR_LEVEL" not in alone["env"]


def test_simple_torch_runs_a_plain_script(launch, script):
    call = "from sshlaunch import *; launch_dist(launcher='simple_torch', gpus_per_node=2, training_script='train.py')"
    script(PLAIN)
    found = reports(launch("-c", call, program=[sys.executable]))
    assert found == [{"gpu_nums": 2, "local_rank": 0}, {"gpu_nums": 2, "local_rank": 1}]


def test_a_config_file_is_expanded_under_any_launcher(script, report, launch):
    script('{"name": "", "lr": null, "sizes": [1, 2]}', "config.json")
    call = "import sshlaunch, sys\n"
    call += "sshlaunch.launch_dist('train.py', launcher='direct', training_script_paras=sys.argv[1:])"
    [found] = reports(
        launch("-c", call, "-a", "--training_script_config=config.json", "-z", program=[sys.executable])
    )
    assert found["argv"][1:] == ["-a", "--name", "--lr", "None", "--sizes", "[1, 2]", "-z"]
    run = launch.run("-c", call, "--training_script_config", program=[sys.executable])
    assert "needs the path of a JSON file" in run.err
