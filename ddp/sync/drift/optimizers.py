"""What the program's optimizers show: when an update has ended, and how the ranks' differ."""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from ddp.sync import engine
from ddp.sync.drift.weights import is_plain
from ddp.sync.registry import Registry
from ddp_watchdog.model.frames import site_text, users_lines
from ddp_watchdog.report.phrases import counted, describe_disagreement

listeners: Registry[Callable[[Optimizer], None]] = Registry()
_first_steps: "weakref.WeakKeyDictionary[Optimizer, str]" = weakref.WeakKeyDictionary()


@functools.cache
def watch_updates() -> None:
    register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling() or engine.inside_backward():  # there it is a partial update
        return
    if optimizer not in _first_steps:
        _first_steps[optimizer] = site_text(users_lines()[:1])
    for listener in listeners:
        listener(optimizer)


def parameters_of(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    return itertools.chain.from_iterable(group["params"] for group in optimizer.param_groups)


def updated_outside(known: set[int]) -> dict[str, torch.Tensor]:
    """The parameters that an optimizer trains, other than those with these ids, by description."""
    return {
        f"parameter {index} of the {type(optimizer).__name__} that steps at {line}, "
        f"of shape {list(p.shape)}": p
        for optimizer, line in list(_first_steps.items())
        for index, p in enumerate(parameters_of(optimizer))
        if id(p) not in known and p.requires_grad and is_plain(p)
    }


def options_of(optimizer: Optimizer | None) -> dict[str, str]:
    return {
        f"{'learning rate' if key == 'lr' else key} in group {index}": f"{value}"
        for index, group in enumerate(optimizer.param_groups if optimizer else ())
        for key, value in group.items()
        if isinstance(value, float | int | tuple) or key == "lr"
    }


def likely_cause(updates: Mapping[int, int], options: Mapping[int, Mapping[str, str]]) -> str:
    """From each rank's number of updates and its optimizer's options. Empty if they agree."""
    if len(set(updates.values())) > 1:
        made = {rank: counted(count, "update") for rank, count in updates.items()}
        return f"Make every rank step, or none: {describe_disagreement(made, 'had made')}."
    for key in next(iter(options.values())):
        values = {rank: theirs.get(key, "none") for rank, theirs in options.items()}
        if len(set(values.values())) > 1:
            return (
                f"The optimizers differ in {key}: "
                f"{describe_disagreement(values, 'had')}. Step a scheduler on every rank, and "
                "give it a loss that is averaged over the ranks."
            )
    return ""
