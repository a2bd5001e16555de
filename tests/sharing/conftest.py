import json
import re

import pytest
from support import wait_for
from support.scripts import DIRECT

# Each rank locks its GPU, so that a second holder would be noticed. The files NAME.finish and NAME.fail end it.
HOLDER = """
    import fcntl, os, sys, time
    name, host = sys.argv[1], os.environ["HOME"].split("/")[-2]
    gpu = host + ":" + os.environ["CUDA_VISIBLE_DEVICES"].split(",")[int(os.environ["LOCAL_RANK"])]
    lock = open(gpu, "w")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        open("held-twice", "w")
    print("has", gpu)
    while not os.path.exists(name + ".finish"):
        if os.environ["RANK"] == "0" and os.path.exists(name + ".fail"):
            os.remove(name + ".fail")
            raise ValueError("bad batch")
        time.sleep(0.02)
"""


class Pool:
    """Starts jobs of HOLDER on some hosts, and looks at them as a user would."""

    def __init__(self, hosts, launch, script):
        self.hosts, self._launch, self._script = hosts, launch, script

    def start(self, name, *options, **more):
        return self._launch(*DIRECT, "--name", name, *options, self._script, name, on=self.hosts, **more)

    def holding(self, name, gpus, *options):
        run = self.start(name, "--gpus", gpus, *options)
        self.gpus_of(run, gpus)
        return run

    def waiting(self, name, gpus, *options, **more):
        run = self.start(name, "--gpus", gpus, "--wait", *options, **more)
        run.wait_for(f"waiting for {gpus} GPU")
        return run

    def gpus_of(self, run, count):
        return sorted(run.wait_for(re.compile(r"\] has (\S+)"), count))

    def finish(self, name):
        self._script.with_name(f"{name}.finish").touch()

    def fail(self, name):
        self._script.with_name(f"{name}.fail").touch()

    def look(self):
        return json.loads(self._launch.run("gpus", "--json", on=self.hosts).out)

    def users(self):
        """The name of the run on each GPU that is not free."""
        hosts = self.look()["hosts"]
        return {f"{h['host']}:{g['index']}": g["run_name"] for h in hosts for g in h["gpus"] if not g["free"]}

    def stop_all(self):
        done = self._launch.run("stop", "--all", "--json", prefix=self.hosts.prefix)
        assert done.returncode == 0
        wait_for(lambda: all(run.returncode is not None for run in self._launch.runs))
        return json.loads(done.out)


@pytest.fixture
def make_pool(make_cluster, launch, script, tmp_path):
    """Takes what make_cluster does, or hosts that exist."""
    yield lambda hosts: Pool(
        hosts if hasattr(hosts, "hosts") else make_cluster(hosts), launch, script(HOLDER)
    )
    assert not (tmp_path / "held-twice").exists()
