"""The ranks of suite.py's jobs. Each holds memory, and all-reduces until the file `fault` tells rank 1 otherwise."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

HELD = 1 << 30


def stand_still():
    time.sleep(600)


def main():
    rank, gpus = int(os.environ["RANK"]), torch.cuda.device_count()
    device = torch.device("cuda", rank % gpus) if gpus else torch.device("cpu")
    if gpus == 1:
        # NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts.
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_IB_DISABLE="1", NCCL_SOCKET_IFNAME="lo")
    if gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if gpus else "gloo")
    held = torch.empty(HELD, dtype=torch.uint8, device=device)
    one = torch.ones(1, device=device)
    dist.all_reduce(one.clone())
    print("ready", os.getpid(), len(held))
    while True:
        fault = Path("fault").read_text() if rank == 1 and Path("fault").exists() else ""
        if fault == "stick":
            stand_still()
        elif fault == "overfill":
            torch.empty(1 << 46, dtype=torch.uint8, device=device)
        elif fault == "exit":
            sys.exit(3)
        total = one.clone()
        dist.all_reduce(total)
        assert total.item() == 2
        time.sleep(0.01)


main()
