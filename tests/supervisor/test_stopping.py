"""Signals, the grace period, and ranks that do not want to go."""

import os
import re
import signal
import socket
import subprocess
import sys

import pytest
from support import alive, require_program, require_root, wait_for
from support.scripts import DIRECT, FAMILY, QUICK_TORCH, keeper_and_agent, lines_of, ready, running

# Says which signals it gets, and stays until a file named finish appears.
LISTENER = """
    import os, signal, time
    for name in ("INT", "TERM", "HUP", "USR1", "USR2"):
        signal.signal(getattr(signal, "SIG" + name), lambda *_, name=name: os.write(1, b"got %s\\n" % name.encode()))
    print("ready", os.getpid())
    while not os.path.exists("finish"):
        time.sleep(0.01)
    print("saved")
"""


@pytest.mark.parametrize(
    ("name", "launcher"), [("INT", "direct"), ("TERM", "direct"), ("HUP", "direct"), ("INT", "torchrun")]
)
def test_a_signal_reaches_each_rank_once_and_ranks_may_save(
    cluster, launch, script, tmp_path, name, launcher
):
    number = getattr(signal, f"SIG{name}")
    run = launch("--launcher", launcher, script(LISTENER), on=cluster, env=QUICK_TORCH)
    ready(run, 3)
    run.send(number)
    run.wait_for(f"got {name}", 3)
    (tmp_path / "finish").touch()
    assert (run.wait().returncode, run.record["reason"]) == (128 + number, "stopped")
    assert [lines_of(run, rank)[1:] for rank in range(3)] == [[f"got {name}", "saved"]] * 3


def test_a_signal_that_timeout_sends_twice_counts_once(launch, script, tmp_path):
    run = launch(*DIRECT, script(LISTENER), prefix=["timeout", "-s", "INT", "600"])
    ready(run, 1)
    run.send(signal.SIGINT)
    run.wait_for("got INT")
    (tmp_path / "finish").touch()
    assert lines_of(run.wait(), 0)[1:] == ["got INT", "saved"]


def test_the_terminals_ctrl_c_reaches_local_ranks_once(launch, script, tmp_path):
    run = launch.terminal(*DIRECT, "--nproc-per-node", 2, script(LISTENER))
    run.wait_for("ready", 2)
    run.type("\x03")
    run.wait_for("got INT", 2)
    (tmp_path / "finish").touch()
    assert run.wait().returncode == 130
    assert (run.folder / "attempt-0/rank-1.out").read_text().split("\n")[1:] == ["got INT", "saved", ""]


def test_closing_the_terminal_stops_the_job(cluster, launch, script):
    run = launch.terminal(*DIRECT, script(FAMILY), on=cluster)
    run.wait_for("ready", 3)
    run.hang_up()
    assert (run.wait().returncode, run.record["reason"]) == (129, "stopped")
    assert running(cluster) == []


def test_user_signals_are_relayed_and_nohup_and_ctrl_z_stop_nothing(cluster, launch, script, tmp_path):
    run = launch(*DIRECT, script(LISTENER), on=cluster, prefix=["nohup"])
    ready(run, 3)
    run.send(signal.SIGHUP)
    run.send(signal.SIGTSTP)
    run.wait_for("Ctrl-Z is declined")
    for name in ("USR1", "USR2"):
        run.send(getattr(signal, f"SIG{name}"))
        run.wait_for(f"got {name}", 3)
    (tmp_path / "finish").touch()
    assert run.wait().returncode == 0
    assert [lines_of(run, rank)[1:] for rank in range(3)] == [["got USR1", "got USR2", "saved"]] * 3


def test_sigkill_follows_the_grace_and_is_announced(cluster, launch, script):
    run = launch(*DIRECT, "--grace", 1, script(LISTENER), on=cluster)
    ready(run, 3)
    run.send(signal.SIGTERM)
    assert run.wait(25).returncode == 143 and running(cluster) == []
    assert "sending SIGKILL to ranks 0-2 after the grace of 1 s" in run.err
    assert [rank["returncode"] for rank in run.record["attempts"][0]["ranks"]] == [-signal.SIGKILL] * 3


def test_a_second_ctrl_c_kills_at_once(cluster, launch, script):
    run = launch(*DIRECT, "--grace", 600, script(LISTENER), on=cluster)
    ready(run, 3)
    run.send(signal.SIGINT)
    run.wait_for("got INT", 3)
    run.send(signal.SIGINT)
    assert run.wait(30).returncode == 130 and running(cluster) == []


