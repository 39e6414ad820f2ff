"""Calls a model once for each length in a padded batch, so that it never sees the padding."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.utils._pytree import tree_map

from ddp.train.common.task import IGNORED

MASK = "attention_mask"
TARGETS = ""  # as the name of a field
Fields = dict[str, torch.Tensor]


def unpadded(fields: Fields, padded: Collection[str], rows: torch.Tensor, length: int) -> Fields:
    """Take those `rows` of every field, and cut the `padded` fields to `length`."""
    cut = {name: field[:, :length] if name in padded else field for name, field in fields.items()}
    return {name: field[rows.to(field.device)] for name, field in cut.items()}


def call_by_length(call: Callable[[Fields], Any], fields: Fields, padded: Collection[str]) -> Any:
    """Make a call for each length in the batch, and join the outputs as if from one call."""
    lengths = fields[MASK].bool().cumsum(1).argmax(1).cpu() + 1  # up to the last token
    distinct = lengths.unique().tolist()
    if len(distinct) < 2:
        return call(fields)
    groups = [(lengths == length).nonzero().flatten() for length in distinct]
    # A lone sample goes in twice, since a model that ends in squeeze() would drop its axis.
    given = [rows.repeat(2) if len(rows) == 1 else rows for rows in groups]
    outputs = [call(unpadded(fields, padded, *each)) for each in zip(given, distinct, strict=True)]
    counts = torch.ones(len(lengths))
    if TARGETS in padded and TARGETS in fields:
        counts = (fields[TARGETS] != IGNORED).flatten(1).sum(1).cpu()
    shares = [float(counts[rows].sum() / counts.sum().clamp(min=1)) for rows in groups]

    def joined(*parts: Any) -> Any:
        if not isinstance(parts[0], torch.Tensor):
            return None
        if not parts[0].ndim:  # a mean loss
            terms = zip(parts, shares, strict=True)
            return sum(part * share if share else part.nan_to_num() * 0 for part, share in terms)
        if [*map(len, parts)] != [*map(len, given)]:
            return None
        own = [_grown(p[: len(r)], parts[-1].shape) for p, r in zip(parts, groups, strict=True)]
        return torch.cat(own)[torch.cat(groups).argsort().to(parts[0].device)]

    return tree_map(joined, *outputs)


def _grown(part: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Pad a tensor with zeros to `shape`, on every axis but the first."""
    lacking = [whole - side for whole, side in zip(shape[1:], part.shape[1:], strict=True)]
    return functional.pad(part, [amount for after in reversed(lacking) for amount in (0, after)])
