"""Logging in with keys: files, the agent, passphrases and certificates."""

import base64
import shutil
import struct

import pytest
from support import wait_for
from transport.rig import BOTH, PASSPHRASE, clients, keygen, logged, problems

from sshlaunch.testing._keys import public_key

ASKED = "Enter passphrase for key"


@BOTH
def test_key_files_of_every_kind(site, transport):
    for kind, form in [("rsa", None), ("ecdsa", None), ("rsa", "PEM"), ("ecdsa", "PKCS8")]:
        key = site.key(f"{kind}-{form}", kind)
        if form:
            keygen("-p", "-N", "", "-m", form, "-f", key)
        site.alias(key.name.lower(), keys=[key])
    wrong = site.key("wrong", authorized=False)
    site.alias("several", keys=[site.folder / "missing", wrong, site.key("with space")])
    site.key("for-tokens")
    site.alias("tokens", keys=[site.folder / "for-%n"])
    site.succeeds("--transport", transport)


@BOTH
def test_a_refused_key_starts_nothing_and_is_not_offered_again(make_site, transport):
    site = make_site(["box", "strict"], sshd_options=["LogLevel VERBOSE"])
    strict, second = site.group["strict"], site.key("second")
    strict.authorized_keys.write_text("")
    site.alias("good")
    site.alias("bad", to="strict", keys=[site.group.key, second])
    run = site.run("--transport", transport)
    assert run.out == ""
    assert run.record["reason"] == "unreachable"
    assert problems(run) == {
        "bad": f"{site.group.user}@127.0.0.1 port {strict.port} refused the login. "
        f"Keys tried: {site.group.key}, {second}. "
        "Install your key with ssh-copy-id, or check --ssh-key and --ssh-user"
    }
    assert (logged(strict, "Connection from"), logged(strict, "Failed publickey")) == (1, 2)


@BOTH
def test_keys_that_cannot_be_used_are_explained(make_site, transport):
    site = make_site(sshd_options=["MaxAuthTries 2"])
    site.key("exposed").chmod(0o644)
    site.alias("exposed", keys=[site.folder / "exposed"])
    site.alias("locked", keys=[site.key("locked", locked=True)])
    site.alias("keyless", keys=[site.folder / "missing"])
    site.alias("many", keys=[*(site.key(f"wrong{n}", authorized=False) for n in range(3)), site.group.key])
    found = site.fails("--transport", transport)
    assert "chmod 600" in found["exposed"]
    assert "add it to ssh-agent" in found["locked"]
    assert "No key was tried" in found["keyless"]
    assert "IdentitiesOnly=yes" in found["many"]
    assert not logged(site.group["box"], "Accepted")


@BOTH
def test_the_agent_and_identities_only(site, agent, transport):
    held, rsa = site.key("held"), site.key("rsa", "rsa")
    agent(held, rsa)
    keygen("-p", "-a", "1", "-N", PASSPHRASE, "-f", held)
    rsa.unlink()
    wrong = [site.key("wrong", authorized=False)]
    site.alias("any", "IdentitiesOnly no", keys=wrong)
    site.alias("locked", keys=[held])
    site.alias("public", keys=[f"{rsa}.pub"])
    site.succeeds("--transport", transport)
    site.alias("only", keys=wrong)
    site.alias("off", "IdentitiesOnly no", "IdentityAgent none", keys=wrong)
    assert set(site.fails("--transport", transport)) == {"only", "off"}


def test_an_agent_key_that_is_limited_to_some_hosts(site, agent):
    key, names = site.key("limited"), site.folder / "names"
    names.write_text(f"box {public_key(site.group['box'].host_key)}\n")
    agent("-H", names, "-h", "box", key)
    key.unlink()
    site.alias("a", keys=[key])
    assert clients(site.succeeds("-v")) == {"a": "the system's ssh"}


