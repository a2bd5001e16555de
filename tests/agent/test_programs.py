import errno
import os
import subprocess

import pytest
from support.scripts import DIRECT, lines_of

from sshlaunch.agent import programs

ENV = {"PATH": "/usr/bin:/bin"}


def output_of(command, env=ENV, folder="/"):
    ours, theirs = os.pipe()
    with open(ours) as output:
        with open(theirs, "w"):
            pid = programs.start(command, env, str(folder), (None, theirs, theirs))
        text = output.read()
    os.waitpid(pid, 0)
    return text


def test_a_program_starts_as_subprocess_would_start_it(tmp_path):
    looks = "grep -E '^Sig(Ign|Blk)' /proc/$$/status; pwd; env; cat; [ $(ps -o sid= $$) = $$ ] && echo leader"
    command = ["sh", "-c", looks]
    options = {"env": ENV, "cwd": tmp_path, "stdin": subprocess.DEVNULL, "start_new_session": True}
    expected = subprocess.check_output(command, text=True, **options)
    assert output_of(command, folder=tmp_path) == expected and expected.endswith("leader\n")


def test_a_program_is_found_by_its_own_path_variable_and_folder(tmp_path):
    for folder, mode in (("plain", 0o644), ("bin", 0o755)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "tool").write_text(f"#!/bin/sh\necho {folder}")
        (tmp_path / folder / "tool").chmod(mode)
    assert output_of(["tool"], {"PATH": "plain:bin"}, tmp_path) == "bin\n"
    assert output_of(["bin/tool"], {}, tmp_path) == "bin\n"


@pytest.mark.parametrize(
    ("program", "folder", "number", "named"),
    [
        ("absent", "/", errno.ENOENT, "absent"),
        ("./absent", "/", errno.ENOENT, "./absent"),
        ("/etc/passwd", "/", errno.EACCES, "/etc/passwd"),
        ("true", "/absent", errno.ENOENT, "/absent"),
    ],
)
def test_a_failure_names_what_is_wrong(program, folder, number, named):
    with pytest.raises(OSError) as caught:
        output_of([program], folder=folder)
    assert (caught.value.errno, caught.value.filename) == (number, named)


def test_a_rank_gets_no_descriptor_that_the_login_left_open(launch):
    words = ["--setup", "exec 7</dev/null", "--no-python", "sh", "-c", "ls /proc/$$/fd; true"]
    assert lines_of(launch.run(*DIRECT, *words), 0) == ["0", "1", "2"]
