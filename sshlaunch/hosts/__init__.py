"""Turns hostfiles, host lists and filters into an ordered, immutable `ResourcePool`."""

from sshlaunch.hosts.filters import select
from sshlaunch.hosts.hostfile import parse_hosts, read_hostfile
from sshlaunch.hosts.pool import Host, ResourcePool
from sshlaunch.hosts.ranges import expand, fold, fold_numbers, name_ranks, parse_numbers

__all__ = [
    "Host",
    "ResourcePool",
    "expand",
    "fold",
    "fold_numbers",
    "name_ranks",
    "parse_hosts",
    "parse_numbers",
    "read_hostfile",
    "select",
]
