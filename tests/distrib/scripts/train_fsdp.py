"""Trains a small transformer under each FSDP policy, and the same one whole on all the data."""

import json
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

from sshlaunch import distrib
from sshlaunch.distrib.fsdp import get_fsdp_memory_policy, get_fsdp_wrap_policy

WORDS, WIDTH = 11, 16


class Copier(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.core = nn.Transformer(WIDTH, 2, 2, 2, 32, dropout=0.0, batch_first=True)
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, words):
        vectors = self.embed(words)
        return nn.functional.cross_entropy(self.head(self.core(vectors, vectors)).transpose(1, 2), words)


def train(model, words):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    losses = []
    for _ in range(8):
        optimizer.zero_grad()
        loss = model(words)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


torch.set_num_threads(1)
member = distrib.init_process_group()
data = torch.randint(WORDS, (4 * member.size, 6), generator=torch.Generator().manual_seed(1))
whole = Copier()
train(whole, data)
expected = dict(whole.named_parameters())

report = {"rank": member.rank}
for granularity, memory in [("layer", "standard"), ("stack", "low"), ("model", "standard")]:
    model = Copier()
    policy, ignored = get_fsdp_wrap_policy(model, granularity)
    options = vars(get_fsdp_memory_policy(memory))
    model = FSDP(
        model,
        member.group,
        auto_wrap_policy=policy,
        ignored_modules=ignored,
        device_id=member.device,
        **options,
    )
    losses = train(model, data.chunk(member.size)[member.rank])
    held = sum(parameter.numel() for parameter in model.parameters())
    with FSDP.summon_full_params(model):
        weights = dict(model.named_parameters())
        error = max((weights[name] - expected[name]).abs().max().item() for name in expected)
    report[granularity] = {
        "units": [type(unit.module).__name__ for unit in FSDP.fsdp_modules(model)],
        "share": held / sum(parameter.numel() for parameter in whole.parameters()),
        "losses": losses,
        "error": error,
    }
os.write(1, f"REPORT {json.dumps(report)}\n".encode())
dist.barrier()
dist.destroy_process_group()
