"""--node-rank: one command on each host, and no SSH."""

import signal

import pytest
from support.scripts import DIRECT, FAMILY, LAUNCHERS, ready, reports

integration = pytest.mark.integration
DECOY = {"eth9": "172.30.0.1/16"}


@pytest.fixture
def pair(network):
    return network.add_host("zeta", slots=2), network.add_host("alpha", slots=1)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ("--node-rank 0 --nnodes 2", "Add --master-addr"),
        ("--node-rank 2 -w a,b", "past the job's last node, 1"),
        ("--node-rank 0 -w a,b --max-restarts 1", "have the platform restart the job"),
        ("--no-ssh", "Add --node-rank"),
    ],
)
def test_what_cannot_work_is_refused(launch, report, options, text):
    run = launch.run(*options.split(), report)
    assert run.returncode == 2 and text in run.err


def test_the_hostfile_places_uneven_nodes(network, pair, at, report):
    runs = [
        at(host)(*DIRECT, "-H", network.hostfile, "--node-rank", n, report) for n, host in enumerate(pair)
    ]
    names = ("RANK", "LOCAL_RANK", "NODE_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    assert [" ".join(map(found["env"].get, names)) for run in runs for found in reports(run)] == [
        "0 0 0 3 zeta 29500",
        "1 1 0 3 zeta 29500",
        "2 0 1 3 zeta 29500",
    ]
    assert not any("Accepted" in host.log.read_text() for host in pair)


def test_a_failure_or_a_stop_cleans_this_node(launch, script, tmp_path):
    options = [*DIRECT, "--node-rank", 1, "--nnodes", 2, "--num-gpus", 2, "--master-addr", "127.0.0.1"]
    run = launch(*options, script(FAMILY))
    assert set(ready(run, 2)) == {2, 3}
    run.send(signal.SIGINT)
    assert run.wait().returncode == 130
    (tmp_path / "fail-3").touch()
    run = launch.run(*options, "train.py")
    assert run.returncode == 1 and "rank 3 on " in run.err and "ValueError: bad batch" in run.err


def test_a_busy_port_and_a_master_out_of_reach_are_named(pair, at, report):
    zeta, alpha = pair
    options = [*DIRECT, "--nnodes", 2, "--node-rank"]
    busy = at(zeta)(*options, 0, "--master-addr", "zeta", "--master-port", zeta.port, report)
    far = at(alpha)(*options, 1, "--master-addr", "10.78.0.1", report)
    assert busy.wait().returncode == 255 and "port 22 cannot be used" in busy.err
    assert far.wait().returncode == 255 and "no way to the master, 10.78.0.1" in far.err


def test_the_masters_name_may_appear_late(network, at, report):
    zeta, alpha = network.add_host("zeta"), network.add_host("alpha", etc_hosts="")
    run = at(alpha)(*DIRECT, "--node-rank", 1, "-w", "zeta,alpha", report)
    run.wait_for("zeta, does not resolve yet")
    with (alpha.folder / "etc-hosts").open("a") as hosts:
        hosts.write(f"{zeta.address} zeta\n")
    assert reports(run)[0]["env"]["GLOO_SOCKET_IFNAME"] == "eth0"


@integration
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_uneven_nodes_whose_own_names_lead_to_loopback_all_reduce(
    network, at, all_reduce, check_sums, launcher
):
    # As on Debian, and with a first interface that leads nowhere.
    zeta = network.add_host("zeta", 2, decoys=DECOY, etc_hosts="127.0.1.1 zeta\n10.77.0.3 alpha")
    alpha = network.add_host("alpha", 1, decoys=DECOY, etc_hosts="127.0.1.1 alpha\n10.77.0.2 zeta")
    options = ["--launcher", launcher, "-H", network.hostfile, "--node-rank"]
    runs = [at(alpha)(*options, 1, all_reduce), at(zeta)(*options, 0, all_reduce)]
    check_sums(runs, ["zeta", "zeta", "alpha"])


@integration
def test_torchruns_own_command_line_works_even_on_uneven_nodes(pair, at, all_reduce):
    options = ["--nnodes=2", f"--master_addr={pair[0].address}", "--master_port=1234", "--node_rank"]
    runs = [at(host)(*options, n, "--nproc_per_node", 2 - n, all_reduce) for n, host in enumerate(pair)]
    assert [run.wait().returncode for run in runs] == [0, 0]
    assert runs[0].out.count("of 3: sum 7") == 2 and "rank 2 of 3: sum 7" in runs[1].out


LATE = """
    import os, time, torch.distributed as dist
    dist.init_process_group("gloo")
    dist.barrier()
    if dist.get_rank() == int(os.environ["LATE"]):
        while not os.path.exists("finish"):
            time.sleep(0.02)
        if os.environ["TORCHELASTIC_USE_AGENT_STORE"] == "True":
            dist.distributed_c10d._get_default_store().set("still", "there")
"""


@integration
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_node_0_may_finish_first(pair, at, script, tmp_path, launcher):
    options = ["--launcher", launcher, "-w", "zeta,alpha", "--env", "LATE=1", "--node-rank"]
    first, second = (at(host)(*options, n, script(LATE)) for n, host in enumerate(pair))
    if launcher == "torchrun":
        first.wait_for("torchrun waits for the other nodes")
    else:
        first.wait()
    (tmp_path / "finish").touch()
    assert (second.wait().returncode, first.wait(30).returncode) == (0, 0)


@integration
def test_a_finished_node_does_not_wait_for_a_node_0_that_failed(pair, at, script, tmp_path):
    path = script("""
        import os, sys, time
        while os.environ["RANK"] == "0":
            if os.path.exists("fail"):
                sys.exit(7)
            time.sleep(0.02)
    """)
    first, second = (at(host)("-w", "zeta,alpha", "--node-rank", n, path) for n, host in enumerate(pair))
    second.wait_for("torchrun waits for the other nodes")
    (tmp_path / "fail").touch()
    assert (first.wait().returncode, second.wait(60).returncode) == (7, 0)
