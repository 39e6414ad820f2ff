"""Calls a model on a batch, and finds the scores and the loss in what it returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ddp.comm.paths.devices import send_to
from ddp.train.common.task import Task
from ddp.train.data.inputs import Inputs, Presentation, widened
from ddp_watchdog.model.errors import UsageError

LossFunction = Callable[[Any, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Objective:
    """How to call a model and compute its loss.

    The loss is the user's `function` if there is one, else the model's own if `from_model`, and
    else the usual one for the task.
    """

    task: Task
    presentation: Presentation
    function: LossFunction | None = None
    from_model: bool = False
    shifts_for_function: bool = False  # `function` gets each position's next token as its target

    def call(self, model: nn.Module, inputs: Inputs, raw_targets: torch.Tensor) -> Any:
        return self.presentation.call(model, inputs, raw_targets)

    def loss_sum(self, outputs: Any, raw_targets: torch.Tensor) -> torch.Tensor:
        """Return the loss, summed over the items that `Task.count` counts."""
        if not (self.function or self.from_model):
            return self.task.loss_sum(scores_in(outputs), raw_targets)
        if self.function:
            device = scores_in(outputs).device
            targets = self.task.targets(raw_targets) if self.shifts_for_function else raw_targets
            loss = self.function(
                outputs, send_to(device, widened(targets, self.presentation.floats))
            )
        else:
            loss = loss_in(outputs)  # type: ignore[assignment]
        if self.task.per_position and loss.ndim and loss.numel() == raw_targets.numel():
            return loss.sum()
        count = self.task.count(raw_targets)
        if not count:
            # The mean of nothing is NaN. Backward still needs a zero that depends on the model.
            return loss.nan_to_num().sum() * 0
        return loss.mean() * count


def _tensors_in(outputs: Any) -> list[torch.Tensor]:
    parts = [*outputs.values()] if isinstance(outputs, Mapping) else outputs
    parts = parts if isinstance(parts, tuple | list) else [parts]
    return [part for part in parts if isinstance(part, torch.Tensor)]


def _named(outputs: Any, name: str) -> torch.Tensor | None:
    part = outputs.get(name) if isinstance(outputs, Mapping) else getattr(outputs, name, None)
    return part if isinstance(part, torch.Tensor) else None


def scores_in(outputs: Any) -> torch.Tensor:
    """Find the scores in a model's outputs: `logits`, or the first tensor that is not the loss."""
    if isinstance(outputs, torch.Tensor):
        return outputs
    if (logits := _named(outputs, "logits")) is not None:
        return logits
    loss = loss_in(outputs)
    if found := [part for part in _tensors_in(outputs) if part.ndim and part is not loss]:
        return found[0]
    raise UsageError(
        f"The model returned a {type(outputs).__name__} with no scores in it.\n"
        "Make it return a tensor, a tuple that has one, or a dict with `logits`."
    )


def loss_in(outputs: Any) -> torch.Tensor | None:
    """Find the loss in a model's outputs: `loss`, or outside a dict the first scalar tensor."""
    loss = _named(outputs, "loss")
    if loss is not None or isinstance(outputs, Mapping):
        return loss
    return next((part for part in _tensors_in(outputs) if not part.ndim), None)
