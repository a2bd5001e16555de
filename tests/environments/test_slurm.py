"""sshlaunch inside the allocations of a real Slurm."""

import json
import os
import shlex
import signal
import sys

import pytest
from support import wait_for
from support.scripts import DIRECT, FAMILY, READY, ready, reports, running

from sshlaunch.hosts.schedulers import find_allocation

pytestmark = pytest.mark.integration
SSHLAUNCH = [sys.executable, "-m", "sshlaunch"]

# What was asked for, and then the GPUs and CPUs that each node is granted.
GRANTS = {
    "--gpus-per-node=1 --cpus-per-task=3": [(1, 3), (1, 3)],
    "--gres=gpu:2 --ntasks-per-node=2 --cpus-per-task=2": [(2, 4), (2, 4)],
    "--gpus=3": [(2, 1), (1, 1)],
    "--gpus-per-task=1 --ntasks=3 --cpus-per-task=2": [(2, 4), (1, 2)],
    "--gpus=4 --ntasks-per-gpu=1": [(2, 2), (2, 2)],
    "--exclusive": [(2, 4), (2, 4)],
    "--ntasks-per-node=4": [(0, 4), (0, 4)],
}

# It saves for as long as the test says, which shows that nothing cuts the grace short.
SAVES = """
    import os, signal, subprocess, sys, time

    def save(*_):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        print("saving")
        while not os.path.exists("finish"):
            time.sleep(0.02)
        print("saved")
        sys.exit()

    signal.signal(signal.SIGTERM, save)
    signal.signal(signal.SIGUSR1, lambda *_: print("warned"))
    subprocess.Popen(["sh", "-c", "trap '' TERM USR1; exec sleep 600"], start_new_session=True)
    print("ready", os.getpid())
    time.sleep(600)
"""


@pytest.fixture
def salloc(slurm, launch):
    """Starts a command in a new allocation of both nodes."""

    def start(options, *command):
        program = ["salloc", "--quiet", "--nodes=2", *options.split()]
        return launch(*command, program=program, prefix=slurm.prefix, env=slurm.env)

    return start


class Batch:
    """A batch job on both nodes. As with a Run, `out` is its output."""

    def __init__(self, slurm, launch, options, *command):
        words = ["--parsable", "--nodes=2", f"--output={slurm.folder}/%j.out", *options.split()]
        wrap = f"--wrap={shlex.join(map(str, command))}"
        self.id = launch.run(*words, wrap, program=["sbatch"], prefix=slurm.prefix, env=slurm.env).out.strip()
        self._slurm = slurm

    @property
    def out(self):
        path = self._slurm.folder / f"{self.id}.out"
        return path.read_text() if path.exists() else ""

    def wait(self):
        self.returncode = 0 if self._slurm.wait(self.id) == "COMPLETED" else 1
        return self

    def transcript(self):
        return self.out


@pytest.fixture
def sbatch(slurm, launch):
    return lambda *args: Batch(slurm, launch, *args)


def records(launch):
    return [json.loads(path.read_text()) for path in launch.runs_folder.glob("*/run.json")]


def left_on(slurm):
    """Slurm ends what a job leaves, so this is of interest only while the allocation lasts."""
    return [process for process in running(slurm.network) if process.pid not in slurm.own_pids()]


@pytest.mark.parametrize("submit", ["salloc", "sbatch"])
def test_one_rank_for_each_granted_gpu_with_all_the_cpus(request, slurm, report, submit):
    for options, nodes in GRANTS.items():
        job = request.getfixturevalue(submit)(f"--job-name=mine {options}", *SSHLAUNCH, *DIRECT, report)
        names = ("SLURMD_NODENAME", "CUDA_VISIBLE_DEVICES", "SLURM_CPUS_ON_NODE", "SLURM_JOB_NAME")
        assert [tuple(map(found["env"].get, names)) for found in reports(job)] == [
            (f"node{number}", ",".join(map(str, range(gpus))) or None, str(cpus), "mine")
            for number, (gpus, cpus) in enumerate(nodes, 1)
            for _ in range(gpus or 1)
        ], options
    assert not any("Accepted" in node.log.read_text() for node in slurm.nodes.values())


