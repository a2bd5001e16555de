import pytest

from sshlaunch.errors import InputError
from sshlaunch.hosts import parse_hosts, select

POOL = parse_hosts("b slots=4 type=A100\na slots=2\nn[1-3] slots=2")
AWKWARD = parse_hosts(
    "box:2201 slots=2\nbox:2202 slots=2\n2001:db8::5 slots=2\npinned devices=6,4,5\nann@bare port=2222"
)


def summary(pool):
    """Each host as `label=slots`, or as `label/devices` where it has them."""
    assert all(host.slots == len(host.devices) for host in pool.hosts if host.devices is not None)
    return " ".join(
        f"{host.label}/{','.join(host.devices)}" if host.devices else f"{host.label}={host.slots}"
        for host in pool.hosts
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "b=4 a=2 n1=2 n2=2 n3=2"),
        ({"include": "a@b:0,2"}, "b/0,2 a=2"),
        ({"include": "b:2,0"}, "b/0,2"),
        ({"include": "b:1-3"}, "b/1,2,3"),
        ({"include": "b:0@b:3"}, "b/0,3"),
        ({"include": "b:0@b"}, "b=4"),
        ({"include": "n[1-2]"}, "n1=2 n2=2"),
        ({"include": "n[1,3]:1"}, "n1/1 n3/1"),
        ({"include": "n3, A"}, "a=2 n3=2"),
        ({"include": "a,b:0,2,n1:1"}, "b/0,2 a=2 n1/1"),
        ({"exclude": "n[1-3]@b:1"}, "b/0,2,3 a=2"),
        ({"exclude": "a:0,1,n1,n2"}, "b=4 n3=2"),
        ({"exclude": ""}, "b=4 a=2 n1=2 n2=2 n3=2"),
        ({"include": "n[1-3]", "exclude": "n2,a"}, "n1=2 n3=2"),
        ({"include": "b:1-3", "exclude": "b:0,2"}, "b/1,3"),
        ({"num_nodes": 2}, "b=4 a=2"),
        ({"exclude": "b", "num_nodes": 2, "nproc_per_node": 1}, "a=1 n1=1"),
        ({"num_nodes": 1, "nproc_per_node": 3}, "b=3"),
        ({"include": "b:1-3", "nproc_per_node": 2}, "b/1,2"),
    ],
)
def test_filters_narrow_the_pool_and_keep_its_order(options, expected):
    assert summary(select(POOL, **options)) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"include": "box:2202"}, "box:2202=2"),
        ({"include": "box:2202:1"}, "box:2202/1"),
        ({"include": "box"}, "box:2201=2 box:2202=2"),
        ({"include": "2001:db8::5"}, "2001:db8::5=2"),
        ({"include": "[2001:db8::5]:1"}, "2001:db8::5/1"),
        ({"include": "pinned:5,6"}, "pinned/6,5"),
        ({"include": "pinned", "exclude": "pinned:4"}, "pinned/6,5"),
        ({"include": "bare:2222"}, "bare=None"),
        ({"include": "bare:3,1"}, "bare/1,3"),
        ({"include": "bare", "nproc_per_node": 16}, "bare=16"),
    ],
)
def test_filters_handle_ports_ipv6_declared_devices_and_unknown_slots(options, expected):
    assert summary(select(AWKWARD, **options)) == expected


def test_warnings_and_settings_survive_a_selection():
    assert select(POOL, include="a").warnings == POOL.warnings != ()
    (host,) = select(AWKWARD, include="bare:0", nproc_per_node=1).hosts
    assert (host.user, host.port) == ("ann", 2222)


@pytest.mark.parametrize(
    ("pool", "options", "problem"),
    [
        (POOL, {"include": "n[2-5]"}, "--include: unknown host 'n[4-5]'; the hosts are b,a,n[1-3]"),
        (POOL, {"exclude": "c"}, "--exclude: unknown host 'c'"),
        (POOL, {"include": ""}, "no host is named"),
        (POOL, {"exclude": "a,b,n[1-3]:0,1"}, "leaves no host"),
        (POOL, {"include": "a:2"}, "a has no device 2; its devices are 0,1"),
        (POOL, {"exclude": "a:2"}, "a has no device 2"),
        (POOL, {"include": "a:x"}, "not a list of numbers"),
        (POOL, {"include": "a:"}, "not a list of numbers"),
        (POOL, {"include": ":0"}, "names no host"),
        (POOL, {"include": "a:0-999999999"}, "limit"),
        (POOL, {"include": "n[1-999999999]"}, "limit"),
        (POOL, {"include": "n[1-3]:0-1023@" * 400}, "limit"),
        (POOL, {"num_nodes": 6}, "asks for 6 nodes, but there are only 5"),
        (POOL, {"num_nodes": 0}, "--num-nodes must be 1 or more"),
        (POOL, {"nproc_per_node": 3}, "more than the slots of a,n[1-3]; ask for 2 or fewer"),
        (POOL, {"nproc_per_node": 0}, "--nproc-per-node must be from 1"),
        (POOL, {"include": "b:0", "nproc_per_node": 2}, "more than the slots of b"),
        (AWKWARD, {"include": "pinned:0"}, "pinned has no device 0; its devices are 6,4,5"),
        (AWKWARD, {"include": "bare:2223"}, "bare has no device 2223"),
        (AWKWARD, {"exclude": "bare:0"}, "bare has no declared slots"),
    ],
)
def test_an_impossible_selection_is_an_error(pool, options, problem):
    with pytest.raises(InputError) as caught:
        select(pool, **options)
    assert problem in str(caught.value)


@pytest.mark.parametrize("text", ["NCCL_DEBUG=INFO", "PATH", "http_proxy", "TOKEN=hunter2"])
def test_mpiruns_x_is_pointed_to_env_without_showing_the_value(text):
    with pytest.raises(InputError, match=f"mpirun.* --env {text.partition('=')[0]}") as caught:
        select(POOL, exclude=text)
    assert "hunter2" not in str(caught.value)


def test_a_mistyped_host_is_not_taken_for_a_variable():
    with pytest.raises(InputError) as caught:
        select(POOL, exclude="n4")
    assert "--env" not in str(caught.value)
