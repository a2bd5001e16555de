import itertools

import pytest

from sshlaunch.diagnosis.culprit import find_blame
from sshlaunch.diagnosis.wording import is_victim
from sshlaunch.runs.events import Blame, RankExited


def traceback(*errors):
    blocks = [
        f'Traceback (most recent call last):\n  File "train.py", line 1\n    step()\n{error}\n'
        for error in errors
    ]
    text = "\nDuring handling of the above exception, another exception occurred:\n\n".join(blocks)
    return "".join(f"[rank3]: {line}\n" for line in text.splitlines())


GONE = "RuntimeError: [/pytorch/third_party/gloo/gloo/transport/tcp/pair.cc:547] Connection closed by peer [10.0.0.2]:1"
OWN = "ValueError: bad batch"


def find_culprit(exits):
    """By their words alone."""
    [rank] = find_blame([one.rank for one in exits], exits, {}).ranks
    return rank


def ended(rank, code=1, err="", signalled=False):
    return RankExited(0, rank, "host", code, signalled, err=err)


@pytest.mark.parametrize(
    ("err", "victim"),
    [
        (traceback(GONE), True),
        (traceback(GONE, OWN), True),
        (
            traceback(
                "torch.distributed.DistBackendError: NCCL error in: x.cpp\nncclRemoteError: A call failed"
            ),
            True,
        ),
        ("terminate called after throwing an instance of 'gloo::IoException'\n  what():  " + GONE, True),
        (traceback(OWN), False),
        (traceback(OWN, GONE), False),
        (traceback(OWN) + "Exception ignored in: <function close>\n" + traceback(GONE), False),
        (traceback("ConnectionResetError: [Errno 104] Connection reset by peer"), False),
    ],
)
def test_a_victim_is_a_rank_whose_first_error_is_a_lost_peer(err, victim):
    assert is_victim(ended(0, err=err)) is victim


@pytest.mark.parametrize(
    "culprit",
    [ended(9, 1, traceback(OWN)), ended(9, -9), ended(9, 0), ended(9, -15, traceback(OWN), signalled=True)],
    ids=["raised", "killed", "left", "slow to exit"],
)
def test_the_order_of_exits_does_not_matter(culprit):
    others = [ended(0, 1, traceback(GONE)), ended(1, -6, GONE), ended(2, -15, signalled=True)]
    assert {find_culprit(order) for order in itertools.permutations([culprit, *others])} == {9}


def test_with_only_victims_nobody_is_named():
    exits = [ended(4, 1, traceback(GONE)), ended(2, 1, traceback(GONE))]
    assert find_blame([2, 4], exits, {}) == Blame("unknown", (), certain=False)


def test_errors_that_are_logged_to_stdout_count_too():
    logged = [RankExited(0, rank, "host", 1, out=traceback(error)) for rank, error in enumerate([GONE, OWN])]
    assert find_culprit(logged) == 1


def test_an_error_that_was_survived_does_not_draw_the_blame():
    healthy = ended(0, -15, traceback(OWN) + "step\n" * 50, signalled=True)
    victim = ended(2, 1, traceback(GONE))
    assert find_culprit([victim, healthy, ended(1, 0)]) == 1
    assert find_culprit([victim, healthy, ended(1, -15, traceback(OWN), signalled=True)]) == 1


@pytest.mark.parametrize("code", [-11, -9, 3])
def test_a_warning_that_was_survived_does_not_make_a_victim(code):
    assert not is_victim(
        ended(0, code, "[W1225 socket.cpp:752] [c10d] failed to connect (Connection refused).")
    )
