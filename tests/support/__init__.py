"""The test rig: real SSH hosts, the real command, and a check that nothing leaks.

The fixtures are in tests/conftest.py.
"""

from support.processes import alive
from support.requirements import require, require_program, require_root
from support.waiting import wait_for

__all__ = ["alive", "require", "require_program", "require_root", "wait_for"]
