"""Calls a model on a batch, and finds the scores and the loss in what it returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ddp.comm.paths.devices import send_to
from ddp.train.data.inputs import Inputs, Presentation, widened
from ddp.train.task import Task
from ddp_watchdog.model.errors import UsageError

LossFunction = Callable[[Any, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Objective:
    """The task's usual loss, unless there is a `function` or the model computes its own."""

    task: Task
    present: Presentation
    function: LossFunction | None = None
    from_model: bool = False
    shifts_for_function: bool = False  # so that it gets each position's next token

    def call(self, model: nn.Module, inputs: Inputs, saved: torch.Tensor) -> Any:
        return self.present.call(model, inputs, saved)

    def loss_sum(self, outputs: Any, saved: torch.Tensor) -> torch.Tensor:
        """Over the items that `Task.count` counts."""
        if not (self.function or self.from_model):
            return self.task.loss_sum(scores_in(outputs), saved)
        if self.function:
            device = scores_in(outputs).device
            targets = self.task.targets(saved) if self.shifts_for_function else saved
            loss = self.function(outputs, send_to(device, widened(targets, self.present.floats)))
        else:
            loss = loss_in(outputs)  # type: ignore[assignment]
        if self.task.per_position and loss.ndim and loss.numel() == saved.numel():
            return loss.sum()
        count = self.task.count(saved)
        return loss.mean() * count if count else loss.nan_to_num().sum() * 0


def _tensors_in(outputs: Any) -> list[torch.Tensor]:
    parts = [*outputs.values()] if isinstance(outputs, Mapping) else outputs
    parts = parts if isinstance(parts, tuple | list) else [parts]
    return [part for part in parts if isinstance(part, torch.Tensor)]


def _named(outputs: Any, name: str) -> torch.Tensor | None:
    part = outputs.get(name) if isinstance(outputs, Mapping) else getattr(outputs, name, None)
    return part if isinstance(part, torch.Tensor) else None


def scores_in(outputs: Any) -> torch.Tensor:
    """Its `logits`, or else the first tensor that is no loss."""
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
    """Its `loss`, or else the first tensor that is a single number."""
    if (loss := _named(outputs, "loss")) is not None or isinstance(outputs, Mapping):
        return loss
    return next((part for part in _tensors_in(outputs) if not part.ndim), None)
