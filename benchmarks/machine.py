"""What this machine lacks for the benchmark, and what it is."""

import contextlib
import importlib.metadata
import os
import platform
import re
import subprocess
from collections.abc import Iterable
from pathlib import Path

import psutil
from support.network import namespace_problem

from benchmarks.launchers import BIN
from sshlaunch.testing._openssh import find_program

_RIG_NEEDS = ("ssh", "sshd", "ip", "nsenter")
_DEBIAN_PACKAGES = {
    "ssh": "openssh-client",
    "sshd": "openssh-server",
    "ip": "iproute2",
    "nsenter": "util-linux",
    "pdsh": "pdsh",
    "clush": "clustershell",
    "mpirun.openmpi": "openmpi-bin",
    "vde_switch": "vde-switch",
    "wirefilter": "vde-wirefilter",
}
_VERSION_COMMANDS = {
    "OpenSSH": ["ssh", "-V"],
    "pdsh": ["pdsh", "-V"],
    "clush": ["clush", "--version"],
    "Open MPI": ["mpirun.openmpi", "--version"],
}


def problems(programs: Iterable[str]) -> list[str]:
    """Why the rig, or one of these programs, cannot run here."""
    programs = {*_RIG_NEEDS, *programs}
    found = []
    if os.geteuid() != 0:
        found.append("The benchmark needs root, to make network namespaces.")
    missing = [
        package for name, package in _DEBIAN_PACKAGES.items() if name in programs and not find_program(name)
    ]
    if missing:
        found.append(f"Debian packages are missing: apt-get install {' '.join(missing)}")
    if "deepspeed" in programs and not (BIN / "deepspeed").exists():
        found.append("deepspeed is missing: pip install -e '.[integration]'")
    if not found and (problem := namespace_problem()):
        found.append(f"Root cannot make network namespaces here: {problem}")
    return found


def describe() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    parts = [
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}",
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        f"Linux {platform.release().partition('-')[0]}",
        f"Python {platform.python_version()}",
    ]
    for package in ("torch", "paramiko", "deepspeed"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            parts.append(f"{package} {importlib.metadata.version(package)}")
    for name, argv in _VERSION_COMMANDS.items():
        with contextlib.suppress(OSError):
            said = subprocess.run(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
            if version := re.search(r"\d+(\.\d+)+", said):
                parts.append(f"{name} {version[0]}")
    return ", ".join(parts)
