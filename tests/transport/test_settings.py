"""ssh_config and the SSH options mean what they mean to ssh."""

import socket

import pytest
from transport.rig import BOTH, Site, clients, logged


@BOTH
def test_include_match_and_the_settings_of_each_host(make_site, transport):
    site = make_site(["box", "other"])
    port = site.group["other"].port
    (site.folder / "included").write_text(f"Host included\n  Port {port}  # a comment\n")
    site.top = f'Include {site.folder}/included\nMatch originalhost matched exec "true"\n  Port {port}\n'
    for name in ("included", "matched", "plain"):
        site.alias(name)
    site.alias("ported", "Port 1", member=False)
    site.alias("named", "User nobody-at-all", member=False)
    site.alias("interactive", "RequestTTY force", "RemoteCommand tmux attach")
    hostfile = site.folder / "hostfile"
    hostfile.write_text("\n".join([*site.names, f"ported port={port}", f"{site.group.user}@named"]))
    run = site.run("--transport", transport, "-H", hostfile, "--nproc-per-node", "1")
    assert run.returncode == 0
    assert sorted(run.out.splitlines()) == [
        "[included:0] ran on other",
        "[interactive:3] ran on box",
        "[matched:1] ran on other",
        "[named:5] ran on box",
        "[plain:2] ran on box",
        "[ported:4] ran on other",
    ]


def test_options_override_ssh_config(site):
    site.alias("a", "Port 1", "User nobody-at-all", keys=[site.key("wrong", authorized=False)])
    site.succeeds(
        "--ssh-port", site.group["box"].port, "--ssh-user", site.group.user, "--ssh-key", site.group.key
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["-o", "Colour=red"], "Bad configuration option: colour"),
        (["-o", "Port=many"], "Bad port"),
        (["-F", "absent"], "--ssh-config: 'absent' is not a file"),
        (["-F", "hello.py"], "hello.py: line 2"),
        (["--ssh-key", "absent"], "--ssh-key: 'absent' is not a file"),
    ],
)
def test_bad_settings_are_one_message(site, options, words):
    site.alias("a")
    site.alias("b")
    run = site.run(*options)
    assert run.returncode == 2
    [message] = run.err.splitlines()
    assert words in message
    assert not logged(site.group["box"], "Accepted")


def test_auto_uses_the_system_client_only_where_needed(site):
    site.alias("plain", "GSSAPIAuthentication yes")
    site.alias("proxied", f"ProxyCommand {site.relay()}")
    site.alias("unproxied", "ProxyJump none")
    site.alias("kerberos", "GSSAPIAuthentication yes", "GSSAPIDelegateCredentials yes")
    site.alias("chacha", "Ciphers chacha20-poly1305@openssh.com")
    used = clients(site.succeeds("-v"))
    assert {name for name in site.names if used[name] == "Fabric"} == {"plain", "unproxied"}
    found = site.fails("--transport", "fabric", hosts=["plain", "proxied"])
    assert found == {
        "proxied": "the system's ssh is needed, as ssh_config sets proxycommand. Use --transport auto"
    }


def test_a_machine_with_no_ssh_program(site):
    (site.folder / "junk").touch(0o600)
    site.alias("a", "Ciphers -aes*-gcm@openssh.com", keys=[site.folder / "junk", site.group.key])
    site.alias("jumped", "ProxyJump a", member=False)
    site.alias("stranger", f"UserKnownHostsFile {site.folder}/empty", member=False)
    env = {"PATH": site.folder / "nothing"}
    assert clients(site.succeeds("-v", env=env)) == {"a": "Fabric"}
    found = site.fails(hosts=["jumped", "stranger"], env=env)
    assert "Install the OpenSSH client" in found["jumped"]
    assert "host key is not known" in found["stranger"]


def test_this_machine_needs_no_ssh(launch, script, tmp_path):
    (tmp_path / "config").write_text("")
    names = dict.fromkeys(["localhost", socket.gethostname()])
    report = script("import os; print(os.environ.get('SSH_CONNECTION'))")
    pool = ",".join(f"{name}:1" for name in names)
    run = launch.run("-F", "config", "-w", pool, "--launcher", "direct", report)
    assert run.returncode == 0
    assert run.out.count("None") == len(names)


def test_localhost_with_another_port_user_or_address_is_not_this_machine(network, launch, tmp_path):
    network.add_host("box")
    site = Site(network, launch, tmp_path)
    site.alias("localhost")
    assert "ran on box" in site.succeeds().out
    # Nothing listens on the launcher, so each of these shows by failing that it was dialled.
    site.top = "Host localhost\n  HostName localhost\n"
    for options in (["--ssh-port", "2222"], ["--ssh-user", "ann"]):
        assert "Connection refused" in site.fails(*options)["localhost"]


@BOTH
def test_hosts_that_cannot_be_reached_are_explained(network, launch, tmp_path, transport):
    network.add_host("box")
    network.add_host("dark").drop_packets()
    site = Site(network, launch, tmp_path)
    site.alias("closed", "Port 2222")
    site.alias("dark", to="dark")
    site.alias("renamed", "HostName nowhere")
    found = site.fails("--transport", transport, "--connect-timeout", "1", hosts=[*site.names, "typo"])
    cure = "Check that the host is up and runs sshd there"
    assert found == {
        "closed": f"10.77.0.2 port 2222: Connection refused. {cure}",
        "dark": f"10.77.0.3 port 22: no answer within 1 s (--connect-timeout). {cure}",
        "renamed": "its HostName nowhere does not resolve. Check ssh_config",
        "typo": "the name does not resolve. Check its spelling, or give it a HostName in ssh_config",
    }
