"""The errors that sshlaunch raises. Each message says what happened, where, and what to do."""

from __future__ import annotations


class SshlaunchError(Exception):
    """The root of every error that sshlaunch raises."""


class InputError(SshlaunchError, ValueError):
    """An option or an input file is wrong. Nothing was started."""
