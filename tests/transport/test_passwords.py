"""Passwords and second factors, at real servers that each have a private /etc/shadow and PAM stack."""

import pytest
from transport.rig import Site, logged, problems

PASSWORD = "hunter2"
HASH = "$5$test$xAN2XgtKOaRl/j1l303vMvPKmL86iZY2jdW4/hKZvf2"
UNIX = "auth required pam_unix.so nodelay"
# It takes any answer, and its prompt is not the usual one, as with a one-time code.
CODE = "auth required pam_stress.so"


@pytest.fixture
def site(network, launch, tmp_path):
    return Site(network, launch, tmp_path)


def add(site, name, methods, auth=UNIX, account="account required pam_permit.so"):
    options = ["UsePAM yes", "PermitRootLogin yes", "LogLevel VERBOSE", f"AuthenticationMethods {methods}"]
    options += ["PasswordAuthentication yes", "KbdInteractiveAuthentication yes"]
    host = site.group.add_host(name, sshd_options=options)
    (host.folder / "shadow").write_text(f"root:{HASH}:19000::::::\n")
    (host.folder / "pam.d").mkdir()
    (host.folder / "pam.d/sshd").write_text(f"{auth}\n{account}\nsession required pam_permit.so\n")
    for private in ("shadow", "pam.d"):
        host.run(["mount", "--bind", host.folder / private, f"/etc/{private}"])
    return host


def answer(run, prompt, text, count=1):
    run.wait_for(prompt, count)
    run.type(text + "\n")


def test_a_password_after_a_refused_key(site):
    box = add(site, "box", "publickey password")
    site.alias("a", keys=[site.key("wrong", authorized=False)])
    run = site.start(terminal=True)
    answer(run, "password:", "a bad guess")
    answer(run, "password:", PASSWORD, 2)
    assert run.wait().returncode == 0
    assert PASSWORD not in run.out
    assert (logged(box, "Failed publickey"), logged(box, "Failed password")) == (1, 1)


@pytest.mark.parametrize("methods", ["publickey,keyboard-interactive", "password,publickey"])
def test_two_factors_in_either_order(site, methods):
    add(site, "box", methods)
    site.alias("a")
    run = site.start(terminal=True)
    answer(run, "assword:", PASSWORD)
    assert run.wait().returncode == 0


@pytest.mark.parametrize(("auth", "questions"), [(UNIX, 1), (CODE, 2)], ids=["password", "code"])
def test_a_bastions_password_is_asked_once_and_a_code_every_time(site, auth, questions):
    site.group.add_host("box")
    add(site, "bastion", "keyboard-interactive", auth)
    site.alias("bastion", to="bastion", member=False)
    site.alias("a", "ProxyJump bastion")
    site.alias("b", "ProxyJump bastion")
    run = site.start(terminal=True)
    for count in range(questions):
        answer(run, "Password:", PASSWORD, count + 1)
    assert run.wait().returncode == 0
    assert run.out.count("Password:") == questions


@pytest.mark.parametrize("transport", ["auto", "openssh"])
def test_without_a_terminal_no_password_is_sent_and_no_refusal_retried(site, transport):
    (site.folder / "why").write_text("You have no job on this node\n")
    account = f"account optional pam_echo.so file={site.folder}/why\naccount required pam_deny.so"
    hosts = [add(site, "box", "password"), add(site, "closed", "publickey", account=account)]
    site.alias("a")
    site.alias("closed", to="closed")
    found = site.fails("--transport", transport)
    assert "terminal" in found["a"] and "ssh-copy-id" in found["a"]
    assert "You have no job on this node" in found["closed"]
    assert [logged(host, "Connection from") for host in hosts] == [1, 1]
    assert not logged(hosts[0], "Failed password")


def test_three_wrong_passwords_end_the_run(site):
    box = add(site, "box", "password")
    site.alias("a")
    run = site.start(terminal=True)
    for count in (1, 2, 3):
        answer(run, "password:", f"guess {count}", count)
    assert "did not take the password" in problems(run.wait())["a"]
    assert logged(box, "Failed password") == 3
