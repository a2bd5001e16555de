"""Ranks find rank 0 among several ports, whoever else listens on them."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sshlaunch.distrib import rollcall
from sshlaunch.distrib.rollcall import RendezvousError, Venue


def venue_of(listener, token="ours"):
    return Venue("127.0.0.1", listener.getsockname()[1], token)


def call_roll(listener, venue, world_size, seconds=30):
    with rollcall.gathered(listener, venue, world_size, time.monotonic() + seconds):
        pass


def report(venues, rank, seconds=30):
    return rollcall.report(lambda: venues, rank, time.monotonic() + seconds)


def test_ranks_pass_over_a_silent_port_and_another_job():
    with ThreadPoolExecutor() as pool, rollcall.listen(0) as silent:
        other, ours = rollcall.listen(0), rollcall.listen(0)
        venues, theirs = [venue_of(silent), venue_of(other), venue_of(ours)], venue_of(other, "else")
        other_job = pool.submit(call_roll, other, theirs, 2)
        ranks = [pool.submit(report, venues, rank) for rank in (1, 2)]
        call_roll(ours, venues[2], 3)
        assert [rank.result() for rank in ranks] == [venues[2]] * 2
        assert not other_job.done()
        assert report([theirs], 1) == theirs


def test_ranks_move_on_when_rank_0_loses_its_port():
    first, second = rollcall.listen(0), rollcall.listen(0)
    venues = [venue_of(first), venue_of(second)]
    with ThreadPoolExecutor() as pool:
        rank = pool.submit(report, venues, 1)
        with (
            pytest.raises(OSError, match="taken"),
            rollcall.gathered(first, venues[0], 2, time.monotonic() + 30),
        ):
            raise OSError("taken")
        call_roll(second, venues[1], 2)
        assert rank.result() == venues[1]


def test_rank_0_names_those_that_never_came():
    listener = rollcall.listen(0)
    venue = venue_of(listener)
    with ThreadPoolExecutor() as pool:
        rank = pool.submit(report, [venue], 2, seconds=0.5)
        with pytest.raises(RendezvousError, match=r"for ranks 1,3-4\."):
            call_roll(listener, venue, 5, seconds=1)
        assert rank.result() is None
