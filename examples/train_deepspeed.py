"""Fit a small network with DeepSpeed's ZeRO stage 2.

    sshlaunch -H hostfile --launcher deepspeed examples/train_deepspeed.py

On CPUs, DeepSpeed compiles an extension on its first run, silently and for minutes.
"""

import argparse

import deepspeed
import torch

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--local_rank", type=int, default=-1)
parser.add_argument("--steps", type=int, default=8)
args = parser.parse_args()

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.ReLU(), torch.nn.Linear(16, 1))
engine, *_ = deepspeed.initialize(
    args=args,
    model=model,
    optimizer=torch.optim.Adam(model.parameters(), lr=0.01),
    config={
        "train_micro_batch_size_per_gpu": 4,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 1000},
    },
)

torch.manual_seed(engine.global_rank)
for _ in range(args.steps):
    points = torch.randn(4, 4).to(engine.device)
    engine.backward(torch.nn.functional.mse_loss(engine(points), points.sum(1, keepdim=True)))
    engine.step()

weights = sum(parameter.double().abs().sum().item() for parameter in model.parameters())
print(
    f"rank {engine.global_rank} of {engine.world_size}: {engine.global_steps} steps, weights sum to {weights}"
)
deepspeed.comm.destroy_process_group()
