"""--init-from: takes what fits from another run's weights."""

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
_SCALE_FACTOR = 3.0  # by which new data may differ, and still be read with the old scales


class Taken(NamedTuple):
    """What did not come from the file."""

    head: list[str]  # the layers that were left out
    rescaled: list[str]  # "input" and "output", if the data's scales replaced the file's


def initialise_from(model: nn.Module, place: str) -> Taken:
    path = weights_file(os.path.expanduser(place))
    try:
        given, _ = read_weights(path)
    except UsageError as error:
        raise UsageError(
            f"--init-from: {error}\nGive a safetensors file, such as a run's model.safetensors."
        ) from None
    own = _needed(model.state_dict(), given)
    head, sides = _other_head(model, own, given), ["input", "output"] * isinstance(model, BuiltIn)
    if head:
        left_out = (*(f"{layer}." for layer in head), *["output_"] * bool(sides))
        own = {name: tensor for name, tensor in own.items() if not name.startswith(left_out)}
        given = {name: tensor for name, tensor in given.items() if name in own}
    shapes = ({name: str(list(t.shape)) for name, t in side.items()} for side in (given, own))
    if difference := first_difference(*shapes):
        raise UsageError(
            f"--init-from: {path} is of a different model: {difference}.\n"
            "Give the --model, and inputs of the shape, that it was trained with."
        )
    rescaled = [side for side in sides if f"{side}_mean" in own and _is_far(side, given, own)]
    kept = {name: t for name, t in given.items() if name.partition("_")[0] not in rescaled}
    model.load_state_dict(kept, strict=False)
    return Taken(head, rescaled)


def _needed(own: Tensors, given: Tensors) -> dict[str, torch.Tensor]:
    """Other libraries store tied weights under only one of their names."""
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
    """The layers from the first that does not fit, if they are only the last few."""
    layer_of = {
        name: name.rpartition(".")[0] for name, _ in model.named_parameters() if name in own
    }
    layers = list(dict.fromkeys(layer_of.values()))
    unfit = (n for n in layer_of if n not in given or given[n].shape != own[n].shape)
    first = min((layers.index(layer_of[name]) for name in unfit), default=0)
    return layers[first:] if first and len(layers) - first <= _MOST_HEAD_LAYERS else []


def _is_far(side: str, old: Tensors, new: Tensors) -> bool:
    """Whether the old scales would turn the new data into values of another size."""
    mean, scale = f"{side}_mean", f"{side}_scale"
    spread = new[scale] / old[scale]
    size = torch.hypot((new[mean] - old[mean]) / old[scale], spread)
    return bool(size.max() > _SCALE_FACTOR or spread.median() < 1 / _SCALE_FACTOR)
