import pytest
from support import require

from sshlaunch.errors import SshlaunchError
from sshlaunch.testing import LocalCluster


@pytest.fixture(scope="session", params=["openssh", "asyncssh"])
def server(request):
    """Each kind of server that LocalCluster can use here."""
    problem = None
    if request.param == "openssh":
        try:
            with LocalCluster(1, server="openssh"):
                pass
        except SshlaunchError as error:
            problem = "needs OpenSSH's server: " + " ".join(str(error).splitlines()[1:])
    require(not problem, problem)
    return request.param
