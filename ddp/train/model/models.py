"""The built-in models. None has dropout or batch norm, so none depends on the rank count."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn


@dataclass(frozen=True)
class Blueprint:
    """All that is needed to rebuild a model. It is stored with the weights."""

    name: str
    input_shape: tuple[int, ...]
    outputs: int
    tokens: int | None = None  # the vocabulary, when the inputs are token ids


class BuiltIn(nn.Module):
    """A built-in network, with the scaling of its inputs and outputs.

    The means and scales are buffers, so the weights file alone is enough to use the model.
    """

    input_mean: torch.Tensor
    input_scale: torch.Tensor
    output_mean: torch.Tensor
    output_scale: torch.Tensor

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        self.blueprint = blueprint
        shape = blueprint.input_shape
        per_channel = (shape[0],) + (1,) * (len(shape) - 1)
        self.register_buffer("input_mean", torch.zeros(per_channel))
        self.register_buffer("input_scale", torch.ones(per_channel))
        self.register_buffer("output_mean", torch.zeros(blueprint.outputs))
        self.register_buffer("output_scale", torch.ones(blueprint.outputs))
        self.network = _NETWORKS[blueprint.name](blueprint)

    def calibrate(
        self, inputs: torch.Tensor | None, regression_targets: torch.Tensor | None
    ) -> None:
        """Measure the means and scales on some samples. None leaves that side unscaled."""
        if inputs is not None and not self.blueprint.tokens:
            _measure(inputs.transpose(0, 1).flatten(1), self.input_mean, self.input_scale)
        if regression_targets is not None:
            columns = regression_targets.reshape(len(regression_targets), -1).t()
            _measure(columns, self.output_mean, self.output_scale)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        inputs = inputs.reshape(len(inputs), *self.blueprint.input_shape)
        if not self.blueprint.tokens:
            inputs = (inputs - self.input_mean) / self.input_scale
        outputs: torch.Tensor = self.network(inputs) * self.output_scale + self.output_mean
        return outputs


def _measure(rows: torch.Tensor, mean: torch.Tensor, scale: torch.Tensor) -> None:
    """Write each row's mean and standard deviation into `mean` and `scale`."""
    # NaN and infinity are left out. A bad sample should make the loss NaN only on the rank that
    # gets it, so that the report names that rank.
    rows = rows.double().where(rows.isfinite(), math.nan)
    centre = rows.nanmean(1, keepdim=True).nan_to_num()
    spread = (rows - centre).square().nanmean(1).sqrt()
    varies = spread > 1e-7 * centre.view(-1).abs() + 1e-30  # by more than rounding
    mean.view(-1).copy_(centre.view(-1))
    scale.view(-1).copy_(spread.where(varies, 1.0))


def _mlp(blueprint: Blueprint) -> nn.Module:
    hidden = [
        nn.Linear(math.prod(blueprint.input_shape), 256),
        nn.ReLU(),
        nn.Linear(256, 256),
        nn.ReLU(),
    ]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(256, blueprint.outputs))


class _ChannelsLast(nn.Module):
    """Copies images to the layout in which convolution and pooling are fastest on a CPU."""

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(images, memory_format=torch.channels_last).copy_(images)


def _cnn(blueprint: Blueprint) -> nn.Module:
    channels, *sides = blueprint.input_shape
    pooled = [math.ceil(side / 4) for side in sides]
    height, width = (min(side, 8) for side in pooled)
    features = [
        nn.Conv2d(channels, 32, 3, padding=1),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3, padding=1),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.ReLU(),
        nn.Identity() if pooled == [height, width] else nn.AdaptiveAvgPool2d((height, width)),
    ]
    head = [
        nn.Flatten(),
        nn.Linear(64 * height * width, 128),
        nn.ReLU(),
        nn.Linear(128, blueprint.outputs),
    ]
    return nn.Sequential(_ChannelsLast(), *features, *head)


def _normed_convolution(in_channels: int, out_channels: int, kernel: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(
        in_channels, out_channels, kernel, stride, padding=kernel // 2, bias=False
    )
    return nn.Sequential(convolution, nn.GroupNorm(4, out_channels))


class _Residual(nn.Module):
    """Two convolutions, with a shortcut round them."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        stride = out_channels // in_channels
        self.body = nn.Sequential(
            _normed_convolution(in_channels, out_channels, 3, stride),
            nn.ReLU(),
            _normed_convolution(out_channels, out_channels, 3, 1),
        )
        self.shortcut = (
            _normed_convolution(in_channels, out_channels, 1, stride)
            if stride > 1
            else nn.Identity()
        )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.body(images) + self.shortcut(images))


def _resnet(blueprint: Blueprint) -> nn.Module:
    """Build a ResNet of fourteen layers, like the small ones for 32 x 32 images."""
    widths = [16, 16, 16, 32, 32, 64, 64]
    stem = [_normed_convolution(blueprint.input_shape[0], widths[0], 3, 1), nn.ReLU()]
    blocks = [_Residual(*pair) for pair in itertools.pairwise(widths)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], blueprint.outputs)]
    return nn.Sequential(*stem, *blocks, *head)


class _Transformer(nn.Module):
    """An encoder over token ids, over patches of an image, or over runs of features."""

    def __init__(self, blueprint: Blueprint, width: int = 64) -> None:
        super().__init__()
        shape = blueprint.input_shape
        self._image_shape = shape if len(shape) == 3 else (1, 1, math.prod(shape))
        self.embed: nn.Module
        if blueprint.tokens:
            self.embed = nn.Embedding(blueprint.tokens, width)
            length = shape[0]
        else:
            channels, rows, columns = self._image_shape
            # At most 16 patches: 4 x 4 of an image, or 16 along a single row of features.
            patch_rows = math.ceil(rows / 4)
            patch_columns = math.ceil(columns / (4 if rows > 1 else 16))
            patch = (patch_rows, patch_columns)
            self._padding = (0, -columns % patch_columns, 0, -rows % patch_rows)
            self.embed = nn.Conv2d(channels, width, kernel_size=patch, stride=patch)
            length = math.ceil(rows / patch_rows) * math.ceil(columns / patch_columns)
        self.position = nn.Parameter(0.1 * torch.randn(length, width))
        layers = (
            nn.TransformerEncoderLayer(
                width,
                nhead=4,
                dim_feedforward=2 * width,
                dropout=0.0,
                batch_first=True,
                norm_first=True,
            )
            for _ in range(3)
        )
        self.encoder = nn.Sequential(*layers, nn.LayerNorm(width))
        self.head = nn.Linear(width, blueprint.outputs)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if isinstance(self.embed, nn.Embedding):
            tokens = self.embed(inputs)
        else:
            images = nn.functional.pad(inputs.reshape(-1, *self._image_shape), self._padding)
            tokens = self.embed(images).flatten(2).transpose(1, 2)
        outputs: torch.Tensor = self.head(self.encoder(tokens + self.position).mean(1))
        return outputs


_NETWORKS: dict[str, Callable[[Blueprint], nn.Module]] = {
    "mlp": _mlp,
    "cnn": _cnn,
    "resnet": _resnet,
    "transformer": _Transformer,
}
