"""Narrows a pool by `--include`, `--exclude`, `--num-nodes` and `--nproc-per-node`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from sshlaunch.errors import InputError
from sshlaunch.hosts.pool import MAX_RANKS, MAX_SLOTS, Host, ResourcePool, check_total, with_port
from sshlaunch.hosts.ranges import expand, fold, list_numbers, split_list
from sshlaunch.textfile import excerpt, input_error, quoted

_FORM = "hosts with @ or commas between, each with optional devices, as in: node[1-3]@big:0,2"
_NUMBERS = re.compile(r"[0-9]+(-[0-9]+)?")

# The labels that a filter names, each with its devices, or None for the whole host.
_Choice = dict[str, set[int] | None]


def select(
    pool: ResourcePool,
    *,
    include: str | None = None,
    exclude: str | None = None,
    num_nodes: int | None = None,
    nproc_per_node: int | None = None,
    spelled: Mapping[str, str] | None = None,
) -> ResourcePool:
    """Apply the options in the order of the parameters. The pool's order and labels are kept.

    `spelled` holds the names by which the user gave the options, for messages.
    """
    spelled = spelled or {}
    hosts = list(pool.hosts)
    if include is not None:
        wanted = _read_filter("--include", include, pool)
        hosts = [_keep(host, wanted[host.label]) for host in hosts if host.label in wanted]
        if not hosts:
            raise input_error("--include", "no host is named", expected=_FORM)
    if exclude is not None:
        hosts = _exclude(hosts, _read_filter("--exclude", exclude, pool), pool)
        if not hosts:
            raise InputError(f"--exclude {quoted(exclude)} leaves no host to run on")
    if num_nodes is not None:
        hosts = _first(hosts, num_nodes, spelled.get("num_nodes", "--num-nodes"))
    if nproc_per_node is not None:
        hosts = _with_slots(hosts, nproc_per_node, spelled.get("nproc_per_node", "--nproc-per-node"))
    check_total(sum(host.slots or 1 for host in hosts))
    return ResourcePool(hosts, pool.warnings)


def _read_filter(option: str, text: str, pool: ResourcePool) -> _Choice:
    if option == "--exclude" and "=" in text:
        raise InputError(f"--exclude takes hosts. {_env_hint(excerpt(text.partition('=')[0]) + '=...')}")
    index = _index(pool)
    choice: _Choice = {}
    size = 0
    try:
        for pattern, listed in _terms(text, index):
            devices = set(list_numbers(",".join(listed), MAX_SLOTS)) if listed else None
            names = [pattern] if pattern.lower() in index else expand(pattern)
            if unknown := [name for name in names if name.lower() not in index]:
                raise _unknown_hosts(option, unknown, pool)
            for label in (label for name in names for label in index[name.lower()]):
                size += len(devices) if devices else 1
                if size > MAX_RANKS:
                    raise InputError(f"more than the limit of {MAX_RANKS:,} hosts and devices are named")
                earlier = choice.setdefault(label, set())
                if devices is None or earlier is None:
                    choice[label] = None
                else:
                    earlier |= devices
    except InputError as problem:
        raise input_error(option, problem, line=text, expected=_FORM) from None
    return choice


def _index(pool: ResourcePool) -> dict[str, list[str]]:
    """The labels that each spelling stands for. A shared name means all its hosts, unless it is a label."""
    index: dict[str, list[str]] = {}
    for host in pool.hosts:
        bracketed = f"[{host.name}]" if ":" in host.name else host.name
        for spelling in {host.name, bracketed, with_port(host.name, host.port)}:
            index.setdefault(spelling.lower(), []).append(host.label)
    return index | {label.lower(): [label] for label in pool}


def _terms(text: str, index: dict[str, list[str]]) -> list[tuple[str, list[str]]]:
    """Split `a,b:0,2@c` into patterns and their devices. Labels can hold colons, so those are tried first."""
    terms: list[tuple[str, list[str]]] = []
    for group in text.split("@"):
        devices: list[str] = []
        for item in split_list(group):
            if devices and _NUMBERS.fullmatch(item):
                devices.append(item)
                continue
            pattern, colon, first = item.rpartition(":")
            if not colon or item.lower() in index or item.endswith("]"):
                pattern, devices = item, []
            elif pattern:
                devices = [first]
            else:
                raise InputError(f"{quoted(item)} names no host")
            terms.append((pattern, devices))
    return terms


def _unknown_hosts(option: str, names: list[str], pool: ResourcePool) -> InputError:
    message = f"unknown host {quoted(fold(names))}; the hosts are {excerpt(fold(pool))}"
    name = names[0]
    if option == "--exclude" and name.isidentifier() and (name.isupper() or "_" in name):
        message += f". {_env_hint(excerpt(name))}"
    return InputError(message)


def _env_hint(variable: str) -> str:
    return f"-x excludes hosts, as in pdsh. To pass a variable as mpirun's -x does, use --env {variable}"


def _devices(host: Host, named: Iterable[int], option: str) -> list[str]:
    """All the host's devices, once it is clear that the named ones are among them."""
    if host.slots is None:
        devices = [str(number) for number in sorted(named) if number < MAX_SLOTS]
    else:
        devices = list(host.devices or map(str, range(host.slots)))
    if missing := set(map(str, named)).difference(devices):
        known = f"; its devices are {excerpt(','.join(devices))}" if host.slots else ""
        raise InputError(f"{option}: {host.label} has no device {min(missing, key=int)}{known}")
    return devices


def _keep(host: Host, named: set[int] | None) -> Host:
    if named is None:
        return host
    wanted = set(map(str, named))
    devices = tuple(device for device in _devices(host, named, "--include") if device in wanted)
    return replace(host, slots=None, devices=devices)


def _exclude(hosts: list[Host], choice: _Choice, pool: ResourcePool) -> list[Host]:
    declared = {host.label: host for host in pool.hosts}
    kept = []
    for host in hosts:
        if host.label not in choice:
            kept.append(host)
        elif named := choice[host.label]:
            if host.slots is None:
                raise InputError(
                    f"--exclude: {host.label} has no declared slots, so it is not known which devices "
                    f"remain; give it slots, or name the devices to use with --include {host.label}:0,1"
                )
            # Checked against the pool: a device that --include has already dropped is no mistake.
            _devices(declared[host.label], named, "--exclude")
            unwanted = set(map(str, named))
            if rest := tuple(device for device in _devices(host, (), "--exclude") if device not in unwanted):
                kept.append(replace(host, slots=None, devices=rest))
    return kept


def _first(hosts: list[Host], count: int, option: str) -> list[Host]:
    if count < 1:
        raise InputError(f"{option} must be 1 or more, not {count}")
    if count > len(hosts):
        raise InputError(
            f"{option} asks for {count} nodes, but there {'is' if len(hosts) == 1 else 'are'} only "
            f"{len(hosts)} ({excerpt(fold(host.label for host in hosts))}); ask for fewer, or list more hosts"
        )
    return hosts[:count]


def _with_slots(hosts: list[Host], count: int, option: str) -> list[Host]:
    if not 1 <= count <= MAX_SLOTS:
        raise InputError(f"{option} must be from 1 to {MAX_SLOTS}, not {count}")
    if small := {host.label: host.slots for host in hosts if host.slots is not None and host.slots < count}:
        raise InputError(
            f"{option} asks for {count} ranks, more than the slots of {excerpt(fold(small))}; "
            f"ask for {min(small.values())} or fewer, or declare more slots"
        )
    return [replace(host, slots=count) for host in hosts]
