"""A test's own temporary and state folders, kept apart from tmp_path so that tests can list that."""

import contextlib
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest


@dataclass(frozen=True)
class Scratch:
    folder: Path
    tmp: Path
    state: Path


@contextlib.contextmanager
def scratch_in(parent):
    """Make the folders, and point this process's temporary files, claims and state at them."""
    # The name is short because the paths of Unix sockets are limited to about 100 bytes.
    folder = Path(tempfile.mkdtemp(prefix="", dir=parent))
    scratch = Scratch(folder, folder / "tmp", folder / "state")
    scratch.tmp.mkdir()
    scratch.state.mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", str(scratch.tmp))
        patch.setenv("SSHLAUNCH_CLAIMS", str(scratch.tmp))
        patch.setattr(tempfile, "tempdir", str(scratch.tmp))
        patch.setenv("XDG_STATE_HOME", str(scratch.state))
        yield scratch
    # What is not empty stays for a post-mortem, until pytest clears its old folders.
    for path in (scratch.tmp, scratch.state, folder):
        with contextlib.suppress(OSError):
            path.rmdir()
