"""However a job ends, no process of it is left on any host. Each host has its own process table."""

import signal

import pytest
from support import wait_for
from support.scripts import (
    DIRECT,
    FAMILY,
    LAUNCHERS,
    QUICK_TORCH,
    keeper_and_agent,
    ready,
    reset_connection,
    running,
)

SHORT = ("--lost-timeout", 10, "--grace", 5)


@pytest.fixture
def job(network, launch, script):
    """Two hosts of two ranks, each with a child and a child in its own session."""
    network.add_host("zeta", slots=2)
    network.add_host("alpha", slots=2)

    def start(*options):
        env = QUICK_TORCH if "torchrun" in options else None
        run = launch(*options, script(FAMILY), on=network, env=env)
        ready(run, 4)
        assert sum(process.name() == "sleep" for process in running(network)) == 8
        return run

    return start


@pytest.mark.parametrize("launcher", [*LAUNCHERS, "deepspeed"])
def test_after_ctrl_c(job, network, launcher):
    run = job("--launcher", launcher)
    run.send(signal.SIGINT)
    assert (run.wait().returncode, run.record["reason"]) == (130, "stopped")
    assert running(network) == []


@pytest.mark.parametrize("launcher", [*LAUNCHERS, "deepspeed"])
def test_after_the_launcher_is_killed(job, network, launcher):
    job("--launcher", launcher).send(signal.SIGKILL)
    wait_for(lambda: network.processes() == [], 40)


@pytest.mark.parametrize("launcher", [*LAUNCHERS, "deepspeed"])
def test_after_a_rank_raises(job, network, tmp_path, launcher):
    run = job("--launcher", launcher)
    (tmp_path / "fail-3").touch()
    assert (run.wait().returncode, run.record["culprit"]) == (1, {"rank": 3, "host": "alpha"})
    assert running(network) == []
    assert (
        "ChildFailedError" not in run.err and "torch.distributed" not in run.err and "OMP_NUM" not in run.err
    )


@pytest.mark.parametrize(
    ("launcher", "cut"), [("torchrun", "link_down"), ("direct", "drop_packets"), ("deepspeed", "link_down")]
)
def test_after_a_cable_is_cut(job, network, launcher, cut):
    run = job("--launcher", launcher, *SHORT)
    getattr(network["alpha"], cut)()
    assert (run.wait(40).returncode, run.record["reason"]) == (255, "lost")
    assert run.err.index("alpha: silent") < run.err.index("alpha was lost")
    wait_for(lambda: running(network) == [], 30)
    # sshd itself holds on to a connection until TCP gives up.
    reset_connection(network["alpha"])


def test_after_success(job, network, tmp_path):
    run = job(*DIRECT)
    (tmp_path / "finish").touch()
    assert run.wait().returncode == 0 and running(network) == []
    assert "ended what the job left running on zeta,alpha: sleep" in run.err


@pytest.mark.parametrize("victim", ["keeper", "agent", "torchrun"])
def test_after_one_of_our_own_processes_is_killed(job, network, victim):
    run = job("--launcher", "torchrun" if victim == "torchrun" else "direct")
    alpha = network["alpha"]
    keeper, agent = keeper_and_agent(alpha)
    targets = {
        "keeper": [keeper],
        "agent": [agent],
        "torchrun": running(alpha, "torch.distributed.run"),
    }
    for process in targets[victim]:
        # A real-time signal, which has no name, kills as SIGKILL does.
        process.send_signal(37 if victim in ("agent", "torchrun") else signal.SIGKILL)
    assert (run.wait().returncode, run.record["reason"]) == (255, "lost")
    assert "alpha was lost" in run.err and (victim != "agent" or run.events("connection_lost", host="alpha"))
    assert victim not in ("agent", "torchrun") or (f"{victim} " in run.err and "signal 37" in run.err)
    wait_for(lambda: network.processes() == [], 40)


def test_a_short_outage_harms_nothing_and_loses_no_output(network, launch, script, tmp_path):
    host = network.add_host("zeta")
    path = script("""
        import itertools, os, time
        began = None
        for count in itertools.count():
            print(count)
            time.sleep(0.005)
            if os.path.exists("cut"):
                began = began or time.monotonic()
                if time.monotonic() - began > 3:
                    open("long-enough", "w").close()
            if os.path.exists("finish"):
                open("count", "w").write(str(count + 1))
                break
    """)
    run = launch(*DIRECT, "--lost-timeout", 10, "--hang-timeout", 1, path, on=network)
    run.wait_for("[zeta:0] 1\n")
    host.drop_packets()
    (tmp_path / "cut").touch()
    wait_for((tmp_path / "long-enough").exists)
    host.restore()
    seen = run.out.count("\n")
    run.wait_for("\n", seen + 100)
    (tmp_path / "finish").touch()
    assert run.wait().returncode == 0
    assert run.out == "".join(f"[zeta:0] {count}\n" for count in range(int((tmp_path / "count").read_text())))


def test_a_silent_host_is_announced_long_before_it_is_lost_and_does_not_hold_up_ctrl_c(job, network):
    run = job(*DIRECT)
    network["alpha"].drop_packets()
    run.wait_for("alpha: silent", timeout=15)
    wait_for(lambda: run.events("host_silent", host="alpha"))
    run.send(signal.SIGINT)
    run.wait_for("stopping")
    wait_for(lambda: not running(network["zeta"], "train.py"))
    run.send(signal.SIGINT)
    assert run.wait(20).returncode == 130
    assert "not known to be clean" in run.err and "alpha  it could not confirm" in run.err
    # The kernel still holds the last orders. If it got data from the host first, it would answer with a reset and
    # drop them, and the host would wait for --lost-timeout. So at first, only acknowledgements get through.
    network["alpha"].drop_packets(["iifname"], "tcp flags & psh == psh")
    wait_for(lambda: not running(network, "train.py"), 60)
    network["alpha"].restore()
    wait_for(lambda: network.processes() == [], 60)
