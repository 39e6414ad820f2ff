"""Where the program's optimizers step, what they train, and how they differ between ranks."""

import itertools
import weakref
from collections.abc import Iterator, Mapping

import torch
from torch.optim import Optimizer

from ddp_watchdog.model.frames import site_text, users_lines
from ddp_watchdog.recorders.torch_distributed.training.checksums import is_plain
from ddp_watchdog.report.phrases import counted, describe_disagreement

_first_steps: "weakref.WeakKeyDictionary[Optimizer, str]" = weakref.WeakKeyDictionary()


def note_step(optimizer: Optimizer) -> None:
    """Remember the user's line at which this optimizer first stepped."""
    if optimizer not in _first_steps:
        _first_steps[optimizer] = site_text(users_lines()[:1])


def parameters_of(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    return itertools.chain.from_iterable(group["params"] for group in optimizer.param_groups)


def updated_outside(known: set[int]) -> dict[str, torch.Tensor]:
    """Return the parameters that optimizers train, by description, except the `known` ids."""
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
    """Explain a drift by the ranks' counts of updates or by their options. "" if those agree."""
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
