"""Programs whose hosts are lost. They log each step that rank 0 computes to TEST_STEPS."""

import os
import sys
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

import ddp
from own_code import NoisyPoints, noisy_model


def log_step(module, _):
    """While the file TEST_STEPS.slow exists, steps take long, so the test has time to act."""
    if module.training and torch.is_grad_enabled() and os.environ["RANK"] == "0":
        with open(log := os.environ["TEST_STEPS"], "a") as file:
            print(os.environ["DDP_RESTART_COUNT"], time.time(), file=file)
        time.sleep(0.15 * os.path.exists(f"{log}.slow"))


def model():
    (module := noisy_model()).register_forward_pre_hook(log_step)
    return module


def plain_model():
    """It has no state of each rank's own, so any number of ranks computes the same."""
    module = nn.Sequential(nn.Flatten(), nn.Linear(64, 200), nn.Tanh(), nn.Linear(200, 10))
    module.register_forward_pre_hook(log_step)
    return module


def own_loop(steps):
    """Each rank has a slice of the optimizer and a total of its own. The sums have every size."""
    comm = ddp.init()
    torch.manual_seed(comm.rank)
    wrapped = ddp.DistributedDataParallel(model())
    optimizer = ddp.ShardedOptimizer(wrapped, torch.optim.AdamW)
    loader = ddp.DataLoader(NoisyPoints(), batch_size=14)
    totals = {str(size): torch.zeros(size) for size in (3, 2_000, 20_000, 300_000)}
    own = {"drawn": 0.0}
    state = {"model": wrapped, "optimizer": optimizer, "loader": loader, "sums": totals, "own": own}
    with ddp.Checkpoints(state) as checkpoints:
        for _ in loader.epochs(steps // len(loader)):
            for batch in loader:
                optimizer.zero_grad()
                nn.functional.cross_entropy(wrapped(batch.data[0]), batch.data[1]).backward()
                optimizer.step()
                own["drawn"] += torch.rand(()).item()
                for total in totals.values():
                    total += comm.allreduce(torch.randn_like(total) * own["drawn"])
                checkpoints.step()
    if comm.rank == 0:
        tensors = {name: tensor.clone() for name, tensor in wrapped.state_dict().items()}
        save_file(tensors | totals, Path(os.environ["DDP_RUN_DIR"], "model.safetensors"))


if __name__ == "__main__":
    own_loop(int(sys.argv[1]))
