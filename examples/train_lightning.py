"""Fit a line with Lightning.

    sshlaunch -H hostfile examples/train_lightning.py

Lightning must be told the layout, and needs the same number of ranks on every host.
"""

import os

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset


class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        inputs, targets = batch
        return torch.nn.functional.mse_loss(self.layer(inputs), targets)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


lightning.seed_everything(0)
points = torch.randn(48, 4)
model = Line()
trainer = lightning.Trainer(
    num_nodes=int(os.environ.get("NUM_NODES", 1)),
    devices=int(os.environ.get("GPUS_PER_NODE", 1)),
    strategy="ddp",
    max_epochs=2,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(model, DataLoader(TensorDataset(points, points.sum(1, keepdim=True)), batch_size=4))

weights = sum(parameter.double().abs().sum().item() for parameter in model.parameters())
print(
    f"rank {trainer.global_rank} of {trainer.world_size}: {trainer.global_step} steps, weights sum to {weights}"
)
