"""The built-in models. None has dropout or batch norm, so none depends on the rank count."""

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
    """A network with the data's scales as buffers, so that the weights file is all it needs."""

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
    # One bad sample must show on the rank that gets it, not spoil every rank's scales.
    rows = rows.double().where(rows.isfinite(), math.nan)
    centre = rows.nanmean(1, keepdim=True).nan_to_num()
    spread = (rows - centre).square().nanmean(1).sqrt()
    mean.view(-1).copy_(centre.view(-1))
    scale.view(-1).copy_(spread.where(spread > 1e-7 * centre.view(-1).abs() + 1e-30, 1.0))


def _mlp(blueprint: Blueprint) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(math.prod(blueprint.input_shape), 256),
        nn.ReLU(),
        nn.Linear(256, 256),
        nn.ReLU(),
        nn.Linear(256, blueprint.outputs),
    )


class _ChannelsLast(nn.Module):
    """The layout in which convolution and pooling are fastest on a CPU."""

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(images, memory_format=torch.channels_last).copy_(images)


def _cnn(blueprint: Blueprint) -> nn.Module:
    channels, *sides = blueprint.input_shape
    pooled = [-(-side // 4) for side in sides]
    height, width = (min(side, 8) for side in pooled)
    return nn.Sequential(
        _ChannelsLast(),
        nn.Conv2d(channels, 32, 3, padding=1),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3, padding=1),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.ReLU(),
        nn.Identity() if pooled == [height, width] else nn.AdaptiveAvgPool2d((height, width)),
        nn.Flatten(),
        nn.Linear(64 * height * width, 128),
        nn.ReLU(),
        nn.Linear(128, blueprint.outputs),
    )


def _normed_convolution(before: int, after: int, kernel: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.GroupNorm(4, after))


class _Residual(nn.Module):
    """Two convolutions, with a shortcut round them."""

    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.body = nn.Sequential(
            _normed_convolution(before, after, 3, stride),
            nn.ReLU(),
            _normed_convolution(after, after, 3, 1),
        )
        self.shortcut = (
            _normed_convolution(before, after, 1, stride) if stride > 1 else nn.Identity()
        )

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.body(images) + self.shortcut(images))


def _resnet(blueprint: Blueprint) -> nn.Module:
    """Fourteen layers, in the manner of the small ResNets for 32 x 32 images."""
    widths = [16, 16, 16, 32, 32, 64, 64]
    return nn.Sequential(
        _normed_convolution(blueprint.input_shape[0], widths[0], 3, 1),
        nn.ReLU(),
        *map(_Residual, widths, widths[1:]),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(widths[-1], blueprint.outputs),
    )


class _Transformer(nn.Module):
    """An encoder over token ids, over patches of an image, or over runs of features."""

    def __init__(self, blueprint: Blueprint, width: int = 64) -> None:
        super().__init__()
        shape = blueprint.input_shape
        self._image_shape = shape if len(shape) == 3 else (1, 1, math.prod(shape))
        self.embed: nn.Module
        if blueprint.tokens:
            self.embed, length = nn.Embedding(blueprint.tokens, width), shape[0]
        else:
            channels, rows, columns = self._image_shape
            patch = -(-rows // 4), -(-columns // (4 if rows > 1 else 16))
            self._padding = (0, -columns % patch[1], 0, -rows % patch[0])
            self.embed = nn.Conv2d(channels, width, patch, patch)
            length = -(-rows // patch[0]) * -(-columns // patch[1])
        self.position = nn.Parameter(0.1 * torch.randn(length, width))
        layers = (
            nn.TransformerEncoderLayer(width, 4, 2 * width, 0.0, batch_first=True, norm_first=True)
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
