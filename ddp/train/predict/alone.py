"""Predicts one part of the samples, and writes the parts as one file. It needs no MPI."""

import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ddp.comm.devices import choose_device
from ddp.data.batches import is_stream
from ddp.train.data.inputs import on_device
from ddp.train.objective import scores_in
from ddp.train.predict import loading, rows
from ddp.train.recipe import load_recipe
from ddp.train.scores import Sums
from ddp.train.task import ANY_LENGTH, IGNORED, NO_TARGET, Task
from ddp.train.user_code import blamed_on
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.report.phrases import counted
from ddp_watchdog.system.files import write_text


@dataclass(frozen=True)
class Request:
    """The command's arguments."""

    run_dir: Path
    data: str
    out: Path
    model: str | None
    batch_size: int | None
    device: str


@dataclass
class Part:
    """What one rank has made of its samples."""

    sums: torch.Tensor
    samples: int = 0
    header: str = ""
    texts: dict[int, str] = field(default_factory=dict)  # of each batch, by its first sample


def predict_part(request: Request, rank: int = 0, ranks: int = 1, local_rank: int = 0) -> Part:
    recipe = load_recipe(request.run_dir)
    weights = loading.choose_weights(request.run_dir)
    if rank == 0:
        _require_writable(request)
    device, task, present = (
        choose_device(request.device, local_rank),
        recipe.task,
        recipe.presentation,
    )
    tokenizer = loading.open_tokenizer(recipe, request.run_dir)
    model = loading.open_model(recipe, weights, request.model).to(device)
    size = request.batch_size or (16 if tokenizer else 256)
    part = Part((sums := Sums(task)).values)
    with (
        loading.open_samples(recipe, request.data, tokenizer) as (dataset, collate),
        blamed_on(f"Predicting for {request.data}"),
        torch.no_grad(),
    ):
        for start, samples in _batches(dataset, size, rank, ranks):
            inputs, saved = collate(samples)
            loading.require_like_training(recipe, inputs)
            given = _for_the_model(task, saved)
            scores = scores_in(present.call(model, on_device(device, inputs), given)).cpu()
            scores = _with_a_row_each(scores, len(saved))
            columns = rows.columns_for(recipe, scores, inputs, tokenizer)
            if recipe.reading.kind == "images" and hasattr(dataset, "files"):
                names = [_short(file, request.data) for file in dataset.files[start : start + size]]
                columns = {"file": names} | columns
            part.header, part.samples = rows.as_csv([columns]), part.samples + len(scores)
            part.texts[start] = rows.as_csv(zip(*columns.values(), strict=True))
            _score(task, sums, scores, saved)
    return part


def _batches(dataset: Any, size: int, rank: int, ranks: int) -> Iterator[tuple[int, Any]]:
    """By their first sample. The ranks take turns."""
    if is_stream(dataset):
        stream = iter(dataset)
        batches = iter(lambda: list(itertools.islice(stream, size)), [])
        yield from itertools.islice(zip(itertools.count(0, size), batches), rank, None, ranks)
        return
    many = getattr(dataset, "__getitems__", lambda some: [dataset[index] for index in some])
    for start in range(rank * size, len(dataset), ranks * size):
        yield start, many(list(range(start, min(start + size, len(dataset)))))


def _with_a_row_each(scores: torch.Tensor, samples: int) -> torch.Tensor:
    if scores.shape[:1] == (samples,):
        return scores
    if samples == 1:  # a model that ends in squeeze() drops the batch's axis too
        return scores.unsqueeze(0)
    raise UsageError(
        f"The model returned shape {list(scores.shape)} for {samples} samples.\n"
        "Make it return a row of scores for each sample."
    )


def _for_the_model(task: Task, saved: torch.Tensor) -> torch.Tensor | None:
    """One that insists on targets gets zeros where there are none."""
    if saved.shape[1:] != NO_TARGET:
        return saved
    dtype = torch.int64 if task.classes else torch.float32
    return None if task.shape == ANY_LENGTH else torch.zeros(len(saved), *task.shape, dtype=dtype)


def _score(task: Task, sums: Sums, scores: torch.Tensor, saved: torch.Tensor) -> None:
    if not task.scored or saved.shape[1:] == NO_TARGET:
        return
    rows = saved.unsqueeze(-1).flatten(1).double()
    if (known := ~(rows.isnan().any(1) | (rows == IGNORED).all(1))).any():
        sums.add(scores[known], saved[known], task.loss_sum(scores[known], saved[known]).item())


def _short(file: bytes, data: str) -> str:
    folder = Path(data).expanduser()
    return os.path.relpath(os.fsdecode(bytes(file)), folder if folder.is_dir() else folder.parent)


def _require_writable(request: Request) -> None:
    out, data = request.out, Path(request.data).expanduser()
    if out.exists() and data.exists() and out.samefile(data):
        raise UsageError(f"--out would replace {data}, which is the data.\nChoose another file.")
    if out.suffix.lower() != ".csv" or out.is_dir() or not os.access(out.parent, os.W_OK):
        raise UsageError(f"--out: cannot write {out}.\nName a .csv file in a folder that you have.")


def write_parts(request: Request, parts: Sequence[Part]) -> str:
    """Returns what to tell the user."""
    batches = sorted(batch for part in parts for batch in part.texts.items())
    texts = [parts[0].header, *(text for _, text in batches)]
    try:
        write_text(request.out, "".join(texts), shared=True)
    except OSError as error:
        raise UsageError(f"Cannot write {request.out}: {error.strerror}.\nMake room.") from None
    samples, sums = sum(part.samples for part in parts), Sums(load_recipe(request.run_dir).task)
    weights = loading.choose_weights(request.run_dir)
    lines = [f"Wrote {counted(samples, 'prediction')} to {request.out}, with {weights}."]
    sums.values += sum(part.sums for part in parts)
    if (result := sums.result()).samples:
        lines.append(f"On {counted(result.samples, 'sample')}: {'  '.join(result.phrases())}")
        if unscored := samples - result.samples:
            lines.append(
                f"Not counted: {unscored:,} with no target, or a class that training lacked."
            )
    return "\n".join(lines)
