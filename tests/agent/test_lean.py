"""The agent does without the costly parts of the standard library, and loses nothing by it."""

import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.scripts import DIRECT

from sshlaunch.agent import lean

COSTLY = {"re", "enum", "typing", "collections", "functools", "encodings.idna", "subprocess", "threading"}
# What site's own files import is not the agent's doing, so this forgets it.
RECORD_IMPORTS = """
import os, sys
if "-X" in sys.orig_argv:
    for name in {costly}:
        sys.modules.pop(name, None)
    log = os.open({log!r}, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    sys.addaudithook(lambda event, args: event == "import" and os.write(log, args[0].encode() + b" "))
"""
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@pytest.mark.parametrize("words", [["exec", "true"], [*DIRECT, "train.py"], ["--preload", "os", "train.py"]])
def test_a_launch_imports_nothing_costly_on_a_host(make_cluster, launch, script, tmp_path, words):
    log = tmp_path / "imports"
    script("pass")
    script(RECORD_IMPORTS.format(costly=COSTLY, log=str(log)), "site/sitecustomize.py")
    hosts = make_cluster(2, env={"PYTHONPATH": tmp_path / "site"})
    assert launch.run(*words, on=hosts).returncode == 0
    imported = set(log.read_text().split())
    assert "_socket" in imported and not imported & COSTLY


@settings(derandomize=True, database=None, deadline=None)
@given(values)
def test_its_json_is_that_of_the_json_module(value):
    assert lean.to_json(value) == json.dumps(value, separators=(",", ":")).encode()
    assert lean.from_json(json.dumps(value, indent=1).encode() + b"\n") == value


def test_numbers_without_end_and_undecodable_text_survive():
    value = [math.inf, -math.inf, "\udcff"]
    assert lean.from_json(lean.to_json(value)) == value


@pytest.mark.parametrize("text", [b"", b"{", b"[1,]", b"1 2", b'"\n"', b"\xff"])
def test_what_is_not_json_is_a_value_error(text):
    with pytest.raises(ValueError):
        lean.from_json(text)


def test_a_python_whose_c_json_is_not_as_expected_still_serves(make_cluster, launch, script, tmp_path):
    script("import sys; sys.modules['_json'] = None", "site/sitecustomize.py")
    hosts = make_cluster(1, env={"PYTHONPATH": tmp_path / "site"})
    assert launch.run("exec", "echo é", on=hosts).out == "[node1] é\n"


def test_warnings_that_a_host_makes_errors_do_not_end_the_agent(make_cluster, launch, script, tmp_path):
    # As Python 3.15 does of its own accord.
    site = "import os, warnings\nos.fork = lambda real=os.fork: warnings.warn('threads', DeprecationWarning) or real()"
    script(site, "site/sitecustomize.py")
    hosts = make_cluster(1, env={"PYTHONPATH": tmp_path / "site", "PYTHONWARNINGS": "error"})
    assert launch.run("exec", "echo $PYTHONWARNINGS", on=hosts).out == "[node1] error\n"
