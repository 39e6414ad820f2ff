"""Batch norm over the samples of all ranks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from ddp.comm.ops.allreduce import allreduce
from ddp.session import current_session
from ddp.sync.join_announcements import STATISTICS, announce
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.recorders.torch_distributed.compiler import hidden_from_the_compiler


class SyncBatchNorm(_BatchNorm):
    """Takes the arguments of `nn.BatchNorm1d`, and inputs of two or more dimensions.

    In training, every rank must run its forward and backward, even with no samples.
    """

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module) -> nn.Module:
        """Replace each batch norm in `module`, keeping its parameters, and return the module."""
        if isinstance(module, _BatchNorm) and not isinstance(module, cls):
            if any(map(nn.parameter.is_lazy, [*module.parameters(), *module.buffers()])):
                raise UsageError("A lazy batch norm has no size yet.\nRun one batch through it.")
            layer = cls(
                module.num_features,
                eps=module.eps,
                momentum=module.momentum,
                affine=module.affine,
                track_running_stats=module.track_running_stats,
            )
            layer.train(module.training)
            for name in (*module._parameters, *module._buffers):
                setattr(layer, name, getattr(module, name))
            return layer
        for name, child in list(module._modules.items()):
            if child is not None:
                module._modules[name] = cls.convert_sync_batchnorm(child)
        return module

    def _check_input_dim(self, input: torch.Tensor) -> None:
        if input.ndim < 2 or input.shape[1] != self.num_features:
            raise UsageError(
                f"SyncBatchNorm got shape {list(input.shape)}.\n"
                f"Give it samples, then {self.num_features} channels, then any other dimensions."
            )

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not self.training or current_session().size == 1:
            return super().forward(input)
        self._check_input_dim(input)
        values = input.to(torch.promote_types(input.dtype, torch.float32))
        count, mean, variance = _global_moments(values)
        if count == 1:
            raise UsageError(
                "SyncBatchNorm got one value for each channel, over all ranks.\n"
                "Use a larger batch, or drop a last batch of one sample."
            )
        if count and self.track_running_stats:
            self._track(mean.detach(), variance.detach() * count / (count - 1))
        shape = -1, *[1] * (input.ndim - 2)
        scale = (variance + self.eps).rsqrt().to(values.dtype)
        if self.weight is not None:
            scale = scale * self.weight
        output = (values - mean.to(values.dtype).view(shape)) * scale.view(shape)
        return (output if self.bias is None else output + self.bias.view(shape)).to(input.dtype)

    def _track(self, mean: torch.Tensor, variance: torch.Tensor) -> None:
        assert self.num_batches_tracked is not None
        self.num_batches_tracked.add_(1)
        share = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        for running, latest in ((self.running_mean, mean), (self.running_var, variance)):
            if running is not None:
                running.lerp_(latest.to(running.dtype), share)


def spans_ranks(model: nn.Module) -> bool:
    """Whether its forward pass makes collectives."""
    return current_session().size > 1 and any(isinstance(m, SyncBatchNorm) for m in model.modules())


@hidden_from_the_compiler
def _global_moments(values: torch.Tensor) -> tuple[int, torch.Tensor, torch.Tensor]:
    """Return the count, mean and variance of each channel's values over all ranks."""
    dimensions = [0, *range(2, values.ndim)]
    count = values.numel() // values.shape[1]
    if count:
        variance, mean = torch.var_mean(values, dimensions, correction=0)
    else:  # zeros that are part of the graph, so that this rank's backward comes here too
        variance = mean = values.sum(dimensions)
    # In float64, where taking the squared mean from the mean square loses nothing that matters.
    mean, variance = mean.double(), variance.double()
    totals = _sum_over_ranks(count * torch.cat([mean.new_ones(1), mean, variance + mean**2]))
    count = round(totals[0].item())
    mean, square = (totals[1:] / max(count, 1)).chunk(2)
    return count, mean, (square - mean**2).clamp_min(0)


class _SumOverRanks(torch.autograd.Function):
    """An allreduce whose backward calls it again, so that it can be differentiated twice."""

    @staticmethod
    def forward(ctx: Any, values: torch.Tensor) -> torch.Tensor:
        announce(STATISTICS, len(values))
        total = values.clone()
        allreduce(current_session().world, total, "sum", STATISTICS)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return _sum_over_ranks(gradient)


_sum_over_ranks: Callable[[torch.Tensor], torch.Tensor] = _SumOverRanks.apply
