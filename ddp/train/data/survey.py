"""Reads the data before training, to learn what it asks for and to find what is wrong with it."""

import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import torch

from ddp.comm.core.agreement import AgreedError, together
from ddp.data.batches import is_stream, share_of
from ddp.session import Session
from ddp.train.common.options import Options
from ddp.train.common.reading import SPLITS
from ddp.train.common.task import ANY_LENGTH, IGNORED, NO_TARGET, Task
from ddp.train.common.user_code import reporting_failure_of
from ddp.train.data.collating import Collator, Pair, as_tensor
from ddp.train.data.datasets import Arrays, Source
from ddp.train.data.inputs import tensors_of
from ddp_watchdog.model.errors import UsageError

_EXAMPLES = 512
_EXAMPLE_BYTES = 32 << 20
_CHUNK_VALUES = 1 << 20
_SPOT_CHECK_S = 5.0
_IMAGE_CHECK_S = 30.0
_STREAM_SAMPLES = 10_000


@dataclass
class _Tally:
    """What one rank has seen."""

    count: int = 0
    lowest: float = math.inf
    highest: float = -math.inf
    one_hot: bool = True
    whole: bool = True
    floating: bool = False
    lowest_token: float = math.inf
    highest_token: float = -math.inf

    def add(self, tokens: torch.Tensor | None, targets: torch.Tensor) -> None:
        self.count += len(targets)
        self.floating |= targets.is_floating_point()
        rows = targets.unsqueeze(-1).flatten(1).double()
        self.whole &= bool((rows == rows.round()).all())
        self.one_hot &= bool(((rows == 0) | (rows == 1)).all() and (rows.sum(1) == 1).all())
        labels = rows[rows != IGNORED] if rows.shape[1] > 1 else rows
        if labels.numel():
            self.lowest = min(self.lowest, labels.min().item())
            self.highest = max(self.highest, labels.max().item())
        if tokens is not None:
            self.lowest_token = min(self.lowest_token, tokens.min().item())
            self.highest_token = max(self.highest_token, tokens.max().item())


@dataclass(frozen=True)
class Examples:
    """Some training samples, which are the same at any rank count."""

    samples: list[Any]
    collate: Collator

    def batch(self, count: int | None = None, start: int = 0) -> Pair:
        """Collate `count` samples from `start` on, repeating them if there are too few."""
        places = range(start, start + (count or len(self.samples)))
        return self.collate([self.samples[place % len(self.samples)] for place in places])

    @property
    def targets_vary(self) -> bool:
        """Whether the targets differ in length, so that a batch of them is padded."""
        inputs, targets = self.batch(1)
        ids = inputs.get("input_ids") if isinstance(inputs, dict) else None
        shapes = {self.batch(1, place)[1].shape for place in range(len(self.samples))}
        return len(shapes) > 1 or getattr(ids, "shape", None) == targets.shape


@dataclass(frozen=True)
class Survey:
    """What reading the data showed."""

    task: Task
    examples: Examples
    train_size: int | None  # None for a stream that was not read to its end
    tokens: int | None  # the size of the vocabulary, if the inputs were asked about as tokens
    whole_floats: bool


def survey(session: Session, source: Source, options: Options) -> Survey:
    """Collective. Check the samples, and find the task and the size of the training set.

    Arrays are always read whole. Other datasets can be slow, so they get a spot check unless a
    built-in model needs all their labels, and a stream is read to its end only to count it.
    """
    known = source.description.task
    must_count = not options.steps
    if known:
        limit_s = _IMAGE_CHECK_S
    elif options.built_in:
        limit_s = math.inf
    else:
        limit_s = _SPOT_CHECK_S
    # The readers of tables and text have checked every sample already.
    unchecked = {} if known and source.description.reading.kind != "images" else source.splits
    with together(session.world, "check data"), reporting_failure_of("--data: reading a sample"):
        examples = take_examples(source)
        first = examples.batch(1)
        varies = examples.targets_vary
        first_inputs, first_targets = first
        ids = tensors_of(first_inputs)[0]
        tokens = options.model == "transformer" and ids.ndim == 2 and ids.itemsize > 1
        tokens &= not ids.is_floating_point()
        mine = {split: _Tally() for split in source.splits}
        for split, dataset in unchecked.items():
            whole_stream = must_count and split == "train" and not hasattr(dataset, "__len__")
            chunks = _chunks(
                session,
                dataset,
                source.collate,
                limit_s=limit_s,
                whole_stream=whole_stream,
                with_inputs=tokens,
            )
            for inputs, targets in chunks:
                if not varies:
                    _require_like((inputs, targets), first, SPLITS[split], bool(source.collate.own))
                mine[split].add(tensors_of(inputs)[0] if tokens else None, targets)
    shared = session.world.exchange([*map(asdict, mine.values())], "data survey")
    tallies = [_Tally(**fields) for of_rank in shared for fields in of_rank]

    size = len(source.train) if hasattr(source.train, "__len__") else None
    if size is None and (must_count or tallies[0].count < _STREAM_SAMPLES):
        size = tallies[0].count
    sizes = session.world.exchange(size, "data size")
    if len(set(sizes)) > 1:
        raise AgreedError(
            f"--data: the ranks' training sets differ in length ({min(sizes)} to {max(sizes)}).\n"
            "Give every rank the whole set. The trainer divides it."
        )
    if known:
        return Survey(known, examples, size, None, whole_floats=False)
    if tokens and min(tally.lowest_token for tally in tallies) < 0:
        tokens = False
    vocabulary = int(max(tally.highest_token for tally in tallies)) + 1 if tokens else None
    task = _task(tallies, ANY_LENGTH if varies else tuple(first_targets.shape[1:]), options.task)
    whole = task.scored and not (task.classes or options.task) and all(t.whole for t in tallies)
    return Survey(task, examples, size, vocabulary, whole)


