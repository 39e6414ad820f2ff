"""Elastic training in two stages, of which rank 1 is killed at the steps in TEST_KILLS."""

import json
import os
import signal
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

import ddp.horovod as hvd

SAMPLES, BATCH, EPOCHS = 20, 2, 2


class Counted(hvd.elastic.State):
    """A state of the program's own."""

    def __init__(self):
        super().__init__()
        self.count = self.saved = 0

    def save(self):
        self.saved = self.count

    def restore(self):
        self.count = self.saved

    def sync(self):
        self.count = hvd.broadcast_object(self.count)


def reach(place):
    with Path(f"places-{hvd.rank()}.log").open("a") as log:
        print(place, file=log)
    kills, attempt = os.environ["TEST_KILLS"].split(), int(os.environ.get("DDP_RESTART_COUNT", 0))
    if hvd.rank() == 1 and kills[attempt : attempt + 1] == [place]:
        os.kill(os.getpid(), signal.SIGKILL)


@hvd.elastic.run
def train(state, loader):
    for state.epoch in range(state.epoch, EPOCHS):  # noqa: B020
        state.sampler.set_epoch(state.epoch)
        for index, samples in enumerate(loader):
            state.step += 1
            x = torch.stack([samples.sin(), samples.cos()], dim=1)
            for name in ("model", "by_adasum", "alone"):
                optimizer = optimizers[name]
                optimizer.zero_grad()
                (getattr(state, name)(x) - x).square().mean().backward()
                optimizer.step()
            state.scheduler.step()
            state.seen += samples.tolist()
            state.sampler.record_batch(index, BATCH)
            reach(f"step{state.step}")
            if state.step % 3 == 0:
                state.commit()


@hvd.elastic.run
def count(state):
    while state.count < 3:
        state.count += 1
        reach(f"count{state.count}")
        state.commit()


def net():
    return nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))


def distributed(model, **options):
    return hvd.DistributedOptimizer(torch.optim.Adam(model.parameters(), lr=0.01), **options)


hvd.init(process_sets=[first := hvd.ProcessSet([0])])
torch.manual_seed(hvd.rank())
models = {"model": net(), "by_adasum": net(), "alone": net()}
# Over the size up to which a backup is made at every step anyway.
models["model"].register_buffer("ballast", torch.zeros(3 << 20))
optimizers = {
    "model": distributed(models["model"]),
    "by_adasum": distributed(models["by_adasum"], op=hvd.Adasum),
    "alone": distributed(models["alone"], process_set=first),
}
state = hvd.elastic.TorchState(
    **models,
    **{f"of_{name}": optimizer for name, optimizer in optimizers.items()},
    scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizers["model"], 0.9),
    sampler=hvd.elastic.ElasticSampler(range(SAMPLES)),
    seen=[],
    epoch=0,
    step=0,
)
state.register_reset_callbacks([lambda: reach("reset")])
train(state, DataLoader(range(SAMPLES), BATCH, sampler=state.sampler))
count(Counted())
weights = {n: [t.sum().item() for t in m.state_dict().values()] for n, m in models.items()}
Path(f"{sys.argv[1]}-{hvd.rank()}.json").write_text(json.dumps(weights | {"seen": state.seen}))
