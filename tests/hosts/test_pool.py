import pickle

import pytest

from sshlaunch.errors import InputError
from sshlaunch.hosts import Host, ResourcePool

HOSTS = (Host("zeta", "zeta", slots=2), Host("alpha", "alpha"))


def test_a_pool_is_an_ordered_mapping_equal_to_a_dict():
    pool = ResourcePool(iter(HOSTS), ["careful"])
    assert list(pool.items()) == [("zeta", 2), ("alpha", None)]
    assert pool == {"zeta": 2, "alpha": None}
    assert (pool.hosts, pool.warnings) == (HOSTS, ("careful",))


def test_a_pool_cannot_be_changed():
    pool = ResourcePool(HOSTS)
    with pytest.raises(TypeError):
        pool["zeta"] = 1
    with pytest.raises(AttributeError):
        pool.hosts = ()


def test_a_pool_can_be_pickled():
    assert pickle.loads(pickle.dumps(ResourcePool(HOSTS))).hosts == HOSTS


def test_labels_must_differ():
    with pytest.raises(InputError, match="two hosts have the label 'zeta'"):
        ResourcePool([*HOSTS, Host("other", "zeta")])


@pytest.mark.parametrize(
    "text", ["", "-oProxyCommand=x", "-v", "a b", "a;b", "$(a)", "`a`", "a'b", "a\\b", "a\n", "%h", "::1%a;b"]
)
def test_no_name_or_user_can_be_an_option_or_shell_text(text):
    with pytest.raises(InputError, match="not a host name"):
        Host(text, "a")
    with pytest.raises(InputError, match="not a user name"):
        Host("a", "a", user=text)


def test_devices_set_the_slots_and_fewer_slots_keep_the_first_devices():
    assert Host("a", "a", devices=("4", "2", "7")).slots == 3
    assert Host("a", "a", slots=2, devices=("4", "2", "7")).devices == ("4", "2")


def test_a_host_does_not_print_its_variables():
    assert "hunter2" not in repr(Host("a", "a", env=(("TOKEN", "hunter2"),)))
