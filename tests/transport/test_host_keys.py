"""known_hosts is read as ssh reads it, and only appended to."""

import re
import shlex
import subprocess

import pytest
from transport.rig import BOTH, clients, keygen, logged, problems

from sshlaunch.testing._keys import public_key

ADVICE = "-o StrictHostKeyChecking=accept-new"
QUESTION = "Trust them and add their keys?"


def knowing(site, name, text, *lines, **options):
    """An alias with a known_hosts of its own, in which NAME and KEY are the server's and OTHER is no one's."""
    host, path = site.group[options.get("to", "box")], site.folder / f"{name}.known"
    words = {
        "NAME": f"[127.0.0.1]:{host.port}",
        "KEY": public_key(host.host_keys[-1]),
        "OTHER": public_key(site.group.key),
    }
    path.write_text(re.sub("|".join(words), lambda word: words[word[0]], text))
    site.alias(name, *lines, f"UserKnownHostsFile {path}", **options)
    return path


@BOTH
def test_every_form_that_ssh_accepts(make_site, transport):
    # KEY is the ECDSA key, which is not the one that a client would choose by itself.
    site = make_site(key_types=("ed25519", "ecdsa"))
    keygen("-H", "-f", knowing(site, "hashed", "NAME KEY\n"))
    knowing(site, "wildcard", "[127.0.?.*]:* KEY\n")
    knowing(site, "listed", "# a comment\n\nbroken line\n  elsewhere,NAME KEY and a remark\r\n")
    knowing(site, "second", f"NAME OTHER\nNAME {public_key(site.group['box'].host_key)}")
    knowing(site, "markers", "@revoked * OTHER\n@cert-authority elsewhere OTHER\nNAME KEY\n")
    knowing(site, "aliased", "NAME OTHER\nnickname KEY\n", "HostKeyAlias NickName")
    knowing(site, "portless", f"127.0.0.1 {public_key(site.group['box'].host_key)}\n")
    knowing(site, "global", "", f"GlobalKnownHostsFile {site.group.known_hosts}")
    knowing(site, "files", "", f"UserKnownHostsFile {site.folder}/absent {site.group.known_hosts}")
    knowing(site, "unchecked", "NAME OTHER\n", "StrictHostKeyChecking no")
    knowing(site, "forgetful", "", "StrictHostKeyChecking no", "UserKnownHostsFile /dev/null")
    before = {path: path.read_bytes() for path in site.folder.glob("*.known")}
    site.succeeds("--transport", transport)
    assert {path: path.read_bytes() for path in before} == before


@BOTH
def test_every_form_that_ssh_refuses(site, transport):
    changed = knowing(site, "changed", "# a comment\nNAME OTHER\n")
    knowing(site, "eager", "NAME OTHER\n", "StrictHostKeyChecking accept-new")
    knowing(
        site,
        "retyped",
        f"NAME {public_key(site.key('ecdsa', 'ecdsa'))}\n",
        "StrictHostKeyChecking accept-new",
    )
    knowing(site, "revoked", "NAME KEY\n@revoked * KEY\n")
    knowing(site, "negated", "[*]:*,!NAME KEY\n")
    knowing(site, "elsewhere", "[127.0.0.1]:1 KEY\n")
    knowing(site, "strict", "", "StrictHostKeyChecking yes")
    knowing(site, "damaged", "NAME ssh-ed25519 AAAA\n")
    found = site.fails("--transport", transport)
    assert all("has changed" in found[name] for name in ("changed", "eager", "retyped"))
    assert "is revoked" in found["revoked"]
    assert all(ADVICE in found[name] for name in ("negated", "elsewhere", "strict", "damaged"))
    assert not logged(site.group["box"], "Accepted")
    assert f"{changed}:2" in found["changed"]
    subprocess.run(shlex.split(found["changed"].partition("run: ")[2]), check=True, capture_output=True)
    assert changed.read_text() == "# a comment\n"


@BOTH
def test_the_advice_for_an_unknown_host_works_and_only_appends(site, transport):
    complete = f"# mine\nnonsense\n@revoked * {public_key(site.group.key)}\n"
    # OpenSSH 9.2 itself runs its entry into a last line that has no line break.
    before = complete.rstrip() if transport == "fabric" else complete
    plain = knowing(site, "plain", before, "StrictHostKeyChecking yes")
    hashed = knowing(site, "hashed", "", "HashKnownHosts yes")
    inode = plain.stat().st_ino
    assert all(ADVICE in text for text in site.fails("--transport", transport).values())
    assert plain.read_text() == before
    site.succeeds("--transport", transport, *ADVICE.split())
    box = site.group["box"]
    assert plain.read_text() == f"{complete}[127.0.0.1]:{box.port} {public_key(box.host_key)}\n"
    assert plain.stat().st_ino == inode
    assert hashed.read_text().startswith("|1|")
    keygen("-F", f"[127.0.0.1]:{box.port}", "-f", hashed)


@pytest.mark.parametrize("answer", ["y", ""])
def test_one_question_for_all_unknown_hosts(make_site, answer):
    site = make_site(["a", "b", "c"])
    site.group.known_hosts.write_text("")
    site.alias("a", to="a")
    site.alias("b", to="b")
    site.alias("c", f"ProxyCommand {site.relay()}", to="c")
    run = site.start(terminal=True)
    run.wait_for(QUESTION)
    for host in site.group.hosts.values():
        listing = subprocess.check_output(["ssh-keygen", "-lf", host.host_key], text=True)
        assert f"[127.0.0.1]:{host.port}  {listing.split()[1]}" in run.out
    run.type(answer + "\n")
    assert run.wait().out.count(QUESTION) == 1
    assert run.returncode == 0 if answer else set(problems(run)) == {"a", "b", "c"}
    assert len(site.group.known_hosts.read_text().splitlines()) == (3 if answer else 0)


def test_a_host_certificate_authority(make_site, tmp_path):
    site = make_site([])
    authority, host_key = site.key("authority"), site.key("host")
    keygen("-s", authority, "-h", "-I", "test", "-n", "127.0.0.1", host_key)
    site.group.add_host("box", sshd_options=[f"HostKey {host_key}", f"HostCertificate {host_key}-cert.pub"])
    knowing(site, "signed", f"@cert-authority * {public_key(authority)}\n")
    knowing(site, "portless", f"@cert-authority 127.0.0.* {public_key(authority)}\n")
    assert clients(site.succeeds("-v")) == dict.fromkeys(["signed", "portless"], "the system's ssh")
    knowing(site, "forged", "@cert-authority * OTHER\n")
    assert set(site.fails()) == {"forged"}


def test_a_short_rsa_host_key_is_refused(make_site):
    site = make_site(key_types=("rsa",))
    site.alias("fussy", "RequiredRSASize 3072")
    site.alias("content")
    assert {name: "RequiredRSASize" in text for name, text in site.fails().items()} == {"fussy": True}