def _task(tallies: list[_Tally], shape: tuple[int, ...], asked: str | None) -> Task:
    width = math.prod(shape)
    may_be_one_hot = asked in (None, "classification") and width > 1 and shape[-1] == width
    if may_be_one_hot and all(tally.one_hot for tally in tallies):
        return Task(classes=width, shape=(), one_hot=True)
    floats = any(tally.floating for tally in tallies)
    if asked == "regression" or (floats and not asked) or shape == NO_TARGET:
        return Task(classes=0, shape=shape, scored=width > 0)
    lowest = min(t.lowest for t in tallies)
    highest = max(t.highest for t in tallies)
    yes_or_no = asked in ("binary", "multilabel")
    are_class_numbers = 0 <= lowest <= highest and all(tally.whole for tally in tallies)
    if not are_class_numbers or (yes_or_no and highest > 1):
        fix = "Make each 0 or 1" if yes_or_no else "Number the classes from 0, in whole numbers"
        raise AgreedError(
            f"--data: the labels run from {lowest:g} to {highest:g}.\n"
            f"{fix}; or pass --task regression."
        )
    return Task(classes=2 if yes_or_no else int(highest) + 1, shape=() if width == 1 else shape)


def take_examples(source: Source) -> Examples:
    dataset = source.train
    taken = []
    size = 0
    if is_stream(dataset):
        samples = itertools.islice(dataset, _EXAMPLES)
    else:
        # Scattered, so that sorted data is represented however few are taken.
        order = torch.randperm(min(len(dataset), _EXAMPLES), generator=torch.Generator())
        samples = (dataset[int(i) * len(dataset) // len(order)] for i in order)  # type: ignore[assignment]
    for sample in samples:
        taken.append(sample)
        size += 4 * sum(tensor.numel() for tensor in tensors_of(source.collate([sample])[0]))
        if len(taken) > 2 and size > _EXAMPLE_BYTES:
            break
    if not taken:
        raise UsageError("--data: the training set is empty.\nGive it samples.")
    examples = Examples(taken, source.collate)
    examples.batch()  # which fails if their shapes differ
    return examples


def _chunks(
    session: Session,
    dataset: Any,
    collate: Collator,
    *,
    limit_s: float,
    whole_stream: bool,
    with_inputs: bool,
) -> Iterator[Pair]:
    """Yield this rank's part of the dataset. Of arrays, only one input unless `with_inputs`."""
    if is_stream(dataset):
        for sample in itertools.islice(dataset, None if whole_stream else _STREAM_SAMPLES):
            yield collate([sample])
        return
    mine = range(len(dataset))[share_of(len(dataset), session.rank, session.size)]
    if isinstance(dataset, Arrays):
        values_a_row = dataset.targets[0].size
        if with_inputs:
            values_a_row = max(values_a_row, dataset.inputs[0].size)
        rows = max(1, _CHUNK_VALUES // values_a_row)
        for start in mine[::rows]:
            span = slice(start, min(start + rows, mine.stop))
            inputs = dataset.inputs[span if with_inputs else slice(1)]
            yield as_tensor(inputs), as_tensor(dataset.targets[span])
        return
    deadline = time.monotonic() + limit_s
    for index in mine:
        yield collate([dataset[index]])
        if time.monotonic() > deadline:
            return


def _require_like(pair: Pair, first: Pair, split: str, own_collate: bool) -> None:
    """Refuse a batch whose samples differ in shape or scale from the first training sample."""
    inputs, targets = pair
    first_inputs, first_targets = first
    if (
        isinstance(inputs, torch.Tensor)
        and isinstance(first_inputs, torch.Tensor)
        and not own_collate
    ):
        if (inputs.dtype == torch.uint8) != (first_inputs.dtype == torch.uint8):
            raise UsageError(
                f"--data: a {split} input is {inputs.dtype}, and the first training input is "
                f"{first_inputs.dtype}. Only uint8 is divided by 255.\n"
                "Save all inputs with one dtype."
            )
        _require_same_shape(inputs, first_inputs, split, "input")
    # A single target may have any number of axes of length 1.
    if {*targets.shape[1:], *first_targets.shape[1:]} != {1}:
        _require_same_shape(targets, first_targets, split, "target")


def _require_same_shape(batch: torch.Tensor, first: torch.Tensor, split: str, what: str) -> None:
    if batch.shape[1:] != first.shape[1:]:
        raise UsageError(
            f"--data: a {split} {what} has shape {list(batch.shape[1:])}, "
            f"and the first training {what} has {list(first.shape[1:])}.\n"
            f"Give every {what} the same shape."
        )
