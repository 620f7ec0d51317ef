"""A few steps of Lightning's Trainer. Only rank 0 should log."""

import os

import lightning
import torch
from lightning.pytorch.utilities import rank_zero_only

log = rank_zero_only(print)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(8, 1))

    def training_step(self, batch):
        loss = self.net(batch).square().mean()
        log("loss", loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


log("begins")  # before a Trainer has told Lightning the rank, which it has so far only from its import
lightning.seed_everything(0)
model = Model()
devices, nodes = int(os.environ["LOCAL_WORLD_SIZE"]), int(os.environ["GROUP_WORLD_SIZE"])
trainer = lightning.Trainer(
    accelerator="cpu", devices=devices, num_nodes=nodes, strategy="ddp", max_steps=3, barebones=True
)
trainer.fit(model, torch.utils.data.DataLoader(torch.randn(32, 8), batch_size=4))
print("weights", sum(p.double().sum().item() for p in model.parameters()))
torch.distributed.barrier()
