"""Ranks' output on the console and in the logs."""

import random
import re
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import require_program, wait_for
from support.scripts import DIRECT

from sshlaunch.report.console import Console, Style
from sshlaunch.report.lines import MAX_LINE, Lines
from sshlaunch.runs.background import Background
from sshlaunch.runs.events import Output

BARS = """
    import os, time, tqdm
    for epoch in tqdm.trange(1, desc="outer", mininterval=0):
        for step in tqdm.trange(2000, desc="inner", mininterval=0, leave=False):
            while step == 1000 and not os.path.exists("finish"):
                time.sleep(0.01)
    print("[bold]done[/bold] \\x1b[2Jstill \\x1b[31mhere")
"""


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\r"), max_size=20)), st.integers(1, 9)
)
def test_lines_are_the_same_wherever_the_stream_is_split(texts, size):
    data = "".join(f"{text}\n" for text in texts).encode()
    lines = Lines()
    pieces = [lines.feed(data[start : start + size]) for start in range(0, len(data), size)]
    assert b"".join(pieces) == data and all(piece.endswith(b"\n") for piece in pieces if piece)


@pytest.mark.parametrize("size", [1, 3, 1000])
@pytest.mark.parametrize(
    ("data", "shown"),
    [
        (b"a\r\nb\r\n", b"a\nb\n"),
        (b"\r1%\r50%\r100%\nnext\n", b"100%\nnext\n"),
        (b"\r50%\r   \rnote\n\r60%", b"note\n60%\n"),
        (b"\rout 0\n\rin 1\x1b[A\n\rin 2\x1b[A\n\r    \x1b[A\rout 1\n", b"out 1\n"),
        (b"no newline", b"no newline\n"),
    ],
)
def test_a_redrawn_line_is_shown_in_its_last_state(data, shown, size):
    lines = Lines()
    fed = b"".join(lines.feed(data[start : start + size]) for start in range(0, len(data), size))
    assert fed + lines.flush() == shown


def test_output_that_overtakes_an_inner_bar_leaves_none_of_it_behind(capfd):
    console = Console(Style(), Background(), quiet=False, verbose=False)
    writes = [("err", b"\rout 0\n\rin 1\x1b[A\n"), ("out", b"done\n"), ("err", b"\r  \x1b[A\rout 1\n")]
    for stream, data in writes:
        console.handle(Output(0, 0, "a", stream, data))
    console.close(lambda: None)
    assert tuple(capfd.readouterr()) == ("[a:0] done\n", "[a:0] out 1\n")


def test_a_long_line_is_cut_between_characters():
    lines = Lines()
    text = "a" + "学" * MAX_LINE
    pieces = (lines.feed(text.encode()) + lines.flush()).decode().splitlines()
    assert len(pieces) > 2 and "".join(pieces) == text


