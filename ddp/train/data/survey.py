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
from ddp.train.data.collating import Collator, Pair, as_tensor
from ddp.train.data.datasets import Arrays, Source
from ddp.train.data.inputs import tensors_of
from ddp.train.options import Options
from ddp.train.reading import SPLITS
from ddp.train.task import ANY_LENGTH, IGNORED, NO_TARGET, Task
from ddp.train.user_code import blamed_on
from ddp_watchdog.model.errors import UsageError

_EXAMPLES = 512
_EXAMPLE_BYTES = 32 << 20
_CHUNK_VALUES = 1 << 20
_SPOT_CHECK_S, _IMAGE_CHECK_S = 5.0, 30.0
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
        places = range(start, start + (count or len(self.samples)))
        return self.collate([self.samples[place % len(self.samples)] for place in places])

    @property
    def targets_vary(self) -> bool:
        """In length, so that a batch of them is padded."""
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
    """Collective.

    Arrays are always read whole. Other datasets can be slow, so they get a spot check unless a
    built-in model needs all their labels, and a stream is read to its end only to count it.
    """
    known, count = source.description.task, not options.steps
    limit_s = _IMAGE_CHECK_S if known else math.inf if options.built_in else _SPOT_CHECK_S
    # The readers of tables and text have checked every sample already.
    unchecked = {} if known and source.description.reading.kind != "images" else source.splits
    with together(session.world, "check data"), blamed_on("--data: reading a sample"):
        examples = take_examples(source)
        first, varies = examples.batch(1), examples.targets_vary
        ids = tensors_of(first[0])[0]
        tokens = options.model == "transformer" and ids.ndim == 2 and ids.itemsize > 1
        tokens &= not ids.is_floating_point()
        mine = {split: _Tally() for split in source.splits}
        for split, dataset in unchecked.items():
            whole_stream = count and split == "train" and not hasattr(dataset, "__len__")
            for chunk in _chunks(session, dataset, source.collate, limit_s, whole_stream, tokens):
                if not varies:
                    _require_like(chunk, first, SPLITS[split], bool(source.collate.own))
                mine[split].add(tensors_of(chunk[0])[0] if tokens else None, chunk[1])
    shared = session.world.exchange([*map(asdict, mine.values())], "data survey")
    tallies = [_Tally(**fields) for of_rank in shared for fields in of_rank]

    size = len(source.train) if hasattr(source.train, "__len__") else None
    if size is None and (count or tallies[0].count < _STREAM_SAMPLES):
        size = tallies[0].count
    if len(set(sizes := session.world.exchange(size, "data size"))) > 1:
        raise AgreedError(
            f"--data: the ranks' training sets differ in length ({min(sizes)} to {max(sizes)}).\n"
            "Give every rank the whole set. The trainer divides it."
        )
    if known:
        return Survey(known, examples, size, None, whole_floats=False)
    if tokens and min(tally.lowest_token for tally in tallies) < 0:
        tokens = False
    vocabulary = int(max(tally.highest_token for tally in tallies)) + 1 if tokens else None
    task = _task(tallies, ANY_LENGTH if varies else tuple(first[1].shape[1:]), options.task)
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
    lowest, highest = min(t.lowest for t in tallies), max(t.highest for t in tallies)
    yes_or_no = asked in ("binary", "multilabel")
    if not (0 <= lowest <= highest and all(t.whole for t in tallies)) or (
        yes_or_no and highest > 1
    ):
        fix = "Make each 0 or 1" if yes_or_no else "Number the classes from 0, in whole numbers"
        raise AgreedError(
            f"--data: the labels run from {lowest:g} to {highest:g}.\n"
            f"{fix}; or pass --task regression."
        )
    return Task(classes=2 if yes_or_no else int(highest) + 1, shape=() if width == 1 else shape)


def take_examples(source: Source) -> Examples:
    dataset, taken, size = source.train, [], 0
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
    (examples := Examples(taken, source.collate)).batch()  # which fails if their shapes differ
    return examples


def _chunks(
    session: Session,
    dataset: Any,
    collate: Collator,
    limit_s: float,
    whole_stream: bool,
    with_inputs: bool,
) -> Iterator[Pair]:
    """This rank's part. For arrays, one input stands for all unless `with_inputs`."""
    if is_stream(dataset):
        for sample in itertools.islice(dataset, None if whole_stream else _STREAM_SAMPLES):
            yield collate([sample])
        return
    mine = range(len(dataset))[share_of(len(dataset), session.rank, session.size)]
    if isinstance(dataset, Arrays):
        rows = max(
            1, _CHUNK_VALUES // max(dataset.targets[0].size, with_inputs * dataset.inputs[0].size)
        )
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
    compared = {"target": (pair[1], first[1])}
    if isinstance(pair[0], torch.Tensor) and isinstance(first[0], torch.Tensor) and not own_collate:
        compared = {"input": (pair[0], first[0])} | compared
        if (pair[0].dtype == torch.uint8) != (first[0].dtype == torch.uint8):
            raise UsageError(
                f"--data: a {split} input is {pair[0].dtype}, and the first training input is "
                f"{first[0].dtype}. Only uint8 is divided by 255.\nSave all inputs with one dtype."
            )
    for what, (tensor, usual) in compared.items():
        shapes = list(tensor.shape[1:]), list(usual.shape[1:])
        if shapes[0] != shapes[1] and not (what == "target" and set(shapes[0] + shapes[1]) == {1}):
            raise UsageError(
                f"--data: a {split} {what} has shape {shapes[0]}, "
                f"and the first training {what} has {shapes[1]}.\n"
                f"Give every {what} the same shape."
            )
