"""Ctrl-C, a killed launcher and silent servers. The leak check shows that no client or folder is left."""

import signal

import pytest
from support import wait_for

WAITS = """
import signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
print("waiting")
print("got", signal.Signals(signal.sigwait([signal.SIGINT])).name)
"""


def direct_and_jumped(site, *lines):
    site.alias("bastion", *lines, member=False)
    site.alias("direct", *lines)
    site.alias("jumped", "ProxyJump bastion")


def test_ctrl_c_reaches_the_ranks_and_not_the_clients(site):
    direct_and_jumped(site)
    site.script.write_text(WAITS)
    run = site.start("--transport", "openssh", terminal=True)
    run.wait_for("waiting\r\n", 2)
    run.type("\x03")
    assert run.wait().returncode == 130
    assert run.out.count("got SIGINT") == 2


def test_a_launcher_that_is_killed_during_the_job(site):
    direct_and_jumped(site)
    site.script.write_text(WAITS)
    run = site.start("--transport", "openssh", "--grace", "1")
    run.wait_for("waiting\n", 2)
    run.send(signal.SIGKILL)
    wait_for(lambda: site.group.processes() == [])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["SIGINT", "SIGKILL"])
def test_a_signal_while_connecting_to_silent_servers(site, silent_port, number):
    direct_and_jumped(site, f"Port {silent_port.getsockname()[1]}")
    run = site.start("--connect-timeout", "100")
    with silent_port.accept()[0] as first, silent_port.accept()[0] as second:
        assert first.recv(3) == second.recv(3) == b"SSH"
        run.send(number)
        assert run.wait(5).returncode == (130 if number == signal.SIGINT else -number)
        for connection in (first, second):
            connection.settimeout(5)
            while connection.recv(4096):
                pass


def test_ctrl_c_while_ssh_config_runs_a_command(site):
    site.top = f'Match exec "touch {site.folder}/begun; sleep 100"'
    site.alias("a")
    run = site.start()
    wait_for((site.folder / "begun").exists)
    run.send(signal.SIGINT)
    assert run.wait(5).returncode == 130


@pytest.mark.parametrize("transport", ["auto", "openssh"])
def test_connect_timeout(site, silent_port, transport):
    direct_and_jumped(site, f"Port {silent_port.getsockname()[1]}")
    found = site.fails("--transport", transport, "--connect-timeout", "1")
    assert "no answer within 1 s (--connect-timeout)" in found["direct"]
    assert "no login through `bastion` within 2 s (twice --connect-timeout)" in found["jumped"]
