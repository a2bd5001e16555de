"""Adds up 2**rank over all ranks. An argument is JSON with keywords for init."""

import json
import os
import sys

from sshlaunch import distrib

before = distrib.get_distrib_spec()
assert "torch" not in sys.modules
options = {"timeout": 80, **json.loads(sys.argv[1] if sys.argv[1:] else "{}")}
distrib.init(**options)
distrib.init(**options)

total = 2 ** distrib.rank()
if distrib.world_size() > 1:
    import torch
    import torch.distributed as dist

    tensor = torch.tensor(total)
    # A new group needs the store, which must outlast a rendezvous file.
    dist.all_reduce(tensor, group=dist.new_group())
    total = tensor.item()
    dist.barrier()
    dist.destroy_process_group()

report = {
    "rank": distrib.rank(),
    "before": before,
    "after": distrib.get_distrib_spec(),
    "sum": total,
    "port": os.environ.get("MASTER_PORT"),
    "interface": os.environ.get("GLOO_SOCKET_IFNAME"),
}
os.write(1, f"REPORT {json.dumps(report)}\n".encode())
