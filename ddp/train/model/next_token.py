"""Keeps a language model from seeing the token that it must predict."""

from dataclasses import replace

import torch
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from ddp.train.common.task import IGNORED
from ddp.train.data.collating import Pair
from ddp.train.data.inputs import tensors_of
from ddp.train.model.objective import Objective, scores_in
from ddp.train.model.probing import agree, probing
from ddp_watchdog.model.errors import UsageError

# Both calls have the same shapes, so a causal model's sums hardly differ even in rounding.
_DIGITS = 2 / 3


def settle(model: nn.Module, objective: Objective, batch: Pair, name: str) -> Objective:
    """Labels that are the input's tokens, shifted or not, ask for a language model."""
    (fields, labels), task = batch, objective.task
    if not (task.per_position and task.scored) or task.multilabel or labels.ndim != 2:
        return objective
    alike = [t for t in tensors_of(fields) if t.shape == labels.shape and not t.is_floating_point()]
    same = alike[:1] if task.next_token else [ids for ids in alike if _repeat(labels, ids)]
    # A sample's last label has no token after it, or only padding.
    but_last = labels[:, :-1].long().where(labels[:, 1:] != IGNORED, IGNORED)
    if not (found := same or [ids for ids in alike if _repeat(but_last, ids[:, 1:])]):
        return objective
    if _looks_ahead(model, objective, batch, found[0]):
        fix = (
            "Make it causal, with a mask or is_decoder=True; or hide the labelled tokens in the "
            "input. If it is meant to copy, as an autoencoder is, pass --task classification."
        )
        if task.next_token:
            fix = "Give a causal language model, such as hf:distilbert/distilgpt2."
        raise UsageError(
            f"--model: {name} is not causal: each position sees the token that it must predict, "
            f"and would learn to copy it.\n{fix}"
        )
    if not same:
        return objective
    shifts = bool(objective.function) and _rewards_copying(model, objective, batch)
    task = replace(task, next_token=True)
    return replace(objective, task=task, from_model=False, shifts_for_function=shifts)


def _repeat(labels: torch.Tensor, ids: torch.Tensor) -> bool:
    counted = labels[labels != IGNORED].long()
    return len(counted.unique()) > 1 and torch.equal(ids[labels != IGNORED].long(), counted)


def _looks_ahead(model: nn.Module, objective: Objective, batch: Pair, ids: torch.Tensor) -> bool:
    """Whether a position's scores change with the tokens after it. `ids` is one of the inputs."""
    fields, labels = batch

    def scores_for(other: torch.Tensor) -> torch.Tensor:
        changed = tree_map_only(torch.Tensor, lambda t: other if t is ids else t, fields)
        with torch.random.fork_rng(devices=[]):  # a model that draws numbers draws the same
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
    """Whether the user's loss prefers each position's own token to the next."""
    labels = batch[1].long().clamp(min=0)
    with probing(model):
        scores = scores_in(outputs := objective.call(model, *batch))
        losses, axis = [], -1 if scores.shape[:-1] == labels.shape else 1
        for guesses in (labels, labels.roll(-1, 1)):
            scores.copy_(functional.one_hot(guesses, scores.shape[axis]).movedim(-1, axis))
            losses.append(float(objective.loss_sum(outputs, batch[1])))
    return losses[0] < losses[1]
