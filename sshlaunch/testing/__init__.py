"""Throw-away SSH hosts on this machine, for trying sshlaunch and for testing code that uses it."""

from sshlaunch.testing._cluster import LocalCluster

__all__ = ["LocalCluster"]
