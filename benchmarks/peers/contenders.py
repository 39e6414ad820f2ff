"""The ways to train a model on all ranks."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.optim import ZeroRedundancyOptimizer

import ddp
from ddp.bench.workload import adamw, stepper
from ddp.sync.averaging.reduction import DEFAULT_LOW_RANK
from peers import names
from peers.models import MODELS

_COMPRESSIONS: dict[str, dict[str, Any]] = {
    names.BF16: {"compress": "bf16"},
    names.LOW_RANK: {"compress": "powersgd"},
    names.RANK_1: {"compress": "powersgd", "compress_rank": 1},
}
_HOOK_RANKS = {names.TORCH_LOW_RANK: DEFAULT_LOW_RANK, names.TORCH_RANK_1: 1}


def make_step(contender: str, model_name: str, gloo: dist.ProcessGroup) -> Callable[[], None]:
    build, shape = MODELS[model_name]
    torch.manual_seed(0)
    model = _wrapped(contender, build(), gloo)
    step = stepper(model, _optimizer(contender, model, gloo), dist.get_rank(), shape)

    def step_and_wait() -> None:
        """Any sync waits for the slower rank, so that is no cost of ours."""
        step()
        ddp.init().barrier()

    return step_and_wait if contender == names.NO_SYNC else step


def _wrapped(contender: str, module: nn.Module, gloo: dist.ProcessGroup) -> nn.Module:
    if contender == names.NO_SYNC:
        return module
    if contender == names.TORCH_DEFAULT:
        return nn.parallel.DistributedDataParallel(module, process_group=gloo)
    if not contender.startswith("PyTorch"):
        return ddp.DistributedDataParallel(module, **_COMPRESSIONS.get(contender, {}))
    model = nn.parallel.DistributedDataParallel(
        module,
        process_group=None if contender == names.TORCH_ON_OURS else gloo,
        gradient_as_bucket_view=True,
        forward_sync_buffers=False,  # nor do we
        # Its PowerSGD hook starts collectives from callbacks, which on Gloo two buckets can cross.
        bucket_cap_mb=1024 if contender in _HOOK_RANKS else None,
    )
    if contender == names.TORCH_BF16:
        model.register_comm_hook(gloo, _bf16_hook)
    elif contender in _HOOK_RANKS:
        state = powerSGD_hook.PowerSGDState(gloo, _HOOK_RANKS[contender], start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return model


def _bf16_hook(
    group: dist.ProcessGroup, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """PyTorch refuses the hook by its name where there is no NCCL, though Gloo can run it."""
    return default_hooks.bf16_compress_hook(group, bucket)


def _optimizer(contender: str, model: nn.Module, gloo: dist.ProcessGroup) -> torch.optim.Optimizer:
    if contender == names.ZERO:
        return ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.AdamW, gloo, parameters_as_bucket_view=True, fused=True
        )
    if contender in (names.SHARDED, names.SHARED):
        return ddp.ShardedOptimizer(model, torch.optim.AdamW, contender == names.SHARED, fused=True)
    return adamw(model)
