"""Usage: all_reduce.py [MARKER]. Sums the ranks' numbers. If MARKER is missing, the last rank makes it and fails."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

rank = int(os.environ.get("RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
world_size = int(os.environ.get("WORLD_SIZE") or os.environ["OMPI_COMM_WORLD_SIZE"])
marker = Path(sys.argv[1]) if sys.argv[1:] else None
doomed = marker is not None and not marker.exists()


def report(what: str, **values: float) -> None:
    words = "".join(f" {name}={value}" for name, value in values.items())
    os.write(1, f"{what} rank={rank} host={os.uname().nodename} time={time.monotonic()}{words}\n".encode())


store, _, _ = next(dist.rendezvous("env://", rank, world_size))
# torchrun's store outlives an attempt, and gloo would dial the dead ranks' addresses that it finds there.
store = dist.PrefixStore("doomed" if doomed else "final", store)
dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
total = torch.tensor([rank + 1])
dist.all_reduce(total)
if doomed:
    if rank == world_size - 1:
        marker.touch()
        report("failing")
        raise RuntimeError("the planned failure")
    # As in training, the others are in their next collective when it happens.
    dist.all_reduce(total)
    raise RuntimeError("an all-reduce ended without one of its ranks")
report("reduced", sum=total.item())
dist.destroy_process_group()