def test_every_task_of_an_array_gets_its_own_grant(slurm, sbatch, report):
    job = sbatch("--array=0-1 --gpus=3", *SSHLAUNCH, *DIRECT, report)
    wait_for(lambda: slurm.state(job.id).split() == ["COMPLETED"] * 2)
    assert [path.read_text().count('"argv"') for path in slurm.folder.glob("*.out")] == [3, 3]


def test_ranks_on_uneven_nodes_all_reduce(sbatch, all_reduce, check_sums):
    check_sums([sbatch("--gpus=3", *SSHLAUNCH, *DIRECT, all_reduce)], ["node1", "node1", "node2"])


def test_options_narrow_the_allocation_or_choose_ssh(salloc, slurm, report):
    [found] = reports(salloc("--gres=gpu:2", *SSHLAUNCH, *DIRECT, "-x", "node1", "--num-gpus", 1, report))
    assert found["env"]["SLURMD_NODENAME"] == "node2"
    ssh = ["--transport", "fabric", "-F", slurm.network.ssh_config]
    found = reports(salloc("--gpus-per-node=2", *SSHLAUNCH, *DIRECT, *ssh, report))
    assert ["SSH_CONNECTION" in rank["env"] for rank in found] == [True] * 4
    assert all("Accepted" in node.log.read_text() for node in slurm.nodes.values())


def test_a_node_outside_the_allocation_is_refused(salloc, report):
    run = salloc(
        "--nodes=1 --nodelist=node1", *SSHLAUNCH, "--transport", "srun", "-w", "node2", report
    ).wait()
    assert run.returncode == 255 and "srun could not start a step there" in run.err


def test_bytes_pass_through_srun_unchanged(salloc, launch, script):
    path = script("""
        import sys
        for stream in (sys.stdout, sys.stderr):
            stream.buffer.write(bytes(range(256)) * 8192)
    """)
    # srun would take these for its own options.
    meddling = ["env", "SLURM_LABELIO=1", "SLURM_STDOUTMODE=elsewhere"]
    assert salloc("", *meddling, *SSHLAUNCH, *DIRECT, "--show-ranks", 0, path).wait().returncode == 0
    logs = list(launch.runs_folder.glob("*/attempt-0/rank-*"))
    assert [log.read_bytes() == bytes(range(256)) * 8192 for log in logs] == [True] * 4


def test_exec_and_check_use_the_allocation(salloc, slurm):
    run = salloc("--gpus=3", *SSHLAUNCH, "exec", "echo $(hostname) $CUDA_VISIBLE_DEVICES").wait()
    assert sorted(line.split(maxsplit=1)[1] for line in run.out.splitlines()) == ["node1 0,1", "node2 0"]
    run = salloc("", *SSHLAUNCH, "check", "--json").wait()
    assert run.returncode == 0 and "node1" in run.out and "node2" in run.out
    assert not any("Accepted" in node.log.read_text() for node in slurm.nodes.values())


def test_a_failure_is_reported_and_its_code_is_the_jobs(salloc, script, tmp_path):
    run = salloc("", *SSHLAUNCH, *DIRECT, script(FAMILY))
    ready(run, 2)
    (tmp_path / "fail-1").touch()
    assert run.wait().returncode == 1
    assert "rank 1 on node2" in run.err and "ValueError: bad batch" in run.err


@pytest.mark.parametrize(
    ("submit", "srun", "launcher"),
    [("salloc", [], "direct"), ("sbatch", [], "torchrun"), ("sbatch", ["srun"], "direct")],
)
def test_scancel_is_a_stop_with_time_to_save(
    request, slurm, launch, script, tmp_path, submit, srun, launcher
):
    restarts = [] if srun else ["--max-restarts", 1]
    job = request.getfixturevalue(submit)(
        "", *srun, *SSHLAUNCH, "--launcher", launcher, *restarts, script(SAVES)
    )
    wait_for(lambda: len(READY.findall(job.out)) == 2, 90)
    slurm.run("scancel", "--signal=USR1", 1)
    wait_for(lambda: job.out.count("warned") == 2)
    slurm.run("scancel", 1)
    wait_for(lambda: job.out.count("saving") == 2)
    (tmp_path / "finish").touch()
    assert slurm.wait(1) == "CANCELLED"
    assert job.wait().out.count("saved") == 2
    assert {(record["reason"], record["returncode"]) for record in records(launch)} == {("stopped", 143)}


