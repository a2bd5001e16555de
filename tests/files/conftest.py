"""A local project, and the folder that it is shipped to."""

import os

import pytest
from support.scripts import DIRECT


class Folder:
    def __init__(self, path):
        self.path = path

    def __truediv__(self, name):
        return self.path / name

    def write(self, contents):
        for name, content in contents.items():
            (self / name).parent.mkdir(parents=True, exist_ok=True)
            (self / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return self

    def read(self):
        """Each file's text and each link's target, but for sshlaunch's own records."""
        found = {}
        for parent, folders, names in os.walk(self.path):
            folders[:] = [name for name in folders if name != ".sshlaunch-sync"]
            for path in (self.path / parent / name for name in folders + names):
                name = str(path.relative_to(self.path))
                if path.is_symlink():
                    found[name] = f"-> {os.readlink(path)}"
                elif path.is_file():
                    found[name] = path.read_text("latin-1")
        return found


@pytest.fixture
def folder(tmp_path):
    def make(name):
        (tmp_path / name).mkdir(parents=True, exist_ok=True)
        return Folder(tmp_path / name)

    return make


@pytest.fixture
def project(folder):
    return folder("project").write({"train.py": "print('version 1')\n"})


@pytest.fixture
def copy(folder):
    """The folder that `sync` ships to."""
    return folder("copy")


@pytest.fixture
def sync(launch, cluster, project, copy):
    """Starts a job with --sync, on zeta alone unless told otherwise."""

    def start(*options, script="train.py", hosts="zeta:1", start=launch, **more):
        words = [*DIRECT, "-w", hosts, "--sync", "--workdir", copy.path, *options, script]
        return start(*words, on=cluster, cwd=project.path, **more)

    return start
