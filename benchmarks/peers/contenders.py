"""The ways to train a model on all ranks."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

import ddp
from ddp.bench.workload import adamw, stepper
from peers import names
from peers.models import MODELS


def make_step(contender: str, model_name: str, gloo: dist.ProcessGroup) -> Callable[[], None]:
    build, shape = MODELS[model_name]
    torch.manual_seed(0)
    model = _wrapped(contender, build(), gloo)
    return stepper(model, _optimizer(contender, model, gloo), dist.get_rank(), shape)


def _wrapped(contender: str, module: nn.Module, gloo: dist.ProcessGroup) -> nn.Module:
    if contender == names.NO_SYNC:
        return module
    if contender == names.TORCH_DEFAULT:
        return nn.parallel.DistributedDataParallel(module, process_group=gloo)
    if contender in (names.TORCH_TUNED, names.ZERO, names.TORCH_ON_OURS):
        return nn.parallel.DistributedDataParallel(
            module,
            process_group=None if contender == names.TORCH_ON_OURS else gloo,
            gradient_as_bucket_view=True,
            forward_sync_buffers=False,  # nor do we
        )
    return ddp.DistributedDataParallel(module, compress="bf16" if contender == names.BF16 else None)


def _optimizer(contender: str, model: nn.Module, gloo: dist.ProcessGroup) -> torch.optim.Optimizer:
    if contender == names.ZERO:
        return ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.AdamW, gloo, parameters_as_bucket_view=True, fused=True
        )
    if contender in (names.SHARDED, names.SHARED):
        return ddp.ShardedOptimizer(model, torch.optim.AdamW, contender == names.SHARED, fused=True)
    return adamw(model)
