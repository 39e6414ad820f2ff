"""Finds how to batch token ids so that a sample's result does not depend on its neighbours."""

from dataclasses import replace

import torch
from torch import nn

from ddp.train.common.task import IGNORED
from ddp.train.common.user_code import describe_error
from ddp.train.data.collating import IDS
from ddp.train.data.lengths import MASK, TARGETS, Fields, unpadded
from ddp.train.data.survey import Examples
from ddp.train.model.objective import Objective
from ddp.train.model.probing import agree, probing, result_in
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.log import ignoring

_TRIED_SAMPLES = 3
_MOST_PADDING = 32
# The share of digits in which results must agree. It is low, because padding changes the length
# of the sums in every layer, and so their rounding.
_DIGITS = 1 / 2


def is_needed(examples: Examples) -> bool:
    """Whether the trainer must pad the samples, because their token ids have several lengths."""
    return len({_length(sample) for sample in _by_length(examples)}) > 1


def choose(model: nn.Module, objective: Objective, examples: Examples) -> tuple[int, Objective]:
    """Find a pad id that does not change the model's results, by trying it on a few samples.

    Returns the id and the objective. If every id changes the results, that objective calls the
    model once for each length in a batch, without padding.
    """
    samples = _by_length(examples)
    if not samples:
        return examples.collate.padding_id, objective
    pad_ids = list(dict.fromkeys([*_declared_ids(model), examples.collate.padding_id]))
    default_id = pad_ids[0]
    longest = _length(samples[-1])
    lengths_vary = _length(samples[0]) < longest
    masked = any(not sample[MASK].all() for sample in samples if MASK in sample)
    already_padded = masked and not lengths_vary
    if already_padded or longest < 2:
        return default_id, objective
    per_token = _per_token_fields(samples)
    short = _short_batches(samples, per_token)
    with probing(model):
        try:
            expected = [_result(model, objective, fields) for fields in short]
        except Exception as error:
            if not lengths_vary:  # the model takes only the one length that the samples have
                return default_id, objective
            raise _refusal(f"on a short one it fails with {describe_error(error)}") from None
        for pad_id in pad_ids:
            with ignoring(Exception):  # such as an id that the model's embedding lacks
                padded = (_padded(fields, per_token, pad_id, longest) for fields in short)
                results = (_result(model, objective, fields) for fields in padded)
                if all(map(_starts_with, results, expected)):
                    return pad_id, objective
        presentation = replace(objective.presentation, unpadded=per_token)
        by_length = replace(objective, presentation=presentation)
        if not masked and _can_call_by_length(model, by_length, examples):
            return default_id, by_length
        if not lengths_vary:
            return default_id, objective
        # A model that draws random numbers fails the trial even if it ignores the padding.
        is_random = not _starts_with(_result(model, objective, short[0]), expected[0])
        if is_random:
            return default_id, objective
    raise _refusal(f"its result for a sample changes when that is padded with {default_id}")


def _per_token_fields(samples: list[Fields]) -> tuple[str, ...]:
    """Name the fields that have an entry for each token, which are the ones to pad."""
    return tuple(
        name
        for name in samples[0]
        if all(sample[name].shape[1:2] == (_length(sample),) for sample in samples)
    )


def _short_batches(samples: list[Fields], per_token: tuple[str, ...]) -> list[Fields]:
    """Make a few batches that are shorter than the longest sample. Each has one sample twice."""
    longest = _length(samples[-1])
    twice = torch.zeros(2, dtype=torch.int64)  # row 0, and row 0 again
    if _length(samples[0]) == longest:
        # The rest of the dataset may have other lengths, so these are cut in half for the trial.
        return [unpadded(s, per_token, twice, longest // 2) for s in samples[:_TRIED_SAMPLES]]
    shorter = [sample for sample in samples if 0 < _length(sample) < longest]
    return [unpadded(s, per_token, twice, _length(s)) for s in shorter[:_TRIED_SAMPLES]]


def _declared_ids(model: nn.Module) -> list[int]:
    """List the pad ids that the model and its parts declare, the most explicit first."""
    found = [
        getattr(holder, "pad_token_id", None)
        for part in model.modules()
        for holder in (getattr(part, "config", None), part, getattr(part, "tokenizer", None))
    ]
    found += [getattr(part, "padding_idx", None) for part in model.modules()]
    return [number for number in found if isinstance(number, int) and number >= 0]


def _by_length(examples: Examples) -> list[Fields]:
    """Return each example as a batch of one, the shortest first.

    The list is empty if the examples have no token ids, or if the user's own function collates
    them.
    """
    if examples.collate.own:
        return []
    samples = []
    for place in range(len(examples.samples)):
        inputs, targets = examples.batch(1, place)
        if not isinstance(inputs, dict) or IDS not in inputs or inputs[IDS].ndim < 2:
            return []
        samples.append(inputs | {TARGETS: targets})
    return sorted(samples, key=_length)


def _length(fields: Fields) -> int:
    return fields[IDS].shape[1]


def _result(model: nn.Module, objective: Objective, fields: Fields) -> torch.Tensor:
    inputs = {name: field for name, field in fields.items() if name != TARGETS}
    return result_in(objective.call(model, inputs, fields[TARGETS]))


def _padded(fields: Fields, per_token: tuple[str, ...], pad_id: int, longest: int) -> Fields:
    extra = min(longest - _length(fields), _MOST_PADDING)
    fill = {IDS: pad_id, TARGETS: IGNORED}
    padded = dict(fields)
    for name in per_token:
        field = fields[name]
        padding = field.new_full((len(field), extra, *field.shape[2:]), fill.get(name, 0))
        padded[name] = torch.cat([field, padding], dim=1)
    return padded


def _starts_with(result: torch.Tensor, expected: torch.Tensor) -> bool:
    """Whether `result` equals `expected` once the padded positions are cut off."""
    return agree(expected, result[tuple(map(slice, expected.shape))], _DIGITS)


def _can_call_by_length(model: nn.Module, by_length: Objective, examples: Examples) -> bool:
    """Whether the model can be called once for each length in a batch."""
    if any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in model.modules()):
        return False  # it would take its statistics from a sample or two
    try:
        inputs, targets = examples.batch(min(len(examples.samples), 16))
        by_length.loss_sum(by_length.call(model, inputs, targets), targets)
    except Exception:  # such as outputs that cannot be joined, or no mask to tell the lengths
        return False
    return True


def _refusal(reason: str) -> UsageError:
    return UsageError(
        f"--model does not fit samples of unequal lengths: {reason}.\nPad every sample to the "
        f"same length, or give a model that heeds `{MASK}` or a `pad_token_id` of its own."
    )
