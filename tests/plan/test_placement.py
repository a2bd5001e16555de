from hypothesis import given
from hypothesis import strategies as st
from support.plans import facts_of
from support.values import seeded

from sshlaunch.hosts import Host
from sshlaunch.inputs.selection import HostSelection, Layout
from sshlaunch.plan.placement import hosts_of, place


def pool(nodes, **slots):
    hosts = {name: Host(name, name, count) for name, count in slots.items()}
    ordered = tuple(hosts.values())
    selection = HostSelection(ordered[:nodes], "ssh", ordered[nodes:])
    return hosts, selection, place(selection, dict.fromkeys(ordered, facts_of(gpus=8)))


def shown(placement):
    return " ".join(f"{node.host.label if node.host else '-'}:{node.slots}" for node in placement)


def test_the_first_placement_follows_the_pool_and_counts_what_each_host_may_use():
    hosts, selection, _ = pool(5, a=2, b=None, c=None, d=None, e=None, spare=8)
    facts = [
        facts_of(8),
        facts_of(8),
        facts_of(8, CUDA_VISIBLE_DEVICES="4,5,6"),
        facts_of(8, SLURM_GPUS_ON_NODE="4"),
    ]
    assert (
        shown(place(selection, dict(zip(hosts.values(), [*facts, facts_of()], strict=False))))
        == "a:2 b:8 c:3 d:4 e:1"
    )


def test_the_nodes_of_other_supervisors_have_no_host_and_our_size_unless_they_say():
    own = Host("a", "a")
    selection = HostSelection((own,), "local", (), Layout((2, None, None), 1, "master", None, 1, {}, ()))
    assert shown(place(selection, {own: facts_of(4)})) == "-:2 a:4 -:4"


def test_a_node_goes_to_the_first_spare_that_is_large_enough_and_keeps_its_size():
    hosts, selection, first = pool(2, a=2, b=1, down=2, small=1, big=4, late=2)
    assert shown(place(selection, {}, first)) == "a:2 b:1"
    assert shown(place(selection, {}, first, [hosts["a"], hosts["down"]])) == "big:2 b:1"


def test_a_small_node_does_not_take_the_only_spare_that_a_large_one_could_use():
    hosts, selection, first = pool(2, a=2, b=8, large=8, small=2)
    assert shown(place(selection, {}, first, [hosts["a"], hosts["b"]])) == "small:2 large:8"


def test_hosts_without_slots_are_taken_at_their_word_until_their_gpus_are_known():
    hosts, selection, first = pool(1, a=None, b=None, c=None)
    assert shown(place(selection, {hosts["a"]: facts_of(7)}, first)) == "b:8"
    assert shown(place(selection, {hosts["a"]: facts_of(7), hosts["b"]: facts_of(4)}, first)) == "c:8"


def test_a_demoted_host_gives_way_but_is_better_than_nobody():
    hosts, selection, first = pool(2, a=1, b=1, spare=1)
    a, b, spare = hosts.values()
    second = place(selection, {}, first, demoted=[a])
    assert shown(second) == "spare:1 b:1"
    assert shown(place(selection, {}, second, demoted=[a, spare])) == "spare:1 b:1"
    assert shown(place(selection, {}, second, [b], demoted=[a])) == "spare:1 a:1"
    assert shown(place(selection, {}, first, [b], demoted=[a])) == "a:1 spare:1"
    assert shown(place(selection, {}, second, [a, b])) == "spare:1 -:1"


@seeded
@given(st.lists(st.tuples(st.integers(1, 4), st.booleans(), st.booleans()), min_size=3, max_size=7))
def test_sound_nodes_stay_and_every_node_is_filled_if_any_choice_of_spares_would_do(kinds):
    hosts, selection, first = pool(3, **{f"h{index}": kind[0] for index, kind in enumerate(kinds)})
    out, demoted = (
        [host for host, kind in zip(hosts.values(), kinds, strict=True) if kind[n]] for n in (1, 2)
    )
    second = place(selection, {}, first, out, demoted)
    used = hosts_of(second)
    assert len(set(used)) == len(used) and not set(used) & set(out)
    for old, new in zip(first, second, strict=True):
        assert old.slots == new.slots <= (new.host.slots if new.host else 4)
        assert new == old or old.host in out + demoted
    needs = sorted((node.slots for node in first if node.host in out), reverse=True)
    offers = sorted((host.slots for host in selection.spares if host not in out), reverse=True)
    assert (len(used) == 3) == (len(offers) >= len(needs) and all(map(int.__le__, needs, offers)))
