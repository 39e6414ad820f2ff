"""The ways in which saved inputs can be presented to a model."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ddp.comm.paths.devices import send_to
from ddp.train.data.lengths import TARGETS, Fields, call_by_length

Inputs = torch.Tensor | dict[str, Any]
TARGET_NAMES = ("labels", "label", "targets", "target", "y")
_MOST_CHANNELS = 4


@dataclass(frozen=True)
class Presentation:
    """Turns saved inputs into the layout, dtype and arguments that a model takes."""

    layout: str  # "saved", "channels first", "one channel" or "flat"
    dtype: str  # int64 for token ids
    # How a sample's fields are passed: "lone", "by name", "in order" or "as a dict".
    passing: str = "lone"
    fields: tuple[str, ...] = ()  # those that the model takes by name
    targets_as: str = ""  # the name under which the model gets the targets, if it wants them
    unpadded: tuple[str, ...] = ()  # the fields to cut to length, if it cannot ignore padding

    @property
    def floats(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.dtype)
        return dtype if dtype.is_floating_point else torch.float32

    def __call__(self, saved: Inputs) -> torch.Tensor:
        inputs = tensors_of(saved)[0]
        dtype = getattr(torch, self.dtype)
        pixels = inputs.dtype == torch.uint8 and dtype.is_floating_point
        inputs = (inputs / 255 if pixels else inputs).to(dtype)
        if self.layout == "channels first":
            return inputs.movedim(-1, 1).clone(memory_format=torch.contiguous_format)
        if self.layout == "one channel":
            return inputs.unsqueeze(1)
        if self.layout == "flat":
            return inputs.unsqueeze(-1).flatten(1)
        return inputs

    def call(self, model: nn.Module, inputs: Inputs, targets: torch.Tensor | None) -> Any:
        if not (self.unpadded and isinstance(inputs, dict)):
            return self._call(model, inputs, targets)

        def on_some(fields: Fields) -> Any:
            return self._call(model, {name: fields[name] for name in inputs}, fields.get(TARGETS))

        fields = inputs if targets is None else inputs | {TARGETS: targets}
        return call_by_length(on_some, fields, self.unpadded)

    def _call(self, model: nn.Module, inputs: Inputs, targets: torch.Tensor | None) -> Any:
        given = {}
        if self.targets_as and targets is not None:
            device = tensors_of(inputs)[0].device
            given[self.targets_as] = send_to(device, widened(targets, self.floats))
        if self.passing == "lone":
            return model(self(inputs), **given)
        fields = tree_map_only(torch.Tensor, self._cast, inputs)
        if self.passing == "by name":
            return model(**{name: fields[name] for name in self.fields}, **given)
        if self.passing == "in order":
            return model(*fields.values(), **given)
        return model(fields | given)

    def _cast(self, field: torch.Tensor) -> torch.Tensor:
        return field.to(self.floats) if field.is_floating_point() else field


def tensors_of(inputs: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]


def on_device(device: torch.device, inputs: Inputs) -> Inputs:
    moved: Inputs = tree_map_only(torch.Tensor, lambda tensor: send_to(device, tensor), inputs)
    return moved


def widened(targets: torch.Tensor, floats: torch.dtype) -> torch.Tensor:
    """Convert targets to the dtype that PyTorch's losses take."""
    return targets.to(floats if targets.is_floating_point() else torch.int64)


def channels_last(sample_shape: torch.Size) -> bool:
    return len(sample_shape) == 3 and sample_shape[-1] <= _MOST_CHANNELS < sample_shape[0]


def for_built_in_model(sample_shape: torch.Size) -> Presentation:
    """Present images as (channels, height, width), and a single number as a row of one."""
    if channels_last(sample_shape):
        return Presentation("channels first", "float32")
    return Presentation("one channel" if len(sample_shape) in (0, 2) else "saved", "float32")


def candidates(model: nn.Module, inputs: Inputs, target_key: str) -> Iterator[Presentation]:
    """Yield the ways to call the user's own model, beginning with the most literal.

    Each way is tried with the targets first, and then without them.
    """
    target_parameter = _target_parameter(model, target_key)
    for way in _ways(model, inputs):
        name = target_key if way.passing == "as a dict" else target_parameter
        if name and name not in way.fields:
            yield replace(way, targets_as=name)
        yield way


def _target_parameter(model: nn.Module, target_key: str) -> str:
    """Guess which parameter of `forward` takes the targets, if any does."""
    taken = inspect.signature(model.forward).parameters
    for name in (target_key, *TARGET_NAMES):
        if name in taken:
            return name
    required = [n for n, p in taken.items() if p.default is p.empty and p.kind is not p.VAR_KEYWORD]
    return required[-1] if len(required) > 1 else ""


def _ways(model: nn.Module, inputs: Inputs) -> list[Presentation]:
    floats = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
    dtype = str(floats).removeprefix("torch.")
    first = tensors_of(inputs)[0]
    layouts = ["saved", "one channel", "flat"]
    if channels_last(first.shape[1:]):
        layouts.insert(0, "channels first")
    lone = [Presentation(layout, dtype) for layout in layouts]
    if not first.is_floating_point():
        # A model may convert its input itself, so the order decides between pixels and ids.
        embeds = any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in model.modules())
        ids_first = embeds and first.ndim <= 2
        lone.insert(0 if ids_first else len(lone), Presentation("saved", "int64"))
    if isinstance(inputs, torch.Tensor):
        return lone
    if all(map(str.isdigit, inputs)):  # from a tuple
        return [Presentation("saved", dtype, "in order")]
    taken = inspect.signature(model.forward).parameters
    named = tuple(name for name in inputs if name in taken)
    if not named and any(p.kind is p.VAR_KEYWORD for p in taken.values()):
        named = tuple(inputs)
    ways = lone if len(inputs) == 1 else []
    if named:
        ways.append(Presentation("saved", dtype, "by name", named))
    return [*ways, Presentation("saved", dtype, "as a dict")]
