"""Completion, by pressing Tab in real shells."""

import os
import sys

import pytest
from support import require_program

SHELLS = {
    "bash": (["--norc", "-i"], 'eval "$(sshlaunch --completion bash)"'),
    "zsh": (["-f", "-i"], 'autoload -U compinit; compinit -u -D; eval "$(sshlaunch --completion zsh)"'),
}


@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes_commands_options_and_files(launch, script, shell):
    flags, setup = SHELLS[shell]
    script("", "my_training.py")
    script("", "hosts_of_mine")
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    run = launch.terminal(
        *flags, program=[require_program(shell)], env={"PATH": path, "PS1": "> "}, size=(24, 200)
    )
    run.type(f'{setup}; sshlaunch() {{ echo "got<$*>"; }}; echo set-$((1+1))\n')
    run.wait_for("set-2")
    for typed, completed in [
        ("sshlaunch --hang-t\t", "--hang-timeout"),
        ("sshlaunch stac\t", "stacks"),
        ("sshlaunch logs --fol\t", "logs --follow"),
        ("sshlaunch -H hosts_o\t my_t\t", "-H hosts_of_mine my_training.py"),
    ]:
        run.type(typed + "\n")
        run.wait_for(f"got<{completed}>", timeout=20)
    run.type("exit\n")
    run.wait()
