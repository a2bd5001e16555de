"""One unchanged script all-reduces under every launcher, each of them the real program."""

import importlib.util
import shlex
import sys

import pytest
from support import require, require_program

integration = pytest.mark.integration
PYTHON = sys.executable
ONE_NODE, ONE_EACH, TWO_AND_ONE = [(0, 0), (0, 1)], [(0, 0), (1, 0)], [(0, 0), (0, 1), (1, 0)]

# The function that submitit runs is the same script, and its output goes to the tasks' logs.
SUBMIT = """
    import functools, runpy, sys
    import submitit

    cluster, train, nodes, tasks = sys.argv[1:]
    executor = submitit.AutoExecutor("logs", cluster=cluster)
    executor.update_parameters(nodes=int(nodes), tasks_per_node=int(tasks), timeout_min=5)

    def main():
        sys.argv = [train]
        runpy.run_path(train)

    job = executor.submit(main)
    if cluster == "local":
        job.results()
    print(job.job_id)
"""


def output(run):
    assert run.wait().returncode == 0
    return [run.out]


@pytest.fixture
def batch(slurm):
    """Runs a shell command as an sbatch script, and returns its output."""

    def run(options, *command):
        wrap = shlex.join(map(str, command))
        job = slurm.run("sbatch", "--parsable", *options, f"--wrap={wrap}").stdout.strip()
        state, log = slurm.wait(job), (slurm.folder / f"slurm-{job}.out").read_text()
        assert state == "COMPLETED", log
        return [log]

    return run


@pytest.fixture
def submit(script):
    require(importlib.util.find_spec("submitit"), "needs submitit, of the integration extra")
    return [PYTHON, script(SUBMIT, "submit.py")]


@pytest.fixture
def mpirun():
    return [require_program("mpirun"), "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]


def test_alone(launch, all_reduce, check_job):
    check_job(output(launch(all_reduce, program=[PYTHON])), "empty", [(0, 0)])


@integration
@pytest.mark.parametrize("launcher", ["torchrun", "direct"])
def test_under_sshlaunch(network, launch, all_reduce, check_job, launcher):
    network.add_host("zeta", slots=2)
    network.add_host("alpha", slots=1)
    check_job(output(launch("--launcher", launcher, all_reduce, on=network)), "env", TWO_AND_ONE)


@integration
def test_under_torchrun(network, launch, all_reduce, check_job, leaks):
    leaks.allow_files("torchelastic_*")
    torchrun = [PYTHON, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    check_job(output(launch(all_reduce, program=torchrun, prefix=network.prefix)), "env", ONE_NODE)


@integration
def test_under_srun(slurm, launch, all_reduce, check_job):
    srun = ["srun", "--nodes=2", "--ntasks=3", PYTHON]
    check_job(
        output(launch(all_reduce, program=srun, prefix=slurm.prefix, env=slurm.env)), "slurm", TWO_AND_ONE
    )


@integration
def test_in_a_step_on_part_of_an_allocation(batch, all_reduce, check_job):
    srun = ["srun", "--nodes=1", "--ntasks=2", "--nodelist=node2", "--preserve-env"]
    check_job(batch(["--nodes=2", "--ntasks-per-node=2"], *srun, PYTHON, all_reduce), "slurm", ONE_NODE)


@integration
def test_a_batch_script_without_srun_is_one_process(batch, all_reduce, check_job):
    command = f"echo tasks=$SLURM_NTASKS; {shlex.join([PYTHON, str(all_reduce)])}"
    [log] = batch(["--ntasks=4"], "sh", "-c", command)
    assert "tasks=4" in log
    check_job([log], "empty", [(0, 0)])


@integration
def test_another_framework_can_use_the_exported_variables(slurm, launch, script):
    train = script("""
        import torch.distributed as dist
        from sshlaunch import distrib

        distrib.set_distrib_env("experiment")
        dist.init_process_group("gloo")
        distrib.init()
        dist.barrier()
        print(dist.get_rank(), dist.get_world_size(), distrib.get_master_addr())
        dist.destroy_process_group()
    """)
    [out] = output(launch(train, program=["srun", "--nodes=2", PYTHON], prefix=slurm.prefix, env=slurm.env))
    assert sorted(out.splitlines()) == ["0 2 node1", "1 2 node1"]


@integration
def test_under_submitit_on_slurm(slurm, launch, submit, all_reduce, check_job, tmp_path):
    [job] = output(launch("slurm", all_reduce, 2, 1, program=submit, prefix=slurm.prefix, env=slurm.env))
    assert slurm.wait(job.strip()) == "COMPLETED"
    check_job([log.read_text() for log in tmp_path.glob("logs/*.out")], "submitit", ONE_EACH)


@integration
def test_under_submitit_on_this_machine(network, launch, submit, all_reduce, check_job, tmp_path):
    output(launch("local", all_reduce, 1, 2, program=submit, prefix=network.prefix))
    check_job([log.read_text() for log in tmp_path.glob("logs/*.out")], "submitit", ONE_NODE)


@integration
def test_under_mpirun_on_one_host(network, launch, mpirun, all_reduce, check_job):
    run = launch("-n", 2, PYTHON, all_reduce, program=mpirun, prefix=network.prefix)
    check_job(output(run), "mpi", ONE_NODE)


@integration
@pytest.mark.parametrize(("mapping", "places"), [("slot", TWO_AND_ONE), ("node", [(0, 0), (1, 0), (0, 1)])])
def test_under_mpirun_on_two_hosts(network, launch, mpirun, all_reduce, check_job, mapping, places):
    network.add_host("zeta")
    network.add_host("alpha")
    hosts = [
        "--host",
        "zeta:2,alpha:1",
        "--map-by",
        mapping,
        "--mca",
        "plm_rsh_args",
        f"-F {network.ssh_config}",
    ]
    run = launch(*hosts, "-x", "MASTER_ADDR=zeta", PYTHON, all_reduce, program=mpirun, prefix=network.prefix)
    check_job(output(run), "mpi", places)


@integration
def test_under_mpirun_in_a_batch_script(batch, mpirun, all_reduce, check_job):
    check_job(batch(["--nodes=2", "--ntasks=3"], *mpirun, PYTHON, all_reduce), "mpi", TWO_AND_ONE)
