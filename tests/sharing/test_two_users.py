"""Two users of the same hosts, with the claims in their usual folder."""

import json
import os
import random
import re
from pathlib import Path

import pytest
from support import wait_for
from support.scripts import DIRECT, running

USERS = {"first": 4001, "second": 4002}
# The locks are on the host's own disk. A job that is to be killed never ends by itself.
JOB = """
import fcntl, os, sys, time
gpu = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[int(os.environ["LOCAL_RANK"])]
lock = open("gpu" + gpu)
try:
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
except OSError:
    open("held-twice", "w")
print("holding", os.getpid())
time.sleep(float(sys.argv[1]))
"""


@pytest.fixture
def lab(network, tmp_path):
    """Makes hosts that know both users. Each has a /dev/shm of its own, and /run/lab as the users' folder."""
    users = tmp_path / "passwd"
    entries = "".join(f"{name}:*:{uid}:{uid}::/run/lab:/bin/sh\n" for name, uid in USERS.items())
    users.write_text(Path("/etc/passwd").read_text() + entries)
    users.chmod(0o644)

    def make(count):
        env = {"HOME": "/run/lab", "TMPDIR": "/run/lab", "SSHLAUNCH_CLAIMS": ""}
        options = ["AuthorizedKeysFile /run/keys"]
        for number in range(count):
            host = network.add_host(f"n{number}", 4, env=env, sshd_options=options, private_dirs=["/dev/shm"])
            host.run(["mount", "--bind", users, "/etc/passwd"])
            host.run(["install", "-m", "644", host.authorized_keys, "/run/keys"])
            host.run(["install", "-d", "-m", "1777", "/run/lab"])
            for name in ("job.py", "gpu0", "gpu1", "gpu2", "gpu3"):
                host.path(f"/run/lab/{name}").write_text(JOB)
                host.path(f"/run/lab/{name}").chmod(0o644)
        return network

    return make


@pytest.fixture
def as_user(network, launch, scratch):
    """Each has a login and run folders of their own."""

    def start(user, *words):
        words = [*DIRECT, *words] if words[0] != "gpus" else words
        login = [
            "--ssh-user",
            user,
            "--python",
            "/usr/bin/python3",
            "--workdir",
            "/run/lab",
            "--connect-timeout",
            90,
        ]
        at = words[0] == "gpus"
        return launch(
            *words[:at], *login, *words[at:], on=network, env={"XDG_STATE_HOME": scratch.state / user}
        )

    return start


def test_one_user_sees_the_others_claim_and_cannot_undo_it(lab, as_user):
    host = lab(1)["n0"]
    held = as_user("first", "--gpus", 3, "job.py", 600)
    held.wait_for("holding", 3)
    [claim] = os.listdir(host.path("/dev/shm"))
    second = ["setpriv", "--reuid", USERS["second"], "--regid", USERS["second"], "--clear-groups", "sh", "-c"]
    for change in ("rm -f {}", "mv {} {}.away", ": > {}", "chmod 600 {}"):
        failed = host.run([*second, change.replace("{}", f"/dev/shm/{claim}")], check=False)
        assert re.search("not permitted|denied", failed.stderr)
    gpus = json.loads(as_user("second", "gpus", "--json").wait().out)["hosts"][0]["gpus"]
    assert [gpu["user"] for gpu in gpus] == ["first"] * 3 + [None]
    assert "in use by first's run" in as_user("second", "--gpus", 2, "job.py", 0).wait().err
    held.send(2)
    held.wait()
    assert os.listdir(host.path("/dev/shm")) == []


@pytest.mark.trial
@pytest.mark.timeout(600)
def test_thirty_jobs_of_two_users_share_four_hosts(lab, as_user):
    hosts, dice = lab(4), random.Random(15)
    sizes = [1, 1, 1, 2, 2, 3, 4, 6, 8, 16] * 3
    dice.shuffle(sizes)
    fates = ["waiting", "running", "agent"] * 2 + [None] * 24
    dice.shuffle(fates)
    runs = [
        as_user(list(USERS)[n % 2], "--gpus", size, "--wait", "job.py", 600 if fate else dice.uniform(0.2, 2))
        for n, (size, fate) in enumerate(zip(sizes, fates, strict=True))
    ]
    doomed = {run: fate for run, fate in zip(runs, fates, strict=True) if fate}

    def kill_those_that_are_due():
        for run, fate in list(doomed.items()):
            rank = re.search(r"\[(\w+):0\] holding (\d+)", run.out)
            if rank and fate == "agent":
                hosts[rank[1]].process(int(rank[2])).parent().kill()
            elif rank or (fate == "waiting" and "waiting for" in run.err):
                run.send(9)
            else:
                continue
            del doomed[run]
        return all(run.returncode is not None for run in runs)

    wait_for(kill_those_that_are_due, 500)
    assert [run.returncode for run in runs] == [{None: 0, "agent": 255}.get(fate, -9) for fate in fates]
    for run, size, fate in zip(runs, sizes, fates, strict=True):
        assert fate or run.out.count("holding") == size
    wait_for(lambda: running(hosts) == [], 45)
    for host in hosts.hosts.values():
        assert os.listdir(host.path("/dev/shm")) == []
        assert sorted(os.listdir(host.path("/run/lab"))) == ["gpu0", "gpu1", "gpu2", "gpu3", "job.py"]
