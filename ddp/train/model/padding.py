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

_TRIED_SAMPLES, _MOST_PADDING = 3, 32
_DIGITS = 1 / 2  # sums of another length are rounded otherwise, in every layer


def is_ours(examples: Examples) -> bool:
    """Whether the trainer pads them: they have token ids of several lengths."""
    return len({*map(_length, _by_length(examples))}) > 1


def choose(model: nn.Module, objective: Objective, examples: Examples) -> tuple[int, Objective]:
    """The pad id that the model ignores. If there is none, it gets each length in a call apart."""
    usual = examples.collate.padding_id
    if not (samples := _by_length(examples)):
        return usual, objective
    numbers = [*dict.fromkeys([*_declared_ids(model), usual])]
    longest, vary = _length(samples[-1]), _length(samples[0]) < _length(samples[-1])
    masked = any(not sample[MASK].all() for sample in samples if MASK in sample)
    if (masked and not vary) or longest < 2:  # the user has padded them already
        return numbers[0], objective
    names = tuple(n for n in samples[0] if all(s[n].shape[1:2] == (_length(s),) for s in samples))
    # Where these all have one length, others may not, so they are cut short for the trial.
    twice = torch.zeros(2, dtype=torch.int64)
    short = [s for s in samples if 0 < _length(s) < longest or not vary][:_TRIED_SAMPLES]
    short = [unpadded(s, names, twice, _length(s) if vary else longest // 2) for s in short]
    with probing(model):
        try:
            alone = [_result(model, objective, fields) for fields in short]
        except Exception as error:
            if not vary:  # it takes only that length
                return numbers[0], objective
            raise _refusal(f"on a short one it fails with {describe_error(error)}") from None
        for number in numbers:
            with ignoring(Exception):  # such as an id that its embedding lacks
                padded = (_padded(fields, names, number, longest) for fields in short)
                if all(map(_starts_with, (_result(model, objective, f) for f in padded), alone)):
                    return number, objective
        apart = replace(objective, present=replace(objective.present, unpadded=names))
        if not masked and _can_go_apart(model, apart, examples):
            return numbers[0], apart
        # A model that draws random numbers may well heed the padding, and cannot show it.
        if not vary or not _starts_with(_result(model, objective, short[0]), alone[0]):
            return numbers[0], objective
    raise _refusal(f"its result for a sample changes when that is padded with {numbers[0]}")


def _declared_ids(model: nn.Module) -> list[int]:
    """What the model and its parts call their pad id, the most explicit first."""
    found = [
        getattr(holder, "pad_token_id", None)
        for part in model.modules()
        for holder in (getattr(part, "config", None), part, getattr(part, "tokenizer", None))
    ]
    found += [getattr(part, "padding_idx", None) for part in model.modules()]
    return [number for number in found if isinstance(number, int) and number >= 0]


def _by_length(examples: Examples) -> list[Fields]:
    """Each as a batch of one. There are none unless they have token ids, which we collate."""
    samples = []
    for place in range(0 if examples.collate.own else len(examples.samples)):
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


def _padded(fields: Fields, padded: tuple[str, ...], number: int, longest: int) -> Fields:
    more, fill = min(longest - _length(fields), _MOST_PADDING), {IDS: number, TARGETS: IGNORED}
    return fields | {
        name: torch.cat([f, f.new_full((len(f), more, *f.shape[2:]), fill.get(name, 0))], dim=1)
        for name, f in fields.items()
        if name in padded
    }


def _starts_with(result: torch.Tensor, expected: torch.Tensor) -> bool:
    return agree(expected, result[tuple(map(slice, expected.shape))], _DIGITS)


def _can_go_apart(model: nn.Module, apart: Objective, examples: Examples) -> bool:
    """Batch norm would then take its statistics from a sample or two."""
    if any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in model.modules()):
        return False
    try:
        inputs, targets = examples.batch(min(len(examples.samples), 16))
        apart.loss_sum(apart.call(model, inputs, targets), targets)
    except Exception:  # such as outputs that cannot be joined, or no mask to tell the lengths
        return False
    return True


def _refusal(reason: str) -> UsageError:
    return UsageError(
        f"--model does not fit samples of unequal lengths: {reason}.\nPad every sample to the "
        f"same length, or give a model that heeds `{MASK}` or a `pad_token_id` of its own."
    )
