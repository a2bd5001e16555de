"""What a test needs from the machine. Without it the test skips, except in CI, where it fails."""

import os

import pytest

from sshlaunch.testing._openssh import find_program


def require(condition, reason):
    __tracebackhide__ = True
    if condition:
        return
    if os.environ.get("CI") == "true":
        pytest.fail(f"No test may skip in CI: {reason}", pytrace=False)
    pytest.skip(reason)


def require_program(name):
    """Return the program's path."""
    __tracebackhide__ = True
    path = find_program(name)
    require(path, f"needs the program {name}")
    return path


def require_root():
    __tracebackhide__ = True
    require(os.geteuid() == 0, "needs root")
