"""Connects every rank to one store: at a given port, at the first free one, or where a file says."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from ..errors import InputError
from . import rollcall
from .discovery import Placement
from .rollcall import RendezvousError, Venue

# Older versions of torch have no class of their own for this.
_NetworkError: type[Exception] = getattr(dist, "DistNetworkError", RuntimeError)
_RETRY_PAUSE = 1.0


@dataclass(frozen=True)
class Meeting:
    store: dist.Store
    address: str
    port: int


def at_given_port(
    placement: Placement, address: str, port: int, attempts: int, timeout: timedelta
) -> Meeting:
    """By torch's own rules, which know when torchrun holds the store. The variables must be exported."""
    spec = placement.spec
    deadline = time.monotonic() + timeout.total_seconds()
    # Only the store is retried. A failed init_process_group uses up a group name, on that rank alone.
    for attempt in range(1, attempts + 1):
        try:
            stores = dist.rendezvous("env://", spec.rank, spec.world_size, timeout=timeout)
            return Meeting(next(stores)[0], address, port)
        except _NetworkError as error:
            failure = error
            if attempt == attempts or time.monotonic() >= deadline:
                break
            time.sleep(_RETRY_PAUSE)
    raise RendezvousError(
        f"rank {spec.rank} could not meet the others at {address}:{port} in {attempt} of {attempts} attempts: "
        f"{_first_line(failure)}\nCheck MASTER_ADDR, and set MASTER_PORT to a port that is free there"
    ) from failure


def at_first_free_port(
    placement: Placement, address: str, ports: Sequence[int], timeout: timedelta
) -> Meeting:
    job = (placement.job, placement.step, placement.spec.world_size, ports[0])
    token = hashlib.sha256(repr(job).encode()).hexdigest()
    venues = [Venue(address, port, token) for port in ports]
    if placement.spec.rank == 0:
        return _host(placement, venues, lambda _: None, timeout)
    return _join(placement, lambda: venues, f"at {address}, on the ports {_listed(venues)}", timeout)


def through_file(placement: Placement, path: Path, attempts: int, timeout: timedelta) -> Meeting:
    """The file only says where the store is. Were it the store, new groups would hang once it is deleted."""
    if placement.spec.rank != 0:
        return _join(
            placement, lambda: _read_venue(path), f"through {path}, which all hosts must share", timeout
        )
    address = os.environ.get("MASTER_ADDR") or placement.master or socket.gethostname()
    venues = [Venue(address, 0, os.urandom(16).hex())] * attempts
    return _host(placement, venues, lambda venue: _write_venue(path, venue), timeout)


def _host(
    placement: Placement, venues: Sequence[Venue], announce: Callable[[Venue], None], timeout: timedelta
) -> Meeting:
    deadline = time.monotonic() + timeout.total_seconds()
    for venue in venues:
        try:
            listener = rollcall.listen(venue.port)
            venue = venue._replace(port=listener.getsockname()[1])
            with listener:
                announce(venue)
                with rollcall.gathered(listener, venue, placement.spec.world_size, deadline):
                    # This one only listens. The next one shares its server, and waits for the ranks.
                    server = dist.TCPStore(*venue[:2], None, True, timeout, False, multi_tenant=True)
        except RendezvousError:
            raise
        except (OSError, _NetworkError) as error:
            failure = error
        else:
            meeting = _connect(placement, venue, timeout)
            del server
            return meeting
    raise RendezvousError(
        f"rank 0 could use none of the ports {_listed(venues)}: {_first_line(failure)}\n"
        "Set MASTER_PORT to a free one, or raise TORCH_DISTRIBUTED_PORT_ATTEMPTS"
    ) from failure


def _join(
    placement: Placement, venues: Callable[[], Sequence[Venue]], where: str, timeout: timedelta
) -> Meeting:
    rank, seconds = placement.spec.rank, timeout.total_seconds()
    venue = rollcall.report(venues, rank, time.monotonic() + seconds)
    if venue is None:
        raise RendezvousError(
            f"rank {rank} waited {seconds:g} s to meet the others {where}. "
            "Check that all ranks started and can reach rank 0, or raise the timeout"
        )
    return _connect(placement, venue, timeout)


def _connect(placement: Placement, venue: Venue, timeout: timedelta) -> Meeting:
    spec = placement.spec
    store = dist.TCPStore(*venue[:2], spec.world_size, spec.rank == 0, timeout, multi_tenant=True)
    return Meeting(store, venue.address, venue.port)


def _write_venue(path: Path, venue: Venue) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(venue))
    except OSError as error:
        raise InputError(
            f"cannot write the rendezvous file {path}: {error.strerror}. Name one in a folder that all hosts share"
        ) from error


def _read_venue(path: Path) -> list[Venue]:
    # It may be missing, half written or left by an earlier job. It is read again until rank 0 answers.
    with contextlib.suppress(OSError, ValueError, TypeError):
        address, port, token = json.loads(path.read_bytes())
        return [Venue(str(address), int(port), str(token))]
    return []


def _listed(venues: Sequence[Venue]) -> str:
    return ", ".join(str(venue.port) for venue in venues)


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
