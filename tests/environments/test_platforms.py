"""SageMaker and TF_CONFIG, simulated, and compared with SageMaker's real training toolkit."""

import json
import os
import sys
from pathlib import Path

import pytest
from support import require
from support.scripts import DIRECT, reports

from sshlaunch import SshlaunchError
from sshlaunch.hosts.platforms import find_platform

integration = pytest.mark.integration
HOSTS = ["algo-1", "algo-2"]
SAGEMAKER = {"SM_HOSTS": json.dumps(HOSTS), "SM_CURRENT_HOST": "algo-2"}
RDMA = ["ml.p4d.24xlarge", "ml.p4de.24xlarge", "ml.trn1.32xlarge", "ml.p6e-gb200.36xlarge"]
P5 = ["ml.p5.48xlarge", "ml.p5e.48xlarge"]
EFA = [*RDMA, *P5, "ml.g4dn.8xlarge", "ml.g4dn.12xlarge", "ml.g5.48xlarge", "ml.p3dn.24xlarge"]

# SageMaker writes every value as a string, which its SDK has JSON-encoded and other callers have not.
HYPERPARAMETERS = {
    "lr": "1e-5", "epochs": "3", "n": "-1", "name": '"first try"', "raw": "s3://bucket/a b", "on": "true",
    "off": "False", "none": "null", "empty": "", "sizes": '[1, "a", null]', "optim": '{"b": [2], "a": true}',
    "Upper": '"é $HOME"', "quoted": '"007"', "bare": 0.5, "sagemaker_program": '"train.py"',
    "sagemaker_region": '"us-east-1"',
}  # fmt: skip

TOOLKIT = """
    import json, sagemaker_training
    from sagemaker_training import environment

    found = environment.Environment()
    types = {"efa": sagemaker_training.SM_EFA_NCCL_INSTANCES, "rdma": sagemaker_training.SM_EFA_RDMA_INSTANCES}
    hosts = found.distribution_hosts
    print(json.dumps({"args": found.to_cmd_args(), "env": found.to_env_vars(), "hosts": hosts, **types}))
"""


def tf_config(kind, index=0, **cluster):
    cluster = cluster or {"worker": ["alpha:1", "beta:1"], "chief": ["zeta:2222"], "ps": ["other:1"]}
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": kind, "index": index}})}


@pytest.fixture
def opt_ml(script, tmp_path):
    """Writes a host's own /opt/ml, and returns the variable that points to it."""

    def write(host, kind="ml.p4d.24xlarge", groups=None, distributed=None):
        config = {"hosts": HOSTS, "current_host": host, "network_interface_name": "eth0"}
        config |= {"current_instance_type": kind, "current_group_name": "one", "instance_groups": []}
        for name, hosts in (groups or {}).items():
            config["instance_groups"].append(
                {"instance_group_name": name, "instance_type": kind, "hosts": hosts}
            )
            config |= {"hosts": sorted({*config["hosts"], *hosts})} | (
                {"current_group_name": name} if host in hosts else {}
            )
        named = {"sagemaker_distribution_instance_groups": json.dumps(distributed)} if distributed else {}
        files = {"resourceconfig": config, "hyperparameters": HYPERPARAMETERS | named, "inputdataconfig": {}}
        for name, content in files.items():
            script(json.dumps(content), f"{host}/input/config/{name}.json")
        return {"SAGEMAKER_BASE_DIR": str(tmp_path / host)}

    return write


@pytest.fixture
def algos(network):
    return [network.add_host(name) for name in HOSTS]


@pytest.mark.parametrize("kind", [*EFA, "ml.g5.xlarge"])
def test_efa_is_chosen_by_instance_type(opt_ml, kind):
    for environ in (opt_ml("algo-1", kind), SAGEMAKER | {"SM_CURRENT_INSTANCE_TYPE": kind}):
        env = find_platform(environ).env
        assert env.get("FI_PROVIDER") == ("efa" if kind in EFA else None)
        assert env.get("FI_EFA_USE_DEVICE_RDMA") == ("1" if kind in RDMA else None)


