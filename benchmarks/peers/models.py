"""The models of the benchmark, each with the shape of one rank's batch."""

from collections.abc import Callable

import torch
from torch import nn

from ddp.bench.workload import BATCH, CLASSES, FEATURES, mlp


class Transformer(nn.Module):
    def __init__(self, width: int = 512) -> None:
        super().__init__()
        layers = (nn.TransformerEncoderLayer(width, 8, 2048, 0.0, batch_first=True) for _ in "abcd")
        self.encoder = nn.Sequential(*layers)
        self.head = nn.Linear(width, CLASSES)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.encoder(tokens).mean(1))


def _convolution(before: int, after: int, kernel: int, stride: int) -> nn.Module:
    layer = nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(after))


class Residual(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        first = _convolution(before, after, 3, stride)
        second = _convolution(after, after, 3, 1)
        self.body = nn.Sequential(first, nn.ReLU(), second)
        self.shortcut = _convolution(before, after, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.body(images) + self.shortcut(images))


def resnet18() -> nn.Module:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = _convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, CLASSES)
    return nn.Sequential(*stem, *map(Residual, widths, widths[1:]), *head)


class TinyLayers(nn.Module):
    def __init__(self, tensors: int = 2000) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(tensors // 2))

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            rows = rows + layer(rows.tanh()) / 32
        return rows


class FeedForwardStack(nn.Module):
    """The feed-forward halves of 64 transformer layers. Sharded, each makes its own calls."""

    def __init__(self, width: int = 256) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width),
                nn.Linear(width, 4 * width),
                nn.GELU(),
                nn.Linear(4 * width, width),
            )
            for _ in range(64)
        )
        self.head = nn.Linear(width, CLASSES)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        for block in self.blocks:
            rows = rows + block(rows)
        return self.head(rows)


STACK_ROWS = (128, 256)  # as many tokens as the transformer's batch has
ROWS = (BATCH, FEATURES)
TINY_ROWS = (BATCH, 16)
MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "mlp": (mlp, ROWS),
    "transformer": (Transformer, (4, 32, 512)),
    "resnet": (resnet18, (8, 3, 64, 64)),
    "tiny tensors": (TinyLayers, TINY_ROWS),
    "mlp x10": (lambda: mlp(depth=24), ROWS),
    "tiny tensors x10": (lambda: TinyLayers(20_000), TINY_ROWS),
}