@pytest.mark.parametrize("srun", [[], ["srun"]])
def test_ranks_that_die_of_scancel_have_not_failed(slurm, sbatch, launch, script, srun):
    job = sbatch("--gres=gpu:2", *srun, *SSHLAUNCH, *DIRECT, script(FAMILY))
    wait_for(lambda: len(READY.findall(job.out)) == 4, 90)
    slurm.run("scancel", job.id)
    assert slurm.wait(job.id) == "CANCELLED"
    assert {record["reason"] for record in records(launch)} == {"stopped"}, job.out


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_launcher_that_ends_leaves_nothing_in_the_allocation(slurm, salloc, launch, script, number):
    run = salloc("", "sh", "-c", '"$@"; exec sleep 600', "sh", *SSHLAUNCH, *DIRECT, script(FAMILY))
    ready(run, 2)
    assert left_on(slurm)
    os.kill(records(launch)[0]["pid"], number)
    wait_for(lambda: not left_on(slurm) and not slurm.run("squeue", "--steps", "--noheader").stdout)
    assert slurm.state(1) == "RUNNING"
    run.send(signal.SIGHUP)
    run.wait()


def test_srun_starts_one_copy_on_each_node(sbatch, launch, all_reduce, check_sums):
    job = sbatch("--ntasks-per-node=1 --gres=gpu:1", "srun", *SSHLAUNCH, all_reduce)
    check_sums([job], ["node1", "node2"])
    assert len(records(launch)) == 2 and "this is node 1 of 2, by srun" in job.out


def test_under_srun_ranks_are_gpus_and_copies_must_be_nodes(salloc, report):
    found = reports(salloc("--gres=gpu:2", "srun", *SSHLAUNCH, *DIRECT, report))
    assert [(rank["env"]["RANK"], rank["env"]["WORLD_SIZE"]) for rank in found] == [(n, "4") for n in "0123"]
    run = salloc("--ntasks=4", "srun", *SSHLAUNCH, *DIRECT, report).wait()
    assert run.returncode == 2 and "--ntasks-per-node=1" in run.err and not run.out


def test_a_shell_from_srun_uses_the_whole_allocation(slurm, launch, report):
    program = ["srun", "--nodes=2", "--gres=gpu:2", "--pty", *SSHLAUNCH]
    run = launch.terminal(*DIRECT, report, program=program, prefix=slurm.prefix, env=slurm.env)
    assert run.wait().returncode == 0 and "starting 4 ranks on node[1-2]" in run.out


def test_lightning_follows_the_ranks_and_not_the_agents_steps(sbatch, needs, examples):
    needs("lightning")
    job = sbatch("--ntasks-per-node=4", *SSHLAUNCH, *DIRECT, examples / "train_lightning.py")
    assert job.wait().returncode == 0, job.out
    assert "[node1:0] rank 0 of 2: 12 steps" in job.out and "[node2:1] rank 1 of 2: 12 steps" in job.out


def test_node_lists_expand_as_scontrol_expands_them(slurm):
    def ours(text):
        return list(find_allocation({"SLURM_JOB_NODELIST": text}).pool)

    def slurms(text, form="hostnames"):
        return slurm.run("scontrol", "show", form, text).stdout.split()

    for text in (
        "n1",
        "z[9-11],a[008-010,012],big",
        "n[3,1-2]",
        "r[1-2]n[01-03]",
        "a-1-[099-101],10.0.0.[1-2]",
    ):
        assert ours(text) == slurms(text)
    # From three groups on, scontrol turns the middle ones slowest. Slurm itself writes one group to a name.
    names = slurms("a[1-2]b[1-2]c[1-2]")
    assert sorted(ours("a[1-2]b[1-2]c[1-2]")) == sorted(names)
    assert ours(*slurms(",".join(names), "hostlist")) == names