@pytest.mark.parametrize(
    ("gpus", "neurons", "slots"), [("8", "32", 8), ("0", "32", 32), ("0", "0", 1), ("", "", 1)]
)
def test_ranks_are_gpus_or_else_neuron_cores(gpus, neurons, slots):
    assert find_platform(SAGEMAKER | {"SM_NUM_GPUS": gpus, "SM_NUM_NEURONS": neurons}).slots == slots


def test_variables_come_before_the_file(opt_ml):
    found = find_platform(opt_ml("algo-1") | SAGEMAKER | {"SM_NETWORK_INTERFACE_NAME": "ens5"})
    assert (found.node_rank, found.env["NCCL_SOCKET_IFNAME"]) == (1, "ens5")


GROUPS = {"data": ["algo-1"], "train": ["algo-2", "algo-3"], "more": ["algo-4"]}


def test_only_the_instance_groups_of_the_distribution_are_in_the_job(opt_ml):
    found = find_platform(opt_ml("algo-3", groups=GROUPS, distributed=["train", "more"]))
    assert (found.hosts, found.node_rank) == (("algo-2", "algo-3", "algo-4"), 1)
    assert find_platform(opt_ml("algo-3", groups=GROUPS)).hosts == ("algo-2", "algo-3")
    with pytest.raises(SshlaunchError, match="algo-1 is in none of them"):
        find_platform(opt_ml("algo-1", groups=GROUPS, distributed=["train"]))


def test_the_chief_is_node_0():
    found = [find_platform(tf_config(*task)) for task in (("chief", 0), ("worker", 0), ("worker", 1))]
    assert [one.node_rank for one in found] == [0, 1, 2]
    assert {(one.hosts, one.port) for one in found} == {(("zeta", "alpha", "beta"), 2222)}
    assert find_platform(tf_config("master", master=["[fd77::2]:9"])).hosts == ("fd77::2",)
    assert find_platform({"TF_CONFIG": '{"environment": "cloud"}'}) is None


@pytest.mark.parametrize(
    ("environ", "text"),
    [
        (SAGEMAKER | {"SM_HOSTS": "algo-1,algo-2"}, "SM_HOSTS: expected a JSON list"),
        (SAGEMAKER | {"SM_CURRENT_HOST": "algo-3"}, "Check SM_CURRENT_HOST"),
        (SAGEMAKER | {"SM_NUM_GPUS": "all"}, "SM_NUM_GPUS: expected a whole number"),
        (SAGEMAKER | {"SM_NUM_GPUS": "1000000000"}, "more than the limit"),
        ({"TF_CONFIG": "{"}, "TF_CONFIG: expected a JSON object"),
        (tf_config("ps"), "should not launch the job"),
        (tf_config("worker", 2), "should not launch the job"),
        (tf_config("chief", chief=["zeta"]), "HOST:PORT"),
        (tf_config("chief", chief=["zeta:70000"]), "TF_CONFIG: 70000 is no port"),
        (tf_config("chief", chief=[":1"]), "not a host name"),
    ],
)
def test_a_broken_description_is_an_error(environ, text):
    with pytest.raises(SshlaunchError, match=text):
        find_platform(environ)


def test_a_named_hostfile_overrules_the_platform_but_a_count_cannot(plan, launch, report):
    assert [node["host"] for node in plan("-w", "a,b", env=SAGEMAKER)["nodes"]] == ["a", "b"]
    run = launch.run("--dry-run", "--nnodes", 3, report, env=SAGEMAKER)
    assert run.returncode == 2 and "SageMaker runs this command on 2 nodes" in run.err


