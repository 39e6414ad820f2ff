"""Refuses an optimizer step that would let replicas drift apart."""

import functools
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ddp.sync.join_announcements import JoinState
from ddp.sync.reducer import Reducer, unwrapped_parameter
from ddp_watchdog.model.errors import UsageError


@functools.cache
def guard_optimizers() -> None:
    register_optimizer_step_pre_hook(_check_step)


def _check_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling():
        return
    if join_state := JoinState.current:
        join_state.stepped[optimizer] = None
    # The usual case can be told without a loop in Python over the parameters.
    all_averaged = not any(reducer.unsynced for reducer in Reducer.active)
    if all_averaged and all(Reducer.claims_all(g["params"]) for g in optimizer.param_groups):
        return
    unclaimed = set()
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.grad is None:
                continue
            reducer = Reducer.of(parameter)
            if reducer and reducer.unsynced:
                raise UsageError(
                    "The optimizer was about to apply gradients that have not been averaged: "
                    "the last backward ran under no_sync(), or did not finish.\n"
                    "Run the last backward outside no_sync(), or call model.sync_gradients()."
                )
            if reducer is None and isinstance(parameter, torch.nn.Parameter):
                unclaimed.add(id(parameter))
    if unclaimed:
        _refuse_if_in_a_wrapped_model(unclaimed)


def _refuse_if_in_a_wrapped_model(parameter_ids: set[int]) -> None:
    for reducer in Reducer.active:
        if (module := reducer.module) is not None:
            for name, parameter in module.named_parameters():
                if id(parameter) in parameter_ids:
                    raise unwrapped_parameter(name)