def test_the_grace_outlasts_torchruns_own_30_seconds(cluster, launch, script):
    path = script("""
        import os, signal, time
        def save(*_):
            time.sleep(32)
            raise SystemExit(print("saved"))
        signal.signal(signal.SIGTERM, save)
        open("ready" + os.environ["RANK"], "w").close()
        while os.environ["RANK"] == "1" or not os.path.exists("ready1"):
            time.sleep(0.01)
        raise SystemExit(7)
    """)
    run = launch.run("-w", "zeta:2", "--grace", 120, path, on=cluster, env=QUICK_TORCH)
    assert (run.returncode, run.out) == (7, "[zeta:1] saved\n")


@pytest.mark.parametrize("ending", ["signal", "success"])
def test_daemons_that_ignore_signals_and_hold_stdout_do_not_get_the_grace(
    cluster, launch, script, tmp_path, ending
):
    path = script("""
        import os, signal, time
        if os.fork() == 0:
            os.setsid()
            if os.fork():
                os._exit(0)
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, signal.SIG_IGN)
            os.environ.clear()
            print("ready", os.getpid())
            time.sleep(600)
        while not os.path.exists("finish"):
            time.sleep(0.01)
    """)
    run = launch(*DIRECT, "--grace", 600, path, on=cluster)
    daemons = ready(run, 3).values()
    run.send(signal.SIGTERM) if ending == "signal" else (tmp_path / "finish").touch()
    assert run.wait(30).returncode == (143 if ending == "signal" else 0)
    assert not any(map(alive, daemons))


@pytest.mark.parametrize(
    "wrapper",
    [["--no-python", "sh", "-c", "python train.py; echo never"], ["outer.py"]],
    ids=["shell", "python"],
)
def test_the_program_inside_a_wrapper_gets_the_grace(launch, script, wrapper):
    script("import subprocess\nsubprocess.run(['python', '-u', 'train.py'])", "outer.py")
    script("""
        import os, signal, time
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(1.5), print("saved"), os._exit(0)))
        print("ready", os.getpid())
        time.sleep(600)
    """)
    run = launch(*DIRECT, *wrapper)
    ready(run, 1)
    run.send(signal.SIGTERM)
    assert lines_of(run.wait(), 0)[1:] == ["saved"]


def test_a_rank_with_dataloader_workers_can_finish_its_step_and_save(cluster, launch, script):
    path = script("""
        import os, signal, time, torch

        class Squares(torch.utils.data.Dataset):
            def __len__(self):
                return 10**6

            def __getitem__(self, index):
                return index * index

        if __name__ == "__main__":
            stop = []
            signal.signal(signal.SIGTERM, lambda *_: stop.append(True))
            loaders = [
                torch.utils.data.DataLoader(Squares(), num_workers=1, multiprocessing_context=method)
                for method in ("fork", "spawn")
            ]
            for step, items in enumerate(zip(*loaders)):
                step < 4 and print(*map(int, items))
                step == 3 and print("ready", os.getpid())
                time.sleep(0.01)
                stop += stop[:1]
                if len(stop) > 30:
                    raise SystemExit(print("saved"))
    """)
    run = launch(*DIRECT, "-w", "alpha:1", path, on=cluster, env=QUICK_TORCH)
    [pid] = ready(run, 1).values()
    run.send(signal.SIGTERM)
    lines = ["0 0", "1 1", "4 4", "9 9", f"ready {pid}", "saved"]
    assert run.wait().out == "".join(f"[alpha:0] {line}\n" for line in lines)
    assert run.events("rank_exited", returncode=0)


def test_what_a_set_up_leaves_as_a_daemon_ends_with_the_job(cluster, launch, script):
    daemon = "(setsid sleep 600 >/dev/null 2>&1 </dev/null &)"
    path = script("import os\nprint('SSHLAUNCH_SETUP' in os.environ)")
    run = launch.run(*DIRECT, "--setup", daemon, path, on=cluster)
    assert run.out.count("False") == 3
    wait_for(lambda: running(cluster) == [])


def test_a_host_that_has_finished_may_shut_down(cluster, launch, script, tmp_path):
    path = script(
        "import os, time\nwhile os.environ['RANK'] != '2' and not os.path.exists('finish'): time.sleep(0.01)"
    )
    run = launch(*DIRECT, path, on=cluster)
    wait_for(lambda: "rank_exited" in (run.folder / "events.jsonl").read_text())
    for process in running(cluster["alpha"]):
        process.terminate()
    with pytest.raises(subprocess.TimeoutExpired):
        run.process.wait(0.5)
    (tmp_path / "finish").touch()
    assert run.wait().returncode == 0


ENDINGS = pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])


def status_after(number):
    return -number if number == signal.SIGKILL else 128 + number


