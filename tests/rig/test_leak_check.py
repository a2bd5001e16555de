"""The leak check can fail. Each leak here happens in a pytest of its own."""

import re
import shutil
import sys
from pathlib import Path

from support import alive

TESTS = Path(__file__).parents[1]

LEAKY = """
    import os, subprocess, tempfile, threading
    import pytest
    from support.client import output_of

    @pytest.fixture(autouse=True)
    def impatient(leaks):
        leaks.patience = 0.3

    def test_orphan():
        subprocess.run("setsid sleep 601 &", shell=True)

    def test_process_on_a_host(cluster):
        output_of(cluster.ssh_config, "zeta", "setsid sleep 602 </dev/null >/dev/null 2>&1 &")

    def test_thread():
        threading.Thread(target=threading.Event().wait, name="forgotten", daemon=True).start()

    def test_descriptor():
        os.open("/dev/zero", os.O_RDONLY)

    def test_file():
        tempfile.mkdtemp(prefix="here")

    def test_file_on_a_host(cluster):
        output_of(cluster.ssh_config, "alpha", "touch $TMPDIR/there")

    def test_clean(cluster, leaks):
        leaks.patience = 10
        subprocess.run("sleep 0.5 &", shell=True)
"""


def run_pytest(launch, script, tmp_path, source):
    shutil.copy(TESTS / "conftest.py", tmp_path)
    tests = script(source, "test_inner.py")
    program = [sys.executable, "-m", "pytest", f"--basetemp={tmp_path / 'base'}"]
    return launch.run(tests, program=program, env={"PYTHONPATH": TESTS})


def test_each_kind_of_leak_fails_its_test_and_no_other(launch, script, tmp_path):
    out = run_pytest(launch, script, tmp_path, LEAKY).out
    reports = dict(re.findall(r"ERROR at teardown of (\w+) _+\nThe test leaked:\n((?:  .*\n)+)", out))
    expected = {
        "test_orphan": "(sleep 601)",
        "test_process_on_a_host": "(sleep 602)",
        "test_thread": "thread forgotten",
        "test_descriptor": "(/dev/zero)",
        "test_file": "/tmp/here",
        "test_file_on_a_host": "/alpha/tmp/there",
    }
    assert reports.keys() == expected.keys()
    for name, text in expected.items():
        assert text in reports[name]
    assert not any(alive(int(pid)) for pid in re.findall(r"process (\d+)", out))


def test_a_leak_is_seen_before_its_host_is_closed(launch, script, tmp_path, network):
    source = """
        def test_it(network, leaks):
            leaks.patience = 0.3
            network.add_host("zeta").run(["sh", "-c", "sleep 603 >/dev/null 2>&1 &"])
    """
    assert "(sleep 603)" in run_pytest(launch, script, tmp_path, source).out


def test_a_failed_test_shows_its_runs_and_no_leaks(launch, script, tmp_path):
    source = """
        def test_it(launch):
            launch(program=["sh", "-c", "echo $((6 * 7))th line; sleep 604"]).wait_for("line")
            assert False
    """
    out = run_pytest(launch, script, tmp_path, source).out
    assert "42th line" in out
    assert "leaked" not in out
