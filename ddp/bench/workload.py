"""A training step on random data."""

from collections.abc import Callable, Sequence

import torch
from torch import nn

FEATURES = 784
CLASSES = 10
BATCH = 32


def mlp(width: int = 2048, depth: int = 2) -> nn.Module:
    """Build a multilayer perceptron. With the defaults, it has 10 million parameters."""
    hidden = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(nn.Linear(FEATURES, width), nn.ReLU(), *hidden, nn.Linear(width, CLASSES))


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), fused=True)


def stepper(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    seed: int,
    shape: Sequence[int] = (BATCH, FEATURES),
) -> Callable[[], None]:
    """Return a function that makes one training step."""
    # Fresh noise each step: a memorised batch would leave denormal numbers in the optimizer.
    device = next(model.parameters()).device
    noise = torch.Generator(device).manual_seed(seed)

    def step() -> None:
        inputs = torch.randn(*shape, generator=noise, device=device)
        labels = torch.randint(CLASSES, shape[:1], generator=noise, device=device)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        loss.item()  # waits for a GPU

    return step
