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
    if not any(reducer.unsynced for reducer in Reducer.active) and all(
        Reducer.claims_all(group["params"]) for group in optimizer.param_groups
    ):
        return
    strangers = set()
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
                strangers.add(id(parameter))
    for reducer in Reducer.active if strangers else ():
        module = reducer.module
        for name, parameter in module.named_parameters() if module is not None else ():
            if id(parameter) in strangers:
                raise unwrapped_parameter(name)
