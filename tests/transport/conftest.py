import socket
import subprocess

import pytest
from support import require_program, wait_for
from transport.rig import Site


@pytest.fixture
def make_site(make_cluster, launch, tmp_path):
    """Takes the arguments of make_cluster. By default there is one server, "box"."""
    require_program("ssh")
    return lambda hosts=("box",), **options: Site(make_cluster(hosts, **options), launch, tmp_path)


@pytest.fixture
def site(make_site):
    return make_site()


@pytest.fixture
def agent(launch, scratch):
    """An ssh-agent that launches use. Calling it runs ssh-add."""
    path = scratch.tmp / "agent"
    env = launch.env["SSH_AUTH_SOCK"] = str(path)
    with subprocess.Popen(
        [require_program("ssh-agent"), "-D", "-a", path], stdout=subprocess.DEVNULL
    ) as process:
        wait_for(path.exists)
        program = require_program("ssh-add")
        yield lambda *args: subprocess.run([program, "-q", *args], env={"SSH_AUTH_SOCK": env}, check=True)
        process.terminate()


@pytest.fixture
def silent_port():
    """A socket that takes connections and never says a word."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(60)
        yield listener