def test_the_users_values_win(algos, at, opt_ml, report):
    names = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "NCCL_SOCKET_IFNAME", "FI_PROVIDER")
    names += ("FI_EFA_USE_DEVICE_RDMA",)
    env = opt_ml("algo-2") | {"SM_NUM_GPUS": 2}
    plain = at(algos[1])(*DIRECT, report, env=env)
    options = [
        "--num-gpus",
        3,
        "--master-addr",
        algos[0].address,
        "--master-port",
        99,
        "--env",
        "FI_PROVIDER=tcp",
    ]
    own = at(algos[1])(*DIRECT, *options, report, env=env | {"NCCL_SOCKET_IFNAME": "e", names[-1]: 0})
    assert " ".join(map(reports(plain)[0]["env"].get, names)) == "2 4 algo-1 7777 eth0 efa 1"
    assert " ".join(map(reports(own)[0]["env"].get, names)) == f"3 6 {algos[0].address} 99 e tcp 0"


NEURON = {"SM_HOSTS": '["algo-1"]', "SM_CURRENT_HOST": "algo-1", "RUN_NEURON_PARALLEL_COMPILE": 1}


def test_a_missing_neuron_compiler_is_named(algos, at, report):
    run = at(algos[0])(report, env=NEURON).wait()
    assert run.returncode == 255 and "could not start neuron_parallel_compile" in run.err


@integration
@pytest.mark.parametrize("status", [0, 3])
def test_neurons_compiler_runs_around_torchrun_and_is_waited_for(algos, at, script, report, tmp_path, status):
    source = f'#!/bin/sh\nEXTRACT_GRAPHS=1 "$@" && touch compiled && exit {status}'
    script(source, "bin/neuron_parallel_compile").chmod(0o755)
    run = at(algos[0])(
        report, env=NEURON | {"SM_NUM_NEURONS": 2, "PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
    )
    assert run.wait().returncode == (255 if status else 0)
    assert run.out.count('"EXTRACT_GRAPHS": "1"') == 2 and (tmp_path / "compiled").exists()


@integration
def test_two_sagemaker_hosts_all_reduce(algos, at, opt_ml, all_reduce, check_sums):
    runs = [at(algos[0])(all_reduce, env=opt_ml("algo-1")), at(algos[1])(all_reduce, env=SAGEMAKER)]
    check_sums(runs, HOSTS)


@integration
def test_the_toolkit_agrees(algos, at, opt_ml, script, report):
    # The Makefile keeps it apart, as what it depends on is large and not needed for this.
    toolkit = Path(sys.prefix) / "sagemaker"
    require(toolkit.is_dir(), "needs sagemaker-training, which `make integration` installs")
    base, here = opt_ml("algo-2"), at(algos[1])
    run = here(script(TOOLKIT, "toolkit.py"), program=[sys.executable], env=base | {"PYTHONPATH": toolkit})
    assert run.wait().returncode == 0
    theirs = json.loads(run.out.splitlines()[-1])
    assert (sorted(theirs["efa"]), sorted(theirs["rdma"])) == (sorted(EFA), sorted(RDMA + P5))

    hparams = Path(base["SAGEMAKER_BASE_DIR"], "input/config/hyperparameters.json")
    [ours] = reports(
        here(*DIRECT, "--hparams", hparams, "--hparams-style", "sagemaker", report, env=theirs["env"])
    )
    assert ours["argv"][1:] == theirs["args"] and len(theirs["args"]) == 28
    names = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "NCCL_SOCKET_IFNAME", "FI_PROVIDER")
    assert " ".join(map(ours["env"].get, names)) == "1 2 algo-1 eth0 efa"


@integration
def test_the_toolkit_agrees_on_instance_groups(launch, opt_ml, script):
    base = opt_ml("algo-3", groups=GROUPS, distributed=["train", "more"])
    toolkit = {"PYTHONPATH": Path(sys.prefix) / "sagemaker"}
    run = launch.run(script(TOOLKIT, "toolkit.py"), program=[sys.executable], env=base | toolkit)
    theirs = json.loads(run.out.splitlines()[-1])
    assert list(find_platform(base).hosts) == list(find_platform(theirs["env"]).hosts) == theirs["hosts"]
    assert theirs["hosts"] == ["algo-2", "algo-3", "algo-4"]
