"""Makes one batch of inputs and targets from samples of any form."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from ddp.train.common.task import IGNORED, NO_TARGET
from ddp.train.data.inputs import TARGET_NAMES, Inputs, tensors_of
from ddp.train.data.lengths import MASK
from ddp_watchdog.model.errors import UsageError

IDS = "input_ids"
Pair = tuple[Inputs, torch.Tensor]


def as_tensor(values: Any) -> torch.Tensor:
    """Convert to a tensor of a dtype that every operation takes. uint8 is kept: it marks pixels."""
    if isinstance(values, torch.Tensor):
        return values
    array = np.asarray(values)
    if array.dtype.kind not in "buif":
        raise TypeError(f"a {type(values).__name__} is not a tensor, an array or a number")
    floating = np.float64 if array.itemsize > 4 else np.float32
    integer = np.uint8 if array.dtype == np.uint8 else np.int64
    return torch.from_numpy(
        np.array(array, floating if array.dtype.kind == "f" else integer, order="C")
    )


@dataclass(frozen=True)
class Collator:
    """Makes a batch of (inputs, targets). Samples without a target get one of width zero."""

    own: Callable[[list[Any]], Any] | None = None
    target: str = ""  # its key in a dict, if that is none of the usual ones
    ignored: tuple[str, ...] = ()
    padding_id: int = 0

    def __call__(self, samples: Any) -> Pair:
        if isinstance(samples, tuple):  # `Arrays` has made the batch already
            return samples
        batch = self._batch(samples)
        if isinstance(batch, Mapping):
            key = self._key_in(batch)
            inputs: Any = {n: field for n, field in batch.items() if n not in (key, *self.ignored)}
            targets = batch[key] if key else torch.zeros(len(samples), *NO_TARGET)
        elif isinstance(batch, tuple | list) and len(batch) > 1:
            *parts, targets = batch
            inputs = parts[0] if len(parts) == 1 else {str(n): part for n, part in enumerate(parts)}
        else:
            raise UsageError(
                f"--data: the collate function returned a {type(batch).__name__}.\n"
                "Make it return a dict, or a tuple with the targets last."
            )
        inputs = dict(inputs) if isinstance(inputs, Mapping) else as_tensor(inputs)
        if not tensors_of(inputs):
            raise UsageError(
                "--data: a sample has no numbers but its target.\n"
                "Give it a tensor of inputs, or give a collate function that makes one."
            )
        return inputs, as_tensor(targets)

    def target_key(self, sample: Any) -> str:
        batch = self._batch([sample])
        return self._key_in(batch) if isinstance(batch, Mapping) else ""

    def _key_in(self, batch: Mapping[str, Any]) -> str:
        if self.target and self.target not in batch:
            raise UsageError(
                f"--target: the samples have no numbers under {self.target!r}.\n"
                f"Choose one of {', '.join(map(str, batch))}."
            )
        return self.target or next((name for name in TARGET_NAMES if name in batch), "")

    def _batch(self, samples: list[Any]) -> Any:
        if self.own:
            return self.own(samples)
        if isinstance(first := samples[0], Mapping):
            return self._fields(samples)
        if not isinstance(first, tuple | list) or len(first) != 2:
            parts = f" of {len(first)}" if isinstance(first, tuple | list) else ""
            raise UsageError(
                f"--data: a sample is a {type(first).__name__}{parts}.\n"
                "Make each sample a pair, (input, target), or a dict."
            )
        inputs = [sample[0] for sample in samples]
        targets = [sample[1] for sample in samples]
        stacked = (
            self._fields(inputs) if isinstance(inputs[0], Mapping) else _stack(inputs, "input")
        )
        return stacked, _stack(targets, "target")

    def _fields(self, samples: Sequence[Mapping[str, Any]]) -> dict[str, torch.Tensor]:
        """Stack each field that is not text. Token ids, and fields as long as them, are padded."""
        names = [name for name, value in samples[0].items() if not isinstance(value, str)]
        columns = {n: [as_tensor(s[n]) for s in samples] for n in names if n not in self.ignored}
        if ids := columns.get(IDS):
            columns.setdefault(MASK, [torch.ones_like(row) for row in ids])
        fill = {IDS: self.padding_id, self._key_in(columns): IGNORED}
        return {
            name: pad_sequence(rows, batch_first=True, padding_value=fill.get(name, 0))
            if ids and all(a.shape[:1] == b.shape[:1] for a, b in zip(rows, ids, strict=True))
            else _stack(rows, repr(name))
            for name, rows in columns.items()
        }


def _stack(values: Sequence[Any], what: str) -> torch.Tensor:
    tensors = [as_tensor(value) for value in values]
    if odd := [tensor.shape for tensor in tensors if tensor.shape != tensors[0].shape]:
        raise UsageError(
            f"--data: one {what} has shape {list(odd[0])}, and another {list(tensors[0].shape)}.\n"
            f"Give every {what} the same shape, or give a collate function that pads them."
        )
    return torch.stack(tensors)
