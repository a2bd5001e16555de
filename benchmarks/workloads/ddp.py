"""Real DDP steps. It reports their time, and the CPU that the hook's thread and the agent took meanwhile."""

import os
import time
from pathlib import Path

# Before torch starts threads of its own, the only other one is the hook's.
[hook] = [task for task in Path("/proc/self/task").iterdir() if task.name != str(os.getpid())]
watchers = [hook, *Path(f"/proc/{os.getppid()}/task").iterdir()]

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402


def cpu_seconds():
    return sum(int((task / "schedstat").read_text().split()[0]) for task in watchers) / 1e9


def steps(count):
    for _ in range(count):
        optimiser.zero_grad()
        model(torch.ones(64, 512)).square().mean().backward()
        optimiser.step()


torch.set_num_threads(1)
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(
    torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(8)))
)
optimiser = torch.optim.SGD(model.parameters(), 1e-4)
steps(150)
began, cpu = time.monotonic(), cpu_seconds()
steps(400)
seconds = time.monotonic() - began
figures = f"step={seconds / 400} cpu={100 * (cpu_seconds() - cpu) / seconds}"
os.write(1, f"trained rank={os.environ['RANK']} host={os.uname().nodename} {figures}\n".encode())
dist.destroy_process_group()
