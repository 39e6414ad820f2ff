"""The ways in which saved inputs can be presented to a model."""

from dataclasses import dataclass

import torch

_MOST_CHANNELS = 4


@dataclass(frozen=True)
class Presentation:
    """Turns saved inputs into the layout and dtype that a model takes."""

    layout: str  # "saved", "channels first", "one channel" or "flat"
    dtype: torch.dtype  # int64 for token ids

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        pixels = inputs.dtype == torch.uint8 and self.dtype.is_floating_point
        inputs = (inputs / 255 if pixels else inputs).to(self.dtype)
        if self.layout == "channels first":
            return inputs.movedim(-1, 1).clone(memory_format=torch.contiguous_format)
        if self.layout == "one channel":
            return inputs.unsqueeze(1)
        if self.layout == "flat":
            return inputs.unsqueeze(-1).flatten(1)
        return inputs


def channels_last(sample_shape: torch.Size) -> bool:
    return len(sample_shape) == 3 and sample_shape[-1] <= _MOST_CHANNELS < sample_shape[0]


def for_built_in_model(sample_shape: torch.Size) -> Presentation:
    """Images become (channels, height, width), and a lone number a row of one feature."""
    if channels_last(sample_shape):
        return Presentation("channels first", torch.float32)
    return Presentation("one channel" if len(sample_shape) in (0, 2) else "saved", torch.float32)


def candidates(inputs: torch.Tensor, dtype: torch.dtype, embeds: bool) -> list[Presentation]:
    """What to try on the user's own model, the most literal first."""
    layouts = ["channels first"] * channels_last(inputs.shape[1:]) + [
        "saved",
        "one channel",
        "flat",
    ]
    found = [Presentation(layout, dtype) for layout in layouts]
    if not inputs.is_floating_point():
        # A model may convert its input itself, so the order decides between pixels and ids.
        ids_first = embeds and inputs.ndim <= 2
        found.insert(0 if ids_first else len(found), Presentation("saved", torch.int64))
    return found