@pytest.mark.parametrize("transport", ["auto", "openssh"])
def test_a_passphrase_is_asked_once_for_all_hosts_and_again_if_wrong(site, transport):
    keys = [site.key("locked", locked=True)]
    site.alias("a", keys=keys)
    site.alias("b", keys=keys)
    site.alias("proxied", f"ProxyCommand {site.relay()}", keys=keys)
    run = site.start("--transport", transport, terminal=True)
    run.wait_for(ASKED)
    run.type("a bad guess\n")
    run.wait_for(ASKED, 2)
    run.type(PASSPHRASE + "\n")
    assert run.wait().returncode == 0
    assert run.out.count(ASKED) == 2
    assert PASSPHRASE not in run.out and "guess" not in run.out


def test_no_passphrase_is_asked_without_need_or_in_batch_mode(site):
    site.alias("a", keys=[site.key("elsewhere", authorized=False, locked=True), site.group.key])
    site.alias("batch", "BatchMode yes", keys=[site.key("locked", locked=True)])
    assert set(site.fails(terminal=True)) == {"batch"}


def test_a_passphrase_may_take_longer_than_the_server_waits(make_site):
    site = make_site(sshd_options=["LoginGraceTime 2"])
    site.alias("a", keys=[site.key("locked", locked=True)])
    run = site.start(terminal=True)
    run.wait_for(ASKED)
    wait_for(lambda: not site.group.processes())
    run.type(PASSPHRASE + "\n")
    assert run.wait().returncode == 0


@BOTH
def test_ctrl_c_at_the_prompt_restores_the_terminal(site, transport):
    site.alias("a", keys=[site.key("locked", locked=True)])
    # The shell keeps the terminal open for a look after the command has ended.
    shell = ["sh", "-c", 'trap : INT; "$@"; echo "status $?"; stty -a', "sh"]
    run = site.start("--transport", transport, terminal=True, prefix=shell)
    run.wait_for(ASKED)
    run.type("\x03")
    assert "status 130" in run.wait().out
    assert {"echo", "-echonl"} <= set(run.out.split())


def test_the_users_own_askpass_program(site):
    program = site.folder / "askpass"
    program.write_text(f"#!/bin/sh\necho asked >> {site.folder}/count\necho {PASSPHRASE}\n")
    program.chmod(0o755)
    keys = [site.key("locked", locked=True)]
    site.alias("a", keys=keys)
    site.alias("proxied", f"ProxyCommand {site.relay()}", keys=keys)
    site.succeeds(env={"SSH_ASKPASS": program, "SSH_ASKPASS_REQUIRE": "force"})
    assert (site.folder / "count").read_text() == "asked\n"


def test_certificates(site, agent):
    authority = site.key("authority", authorized=False)
    site.group["box"].authorized_keys.write_text(f"cert-authority {public_key(authority)}\n")
    beside, named, held = (
        site.key("beside", authorized=False),
        site.key("named", authorized=False),
        site.key("held", "rsa", authorized=False),
    )
    keygen("-s", authority, "-I", "test", "-n", site.group.user, beside, named, held)
    shutil.move(f"{named}-cert.pub", site.folder / "certificate")
    agent(held)
    site.alias("beside", keys=[beside])
    site.alias("named", f"CertificateFile {site.folder}/certificate", keys=[named])
    site.alias("held", "IdentitiesOnly no")
    assert set(clients(site.succeeds("-v")).values()) == {"the system's ssh"}


def test_a_hardware_key_goes_to_the_system_client(site):
    """There is no token here, so only the public half exists and another key logs in."""
    kind = b"sk-ssh-ed25519@openssh.com"
    point = base64.b64decode(public_key(site.group.key).split()[1])[-32:]
    blob = b"".join(struct.pack(">I", len(part)) + part for part in (kind, point, b"ssh:"))
    (site.folder / "token.pub").write_bytes(kind + b" " + base64.b64encode(blob))
    site.alias("token", keys=[site.folder / "token", site.group.key])
    site.alias("plain")
    assert clients(site.succeeds("-v")) == {"token": "the system's ssh", "plain": "Fabric"}
