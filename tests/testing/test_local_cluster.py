"""LocalCluster's files, life cycle and choice of server."""

import concurrent.futures
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from support import alive, require, require_program, require_root, wait_for
from support.client import connect, output_of
from support.hosts import PRIVATE_RUN, after_script
from support.network import namespace_problem
from support.processes import descendants

from sshlaunch.errors import InputError, SshlaunchError
from sshlaunch.testing import LocalCluster
from sshlaunch.testing._asyncssh import asyncssh_command
from sshlaunch.testing._files import ClientFiles, HostFiles
from sshlaunch.testing._openssh import sshd_command
from sshlaunch.testing._server import serve_on_loopback

OWNER = """
    import os, signal, sys, time
    from sshlaunch.testing import LocalCluster

    signal.signal(signal.SIGINT, lambda *_: print("interrupted", flush=True))
    with LocalCluster(1, server=sys.argv[1]) as cluster:
        print(cluster.ssh_config, flush=True)
        sys.stdin.read()
"""
DETACHED_SLEEP = "setsid sleep 600 </dev/null >/dev/null 2>&1 & echo $!"


@pytest.mark.parametrize(
    ("arguments", "hostfile"),
    [
        ({}, "node1 slots=1\nnode2 slots=1\n"),
        ({"hosts": ["b", "a"], "slots": 4}, "b slots=4\na slots=4\n"),
        ({"hosts": {"zeta": 2, "alpha": 1}}, "zeta slots=2\nalpha slots=1\n"),
    ],
)
def test_the_hostfile_lists_the_hosts_in_order(arguments, hostfile):
    with LocalCluster(**arguments) as cluster:
        assert cluster.hostfile.read_text() == hostfile
        assert cluster.hosts == hostfile.split()[::2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"hosts": 0}, "1 to 256 hosts"),
        ({"hosts": 10**9}, "1 to 256 hosts"),
        ({"hosts": "node1"}, "a list of names"),
        ({"hosts": ["../up"]}, "not a host name"),
        ({"hosts": ["a", "a"]}, "named twice"),
        ({"hosts": {"a": 0}}, "slots of a"),
        ({"slots": "2"}, "slots of node1"),
        ({"server": "dropbear"}, "'openssh' or 'asyncssh'"),
    ],
)
def test_bad_arguments_are_refused_before_anything_starts(arguments, message):
    with pytest.raises(InputError, match=message):
        LocalCluster(**arguments)


def test_the_files_exist_only_inside_the_block():
    cluster = LocalCluster(1)
    with cluster:
        folder = cluster.hostfile.parent
        assert folder.stat().st_mode & 0o777 == 0o700
        with pytest.raises(SshlaunchError, match="already running"):
            cluster.__enter__()
    assert not folder.exists()
    with pytest.raises(SshlaunchError, match="not running"):
        _ = cluster.hostfile


def test_both_clients_get_in_from_a_folder_with_a_space(server, tmp_path, monkeypatch):
    (tmp_path / "a b").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "a b"))
    with LocalCluster(2, server=server) as cluster:
        homes = [output_of(cluster.ssh_config, host, 'echo "$HOME"') for host in cluster.hosts]
        assert len(set(homes)) == 2
        assert all(Path(home).is_relative_to(tmp_path / "a b") for home in homes)
        command = [require_program("ssh"), "-F", cluster.ssh_config, "node2", 'echo "$HOME"; exit 7']
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert (done.returncode, done.stdout.strip()) == (7, homes[1])


def test_leaving_the_block_ends_sessions_and_what_they_detached(server):
    with LocalCluster(1, server=server) as cluster:
        detached = int(output_of(cluster.ssh_config, "node1", DETACHED_SLEEP))
        client = connect(cluster.ssh_config, "node1")
        attached = int(client.exec_command("echo $$; exec sleep 600")[1].readline())
    with client:
        assert not alive(detached)
        assert not alive(attached)


def test_it_outlives_the_thread_that_started_it(server):
    cluster = LocalCluster(1, server=server)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(cluster.__enter__).result()
    try:
        assert output_of(cluster.ssh_config, "node1", "echo here") == "here"
    finally:
        cluster.__exit__()


