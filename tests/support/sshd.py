"""Test hosts on loopback, with the knobs that LocalCluster hides."""

import functools
import os
import tempfile
from pathlib import Path

from sshlaunch.testing._asyncssh import asyncssh_command
from sshlaunch.testing._openssh import check_login, sshd_command
from sshlaunch.testing._server import LOOPBACK, ServerError, serve_on_loopback
from support.hosts import PRIVATE_RUN, Host, HostGroup, after_script, lines


class Cluster(HostGroup):
    """SSH servers on 127.0.0.1. `server` is "openssh" or "asyncssh"."""

    def __init__(self, folder, server="openssh"):
        super().__init__(folder)
        self.server = server

    def add_host(self, name, slots=1, *, ssh_options=(), **options):
        """Start a host. `ssh_options` are lines for its block in ssh_config; see Host for the rest."""
        host = Host(self, name, **options)
        server = serve_on_loopback(host, functools.partial(self._command, host))
        host.address = LOOPBACK
        host.attach(server, server.keeper.pid)
        self.hosts[name] = host
        self.register(host, host.address, host.port, slots, lines(ssh_options))
        return host

    def _command(self, host, port):
        if self.server == "asyncssh":
            return asyncssh_command(host, port)
        command = sshd_command(host, port, host.sshd_options)
        if os.geteuid() == 0 and not os.path.isdir("/run/sshd"):
            return ["unshare", "--mount", *after_script(PRIVATE_RUN, command)]
        return command


@functools.cache
def openssh_problem():
    """Why OpenSSH cannot serve this user on this machine, or None."""
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        try:
            host = cluster.add_host("trial")
            check_login(cluster, host, host.port)
        except ServerError as error:
            return str(error)
    return None
