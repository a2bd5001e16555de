"""The network finds itself. Each host has its own addresses, name and resolver."""

import socket

import pytest
from support.scripts import DIRECT, QUICK_TORCH, REPORT, reports

ALL_REDUCE = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    total = torch.ones(1)
    dist.all_reduce(total)
    print("sum", int(total))
    dist.destroy_process_group()
"""
NAMES = ("MASTER_ADDR", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


@pytest.fixture
def chosen(network, launch, script):
    def run(*options, **more):
        found = reports(launch(*DIRECT, *options, script(REPORT), on=network, **more))
        return [tuple(rank["env"].get(name) for name in NAMES) for rank in found]

    return run


def test_gloo_works_on_hosts_with_every_common_fault_at_once(network, launch, script):
    docker = {"docker0": "172.17.0.1/16"}
    network.add_host("head", hostname="gpu-a", interface="ens5", decoys=docker, etc_hosts="127.0.1.1 gpu-a")
    network.add_host("worker", hostname="gpu-b", interface="enp3s0", decoys=docker, etc_hosts="")
    run = launch.run(*DIRECT, "-v", script(ALL_REDUCE), on=network, env=QUICK_TORCH)
    assert run.returncode == 0 and run.out.count("sum 2") == 2
    assert "MASTER_ADDR=10.77.0.2" in run.err
    assert "head: GLOO_SOCKET_IFNAME=ens5, as its name resolves to 127.0.1.1" in run.err
    assert "worker: GLOO_SOCKET_IFNAME=enp3s0, as its name does not resolve" in run.err


def test_gloo_works_on_ipv6_under_torchrun(network, launch, script):
    for name in ("zeta", "alpha"):
        network.add_host(name, ipv6_only=True, etc_hosts="")
    run = launch.run("-v", script(ALL_REDUCE), on=network, env=QUICK_TORCH)
    assert run.returncode == 0 and run.out.count("sum 2") == 2 and "MASTER_ADDR=fd77::2" in run.err


def test_nothing_is_set_where_the_libraries_choose_well(network, chosen):
    network.add_host("zeta", decoys={"docker0": "172.17.0.1/16"})
    network.add_host("alpha", interface="ib0", decoys={"cni0": "10.244.0.1/24"})
    assert chosen() == [("10.77.0.2", None, None)] * 2


def test_nccl_is_kept_off_bridges_that_lead_nowhere(network, chosen):
    network.add_host("zeta", decoys={"br-1f2e": "172.18.0.1/16"})
    network.add_host("alpha", interface="eth1", decoys={"eth10": "192.168.9.1/24"})
    assert chosen() == [("10.77.0.2", None, "eth0"), ("10.77.0.2", None, "=eth1")]


def test_a_first_host_named_localhost_gets_an_address_that_others_reach(network, chosen):
    network.add_host("alpha")
    assert [address for address, _, _ in chosen("-w", "localhost:1,alpha:1")] == [network.address] * 2


def test_explicit_values_win(network, chosen, script):
    network.add_host("zeta", etc_hosts="127.0.1.1 zeta", decoys={"cni0": "10.244.0.1/24"})
    network.add_host("alpha", interface="ens5", env={"NCCL_SOCKET_IFNAME": "^docker"})
    # On the master that name is loopback, and gloo must still listen where the other host can call.
    assert chosen("--master-addr", "zeta") == [("zeta", "eth0", "eth0"), ("zeta", None, "^docker")]
    assert chosen("--env", "GLOO_SOCKET_IFNAME=mine")[0] == ("10.77.0.2", "mine", "eth0")
    script("zeta addr=zeta interface=eth0\nalpha interface=ens5", "hostfile")
    assert chosen("-H", "hostfile", "--interface", "cni0") == [
        ("zeta", "eth0", "eth0"),
        ("zeta", "ens5", "ens5"),
    ]


@pytest.mark.parametrize(
    ("walled", "options", "message"),
    [
        ("zeta", [], "of zeta at 10.77.0.2 (no answer)"),
        ("alpha", [], "alpha  zeta cannot connect to it at 10.77.0.3 (no answer)"),
        (None, ["--master-addr", "localhost"], "of zeta at localhost (Connection refused)"),
        (
            None,
            ["--interface", "ib0"],
            "zeta,alpha  no interface ib0 has an address here. There are: lo, eth0",
        ),
    ],
)
def test_a_network_that_cannot_work_is_a_clear_error(network, launch, script, walled, options, message):
    hosts = {name: network.add_host(name) for name in ("zeta", "alpha")}
    if walled:
        hosts[walled].firewall()
    run = launch.run(*options, script("print('started')"), on=network, timeout=30)
    assert (run.returncode, run.record["reason"], run.out) == (255, "unfit", "")
    assert message in run.err


def test_a_busy_port_is_a_clear_error(cluster, launch, script):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        run = launch.run("--master-port", port, script("print('started')"), on=cluster)
    assert (run.returncode, run.out) == (255, "")
    assert f"zeta  port {port} cannot be used" in run.err and "--master-port" in run.err


def test_the_port_is_free_for_a_script_to_bind_plainly(cluster, launch, script):
    path = script(
        "import os, socket\nos.environ['RANK'] == '0' and socket.socket().bind(('', int(os.environ['MASTER_PORT'])))"
    )
    assert launch.run(*DIRECT, path, on=cluster).returncode == 0


def test_torchrun_waits_for_a_late_master_without_torchs_back_off(make_cluster, launch, script, tmp_path):
    # The master's torchrun starts only once the other has asked for the port three times, from Python.
    site = """
        import gc, os, sys, time
        gc.disable()
        def note(event, args):
            if event == "socket.connect" and args[1][1] == int(os.environ["MASTER_PORT"]):
                with open("asked", "a") as file:
                    file.write(".")
        if "torch.distributed.run" in sys.orig_argv:
            sys.addaudithook(note)
            while os.environ["NODE_RANK"] == "0" and os.path.getsize("asked") < 3:
                time.sleep(0.01)
    """
    script(site, "site/sitecustomize.py")
    (tmp_path / "asked").touch()
    found = reports(launch("--env", "PYTHONPATH=site", script(REPORT), on=make_cluster(2)))
    assert [rank["env"]["PYTHONPATH"] for rank in found] == ["site", "site"]
    assert found[0]["env"].keys() == found[1]["env"].keys()