def test_servers_ignore_ctrl_c_and_end_with_a_killed_owner(server, launch, script, leaks):
    leaks.allow_files("sshlaunch-*")
    owner = launch.terminal(server, program=[sys.executable, script(OWNER)])
    owner.wait_for("ssh_config\r\n")
    ssh_config = owner.out.strip()
    owner.type("\x03")
    owner.wait_for("interrupted")
    detached = int(output_of(ssh_config, "node1", DETACHED_SLEEP))
    started = descendants(owner.pid)
    assert detached in started
    owner.send(signal.SIGKILL)
    wait_for(lambda: not any(map(alive, started)), what="the servers to end")


def test_servers_listen_on_loopback_only(server):
    before = descendants(os.getpid())
    with LocalCluster(1, server=server):
        started = descendants(os.getpid()) - before
        listening = [c for c in psutil.net_connections() if c.pid in started and c.status == "LISTEN"]
        assert [connection.laddr.ip for connection in listening] == ["127.0.0.1"]


def test_a_port_that_is_taken_at_the_last_moment_is_given_up(server, tmp_path):
    host = HostFiles(ClientFiles(tmp_path), "node1")
    command = {"openssh": sshd_command, "asyncssh": asyncssh_command}[server]
    ports = []
    with socket.socket() as rival:

        def command_for(port):
            if not ports:
                rival.bind(("127.0.0.1", port))
                rival.listen()
            ports.append(port)
            return command(host, port)

        started = serve_on_loopback(host, command_for)
        started.stop()
    assert started.port == ports[-1] != ports[0]


def test_a_missing_asyncssh_is_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "asyncssh", None)
    with pytest.raises(SshlaunchError, match="pip install asyncssh"), LocalCluster(server="asyncssh"):
        pass


WHICH_SERVER = """
    from sshlaunch.testing import LocalCluster
    from support.client import connect, output_of

    with LocalCluster(1) as cluster, connect(cluster.ssh_config, "node1") as client:
        print(client.get_transport().remote_version, output_of(cluster.ssh_config, "node1", "id -un"))
"""


@pytest.fixture
def which_server(launch, script):
    """Runs a LocalCluster after a shell script has rearranged a private mount namespace."""
    require_root()
    for program in ("sshd", "unshare", "setpriv", "ip"):
        require_program(program)
    require(not namespace_problem(), f"needs namespaces: {namespace_problem()}")

    def run(setup, become=(), **env):
        done = launch.run(
            program=[sys.executable, "-B", script(WHICH_SERVER)],
            prefix=["unshare", "--mount", *after_script(setup, become)],
            env={"PYTHONPATH": Path(__file__).parents[1], **env},
        )
        assert (done.returncode, done.err) == (0, "")
        return done.out

    return run


@pytest.mark.parametrize(
    ("password", "shell", "expected"),
    [("x", "/bin/sh", "OpenSSH"), ("!", "/bin/sh", "AsyncSSH"), ("x", "/usr/sbin/nologin", "AsyncSSH")],
    ids=["ordinary", "locked", "nologin"],
)
def test_it_needs_no_root(which_server, tmp_path, password, shell, expected):
    (tmp_path / "passwd").write_text(f"guest:{password}:54321:54321::/:{shell}\n")
    (tmp_path / "tmp").mkdir()
    os.chown(tmp_path / "tmp", 54321, 54321)
    # The interpreter and the checkout may be under root's home, so the user keeps the right to read.
    become = ["setpriv", "--reuid=54321", "--regid=54321", "--clear-groups"]
    become += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    said = which_server(
        "mount --bind passwd /etc/passwd", become, TMPDIR=tmp_path / "tmp", PATH="/usr/bin:/bin"
    )
    assert expected in said
    assert said.split()[-1] == "guest"


def test_root_gets_openssh_where_it_can_run(which_server):
    assert "OpenSSH" in which_server(PRIVATE_RUN)


def test_root_falls_back_rather_than_make_a_system_folder(which_server):
    assert "AsyncSSH" in which_server("mount -t tmpfs tmpfs /run")
