"""The Slurm that the other tests rely on behaves as a cluster does."""

import pytest
from support import wait_for

pytestmark = pytest.mark.integration


def test_tasks_run_on_both_nodes_with_their_gpus(slurm, launch):
    task = "echo $(hostname) $SLURM_CPUS_ON_NODE $SLURM_GPUS_ON_NODE $CUDA_VISIBLE_DEVICES"
    salloc = ["salloc", "--nodes=2", "--gpus-per-node=2", "--cpus-per-task=4"]
    run = launch.run("srun", "sh", "-c", task, program=salloc, prefix=slurm.prefix, env=slurm.env)
    assert sorted(run.out.splitlines()) == ["node1 4 2 0,1", "node2 4 2 0,1"]


def test_a_batch_job_starts_and_can_be_cancelled(slurm):
    job = slurm.run("sbatch", "--parsable", "--nodes=2", "--wrap=srun sleep 600").stdout.strip()
    wait_for(lambda: sum(p.name() == "sleep" for p in slurm.network.processes()) == 2)
    slurm.run("scancel", job)
    assert slurm.wait(job) == "CANCELLED"
