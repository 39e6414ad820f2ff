"""Tries a model before training, to learn what its outputs depend on."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ddp.train.common.user_code import reporting_failure_of
from ddp.train.data.survey import Examples
from ddp.train.model.modes import evaluating
from ddp.train.model.objective import Objective, loss_in, scores_in
from ddp_watchdog.model.errors import UsageError

# A convolution can mistake a batch of N flat images for one image with N channels. So the size of
# a trial batch is a number of channels that images do not have.
PROBE_SAMPLES = 5
_TRIALS = 10


@contextlib.contextmanager
def probing(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode, and give its all-zero weights random values for the block.

    Weights that start at zero would hide what the outputs will depend on once the model is trained.
    """
    trained = (p for p in model.parameters() if p.requires_grad and not nn.parameter.is_lazy(p))
    zeros = [weights for weights in trained if not weights.any()]
    generator = torch.Generator()
    with evaluating(model):
        try:
            for weights in zeros:
                weights.normal_(std=0.02, generator=generator)
            yield
        finally:
            for weights in zeros:
                weights.zero_()


def result_in(outputs: Any) -> torch.Tensor:
    """Find the scores in a model's outputs, or the loss if there are no scores."""
    try:
        return scores_in(outputs)
    except UsageError:
        if (loss := loss_in(outputs)) is None:
            raise
        return loss


def agree(first: torch.Tensor, second: torch.Tensor, digits: float) -> bool:
    """Whether two tensors agree in a share of their dtype's digits, such as 1/2 for half of them.

    The tolerance is relative to the largest value. NaN and infinity count as zero.
    """
    first = first.nan_to_num(nan=0.0, posinf=0.0, neginf=0.0)
    second = second.nan_to_num(nan=0.0, posinf=0.0, neginf=0.0)
    epsilon = torch.finfo(first.dtype).eps if first.is_floating_point() else 0.0
    return bool((first - second).abs().max() <= epsilon**digits * first.abs().max())


def loss_is_a_mean(model: nn.Module, objective: Objective, examples: Examples) -> bool:
    """Whether the loss summed over a batch equals the sums over two unequal parts of it.

    Only then do the ranks' shares of a batch add up to what one process would compute.
    """

    def loss_sum(count: int, start: int) -> float:
        inputs, targets = examples.batch(count, start)
        return float(objective.loss_sum(objective.call(model, inputs, targets), targets))

    def whole_and_parts() -> tuple[float, float]:
        whole = loss_sum(3 * PROBE_SAMPLES, start=0)
        first_third = loss_sum(PROBE_SAMPLES, start=0)
        rest = loss_sum(2 * PROBE_SAMPLES, start=PROBE_SAMPLES)
        return whole, first_third + rest

    tolerance = max(1e-4, 4 * torch.finfo(objective.presentation.floats).eps)
    with evaluating(model), reporting_failure_of("--loss" if objective.function else "--model"):
        whole, parts = whole_and_parts()
        if not math.isfinite(whole) or math.isclose(whole, parts, rel_tol=tolerance, abs_tol=1e-6):
            return True
        # A model may draw random numbers even in evaluation, as a variational one does. So the
        # gap counts only if it stands out from the noise of several trials.
        trials = [(whole, parts), *(whole_and_parts() for _ in range(_TRIALS - 1))]
    gaps = torch.tensor([whole - parts for whole, parts in trials], dtype=torch.float64)
    return bool(gaps.mean().abs() < 3 * gaps.std())
