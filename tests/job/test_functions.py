"""launch_fn."""

import os
import sys
import threading

import pytest
from support import fakes
from support.scripts import QUICK_TORCH

from sshlaunch import JobFailed, SshlaunchError, launch_fn


@pytest.fixture
def program(cluster, launch, script):
    """Runs code as a user's program, whose functions, unlike a test module's, hosts cannot import."""

    def run(code, **options):
        hosts = {
            "hostfile": str(cluster.hostfile),
            "ssh_config": str(cluster.ssh_config),
            "launcher": "direct",
        }
        script(f"import os\nfrom sshlaunch import *\nHOSTS = {hosts}", "preamble.py")
        done = launch.run(script(code, "program.py"), program=[sys.executable], **options)
        assert done.returncode == 0, done.transcript()
        return done.out.splitlines()[-1]

    return run


def test_closures_and_classes_go_to_hosts_that_have_only_python(program, script, tmp_path):
    script("def double(value):\n    return 2 * value", "mine.py")
    code = f"""
        from preamble import *
        import dataclasses, importlib.util, mine

        @dataclasses.dataclass
        class Score:
            value: int

        def make(offset):
            def work(base, *, scale):
                assert not importlib.util.find_spec("sshlaunch")
                return Score(mine.double(base + scale * int(os.environ["RANK"])) + offset)
            return work

        python = {str(fakes.environment(tmp_path / "bare"))!r}
        values = launch_fn(make(1), (100,), {{"scale": 5}}, python=python, **HOSTS)
        print(values == [Score(201), Score(211), Score(221)])
    """
    assert program(code) == "True"


def test_tensors_and_100_mb_come_back_under_torchrun(program):
    code = """
        from preamble import *
        import torch

        def work(start):
            torch.distributed.init_process_group("gloo")
            total = start + torch.distributed.get_rank()
            torch.distributed.all_reduce(total)
            return total, bytes(range(250)) * (400_000 if torch.distributed.get_rank() else 0)

        (a, small), (b, large) = launch_fn(work, [torch.ones(2)], **HOSTS | dict(launcher="torchrun", nproc_per_node=1))
        print(a.tolist(), b.tolist(), small, large == bytes(range(250)) * 400_000)
    """
    assert program(code, env=QUICK_TORCH) == "[3.0, 3.0] [3.0, 3.0] b'' True"


def test_a_ranks_exception_is_the_cause_with_its_traceback(program):
    code = """
        from preamble import *
        import threading, time, traceback

        class BadBatch(Exception):
            pass

        def work(error):
            if os.environ["RANK"] == "2":
                raise error()
            time.sleep(600)

        found = []
        for error in (lambda: BadBatch(7), lambda: BadBatch(threading.Lock())):
            try:
                launch_fn(work, [error], **HOSTS)
            except JobFailed as failure:
                text = "".join(traceback.format_exception(failure))
                found += [failure.result.culprit.rank, type(failure.__cause__).__name__]
                found += ["in work\\n    raise error()" in text]
        print(*found)
    """
    assert program(code) == "2 BadBatch True 2 RemoteTraceback True"


def test_ranks_find_modules_and_pickle_functions_as_the_program_does(program, script):
    script("TEN = 10", "lib/far.py")
    script("ONE = 1", "near.py")
    code = """
        from preamble import *
        import multiprocessing, sys
        sys.path.append("lib")
        import far, near

        def scaled(value):
            return far.TEN * value + near.ONE

        def work():
            with multiprocessing.get_context("fork").Pool(1) as pool:
                return pool.map(scaled, [1, 2])

        print(launch_fn(work, preload="near", nproc_per_node=1, **HOSTS))
    """
    assert program(code) == "[[11, 21], [11, 21]]"


def test_a_notebook_cell_works_and_restarts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cell = {"__name__": "__main__"}
    source = (
        "import os\nSCALE = 7\ndef work():\n    return SCALE // int(os.environ['TORCHELASTIC_RESTART_COUNT'])"
    )
    exec(compile(source, "<cell 1>", "exec"), cell)
    assert launch_fn(cell["work"], launcher="direct", nproc_per_node=2, max_restarts=1) == [7, 7]


def test_a_function_that_never_returns_a_value_is_a_failure():
    with pytest.raises(JobFailed, match="rank 0 exited without returning"):
        launch_fn(sys.exit, launcher="direct")


def test_what_cannot_be_sent_is_refused_at_once():
    with pytest.raises(SshlaunchError, match=r"cannot be sent to the ranks.*lock"):
        launch_fn(print, [threading.Lock()])
    with pytest.raises(SshlaunchError, match="a list or a tuple"):
        launch_fn(print, {"lr": 1})
    with pytest.raises(SshlaunchError, match="needs a function"):
        launch_fn("train.py")


def test_another_python_version_is_a_clear_error(python38):
    with pytest.raises(JobFailed, match=r"is Python 3\.8, and a function from 3\.1\d cannot run there"):
        launch_fn(os.getpid, launcher="direct", python=python38)
