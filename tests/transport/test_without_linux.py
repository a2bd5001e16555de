"""The launching side needs nothing that macOS lacks: neither /proc nor a poll() that takes terminals."""

import sys

from support.scripts import DIRECT, FAMILY, ready

LIKE_MACOS = """
    import os, select, sys

    class Poll:
        def __init__(self, plain=select.poll):
            self.plain, self.terminals = plain(), []

        def register(self, fd, *events):
            self.terminals.append(fd) if os.isatty(fd) else self.plain.register(fd, *events)

        def unregister(self, fd):
            self.plain.unregister(fd)

        def poll(self, *timeout):
            return [(fd, select.POLLNVAL) for fd in self.terminals] or self.plain.poll(*timeout)

    def refuse_proc(event, args):
        if event in ("open", "os.listdir", "os.scandir", "socket.bind", "socket.connect"):
            if any(str(arg).startswith("/proc") for arg in args):
                raise FileNotFoundError(2, "No such file or directory")

    select.poll = Poll
    sys.addaudithook(refuse_proc)
    from sshlaunch.cli import main
    sys.exit(main())
"""


def test_ctrl_c_at_a_prompt_quits(make_cluster, launch, script):
    hosts = make_cluster(1)
    hosts.known_hosts.write_text("")
    program = [sys.executable, script(LIKE_MACOS, "macos.py")]
    run = launch.terminal("-o", "StrictHostKeyChecking=ask", script(""), on=hosts, program=program)
    run.wait_for("[y/N]")
    run.type("\x03")
    assert run.wait(10).returncode == 130


def test_a_run_whose_control_socket_has_a_long_path_is_seen_alive_and_stops(
    cluster, launch, script, tmp_path
):
    macos = {
        "program": [sys.executable, script(LIKE_MACOS, "macos.py")],
        "env": {"XDG_STATE_HOME": tmp_path / ("x" * 120)},
    }
    run = launch(*DIRECT, script(FAMILY), on=cluster, **macos)
    ready(run, 3)
    assert " running " in launch.run("ps", **macos).out
    assert launch.run("stop", **macos).returncode == 0 and run.wait().returncode == 143
