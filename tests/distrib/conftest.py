import json
import os
import re
from pathlib import Path

import pytest

from sshlaunch.distrib import environment


@pytest.fixture
def environ(monkeypatch):
    """An empty environment for this process. Call it with the variables to add."""
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(environment, "_exported", {})
    return lambda **variables: os.environ.update({name: str(value) for name, value in variables.items()})


@pytest.fixture
def all_reduce():
    """The one script that runs under every launcher."""
    return Path(__file__).with_name("scripts") / "all_reduce.py"


@pytest.fixture
def reports():
    """Takes the ranks' output, and returns what each reported, by rank."""

    def read(*outputs):
        found = [json.loads(text) for output in outputs for text in re.findall(r"REPORT (.*)", output)]
        return sorted(found, key=lambda report: report["rank"])

    return read


@pytest.fixture
def check_job(reports):
    """Asserts that all_reduce.py ran as one job, whose ranks had the given (node rank, local rank)."""

    def check(outputs, source, places):
        found = reports(*outputs)
        size, nodes = len(places), len({node for node, _ in places})
        specs = [[rank, size, local, node, nodes, source] for rank, (node, local) in enumerate(places)]
        assert [report["before"] for report in found] == specs
        assert [report["after"] for report in found] == specs
        assert {report["sum"] for report in found} == {2**size - 1}
        assert len({report["port"] for report in found}) == 1
        return found

    return check
