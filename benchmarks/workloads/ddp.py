"""Real DDP steps, and what watching them costs.

A shared machine's speed drifts by far more than that. So one job is timed in short blocks that alternate, and the
agent, which asks the questions, is stopped for every other block.
"""

import os
import signal
import statistics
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


def block(is_watched):
    """The first steps do not count, as an agent that is woken has to catch up."""
    os.kill(os.getppid(), signal.SIGCONT if is_watched else signal.SIGSTOP)
    steps(2)
    began = time.monotonic()
    steps(7)
    return time.monotonic() - began


torch.set_num_threads(1)
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(
    torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(8)))
)
optimiser = torch.optim.SGD(model.parameters(), 1e-4)
steps(50)
began, cpu = time.monotonic(), cpu_seconds()
steps(200)
seconds, cpu = time.monotonic() - began, cpu_seconds() - cpu
try:
    ratios = [block(True) / block(False) for _ in range(100)]
finally:
    os.kill(os.getppid(), signal.SIGCONT)
figures = f"step={seconds / 200} cpu={100 * cpu / seconds} slowdown={100 * (statistics.median(ratios) - 1)}"
os.write(1, f"trained rank={os.environ['RANK']} host={os.uname().nodename} {figures}\n".encode())
dist.destroy_process_group()
