"""Usage: timed_example.py FAULTS ARGS. Runs the example, and says when an epoch has been saved."""

import os
import runpy
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

faults_file = sys.argv.pop(1)
plain_save, plain_init = torch.save, dist.init_process_group


def save(state, path, **options) -> None:
    plain_save(state, path, **options)
    # Pickling a tensor calls it too.
    if isinstance(state, dict):
        os.write(1, f"saved epoch={state['epoch']} time={time.monotonic()}\n".encode())


def init_process_group(backend: str) -> None:
    # torchrun's store outlives an attempt, and gloo would dial the dead ranks' addresses that it finds there. Its
    # count of restarts differs between nodes, so the benchmark counts the faults instead.
    store, rank, size = next(dist.rendezvous("env://"))
    faults = Path(faults_file).read_text()
    plain_init(backend, store=dist.PrefixStore(faults, store), rank=rank, world_size=size)


torch.save, dist.init_process_group = save, init_process_group
runpy.run_path(str(Path(__file__).parents[2] / "examples/train.py"), run_name="__main__")
