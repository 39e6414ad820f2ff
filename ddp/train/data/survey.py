"""Reads the data before training, to learn what it asks for and to find what is wrong with it."""

import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import torch

from ddp.comm.agreement import AgreedError, together
from ddp.data.batches import share_of
from ddp.data.loader import is_stream
from ddp.session import Session
from ddp.train.data.sources import Arrays, Pair, Source, as_tensor
from ddp.train.task import IGNORED, Task
from ddp.train.user_code import blamed_on
from ddp_watchdog.model.errors import UsageError

_EXAMPLES = 512
_EXAMPLE_BYTES = 32 << 20
_CHUNK_VALUES = 1 << 20
_SPOT_CHECK_S = 5.0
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
        rows = targets.reshape(len(targets), -1).double()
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
class Survey:
    """What reading the data showed."""

    task: Task
    examples: Pair  # the same training samples at any rank count
    train_size: int | None  # None for a stream that was not read to its end
    tokens: int | None  # the size of the vocabulary, if the inputs were asked about as tokens
    whole_floats: bool


def survey(session: Session, source: Source, thorough: bool, count: bool, tokens: bool) -> Survey:
    """Collective.

    Arrays are always read whole. Other datasets can be slow, so they get a spot check unless
    `thorough`, and a stream is read to its end only to `count` it.
    """
    with together(session.world, "check data"), blamed_on("--data: reading a sample"):
        examples = _examples(source.train)
        inputs = examples[0]
        tokens &= inputs.ndim == 2 and not inputs.is_floating_point() and inputs.itemsize > 1
        train, test = _Tally(), _Tally()
        for tally, dataset, name in (
            (train, source.train, "training"),
            (test, source.test, "test"),
        ):
            if dataset is not None:
                whole_stream = count and tally is train and not hasattr(dataset, "__len__")
                for chunk in _chunks(session, dataset, thorough, whole_stream, tokens):
                    _require_like(chunk, examples, name)
                    tally.add(chunk[0] if tokens else None, chunk[1])
    shared = session.world.exchange([asdict(train), asdict(test)], "data survey")
    tallies = [_Tally(**fields) for pair in shared for fields in pair]

    size = len(source.train) if hasattr(source.train, "__len__") else None
    if size is None and (count or tallies[0].count < _STREAM_SAMPLES):
        size = tallies[0].count
    if len(set(sizes := session.world.exchange(size, "data size"))) > 1:
        raise AgreedError(
            f"--data: the ranks' training sets differ in length ({min(sizes)} to {max(sizes)}).\n"
            "Give every rank the whole set. The trainer divides it."
        )
    if tokens and min(tally.lowest_token for tally in tallies) < 0:
        tokens = False
    vocabulary = int(max(tally.highest_token for tally in tallies)) + 1 if tokens else None
    task = _task(tallies, tuple(examples[1].shape[1:]))
    return Survey(
        task, examples, size, vocabulary, not task.classes and all(t.whole for t in tallies)
    )


def _task(tallies: list[_Tally], shape: tuple[int, ...]) -> Task:
    width = math.prod(shape)
    if width > 1 and shape[-1] == width and all(tally.one_hot for tally in tallies):
        return Task(classes=width, shape=(), one_hot=True)
    if any(tally.floating for tally in tallies):
        return Task(classes=0, shape=shape)
    lowest, highest = min(t.lowest for t in tallies), max(t.highest for t in tallies)
    if not 0 <= lowest <= highest:
        raise AgreedError(
            f"--data: the labels run from {lowest:.0f} to {highest:.0f}.\n"
            "Number the classes from 0; or for regression, save the targets as floats."
        )
    return Task(classes=int(highest) + 1, shape=shape if width > 1 else ())


def _pair(sample: Any) -> Pair:
    if not isinstance(sample, tuple | list) or len(sample) != 2:
        parts = f" of {len(sample)}" if isinstance(sample, tuple | list) else ""
        raise UsageError(
            f"--data: a sample is a {type(sample).__name__}{parts}.\n"
            "Make each sample a pair: (input, target)."
        )
    return as_tensor(sample[0]).unsqueeze(0), as_tensor(sample[1]).unsqueeze(0)


def _examples(dataset: Any) -> Pair:
    if is_stream(dataset):
        samples = itertools.islice(dataset, _EXAMPLES)
    else:
        # Scattered, so that sorted data is represented however few are taken.
        order = torch.randperm(min(len(dataset), _EXAMPLES), generator=torch.Generator())
        samples = (dataset[int(i) * len(dataset) // len(order)] for i in order)  # type: ignore[assignment]
    pairs: list[Pair] = []
    for sample in samples:
        pairs.append(_pair(sample))
        _require_like(pairs[-1], pairs[0], "training")
        if len(pairs) > 2 and len(pairs) * pairs[0][0].numel() * 4 > _EXAMPLE_BYTES:
            break
    if not pairs:
        raise UsageError("--data: the training set is empty.\nGive it samples.")
    return torch.cat([pair[0] for pair in pairs]), torch.cat([pair[1] for pair in pairs])


def _chunks(
    session: Session, dataset: Any, thorough: bool, whole_stream: bool, with_inputs: bool
) -> Iterator[Pair]:
    """This rank's part. For arrays, one input stands for all unless `with_inputs`."""
    if is_stream(dataset):
        yield from map(_pair, itertools.islice(dataset, None if whole_stream else _STREAM_SAMPLES))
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
    deadline = time.monotonic() + _SPOT_CHECK_S
    for index in mine:
        yield _pair(dataset[index])
        if not thorough and time.monotonic() > deadline:
            return


def _require_like(pair: Pair, first: Pair, split: str) -> None:
    for what, tensor, usual in zip(("input", "target"), pair, first, strict=True):
        shapes = list(tensor.shape[1:]), list(usual.shape[1:])
        if shapes[0] != shapes[1] and not (what == "target" and set(shapes[0] + shapes[1]) == {1}):
            raise UsageError(
                f"--data: a {split} {what} has shape {shapes[0]}, "
                f"and the first training {what} has {shapes[1]}.\n"
                f"Give every {what} the same shape."
            )
    if (pair[0].dtype == torch.uint8) != (first[0].dtype == torch.uint8):
        raise UsageError(
            f"--data: a {split} input is {pair[0].dtype}, and the first training input is "
            f"{first[0].dtype}. Only uint8 is divided by 255.\nSave all inputs with one dtype."
        )
