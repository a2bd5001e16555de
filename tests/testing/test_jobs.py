"""Jobs on a LocalCluster, as the demo runs one on a machine that has no OpenSSH at all."""

import pytest
from support.scripts import DIRECT

from sshlaunch.testing import LocalCluster


@pytest.mark.parametrize("path", ["/usr/bin:/bin", "/nowhere"], ids=["with ssh", "without"])
def test_a_job_runs_on_asyncssh_hosts(launch, script, path):
    with LocalCluster(2, server="asyncssh") as hosts:
        options = ["-H", hosts.hostfile, "-F", hosts.ssh_config]
        run = launch.run(*DIRECT, *options, script("print('hi')"), env={"PATH": path})
    assert (run.returncode, sorted(run.out.splitlines())) == (0, ["[node1:0] hi", "[node2:1] hi"])