def test_lines_of_different_ranks_and_streams_never_mix(cluster, launch, script):
    path = script("""
        import os, random
        for fd in (1, 2) * 100:
            data = (os.environ["RANK"] + "é" * random.choice([5, 9000]) + "\\n").encode()
            cut = random.randrange(len(data))
            os.write(fd, data[:cut]), os.sched_yield(), os.write(fd, data[cut:])
    """)
    run = launch(*DIRECT, "-q", path, on=cluster, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    lines = run.process.stdout.read().decode().splitlines()
    assert len(lines) == 600 and all(re.fullmatch(r"\[\w+:(\d)\] \1(é{5}|é{9000})", line) for line in lines)


def test_output_is_live_and_each_stream_keeps_to_its_own(cluster, launch, script, tmp_path):
    path = script(
        "import os, sys\nprint('out')\nprint('err', file=sys.stderr)\nwhile not os.path.exists('finish'): pass"
    )
    run = launch(*DIRECT, "-q", "-w", "alpha:1", path, on=cluster)
    wait_for(lambda: (run.out, run.err) == ("[alpha:0] out\n", "[alpha:0] err\n"))
    (tmp_path / "finish").touch()
    assert run.wait().returncode == 0


def test_binary_output_and_a_100_mb_line_are_logged_exactly_in_bounded_memory(cluster, launch, script):
    path = script("""
        import os, random, sys
        sys.stdout.buffer.write(random.Random(1).randbytes(1_000_000))
        for _ in range(100):
            os.write(1, b"x" * 1_000_000)
        os.write(2, b"last \\xe5")
        os.kill(os.getpid(), 9)
    """)
    code = (
        "from sshlaunch.cli import main; main(); open('status', 'w').write(open('/proc/self/status').read())"
    )
    run = launch.run(*DIRECT, "-w", "zeta:1", path, on=cluster, program=[sys.executable, "-c", code])
    log = (run.folder / "attempt-0/rank-0.out").read_bytes()
    assert log == random.Random(1).randbytes(1_000_000) + b"x" * 100_000_000
    assert (run.folder / "attempt-0/rank-0.err").read_bytes() == b"last \xe5"
    assert run.out_path.read_bytes().count(b"x") >= 100_000_000
    assert int(re.search(r"VmHWM:\s+(\d+)", (path.parent / "status").read_text())[1]) < 100_000


def test_progress_bars_do_not_flood_a_pipe(launch, script, tmp_path):
    (tmp_path / "finish").touch()
    run = launch.run(*DIRECT, "-q", script(BARS))
    assert len(run.err.splitlines()) <= 3 and "outer: 100%" in run.err and "\r" not in run.err
    assert run.out == "[localhost:0] [bold]done[/bold] \x1b[2Jstill \x1b[31mhere\n"


@pytest.fixture
def tmux(launch, tmp_path):
    """A real terminal emulator. Takes a command, and returns a function that reads the screen."""
    base = [require_program("tmux"), "-u", "-S", "socket", "-f", "/dev/null"]

    def run(*words):
        env = launch.env | {"SHELL": "/bin/sh"}
        return subprocess.check_output([*base, *map(str, words)], cwd=tmp_path, env=env, text=True)

    def start(*command):
        run(
            "new-session",
            "-d",
            "-x",
            100,
            "-y",
            20,
            "sh",
            "-c",
            '"$@"; echo status $?; read _',
            "sh",
            *command,
        )
        return lambda *flags: run("capture-pane", "-p", "-S", "-", *flags)

    yield start
    run("kill-server")


def test_in_a_terminal_bars_are_live_on_a_line_each_and_hosts_have_colours(cluster, tmux, script, tmp_path):
    hosts = ["-F", cluster.ssh_config, "-w", "zeta:1,alpha:1"]
    screen = tmux(sys.executable, "-m", "sshlaunch", *hosts, *DIRECT, "-q", script(BARS))
    live = wait_for(lambda: (text := screen()).count("1000/2000") == 2 and text)
    assert sorted(line.split()[:2] for line in live.splitlines() if line) == [
        [prefix, bar] for prefix in ("[alpha:1]", "[zeta:0]") for bar in ("inner:", "outer:")
    ]
    (tmp_path / "finish").touch()
    final = wait_for(lambda: "status 0" in (text := screen()) and text)
    assert final.count("outer: 100%") == 2 and "inner" not in final
    assert final.count("] [bold]done[/bold] still here") == 2
    colours = re.findall(r"\x1b\[(\d+)m\[(\w+):", screen("-e"))
    assert len(set(colours)) == len({colour for colour, _ in colours}) == 2


@pytest.mark.parametrize("no_color", ["1", None])
def test_no_color_is_respected_and_connecting_shows_progress(
    make_cluster, launch, script, tmp_path, no_color
):
    setup = f"until [ -e {tmp_path}/go ]; do sleep 0.05; done"
    run = launch.terminal(
        *DIRECT, "--setup", setup, script("print('hi')"), on=make_cluster(2), env={"NO_COLOR": no_color}
    )
    run.wait_for("connecting: 0/2 hosts, waiting for node[1-2]")
    (tmp_path / "go").touch()
    assert run.wait().returncode == 0
    assert bool(re.search(r"\x1b\[[\d;]*m", run.out)) is not bool(no_color)
