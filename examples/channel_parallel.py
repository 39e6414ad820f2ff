"""Two convolutions whose hidden channels are divided between the ranks.

    mpirun -n 4 python examples/channel_parallel.py

Every rank sees all 11 samples, in batches of 9 and 2. It computes its own hidden channels, and
their part of the output. It also trains the whole network alone, to compare.
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import conv2d, mse_loss

import ddp

HIDDEN, SAMPLES, BATCH = 10, 11, 9


def sum_over_ranks(part: torch.Tensor) -> torch.Tensor:
    """Every rank goes on to compute the same loss, so the gradient passes back unchanged."""
    total = part.detach().clone()
    dist.all_reduce(total)
    return total + (part - part.detach())


def network(images: torch.Tensor, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return conv2d(conv2d(images, first, padding=1).tanh(), second, padding=1)


def my_share(first: torch.Tensor, second: torch.Tensor) -> list[torch.Tensor]:
    """The first layer's output channels, and the matching inputs of the second."""
    rank, size = dist.get_rank(), dist.get_world_size()
    return [first.tensor_split(size, 0)[rank], second.tensor_split(size, 1)[rank]]


ddp.torch_backend.init_process_group()
torch.manual_seed(0)
images = torch.randn(SAMPLES, 3, 8, 8)
targets = images.roll(1, -1)[:, :2]
whole = [nn.Conv2d(3, HIDDEN, 3).weight, nn.Conv2d(HIDDEN, 2, 3).weight]
mine = [nn.Parameter(weight.detach().clone()) for weight in my_share(*whole)]
optimizer = torch.optim.SGD([*mine, *whole], lr=0.2)

for epoch in range(1, 6):
    for x, y in zip(images.split(BATCH), targets.split(BATCH), strict=True):
        optimizer.zero_grad()
        loss = mse_loss(sum_over_ranks(network(x, *mine)), y)
        alone = mse_loss(network(x, *whole), y)
        (loss + alone).backward()
        optimizer.step()
        if dist.get_rank() == 0:
            print(f"epoch {epoch}  {len(x)} samples  loss {loss:.6f}  one process {alone:.6f}")

torch.testing.assert_close(mine, my_share(*whole))
dist.barrier()
if dist.get_rank() == 0:
    print("Every rank has its share of the weights that one process got.")
dist.destroy_process_group()
