"""`check` finds the bad host by testing pairs."""

import json
import re

import pytest
from support import require_program
from support.scripts import QUICK_TORCH

from sshlaunch.diagnosis import findings, pairs
from sshlaunch.plan.facts import Pair


def play(hosts, speed):
    done = [Pair(match, 1, speed(set(match))) for match in pairs.first_round(hosts)]
    has_failed = speed(set(hosts)) is None
    return done + [
        Pair(match, 2, speed(set(match))) for match in pairs.second_round(hosts, done, has_failed=has_failed)
    ]


@pytest.mark.parametrize("count", [3, 4, 5, 8, 9, 64])
@pytest.mark.parametrize("fault", [None, 0.1], ids=["fails", "slow"])
def test_two_rounds_name_any_one_bad_host(count, fault):
    hosts = [f"n{number}" for number in range(count)]
    for bad in hosts:
        done = play(hosts, lambda match, bad=bad: fault if bad in match else 1.0)
        assert pairs.culprits(done) == [bad] and len(done) <= count + 2


@pytest.mark.parametrize("speed", [None, 0.001, 1.0])
def test_hosts_that_all_do_alike_leave_nobody_named(speed):
    assert pairs.culprits(play(list("abcde"), lambda _: speed)) == []


def test_two_bad_hosts_are_both_named_and_a_bad_link_between_two_names_neither():
    assert pairs.culprits(play(list("abcdef"), lambda match: None if match & {"b", "e"} else 1.0)) == [
        "b",
        "e",
    ]
    done = play(list("abcd"), lambda match: None if match >= {"b", "c"} else 1.0)
    assert pairs.culprits(done) == [] and pairs.describe(done)[0] == "b and c: failed"


def test_no_host_is_in_two_pairs_at_once():
    assert pairs.batches(pairs.first_round(list("abcde"))) == [[("a", "b"), ("c", "d")], [("e", "a")]]


def test_pairs_are_spared_only_where_the_links_are_known_to_be_well_used():
    timing = {"bytes": 8e9, "seconds": 1, "ranks": 2}
    assert [findings.may_be_slow(timing, gigabits) for gigabits in (100, 200, 0)] == [False, True, True]


@pytest.mark.trial
def test_a_host_behind_a_delayed_link_is_named(network, launch):
    require_program("wirefilter")
    hosts = [network.add_host(f"node{number}") for number in range(1, 5)]
    network.delay(hosts[2].switch_port, 20)
    run = launch.run("check", on=network, env=QUICK_TORCH, timeout=170)
    assert run.returncode == 0 and "ready, but slow, as node3 is in every bad pair: all-reduce" in run.out
    assert len(re.findall(r"^  (node3 and \w+|\w+ and node3): \S+ GB/s$", run.out, re.MULTILINE)) == 2


@pytest.mark.trial
def test_a_host_behind_a_firewall_is_named(network, launch):
    hosts = [network.add_host(f"node{number}") for number in range(1, 5)]
    hosts[0].firewall()
    run = launch.run("check", "--json", on=network, env=QUICK_TORCH, timeout=170)
    found = json.loads(run.out)
    assert (run.returncode, found["ready"], found["blame"]) == (255, False, ["node1"])
    assert {pair["round"] for pair in found["pairs"]} == {1, 2}
    assert all(pair["bad"] == ("node1" in pair["hosts"]) for pair in found["pairs"])
