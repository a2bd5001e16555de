"""`sshlaunch exec` and `launch_cmd`."""

import signal

import pytest
from support import wait_for
from support.scripts import running

from sshlaunch import JobFailed, launch_cmd


def test_each_host_runs_the_command_once_and_the_status_is_the_largest(make_cluster, launch):
    hosts = make_cluster(
        {name: {"slots": 4, "env": {"CODE": code}} for name, code in [("a", 3), ("b", 0), ("c", 7)]}
    )
    run = launch.run("exec", "echo", "$CODE | tr -d x;", "exit $CODE", on=hosts)
    assert (run.returncode, sorted(run.out.splitlines())) == (7, ["[a] 3", "[b] 0", "[c] 7"])
    assert "a  failed with exit code 3" in run.err and "c  failed with exit code 7" in run.err


def test_a_bad_host_stops_no_other(make_cluster, launch, tmp_path):
    hosts = make_cluster({"fails": {"env": {"FAIL": 1}}, "down": 1, "slow": 1})
    hosts["down"].stop()
    run = launch(
        "exec", '[ "$FAIL" ] && exit 1; until [ -e go ]; do sleep 0.02; done; echo finished', on=hosts
    )
    wait_for(lambda: "rank_exited" in (run.folder / "events.jsonl").read_text())
    (tmp_path / "go").touch()
    assert (run.wait().returncode, run.out) == (255, "[slow] finished\n")
    assert (
        "down " in run.err and "Connection refused" in run.err and "fails  failed with exit code 1" in run.err
    )


def test_identical_output_is_folded(make_cluster, launch):
    hosts = make_cluster({f"node{number}": {"env": {"V": int(number == 3)}} for number in range(1, 5)})
    run = launch.run("exec", "-b", "echo driver; printf $V", on=hosts)
    assert run.out == "---- node[1-2,4] (3) ----\ndriver\n0\n---- node3 (1) ----\ndriver\n1\n"


def test_ctrl_c_leaves_nothing(cluster, launch):
    run = launch("exec", "setsid sleep 600 & echo ready; sleep 600", on=cluster)
    run.wait_for("ready", 2)
    run.send(signal.SIGINT)
    assert run.wait().returncode == 130 and running(cluster) == []


def test_a_host_without_our_folder_runs_it_at_home(network, launch, tmp_path):
    host = network.add_host("zeta", private_dirs=[tmp_path])
    (tmp_path / "project").mkdir()
    assert launch.run("exec", "pwd", on=network, cwd=tmp_path / "project").out == f"[zeta] {host.home}\n"
    assert launch.run("exec", "--workdir", "/no/such", "pwd", on=network).returncode == 255


def test_launch_cmd_is_local_by_default_and_keeps_a_lists_words(capsys, cluster):
    result = launch_cmd(["printf", "%s|", "a b", "$HOME"])
    assert (result.reason, result.ranks[0].stdout_path.read_text()) == ("succeeded", "a b|$HOME|")
    assert capsys.readouterr().out == "[localhost] a b|$HOME|\n"
    with pytest.raises(JobFailed) as caught:
        launch_cmd("exit 4", hostfile=cluster.hostfile, ssh_config=cluster.ssh_config)
    assert [(rank.host, rank.returncode) for rank in caught.value.result.ranks] == [("zeta", 4), ("alpha", 4)]
