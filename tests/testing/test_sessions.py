"""Both of LocalCluster's servers run a command in the same way: sshd's."""

import concurrent.futures
import random
import shlex
import sys
from pathlib import Path

import paramiko
import pytest
from support import alive, wait_for
from support.client import connect, output_of

from sshlaunch.testing import LocalCluster
from sshlaunch.testing._keys import make_key


@pytest.fixture(scope="module")
def ssh_config(server):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OWNERS_SECRET", "1")
        with LocalCluster(1, server=server) as cluster:
            yield cluster.ssh_config


@pytest.fixture
def start(ssh_config):
    with connect(ssh_config, "node1") as client:

        def start(command):
            channel = client.get_transport().open_session()
            channel.settimeout(30)
            channel.exec_command(command)
            return channel

        yield start


def python(source, *args):
    return shlex.join(["exec", sys.executable, "-c", source, *map(str, args)])


def test_the_streams_are_separate_and_the_status_comes_back(start):
    channel = start("echo out; echo err >&2; exit 42")
    assert channel.makefile("rb").read() == b"out\n"
    assert channel.makefile_stderr("rb").read() == b"err\n"
    assert channel.recv_exit_status() == 42


def test_death_by_signal_has_no_status(start):
    assert start("kill -9 $$").recv_exit_status() == -1


def test_a_command_leads_a_session_on_three_pipes(start):
    source = (
        "import os, stat; "
        "print(os.getsid(0) == os.getpid(), *(stat.S_ISFIFO(os.fstat(n).st_mode) for n in range(3)))"
    )
    assert start(python(source)).makefile("rb").read().split() == [b"True"] * 4


def test_the_environment_is_that_of_a_fresh_login(ssh_config):
    env = dict(line.split("=", 1) for line in output_of(ssh_config, "node1", "env").splitlines())
    assert "OWNERS_SECRET" not in env
    assert {"USER", "LOGNAME", "SHELL", "PATH"} <= env.keys()
    assert env["SSH_CONNECTION"].split()[::2] == ["127.0.0.1", "127.0.0.1"]
    assert Path(env["HOME"]).is_relative_to(ssh_config.parent)
    assert Path(env["TMPDIR"]).is_relative_to(ssh_config.parent)


def test_binary_data_passes_both_ways(start):
    data = random.Random(0).randbytes(8 << 20)
    channel = start("cat")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        echoed = pool.submit(channel.makefile("rb").read, len(data) + 1)
        channel.sendall(data)
        channel.shutdown_write()
        assert echoed.result() == data


def test_a_client_that_does_not_read_holds_the_command_back(start):
    source = (
        "import os, select, sys; os.set_blocking(1, False); n = 0\n"
        "while n < 64 << 20 and select.select([], [1], [], 1)[1]: n += os.write(1, bytes(65536))\n"
        "open(os.environ['HOME'] + '/written', 'w').write(str(n))"
    )
    held = start(python(source))
    written = wait_for(lambda: start("cat ~/written && rm ~/written").makefile("rb").read())
    assert int(written) < 16 << 20
    assert len(held.makefile("rb").read()) == int(written)


def test_a_command_that_does_not_read_holds_the_client_back(start):
    channel = start("echo $$; exec sleep 600")
    pid = int(channel.makefile("rb").readline())
    channel.settimeout(1)
    with pytest.raises(TimeoutError):
        for _ in range(1024):
            channel.sendall(bytes(65536))
    start(f"kill {pid}").recv_exit_status()


@pytest.mark.parametrize("closing", ["channel", "connection"])
def test_closing_gives_end_of_input_and_a_broken_pipe_but_no_signal(start, tmp_path, closing):
    source = (
        "import os, select, sys; print(os.getpid(), flush=True); sys.stdin.read()\n"
        "poller = select.poll(); poller.register(1, select.POLLERR); poller.poll()\n"
        "open(sys.argv[1], 'w').close()"
    )
    channel = start(python(source, tmp_path / "survived"))
    pid = int(channel.makefile("rb").readline())
    (channel if closing == "channel" else channel.get_transport()).close()
    wait_for(lambda: not alive(pid), what="the command to end")
    assert (tmp_path / "survived").exists()


def test_only_our_user_with_our_key_gets_in(ssh_config, tmp_path):
    for wrong in ({"username": "someone-else"}, {"key_filename": str(make_key(tmp_path / "other"))}):
        with pytest.raises(paramiko.SSHException):
            connect(ssh_config, "node1", **wrong)
