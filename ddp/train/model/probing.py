"""Tries a model before training, to learn what its outputs depend on."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ddp.train.common.user_code import blamed_on
from ddp.train.data.survey import Examples
from ddp.train.model.modes import evaluating
from ddp.train.model.objective import Objective, loss_in, scores_in
from ddp_watchdog.model.errors import UsageError

FEW = 5  # which no one's channels number: a convolution may read a batch as one image
_TRIALS = 10


@contextlib.contextmanager
def probing(model: nn.Module) -> Iterator[None]:
    """Weights that start at zero would hide what the trained model does, so they get values."""
    trained = (p for p in model.parameters() if p.requires_grad and not nn.parameter.is_lazy(p))
    zeros, chance = [weights for weights in trained if not weights.any()], torch.Generator()
    with evaluating(model):
        try:
            for weights in zeros:
                weights.normal_(std=0.02, generator=chance)
            yield
        finally:
            for weights in zeros:
                weights.zero_()


def result_in(outputs: Any) -> torch.Tensor:
    """Its scores, or its loss if it has none."""
    try:
        return scores_in(outputs)
    except UsageError:
        if (loss := loss_in(outputs)) is None:
            raise
        return loss


def agree(first: torch.Tensor, second: torch.Tensor, digits: float) -> bool:
    """In this share of the digits that their dtype has, counted from the largest value."""
    first, second = (values.nan_to_num(0.0, 0.0, 0.0) for values in (first, second))
    step = torch.finfo(first.dtype).eps if first.is_floating_point() else 0.0
    return bool((first - second).abs().max() <= step**digits * first.abs().max())


def loss_is_a_mean(model: nn.Module, objective: Objective, examples: Examples) -> bool:
    """Only then do the ranks' shares of a batch add up to what one process would compute."""

    def sums() -> list[float]:
        batches = (examples.batch(*span) for span in ((3 * FEW, 0), (FEW, 0), (2 * FEW, FEW)))
        return [float(objective.loss_sum(objective.call(model, *b), b[1])) for b in batches]

    share = max(1e-4, 4 * torch.finfo(objective.present.floats).eps)  # that rounding may change
    with evaluating(model), blamed_on("--loss" if objective.function else "--model"):
        whole, *parts = first = sums()
        if not math.isfinite(whole) or math.isclose(whole, sum(parts), rel_tol=share, abs_tol=1e-6):
            return True
        # A model may draw random numbers even in evaluation, as a variational one does.
        trials = torch.tensor([first, *(sums() for _ in range(_TRIALS - 1))], dtype=torch.float64)
    gaps = trials[:, 0] - trials[:, 1:].sum(1)
    return bool(gaps.mean().abs() < 3 * gaps.std())
