"""--init-from: loads those of another run's weights that fit the model."""

import os
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import nn

from ddp.train.model.models import BuiltIn
from ddp.train.output.weights import read_weights, weights_file
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.report.phrases import first_difference

Tensors = Mapping[str, torch.Tensor]
_MOST_HEAD_LAYERS = 3
_SCALE_FACTOR = 3.0  # new data may differ by this factor, and still be read with the old scales


class NotLoaded(NamedTuple):
    """The parts of the model that did not come from the file."""

    head: list[str]  # the layers that were left out
    rescaled: list[str]  # "input" and "output", if the data's scales replaced the file's


def initialise_from(model: nn.Module, place: str) -> NotLoaded:
    """Load the weights in a file or run folder. A head of another shape keeps its new values."""
    path = weights_file(os.path.expanduser(place))
    try:
        given, _ = read_weights(path)
    except UsageError as error:
        raise UsageError(
            f"--init-from: {error}\nGive a safetensors file, such as a run's model.safetensors."
        ) from None
    own = _needed(model.state_dict(), given)
    head = _other_head(model, own, given)
    is_built_in = isinstance(model, BuiltIn)
    if head:
        left_out = tuple(f"{layer}." for layer in head)
        if is_built_in:
            left_out += ("output_",)  # the scales of the old head's targets
        own = {name: tensor for name, tensor in own.items() if not name.startswith(left_out)}
        given = {name: tensor for name, tensor in given.items() if name in own}
    if difference := first_difference(_shapes(given), _shapes(own)):
        raise UsageError(
            f"--init-from: {path} is of a different model: {difference}.\n"
            "Give the --model, and inputs of the shape, that it was trained with."
        )
    sides = ["input", "output"] if is_built_in else []
    rescaled = [side for side in sides if f"{side}_mean" in own and _is_far(side, given, own)]
    kept = {name: t for name, t in given.items() if name.partition("_")[0] not in rescaled}
    model.load_state_dict(kept, strict=False)
    return NotLoaded(head, rescaled)


def _shapes(tensors: Tensors) -> dict[str, str]:
    return {name: str(list(tensor.shape)) for name, tensor in tensors.items()}


def _needed(own: Tensors, given: Tensors) -> dict[str, torch.Tensor]:
    """Return the model's tensors that the file must have.

    Other libraries store tied weights under only one of their names, so the other names are left
    out.
    """
    stored = {
        own[name].untyped_storage().data_ptr()
        for name in given
        if name in own and not own[name].is_sparse
    }
    return {
        name: value
        for name, value in own.items()
        if name in given or value.is_sparse or value.untyped_storage().data_ptr() not in stored
    }


def _other_head(model: nn.Module, own: Tensors, given: Tensors) -> list[str]:
    """List the layers from the first one that does not fit, if these are only the last few."""
    layer_of = {
        name: name.rpartition(".")[0] for name, _ in model.named_parameters() if name in own
    }
    layers = list(dict.fromkeys(layer_of.values()))
    unfit = (n for n in layer_of if n not in given or given[n].shape != own[n].shape)
    first = min((layers.index(layer_of[name]) for name in unfit), default=0)
    if first == 0:  # either all layers fit, or even the first does not
        return []
    head = layers[first:]
    return head if len(head) <= _MOST_HEAD_LAYERS else []


def _is_far(side: str, old: Tensors, new: Tensors) -> bool:
    """Whether the old scales would turn the new data into values of another size."""
    mean = f"{side}_mean"
    scale = f"{side}_scale"
    spread = new[scale] / old[scale]
    size = torch.hypot((new[mean] - old[mean]) / old[scale], spread)
    return bool(size.max() > _SCALE_FACTOR or spread.median() < 1 / _SCALE_FACTOR)
