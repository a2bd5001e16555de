"""What the variables of each launcher mean, and which ones we export."""

import os
import sys

import pytest

from sshlaunch import distrib
from sshlaunch.distrib.environment import port_choices
from sshlaunch.errors import SshlaunchError

BATCH = {
    "SLURM_JOB_ID": 7,
    "SLURM_JOB_NODELIST": "n[07-09]",
    "SLURM_NTASKS": 12,
    "SLURM_PROCID": 0,
    "SLURM_LOCALID": 0,
    "SLURM_NODEID": 0,
}
STEP = BATCH | {
    "SLURM_STEP_ID": 0,
    "SLURM_STEP_NODELIST": "n[08-09]",
    "SLURM_STEP_NUM_NODES": 2,
    "SLURM_STEP_NUM_TASKS": 5,
    "SLURM_GTIDS": "3,4",
    "SLURM_PROCID": 4,
    "SLURM_LOCALID": 1,
    "SLURM_NODEID": 1,
}
SUBMITIT_LOCAL = {"SUBMITIT_EXECUTOR": "local", "SUBMITIT_LOCAL_GLOBALID": 1, "SUBMITIT_LOCAL_NTASKS": 2}
MPI = {
    "OMPI_COMM_WORLD_RANK": 5,
    "OMPI_COMM_WORLD_SIZE": 6,
    "OMPI_COMM_WORLD_LOCAL_RANK": 1,
    "OMPI_COMM_WORLD_LOCAL_SIZE": 2,
}
TORCHRUN = {"RANK": 8, "WORLD_SIZE": 9, "LOCAL_RANK": 0, "GROUP_RANK": 1, "GROUP_WORLD_SIZE": 2}
ALONE = (0, 1, 0, 0, 1, "empty")

SPECS = {
    "nothing": ({}, ALONE),
    "rank without world size": ({"RANK": 3}, ALONE),
    "empty values": ({"RANK": "", "WORLD_SIZE": ""}, ALONE),
    "rank and world size only": ({"RANK": 1, "WORLD_SIZE": 2}, (1, 2, 1, 0, 1, "env")),
    "local size only": ({"RANK": 5, "WORLD_SIZE": 8, "LOCAL_WORLD_SIZE": 4}, (5, 8, 1, 1, 2, "env")),
    "torchrun": (TORCHRUN, (8, 9, 0, 1, 2, "env")),
    "torchrun under srun": (STEP | TORCHRUN, (8, 9, 0, 1, 2, "env")),
    "rank copied from slurm": (STEP | {"RANK": 4, "WORLD_SIZE": 5}, (4, 5, 1, 1, 2, "env")),
    "step": (STEP, (4, 5, 1, 1, 2, "slurm")),
    "batch script": (BATCH, ALONE),
    "batch script with a step id": (STEP | {"SLURM_STEP_ID": -5}, ALONE),
    "salloc's shell": (STEP | {"SLURM_STEP_ID": 4294967290}, ALONE),
    "submitit on slurm": (STEP | {"SUBMITIT_EXECUTOR": "slurm"}, (4, 5, 1, 1, 2, "submitit")),
    "submitit without srun": (BATCH | {"SUBMITIT_EXECUTOR": "slurm"}, ALONE),
    "local submitit in a step": (STEP | SUBMITIT_LOCAL, (1, 2, 1, 0, 1, "submitit")),
    "mpi": (MPI, (5, 6, 1, 2, 3, "mpi")),
    "a step comes before mpi": (STEP | MPI, (4, 5, 1, 1, 2, "slurm")),
    "mpirun in a step": (STEP | MPI | {"OMPI_COMMAND": "python"}, (5, 6, 1, 2, 3, "mpi")),
}


@pytest.mark.parametrize(("variables", "spec"), SPECS.values(), ids=SPECS)
def test_the_spec_is_the_same_before_and_after_exporting(environ, variables, spec):
    environ(**variables, MASTER_ADDR="first")
    assert distrib.get_distrib_spec() == spec
    distrib.set_distrib_env()
    assert distrib.get_distrib_spec() == spec
    assert distrib.rank() == distrib.get_global_rank() == spec[0]
    assert distrib.world_size() == distrib.get_world_size() == spec[1]
    assert distrib.get_local_rank() == spec[2]
    assert distrib.is_master() == (spec[0] == 0)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"RANK": "x", "WORLD_SIZE": 2}, "RANK is 'x'"),
        ({"RANK": -1, "WORLD_SIZE": 2}, "RANK is '-1'"),
        ({"RANK": 0, "WORLD_SIZE": 0}, "WORLD_SIZE is '0'"),
        ({"RANK": 2, "WORLD_SIZE": 2}, "RANK is 2 but WORLD_SIZE is 2"),
        ({"OMPI_COMM_WORLD_RANK": 0}, "OMPI_COMM_WORLD_SIZE is not set"),
        ({"MASTER_PORT": "http"}, "MASTER_PORT is 'http'"),
        (MPI, "mpirun -x MASTER_ADDR="),
    ],
)
def test_an_unusable_variable_is_named(environ, variables, message):
    environ(**variables)
    with pytest.raises(SshlaunchError, match=message):
        distrib.set_distrib_env()


def test_a_step_exports_its_own_first_node_and_layout(environ):
    environ(**STEP)
    port, before = distrib.get_master_port(7), set(os.environ)
    distrib.set_distrib_env()
    assert {name: value for name, value in os.environ.items() if name not in before} == {
        "MASTER_ADDR": "n08",
        "MASTER_PORT": str(port),
        "RANK": "4",
        "WORLD_SIZE": "5",
        "LOCAL_RANK": "1",
        "LOCAL_WORLD_SIZE": "2",
        "GROUP_RANK": "1",
        "GROUP_WORLD_SIZE": "2",
        "NODE_RANK": "1",
    }


def test_variables_that_are_set_are_kept(environ):
    environ(**STEP, MASTER_ADDR="fast-n08", MASTER_PORT=1234, LOCAL_RANK=0)
    distrib.set_distrib_env()
    assert (distrib.get_master_addr(), distrib.get_master_port(7)) == ("fast-n08", 1234)
    assert os.environ["LOCAL_RANK"] == "0"


def test_the_port_depends_on_the_job_the_step_and_the_signature_but_not_the_rank(environ):
    def port(signature=None, **changes):
        environ(**STEP | changes)
        return distrib.get_master_port(signature=signature)

    assert port() == port(SLURM_PROCID=0)
    assert len({port(), port("lr=0.1"), port(SLURM_JOB_ID=8), port(SLURM_STEP_ID=1)}) == 4


def test_ports_stay_below_the_ephemeral_range(environ):
    assert all(20000 <= distrib.get_master_port(job) < 32768 for job in range(500))
    assert port_choices(32766, 3) == [32766, 32767, 20000]


@pytest.mark.parametrize(
    ("variables", "answers"),
    [({}, (False, False)), (BATCH, (False, True)), (STEP | {"TORCHELASTIC_RUN_ID": "none"}, (True, False))],
)
def test_it_tells_torchrun_from_slurm(environ, variables, answers):
    environ(**variables)
    assert (distrib.is_torch_run(), distrib.is_slurm_job()) == answers


def test_nothing_short_of_a_group_imports_torch(launch, script):
    train = script("""
        import sys
        from sshlaunch import distrib

        distrib.init()
        distrib.set_distrib_env()
        print(distrib.rank(), "torch" in sys.modules)
    """)
    assert launch.run(train, program=[sys.executable]).out == "0 False\n"
