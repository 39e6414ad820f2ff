"""Keeps a language model from seeing the token that it must predict."""

from dataclasses import replace

import torch
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from ddp.train.common.task import IGNORED, Task
from ddp.train.data.collating import Pair
from ddp.train.data.inputs import tensors_of
from ddp.train.model.objective import Objective, scores_in
from ddp.train.model.probing import agree, probing
from ddp_watchdog.model.errors import UsageError

# The share of digits in which scores must agree. It can be high, because the two calls that are
# compared have the same shapes, and so round alike.
_DIGITS = 2 / 3


def adapt_objective(model: nn.Module, objective: Objective, batch: Pair, name: str) -> Objective:
    """Recognise language modelling by labels that repeat the input's tokens, shifted or not.

    The model must then be causal. If the labels are not shifted yet, the objective that is
    returned shifts them. Any other objective is returned as it is.
    """
    inputs, labels = batch
    task = objective.task
    if not (task.per_position and task.scored) or task.multilabel or labels.ndim != 2:
        return objective
    candidates = [
        tensor
        for tensor in tensors_of(inputs)
        if tensor.shape == labels.shape and not tensor.is_floating_point()
    ]
    if task.next_token:
        unshifted = candidates[:1]
    else:
        unshifted = [ids for ids in candidates if _labels_equal(labels, ids)]
    # A sample's last label is left out: no token follows it, or only padding.
    but_last = labels[:, :-1].long().where(labels[:, 1:] != IGNORED, IGNORED)
    matching = unshifted or [ids for ids in candidates if _labels_equal(but_last, ids[:, 1:])]
    if not matching:
        return objective
    if _looks_ahead(model, objective, batch, matching[0]):
        raise _not_causal(name, task)
    if not unshifted:
        return objective
    return replace(
        objective,
        task=replace(task, next_token=True),
        from_model=False,
        shifts_for_function=bool(objective.function) and _rewards_copying(model, objective, batch),
    )


def _not_causal(name: str, task: Task) -> UsageError:
    if task.next_token:
        fix = "Give a causal language model, such as hf:distilbert/distilgpt2."
    else:
        fix = (
            "Make it causal, with a mask or is_decoder=True; or hide the labelled tokens in the "
            "input. If it is meant to copy, as an autoencoder is, pass --task classification."
        )
    return UsageError(
        f"--model: {name} is not causal: each position sees the token that it must predict, "
        f"and would learn to copy it.\n{fix}"
    )


def _labels_equal(labels: torch.Tensor, ids: torch.Tensor) -> bool:
    """Whether the labels that count equal `ids`. Labels that are all the same prove nothing."""
    counts = labels != IGNORED
    counted = labels[counts].long()
    return len(counted.unique()) > 1 and torch.equal(ids[counts].long(), counted)


def _looks_ahead(model: nn.Module, objective: Objective, batch: Pair, ids: torch.Tensor) -> bool:
    """Whether a position's scores change with the tokens after it. `ids` is one of the inputs."""
    fields, labels = batch

    def scores_for(other: torch.Tensor) -> torch.Tensor:
        changed = tree_map_only(torch.Tensor, lambda t: other if t is ids else t, fields)
        with torch.random.fork_rng(devices=[]):  # each call draws the same random numbers
            scores = scores_in(objective.call(model, changed, labels))
        return objective.task.align(scores, labels).view(*labels.shape, -1).to(scores.dtype)

    others = torch.where(ids == ids.max(), ids.min(), ids.max())
    middle = max(int((labels != IGNORED).sum(1).max()) // 2, 1)
    with probing(model):
        before = scores_for(ids)
        # Two places, since a model may look ahead only within blocks that end at one of them.
        for cut in (middle, middle + 1):
            after = scores_for(torch.cat([ids[:, :cut], others[:, cut:]], dim=1))
            if not agree(before[:, :cut], after[:, :cut], _DIGITS):
                return True
    return False


def _rewards_copying(model: nn.Module, objective: Objective, batch: Pair) -> bool:
    """Whether the user's loss is lower for predicting each position's own token than the next.

    If so, that loss does not shift the labels itself.
    """
    inputs, raw_labels = batch
    labels = raw_labels.long().clamp(min=0)
    with probing(model):
        outputs = objective.call(model, inputs, raw_labels)
        scores = scores_in(outputs)
        class_axis = -1 if scores.shape[:-1] == labels.shape else 1

        def loss_for(guesses: torch.Tensor) -> float:
            one_hot = functional.one_hot(guesses, scores.shape[class_axis])
            scores.copy_(one_hot.movedim(-1, class_axis))
            return float(objective.loss_sum(outputs, raw_labels))

        return loss_for(labels) < loss_for(labels.roll(-1, dims=1))
