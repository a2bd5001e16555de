"""Test hosts are what the other tests take them for."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import alive, wait_for
from support.client import connect, output_of
from support.processes import descendants, kill

CONNECT = "import socket, sys; socket.create_connection((sys.argv[1], int(sys.argv[2])), 0.5)"


def ssh(group, name, command, *options):
    argv = group.ssh(name, command, *options)
    return subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=30)


def reaches(host, other, port=22):
    return host.run([sys.executable, "-c", CONNECT, other.address, port], check=False).returncode == 0


def test_processes_include_orphans_in_their_own_sessions(cluster):
    pid = int(output_of(cluster.ssh_config, "zeta", "setsid sleep 600 </dev/null >/dev/null 2>&1 & echo $!"))
    wait_for(lambda: [process.pid for process in cluster.processes()] == [pid])
    assert not cluster["alpha"].processes()
    kill(cluster.processes())


def test_each_host_has_its_own_settings(make_cluster):
    cluster = make_cluster(
        {
            "plain": 1,
            "odd": {"env": {"GREETING": "it's 6\" wide"}, "key_types": ["ecdsa", "rsa"]},
            "closed": {"sshd_options": ["Match all", "PubkeyAuthentication no"]},
        }
    )
    assert ssh(cluster, "plain", "printenv GREETING").returncode == 1
    assert ssh(cluster, "odd", "printenv GREETING").stdout == "it's 6\" wide\n"
    assert "Permission denied" in ssh(cluster, "closed", "true").stderr
    with connect(cluster.ssh_config, "odd") as client:
        assert client.get_transport().get_remote_server_key().get_name().startswith("ecdsa")


@pytest.mark.parametrize(
    ("shell", "rc_file"), [("zsh", ".zshenv"), ("tcsh", ".cshrc"), ("fish", ".config/fish/config.fish")]
)
def test_a_host_can_have_another_shell(make_cluster, shell, rc_file, leaks):
    leaks.allow_files("fish.*")
    cluster = make_cluster(1, shell=shell)
    path = cluster["node1"].home / rc_file
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("echo noise\n")
    assert ssh(cluster, "node1", "echo signal").stdout == "noise\nsignal\n"


def test_a_network_host_is_a_machine_of_its_own(network, tmp_path):
    zeta = network.add_host(
        "zeta",
        interface="ib0",
        decoys={"docker0": "172.17.0.1/16"},
        etc_hosts="127.0.1.1 zeta",
        private_dirs=[tmp_path / "disk"],
    )
    alpha = network.add_host("alpha", hostname="gpu-7")
    said = ssh(network, "zeta", f"uname -n; echo $SSH_CONNECTION; touch {tmp_path}/disk/mine").stdout.split()
    assert (said[0], said[1], said[3]) == ("zeta", network.address, zeta.address)
    links = json.loads(zeta.run(["ip", "-json", "link"]).stdout)
    assert [link["ifname"] for link in links] == ["lo", "docker0", "ib0"]
    assert zeta.run(["ls", "/sys/class/net"]).stdout.split() == ["docker0", "ib0", "lo"]
    assert zeta.run(["getent", "hosts", "zeta", "gpu-7"], check=False).stdout.split() == ["127.0.1.1", "zeta"]
    assert alpha.run(["getent", "hosts", "zeta"]).stdout.split() == [zeta.address, "zeta"]
    assert zeta.path(tmp_path / "disk/mine").exists()
    assert not alpha.path(tmp_path / "disk/mine").exists()

    pid = int(ssh(network, "alpha", "sleep 600 >/dev/null 2>&1 & echo $!").stdout)
    wait_for(lambda: [process.name() for process in network.processes()] == ["sleep"])
    assert "sleep" not in zeta.run(["sh", "-c", "cat /proc/[0-9]*/comm"]).stdout
    alpha.process(pid).kill()


def test_hosts_can_have_only_ipv6(network):
    zeta, alpha = (network.add_host(name, ipv6_only=True) for name in ("zeta", "alpha"))
    assert ssh(network, "zeta", "echo $SSH_CONNECTION").stdout.split()[::2] == ["fd77::1", zeta.address]
    assert reaches(alpha, zeta)


@pytest.mark.parametrize(("cut", "mend"), [("drop_packets", "restore"), ("link_down", "link_up")])
def test_an_outage_delays_a_session_and_loses_nothing(network, launch, cut, mend):
    zeta, alpha = network.add_host("zeta"), network.add_host("alpha")
    session = launch(program=network.ssh("zeta", "echo ready; cat"), stdin=subprocess.PIPE)
    session.wait_for("ready")
    getattr(zeta, cut)()
    session.process.stdin.write(b"delayed")
    session.process.stdin.close()
    assert not reaches(alpha, zeta)
    assert not reaches(zeta, alpha)
    assert session.out == "ready\n"
    getattr(zeta, mend)()
    assert session.wait().out == "ready\ndelayed"


def test_a_firewall_lets_only_ssh_in(network):
    zeta, alpha = network.add_host("zeta"), network.add_host("alpha")
    attempt = [sys.executable, "-c", CONNECT, zeta.address, 29500]
    assert "refused" in alpha.run(attempt, check=False).stderr
    zeta.firewall()
    assert "timed out" in alpha.run(attempt, check=False).stderr
    assert reaches(alpha, zeta)
    assert reaches(zeta, alpha)


def test_the_launcher_keeps_its_pid_and_folder_on_a_network(network, launch, tmp_path):
    source = "import os; print(os.getpid(), os.getcwd(), os.uname().nodename)"
    run = launch.run(on=network, program=[sys.executable, "-c", source])
    assert run.out.split() == [str(run.pid), str(tmp_path), "launcher"]


def test_a_network_ends_with_a_killed_owner(network, launch, script):
    source = """
        import pathlib, signal
        from support.network import Network

        network = Network(pathlib.Path.cwd())
        network.add_host("zeta").run(["sh", "-c", "sleep 600 >/dev/null 2>&1 &"])
        print("ready", flush=True)
        signal.pause()
    """
    owner = launch(program=[sys.executable, script(source)], env={"PYTHONPATH": Path(__file__).parents[1]})
    owner.wait_for("ready")
    started = descendants(owner.pid)
    owner.send(signal.SIGKILL)
    wait_for(lambda: not any(map(alive, started)), what="the network's processes to end")