@ENDINGS
def test_a_signal_while_connecting(cluster, launch, script, number):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        hostfile = script(f"zeta slots=1\n127.0.0.1 port={silent.getsockname()[1]}", "hostfile")
        run = launch(
            *DIRECT, "-H", hostfile, "--connect-timeout", 600, script("open('started', 'w')"), on=cluster
        )
        with silent.accept()[0]:
            wait_for(lambda: running(cluster))
            run.send(number)
            assert (run.wait(20).returncode, run.record["attempts"]) == (status_after(number), [])


@pytest.mark.parametrize("stage", ["setup", "check"])
@ENDINGS
def test_a_signal_while_a_host_is_being_prepared(make_cluster, launch, script, tmp_path, stage, number):
    script(f"#!/bin/sh\ntouch {tmp_path}/stuck\nexec sleep 600", "bin/nvidia-smi").chmod(0o755)
    hosts = make_cluster(1, env={"PATH": f"{tmp_path}/bin:/usr/bin:/bin"})
    options = ["--setup", f"{tmp_path}/bin/nvidia-smi"] if stage == "setup" else []
    run = launch(*DIRECT, *options, script("open('started', 'w')"), on=hosts)
    wait_for((tmp_path / "stuck").exists)
    run.send(number)
    assert run.wait(20).returncode == status_after(number) and not (tmp_path / "started").exists()
    wait_for(lambda: hosts.processes() == [])


@ENDINGS
def test_a_signal_during_the_rendezvous(cluster, launch, script, tmp_path, number):
    run = launch(script("open('started', 'w')"), on=cluster)
    torchruns = wait_for(lambda: running(cluster["alpha"], "torch.distributed.run"))
    torchruns[0].suspend()
    run.send(number)
    assert run.wait(20).returncode == status_after(number)
    wait_for(lambda: running(cluster) == [])
    assert not (tmp_path / "started").exists()


def test_a_process_that_cannot_be_killed_is_named(launch, script):
    require_root()
    path = script("""
        import os, subprocess
        print("ready", subprocess.Popen(["sleep", "600"], user=65534).pid)
    """)
    without_cap_kill = f"{require_program('setpriv')} --bounding-set -kill"
    run = launch(*DIRECT, "--grace", 0, "--wrap", without_cap_kill, "--python", sys.executable, path)
    pid = ready(run, 1)[0]
    try:
        assert run.wait(40).returncode == 0
        assert f"localhost  pid {pid} (sleep) survived SIGKILL" in run.err
    finally:
        os.kill(pid, signal.SIGKILL)


def test_two_runs_get_different_ports_and_leave_each_other_alone(cluster, launch, script, tmp_path):
    path = script(FAMILY.replace("import os,", "import os; print('port', os.environ['MASTER_PORT']); import"))
    runs = [launch(*DIRECT, path, on=cluster) for _ in range(2)]
    pids = [ready(run, 3) for run in runs]
    assert len({port for run in runs for port in run.wait_for(re.compile(r"port (\d+)"), 3)}) == 2
    runs[0].send(signal.SIGINT)
    assert runs[0].wait().returncode == 130
    assert not any(map(alive, pids[0].values())) and all(map(alive, pids[1].values()))
    assert sum(process.name() == "sleep" for process in cluster.processes()) == 6
    (tmp_path / "finish").touch()
    assert runs[1].wait().returncode == 0


def test_a_host_that_finishes_early_is_no_failure_and_keeps_its_store(cluster, launch, script, tmp_path):
    path = script("""
        import os, socket, time
        if os.environ["RANK"] == "1":
            while not os.path.exists("finish"):
                time.sleep(0.01)
            socket.create_connection((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
    """)
    run = launch("-w", "zeta:1,alpha:1", path, on=cluster, env=QUICK_TORCH)
    wait_for(lambda: "rank_exited" in (run.folder / "events.jsonl").read_text(), 90)
    (tmp_path / "finish").touch()
    assert run.wait().returncode == 0


def test_an_agent_that_is_told_to_end_stops_the_whole_job(cluster, launch, script):
    run = launch(*DIRECT, script(FAMILY), on=cluster)
    ready(run, 3)
    keeper_and_agent(cluster["alpha"])[0].terminate()
    assert run.wait().returncode == 255 and "alpha  its agent was told to end" in run.err
    assert running(cluster) == []


def test_a_clean_up_that_outlasts_the_hang_timeout_is_no_hang(launch):
    stubborn = "trap '' TERM; sleep 600 & echo done"
    run = launch.run(*DIRECT, "--hang-timeout", 1, "--no-python", "sh", "-c", stubborn)
    assert (run.returncode, run.record["reason"]) == (0, "succeeded")
