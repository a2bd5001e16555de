"""`logs --tail`, `--timestamps` and `--attempt`, and `ps RUN`."""

import json
import re
import shutil
from datetime import datetime
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.plans import plan_of
from support.scripts import DIRECT
from support.values import seeded

from sshlaunch.cli import main
from sshlaunch.runs import events
from sshlaunch.runs.folder import RunFolder
from sshlaunch.runs.recorder import Recorder

FORMAT_1 = Path(__file__).parents[1] / "fixtures/format-1"


@pytest.fixture
def cli(capsys):
    def call(*words):
        return main([str(word) for word in words]), *capsys.readouterr()

    return call


def store(*attempts):
    """A run of two ranks. Each attempt is a list of (rank, stream, bytes). Returns its id."""
    folder = RunFolder.new(None)
    recorder = Recorder(folder, {"kind": "job", "program": "x", "args": [], "hosts": ["a"]}, print, str)
    recorder.create()
    for number, pieces in enumerate(attempts):
        recorder.handle(events.AttemptStarted(plan_of({"a": 2}, number)))
        for rank, stream, data in pieces:
            recorder.handle(events.Output(number, rank, "a", stream, data))
        recorder.handle(events.AttemptEnded(events.Outcome("failed", 1)))
    recorder.close(events.Outcome("failed", 1), "it failed")
    return folder.run_id


pieces = st.lists(
    st.tuples(
        st.integers(0, 1),
        st.sampled_from(["out", "err"]),
        st.text("ab\n", min_size=1, max_size=6).map(str.encode),
    ),
    max_size=8,
)


@settings(seeded, max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(pieces, min_size=1, max_size=2), st.integers(0, 12), st.sampled_from(["all", "1"]))
def test_the_tail_is_the_end_of_all_lines_in_the_order_received(cli, attempts, count, ranks):
    expected = []
    for attempt in attempts:
        unfinished = {}
        for rank, stream, data in attempt:
            *lines, unfinished[rank, stream] = (unfinished.get((rank, stream), "") + data.decode()).split(
                "\n"
            )
            expected += [(rank, line) for line in lines]
        expected += [
            (rank, unfinished[rank, s])
            for rank in (0, 1)
            for s in ("out", "err")
            if unfinished.get((rank, s))
        ]
    expected = [f"[a:{rank}] {line}\n" for rank, line in expected if ranks in ("all", str(rank))]
    status, out, err = cli("logs", store(*attempts), "--tail", count, "--show-ranks", ranks)
    assert (status, out, err) == (0, "".join(expected[max(0, len(expected) - count) :]), "")


def test_of_a_progress_bar_that_has_run_for_days_the_tail_shows_the_last_state(cli):
    bar = [(0, "err", b"\r 50%" * 2_000_000)] * 2
    run_id = store([(1, "out", b"start\n"), *bar, (0, "err", b"\r100%\n"), *bar])
    assert cli("logs", run_id, "--tail", 3)[1] == "[a:1] start\n[a:0] 100%\n[a:0]  50%\n"


def test_one_attempt_can_be_chosen(cli):
    run_id = store([(0, "err", b"first\n")], [(1, "out", b"second\n")])
    assert cli("logs", run_id, "--attempt", 0)[1:] == ("", "[a:0] first\n")
    assert cli("logs", run_id, "--attempt", 0, "--tail", 5)[1:] == ("[a:0] first\n", "")
    assert cli("logs", run_id, "--attempt", 1)[1:] == ("[a:1] second\n", "")
    assert "has no attempt 2: its attempts are 0 to 1" in cli("logs", run_id, "--attempt", 2)[2]
    assert "--tail: expected a whole number" in cli("logs", run_id, "--tail", "-1")[2]


def test_a_run_that_was_stored_without_times_comes_rank_by_rank(cli, scratch):
    shutil.copytree(FORMAT_1, scratch.state / "sshlaunch/runs")
    [folder] = FORMAT_1.iterdir()
    texts = [[path.read_text() for path in sorted(folder.glob(f"attempt-{number}/*"))] for number in (0, 1)]
    status, out, err = cli("logs", "--timestamps")
    assert status == 0 and "stored without times" in err
    assert sorted(line.partition("] ")[2] for line in out.splitlines(True)) == sorted(
        filter(None, texts[0] + texts[1])
    )
    assert sorted(line.partition("] ")[2] for line in cli("logs", "--tail", 1)[1].splitlines(True)) == sorted(
        filter(None, texts[1])
    )
    assert re.search(r"^0 +failed +\S+ +rank \d on \w+$", cli("ps", folder.name)[1], re.MULTILINE)


# The two ranks take turns to write, each on a stream of its own, as far as the file named "upto" says.
TURNS = """
    import os, sys, time
    rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    for turn in range(rank + 4 * attempt, 4 + 4 * attempt, 2):
        while not os.path.exists(f"turn{turn}"):
            time.sleep(0.01)
        print("turn", turn, file=[sys.stdout, sys.stderr][rank])
    while not os.path.exists(f"turn{4 + 4 * attempt}"):
        time.sleep(0.01)
    sys.exit(7 * rank)
"""


def test_a_live_run_is_followed_in_order_across_a_restart_and_ps_tells_its_story(
    make_cluster, launch, script, tmp_path, cli
):
    began = datetime.now().astimezone()
    run = launch(
        *DIRECT, "--num-nodes=2", "--max-restarts=1", script(TURNS), on=make_cluster(["a", "b", "s1", "s2"])
    )
    for turn in range(9):
        if turn == 3:
            follower = launch("logs", "-f", "--tail", 2, "--timestamps")
            follower.wait_for("turn 2")
        (tmp_path / f"turn{turn}").touch()
        turn == 8 or run.wait_for(f"turn {turn}")
    assert follower.wait().returncode == 7 == run.wait().returncode and "] turn" not in follower.err
    lines = [line.split(" ", 1) for line in follower.out.splitlines()]
    assert [text for _, text in lines] == [
        f"[{'ab'[turn % 2]}:{turn % 2}] turn {turn}" for turn in range(1, 8)
    ]
    times = [began, *(datetime.fromisoformat(stamp) for stamp, _ in lines), datetime.now().astimezone()]
    assert times == sorted(times)

    story = cli("ps", run.folder.name)[1]
    assert (
        len(
            re.findall(
                r"^[01] +failed +0:00:\d\d +a,b +rank 1 on b failed with exit code 7$", story, re.MULTILINE
            )
        )
        == 2
    )
    assert story.endswith("spares: s[1-2]\n")
    [details] = json.loads(cli("ps", run.folder.name, "--json")[1])
    assert (details["attempts"], len(details["history"]), details["spares"]) == (2, 2, ["s1", "s2"])
