"""Lightning on our backend. Needs: pip install ".[examples]"

mpirun -n 2 python examples/with_lightning.py
"""

import os

import lightning
import torch
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ddp


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.mse_loss(self.network(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


ddp.torch_backend.init_process_group()
ranks, on_this_host = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])

torch.manual_seed(0)
inputs = torch.randn(64, 8)
dataset, model = TensorDataset(inputs, inputs.sin().sum(1, keepdim=True)), Regression()
trainer = lightning.Trainer(
    strategy="ddp",
    devices=on_this_host,
    num_nodes=ranks // on_this_host,
    plugins=[TorchElasticEnvironment()],  # the ranks exist already: read RANK and its like
    max_epochs=5,
    default_root_dir="runs/lightning",
    enable_progress_bar=False,
    enable_model_summary=False,
    log_every_n_steps=4,
)
trainer.fit(model, DataLoader(dataset, batch_size=16 // ranks))
if trainer.is_global_zero:
    loss = model.training_step(list(dataset.tensors))
    print(f"{trainer.global_step} steps on {trainer.world_size} ranks, final loss {loss:.6f}")
