"""The report with which a failed job ends."""

import os
import re
import signal
import sys

import pytest
from support import require, require_program, require_root
from support.scripts import DIRECT

# The culprit's `finally` closes its connections, and it then takes its time, so its victims exit first.
GLOO = """
    import os, sys, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    culprit, style = int(sys.argv[1]), sys.argv[2]
    # Kept, as torch 2.0 can deadlock if gloo's thread frees a tensor while the group is destroyed.
    values = torch.zeros(1000)
    try:
        for step in range(10_000):
            dist.all_reduce(values)
            if step == 20 and dist.get_rank() == culprit:
                if style == "quits":
                    break
                raise ValueError("bad batch")
    finally:
        if style != "plain":
            dist.destroy_process_group()
            time.sleep(int(os.environ["RANK"]) == culprit)
"""


def report_of(run):
    return run.err[run.err.rindex("sshlaunch: ") :]


# Three by default. SSHLAUNCH_CULPRIT_TRIALS asks for more, which go on through every pairing.
TRIALS = [
    (
        "torchrun" if trial % 10 == 0 else "direct",
        (2 + trial + trial // 3) % 3,
        ("finally", "plain", "quits")[trial % 3],
    )
    for trial in range(int(os.environ.get("SSHLAUNCH_CULPRIT_TRIALS", "3")))
]


@pytest.mark.parametrize(("launcher", "culprit", "style"), TRIALS)
def test_the_true_culprit_of_a_gloo_job_is_named(cluster, launch, script, launcher, culprit, style):
    run = launch.run("--launcher", launcher, script(GLOO), culprit, style, on=cluster)
    # torch sometimes aborts as it exits with a live group, which is then the culprit's own status.
    own = run.record["attempts"][0]["ranks"][culprit]["returncode"]
    assert (run.returncode, run.record["culprit"]["rank"]) == (134 if own == -signal.SIGABRT else 1, culprit)
    report = report_of(run)
    assert "by peer" not in report and len(report.splitlines()) < 24
    assert ("exited with code 0" if style == "quits" else "ValueError: bad batch") in report


def test_the_report_has_rank_host_code_traceback_log_and_the_rest(cluster, launch, script):
    path = script("""
        import os, time
        def load():
            raise KeyError("[bold]label\\x1b[2J")
        print("ready", flush=True)
        open("ready" + os.environ["RANK"], "w").close()
        while os.environ["RANK"] != "2" or not (os.path.exists("ready0") and os.path.exists("ready1")):
            time.sleep(0.01)
        load()
    """)
    run = launch.run(*DIRECT, "-q", "--show-ranks", 0, path, on=cluster)
    assert run.out == "[zeta:0] ready\n"
    assert run.err == (
        "sshlaunch: rank 2 on alpha failed with exit code 1\n"
        "\n"
        "    Traceback (most recent call last):\n"
        f'      File "{path}", line 8, in <module>\n'
        "        load()\n"
        f'      File "{path}", line 3, in load\n'
        '        raise KeyError("[bold]label\\x1b[2J")\n'
        "    KeyError: '[bold]label\\x1b[2J'\n"
        "\n"
        f"  log: {run.folder}/attempt-0/rank-2.err\n"
        "  after it: ranks 0-1 were stopped\n"
    )
    assert run.record["report"] == run.err.removeprefix("sshlaunch: ").rstrip("\n")


@pytest.mark.parametrize(
    ("code", "status", "text"),
    [
        ("print('last words'); raise SystemExit(7)", 7, r"exit code 7\n\n +last words\n\n +log: .*rank-0.out"),
        ("import ctypes\nctypes.string_at(0)", 139, r'killed by SIGSEGV.*train.py", line 2 in <module>'),
        ("import os; os.kill(os.getpid(), 9)", 137, r"killed by SIGKILL\n(?!.*memory)"),
        ("import os; os.kill(os.getpid(), 40)", 168, r"killed by signal 40"),
        ("def f(n): (lambda: f(n - 1) if n else 1 / 0)()\nf(20)", 1, r"<module>.*\.\.\..*ZeroDivisionError"),
        ("def f(n): (lambda: f(n - 1) if n else 1 / 0)()\nf(400)", 1, r"Traceback.*\.\.\..*ZeroDivisionError"),
        ("import logging\ntry: 1 / 0\nexcept Exception: logging.exception('skipped')\n"
         "[logging.error('step') for _ in range(50)]\nraise SystemExit('fatal: NaN')", 1, "fatal: NaN"),
        ("import not_installed", 1, f"hint: {sys.executable} has no module not_installed"),
        ("import argparse as a; p = a.ArgumentParser(); p.add_argument('--amp', action='store_true'); p.parse_args()",
         2, "hint: .*--hparams-style switch"),
        ("import argparse as a; p = a.ArgumentParser(); p.add_argument('--local_rank', required=True); p.parse_args()",
         2, "hint: .*--local-rank-arg underscore"),
        ("[open(__file__) for _ in range(2000)]", 1,
         r"hint: over SSH, this host allows 1,024 open files.*ulimit -n"),
        ("input('Overwrite?')", 1, "hint: ranks have no terminal"),
        ("import subprocess; subprocess.run(['nvcc-absent'])", 1, "hint: nvcc-absent is not on the PATH"),
        ("import os; os.environ['DATA_DIR']", 1, "hint: .*--env DATA_DIR"),
    ],
    ids=["exit", "segv", "kill", "realtime", "deep", "deeper", "survived", "module", "true", "local-rank",
         "files", "input", "path", "variable"],
)  # fmt: skip
def test_each_kind_of_death_gives_its_status_and_its_words(launch, script, code, status, text):
    script('{"amp": true}', "h.json")
    limits = ["--wrap", "prlimit --core=0 --nofile=1024:", "--python", sys.executable]
    run = launch.run(*DIRECT, *limits, "--hparams", "h.json", script(code))
    assert (run.returncode, run.record["reason"]) == (status, "failed")
    assert re.search(text, report_of(run), re.DOTALL) and len(report_of(run).splitlines()) < 40


def test_a_bus_error_in_a_small_dev_shm_gets_a_hint(launch, script):
    require_root()
    path = script("""
        import mmap
        file = open("/dev/shm/batch", "w+b")
        file.truncate(8 << 20)
        mmap.mmap(file.fileno(), 0).write(bytes(8 << 20))
    """)
    shell = 'ulimit -c 0; mount -t tmpfs -o size=2m tmpfs /dev/shm && exec "$@"'
    run = launch.run(*DIRECT, path, prefix=[require_program("unshare"), "--mount", "sh", "-c", shell, "sh"])
    assert run.returncode == 128 + signal.SIGBUS and "hint: /dev/shm has only 0 of 2 MiB free" in run.err


@pytest.fixture
def small_memory():
    """A control group of 100 MB, as the file that a process joins it by."""
    require_root()
    for parent, limit in [
        ("/sys/fs/cgroup/memory", "memory.limit_in_bytes"),
        ("/sys/fs/cgroup", "memory.max"),
    ]:
        folder = f"{parent}/sshlaunch-test-{os.getpid()}"
        if os.path.exists(f"{parent}/cgroup.procs") and os.access(parent, os.W_OK):
            os.mkdir(folder)
            try:
                require(os.path.exists(f"{folder}/{limit}"), "needs the memory controller")
                with open(f"{folder}/{limit}", "w") as file:
                    file.write("100M")
                yield f"{folder}/cgroup.procs"
            finally:
                os.rmdir(folder)
            return
    require(False, "needs control groups")


def test_an_out_of_memory_kill_gets_a_hint(small_memory, launch, script):
    path = script(f"open({small_memory!r}, 'w').write('0')\nhoard = [b'x' * (10 << 20) for _ in range(1000)]")
    run = launch.run(*DIRECT, path)
    assert run.returncode == 137 and "hint: the kernel killed it for lack of memory" in run.err


def test_a_torchrun_that_cannot_start_is_the_hosts_fault(launch, script):
    script("__version__ = '2.4.0'", "lib/torch/version.py")
    script("raise ImportError('libcudnn.so.9: cannot open shared object file')", "lib/torch/__init__.py")
    run = launch.run(script("pass"), env={"PYTHONPATH": "lib"})
    assert (run.returncode, run.record["reason"]) == (255, "unfit")
    assert "torchrun ended with exit code 1" in run.err and "libcudnn.so.9" in run.err
