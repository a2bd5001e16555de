"""Hosts from a scheduler's variables. These simulate it; test_slurm.py has a real one."""

import socket

import pytest
from support.scripts import DIRECT, reports

from sshlaunch import SshlaunchError
from sshlaunch.hosts.schedulers import find_allocation
from sshlaunch.inputs.selection import select_hosts
from sshlaunch.inputs.spec import JobOptions

SLURM = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[09-10]", "SLURM_NTASKS": "64"}


def pool(**environ):
    return list(find_allocation(environ).pool.items())


@pytest.mark.parametrize(
    ("more", "slots"),
    [
        ({}, None),
        ({"SLURM_GPUS_PER_NODE": "8"}, 8),
        ({"SLURM_GPUS_PER_NODE": "a100:4,v100:2"}, 6),
        ({"SLURM_GPUS_PER_NODE": "2080:4"}, 4),
        ({"SLURM_GPUS_ON_NODE": "4"}, None),
    ],
)
def test_slurms_slots_are_gpus_or_left_to_the_host(more, slots):
    assert pool(**SLURM, **more) == [("n09", slots), ("n10", slots)]


def test_the_count_of_this_node_is_enough_for_a_job_of_one():
    assert pool(SLURM_NODELIST="n1", SLURM_GPUS_ON_NODE="4") == [("n1", 4)]


def test_pbs_lists_cpus_which_are_not_slots(script):
    nodes = str(script("b\nb\nb\na\na\na\n", "nodes"))
    assert pool(PBS_NODEFILE=nodes, PBS_GPUFILE=nodes + "-missing") == [("b", None), ("a", None)]
    assert pool(PBS_NODEFILE=nodes, CUDA_VISIBLE_DEVICES="GPU-1f,GPU-2e") == [("b", 2), ("a", 2)]


def test_torque_names_each_hosts_devices(script):
    nodes = script("my-gpu1.site\nmy-gpu1.site\ncpu.site\nb.site\n", "nodes")
    gpus = script("my-gpu1-gpu2\nmy-gpu1-gpu3\nb-gpu0\n", "gpus")
    found = find_allocation({"PBS_NODEFILE": str(nodes), "PBS_GPUFILE": str(gpus)}).pool.hosts
    assert [(host.name, host.devices) for host in found] == [("my-gpu1.site", ("2", "3")), ("b.site", ("0",))]


def test_lsf_has_three_ways_to_list_hosts(script):
    both = [("b", None), ("a", None)]
    assert pool(LSB_MCPU_HOSTS="b 16 a 16 ") == pool(LSB_HOSTS="b b a") == both
    assert pool(LSB_DJOB_HOSTFILE=str(script("b\nb\na\n", "hosts"))) == both


def test_grid_engine_lists_cpus_and_queues(script):
    nodes = str(script("b 16 all.q@b UNDEFINED\na 8 all.q@a <NULL>\nb 4 long.q@b UNDEFINED\n", "nodes"))
    assert pool(PE_HOSTFILE=nodes) == [("b", None), ("a", None)]
    assert pool(PE_HOSTFILE=nodes, CUDA_VISIBLE_DEVICES="0,1") == [("b", 2), ("a", 2)]


def test_a_grid_engine_job_with_only_this_machine_stays_local(script):
    nodes = script(f"{socket.gethostname()}.site 8 all.q@here UNDEFINED\n", "nodes")
    assert select_hosts(JobOptions(), {"PE_HOSTFILE": str(nodes)}).route == "local"


@pytest.mark.parametrize(
    ("environ", "name"),
    [
        ({"SLURM_JOB_NODELIST": "n[1-"}, "Slurm"),
        ({"PBS_NODEFILE": "/missing"}, "PBS"),
        ({"PBS_NODEFILE": "/dev/null"}, "PBS"),
        ({"LSB_HOSTS": "-o"}, "LSF"),
        ({"PE_HOSTFILE": "/missing"}, "Grid Engine"),
        ({"PE_HOSTFILE": "/dev/null"}, "Grid Engine"),
    ],
)
def test_a_list_that_cannot_be_read_is_never_a_local_run(environ, name):
    with pytest.raises(SshlaunchError, match=rf"(?s)cannot read this {name} job's hosts.*-H"):
        find_allocation(environ)


@pytest.mark.parametrize(
    ("options", "has_srun", "route", "hosts"),
    [
        ({}, True, "srun", ["n09", "n10"]),
        ({}, False, "ssh", ["n09", "n10"]),
        ({"exclude": "n09"}, True, "srun", ["n10"]),
        ({"transport": "openssh"}, True, "ssh", ["n09", "n10"]),
        ({"hosts": "n10"}, True, "ssh", ["n10"]),
        ({"hosts": "n10", "transport": "srun"}, True, "srun", ["n10"]),
    ],
)
def test_the_way_to_slurms_hosts(monkeypatch, tmp_path, options, has_srun, route, hosts):
    (tmp_path / "srun").touch(0o755 if has_srun else 0o644)
    monkeypatch.setenv("PATH", str(tmp_path))
    source = select_hosts(JobOptions(**options), SLURM)
    assert (source.route, list(source.pool)) == (route, hosts)


def test_srun_needs_an_allocation_and_the_program(launch, report, tmp_path):
    run = launch.run("--transport", "srun", "-w", "n1", report)
    assert run.returncode == 2 and "under sbatch or salloc" in run.err
    run = launch.run("--transport", "srun", report, env=SLURM | {"PATH": tmp_path})
    assert run.returncode == 255 and "there is no srun on PATH" in run.err


@pytest.mark.parametrize("scheduler", ["PBS", "LSF", "Grid Engine"])
def test_a_job_runs_on_the_granted_hosts_over_ssh(cluster, launch, script, report, scheduler):
    if scheduler == "PBS":
        env = {"PBS_NODEFILE": script("alpha\n" * 4 + "zeta\n" * 4, "nodes")}
    elif scheduler == "LSF":
        env = {"LSB_MCPU_HOSTS": "alpha 4 zeta 4"}
    else:
        env = {"PE_HOSTFILE": script("alpha 4 q@alpha UNDEFINED\nzeta 4 q@zeta UNDEFINED\n", "nodes")}
    run = launch(*DIRECT, report, on=cluster, hostfile=False, env=env | {"CUDA_VISIBLE_DEVICES": "0,1"})
    assert [found["env"]["NODE_RANK"] for found in reports(run)] == ["0", "0", "1", "1"]
    assert f"hosts from the {scheduler} allocation: alpha,zeta" in run.err and "[zeta:3]" in run.out
