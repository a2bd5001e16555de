"""Jump hosts, proxies and busy servers."""

import socket
import subprocess

import pytest
from support import wait_for
from transport.rig import BOTH, PASSPHRASE, Site, logged

VERBOSE = ["LogLevel VERBOSE"]


def behind_a_bastion(site, count, *lines, proxy="ProxyJump bastion", **options):
    site.alias("bastion", *lines, to="bastion", member=False, **options)
    for number in range(count):
        site.alias("abcdefghijkl"[number], proxy)


def test_two_hops_are_taken_in_order(network, launch, tmp_path):
    box = network.add_host("box")
    inner = network.add_host("inner", sshd_options=[f"PermitOpen {box.address}:22"])
    network.add_host("outer", sshd_options=[f"PermitOpen {inner.address}:22"])
    site = Site(network, launch, tmp_path)
    site.alias("outer", to="outer", member=False)
    site.alias("inner", to="inner", member=False)
    site.alias("a", "ProxyJump outer,inner")
    site.succeeds()
    assert logged(box, f"Accepted publickey for root from {inner.address} ") == 1
    site.alias("reversed", "ProxyJump inner,outer")
    found = site.fails(hosts=["reversed"])
    assert "not reached through `inner,outer`" in found["reversed"]
    assert "administratively prohibited" in found["reversed"]
    assert logged(inner, "Accepted") == 2


def test_thirty_hosts_behind_a_bastion_that_admits_three_at_a_time(make_site):
    site = make_site({"box": {}, "bastion": {"sshd_options": ["MaxStartups 3"]}})
    site.alias("bastion", to="bastion", member=False)
    for number in range(30):
        site.alias(f"node{number}", "ProxyJump bastion")
    site.succeeds()
    assert logged(site.group["bastion"], "Accepted") == 30


@BOTH
def test_a_server_that_is_full_is_tried_again(make_site, transport):
    site = make_site(sshd_options=["MaxStartups 1"])
    box = site.group["box"]
    site.alias("a")
    with socket.create_connection((box.address, box.port)) as squatter:
        squatter.recv(1)
        run = site.start("--transport", transport)
        wait_for(lambda: logged(box, "past MaxStartups"))
    assert run.wait().returncode == 0


def test_a_bastion_that_refuses_the_key_is_asked_once(make_site):
    site = make_site(["box", "bastion"], sshd_options=VERBOSE)
    site.group["bastion"].authorized_keys.write_text("")
    behind_a_bastion(site, 12)
    found = site.fails()
    assert len(found) == 12
    assert f"the jump host {site.group.user}@127.0.0.1 refused the login" in found["a"]
    assert logged(site.group["bastion"], "Connection from") == 1


def test_a_refusal_is_not_retried_when_the_proxy_hides_it(make_site):
    site = make_site(["box", "bastion"], sshd_options=VERBOSE)
    site.group["bastion"].authorized_keys.write_text("")
    behind_a_bastion(site, 1, proxy=f"ProxyCommand ssh -F {site.config} -q -W %h:%p bastion")
    assert "not reached through `ssh -F" in site.fails()["a"]
    assert logged(site.group["bastion"], "Connection from") == 1


def test_failures_behind_a_bastion_name_the_right_host(make_site):
    site = make_site(["box", "bastion"], sshd_options=VERBOSE)
    behind_a_bastion(site, 1)
    site.alias("refusing", "ProxyJump bastion", keys=[site.key("wrong", authorized=False)])
    site.alias("mistyped", "ProxyCommand no-such-proxy %h")
    found = site.fails()
    assert set(found) == {"refusing", "mistyped"}
    assert f"port {site.group['box'].port} refused the login" in found["refusing"]
    assert "no-such-proxy: not found" in found["mistyped"]
    assert logged(site.group["box"], "Failed publickey") == 1


def test_the_advice_for_unknown_keys_works_behind_a_bastion(make_site):
    site = make_site(["box", "bastion"], sshd_options=VERBOSE)
    site.group.known_hosts.write_text("")
    behind_a_bastion(site, 3)
    assert "-o StrictHostKeyChecking=accept-new" in site.fails()["c"]
    assert logged(site.group["bastion"], "Connection from") == 1
    # ssh takes the first value, so this must not open the door.
    site.fails("-o", "StrictHostKeyChecking=yes", "-o", "StrictHostKeyChecking=accept-new")
    site.top = "Host bastion\n  StrictHostKeyChecking yes"
    assert "a jump host's key is not known" in site.fails("-o", "StrictHostKeyChecking=accept-new")["a"]
    assert site.group.known_hosts.read_text() == ""
    site.top = ""
    site.succeeds("-o", "StrictHostKeyChecking=accept-new")
    assert len(site.group.known_hosts.read_text().splitlines()) == 2


def test_questions_about_a_bastion_may_take_longer_than_the_timeout(make_site):
    site = make_site(["box", "bastion"])
    site.group.known_hosts.write_text("")
    behind_a_bastion(site, 2, keys=[site.key("locked", locked=True)])
    run = site.start("--connect-timeout", "2", terminal=True)
    run.wait_for("Trust them")
    run.type("y\n")
    run.wait_for("Enter passphrase")
    with pytest.raises(subprocess.TimeoutExpired):
        run.process.wait(4.5)
    run.type(PASSPHRASE + "\n")
    run.wait_for("Trust them", 2)
    run.type("y\n")
    assert run.wait().returncode == 0
    assert run.out.count("Enter passphrase") == 1


def test_a_running_control_master_is_used_and_survives(site, scratch):
    box, path = site.group["box"], scratch.tmp / "m%p"
    site.alias("a", "ControlMaster auto", f"ControlPath {path}", "ControlPersist yes")
    site.succeeds("--transport", "openssh")
    assert not list(scratch.tmp.iterdir())
    ssh = ["ssh", "-F", site.config]
    with subprocess.Popen([*ssh, "-MN", "-o", "ControlPersist=no", "a"]) as master:
        try:
            wait_for(lambda: list(scratch.tmp.iterdir()))
            box.authorized_keys.write_text("")
            site.succeeds()
            subprocess.run([*ssh, "a", "true"], check=True, stdin=subprocess.DEVNULL)
        finally:
            # ssh can miss a SIGTERM that comes just as a session ends.
            master.kill()
    for left in scratch.tmp.glob("m*"):
        left.unlink()
