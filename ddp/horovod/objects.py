"""Sending models, optimizers and any other objects."""

import pickle
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from ddp.comm.collectives import require_root
from ddp.horovod.basics import global_process_set, negotiator, rank
from ddp.horovod.operations import broadcast_async_, synchronize
from ddp_watchdog.model.errors import UsageError


def broadcast_object(
    obj: Any, root_rank: int = 0, name: str | None = None, process_set: object = global_process_set
) -> Any:
    talks = negotiator(process_set)
    require_root(talks.group, root_rank, "broadcast_object")
    label, packed = name or "an object", pickle.dumps(obj) if rank() == root_rank else None
    terms = ["bcast", f"(an object from rank {root_rank})", None]
    request = talks.submit(
        label, terms, lambda: talks.group.broadcast_object(packed, root_rank, label)
    )
    packed = talks.wait(request)
    return obj if rank() == root_rank else pickle.loads(packed)


def allgather_object(
    obj: Any, name: str | None = None, process_set: object = global_process_set
) -> list[Any]:
    talks, label, packed = negotiator(process_set), name or "an object", pickle.dumps(obj)
    terms = ["allgather", "(an object)", None]
    request = talks.submit(label, terms, lambda: talks.group.allgather_objects(packed, label))
    return list(map(pickle.loads, talks.wait(request)))


def broadcast_parameters(
    params: Mapping[str, Any] | Iterable[Any],
    root_rank: int,
    process_set: object = global_process_set,
) -> None:
    """`params` is a `state_dict()`, `named_parameters()` or `parameters()`."""
    entries = params.items() if isinstance(params, Mapping) else params
    named = [entry if isinstance(entry, tuple) else (None, entry) for entry in entries]
    for name, value in named:
        if not isinstance(value, torch.Tensor):
            raise UsageError(
                f"broadcast_parameters got a {type(value).__name__} for {name}.\n"
                "Send that with hvd.broadcast_object."
            )
    for handle in [broadcast_async_(value, root_rank, name, process_set) for name, value in named]:
        synchronize(handle)


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer,
    root_rank: int,
    model: object = None,
    process_set: object = global_process_set,
) -> None:
    state = None
    if rank() == root_rank:
        state = tree_map_only(torch.Tensor, torch.Tensor.cpu, optimizer.state_dict())
    state = broadcast_object(state, root_rank, "optimizer state", process_set)
    if rank() != root_rank:
        # Loading replaces the groups, which a scheduler of the unwrapped optimizer shares.
        groups = optimizer.param_groups
        optimizer.load_state_dict(state)
        for group, loaded in zip(groups, optimizer.param_groups, strict=True):
            group.update(loaded)
        optimizer.param_groups = groups
