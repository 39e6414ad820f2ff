"""Predicts for one rank's part of the samples. It needs no MPI."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from ddp.comm.paths.devices import choose_device
from ddp.train.common.task import ANY_LENGTH, IGNORED, NO_TARGET
from ddp.train.common.user_code import reporting_failure_of
from ddp.train.data.inputs import on_device
from ddp.train.model.objective import scores_in
from ddp.train.output.recipe import load_recipe
from ddp.train.predict import loading, rows
from ddp.train.predict.tally import Tally
from ddp_watchdog.model.errors import UsageError


@dataclass(frozen=True)
class Request:
    """The command's arguments."""

    run_dir: Path
    data: str
    out: Path
    model: str | None
    batch_size: int | None
    device: str


class Lines(NamedTuple):
    """The predictions for one batch, as CSV."""

    header: str
    rows: str


class Part:
    """The model, and this rank's samples."""

    def __init__(
        self, request: Request, rank: int = 0, ranks: int = 1, local_rank: int = 0
    ) -> None:
        self._recipe = recipe = load_recipe(request.run_dir)
        self._data = request.data
        self.weights = loading.choose_weights(request.run_dir)
        if rank == 0:
            _require_writable(request)
        self._device = choose_device(request.device, local_rank)
        self._tokenizer = loading.open_tokenizer(recipe, request.run_dir)
        self._model = loading.open_model(recipe, self.weights, request.model).to(self._device)
        turns = loading.Turns(request.batch_size or (16 if self._tokenizer else 256), rank, ranks)
        self.samples = loading.open_samples(recipe, request.data, self._tokenizer, turns)
        self.tally = Tally(recipe)

    @torch.no_grad()
    def predict(self) -> Iterator[Lines]:
        recipe = self._recipe
        dataset = self.samples.dataset
        with reporting_failure_of(f"Predicting for {self._data}"):
            for start, samples in self.samples.batches():
                inputs, raw_targets = self.samples.collate(samples)
                loading.require_like_training(recipe, inputs)
                targets = self._targets_for_the_model(raw_targets)
                outputs = recipe.presentation.call(
                    self._model, on_device(self._device, inputs), targets
                )
                scores = _with_a_row_each(scores_in(outputs).cpu(), len(raw_targets))
                columns = rows.columns_for(recipe, scores, inputs, self._tokenizer)
                if recipe.reading.kind == "images" and hasattr(dataset, "files"):
                    files = dataset.files[start : start + len(scores)]
                    columns = {"file": [_short(file, self._data) for file in files]} | columns
                self.tally.add(scores, raw_targets)
                yield Lines(
                    rows.as_csv([columns]), rows.as_csv(zip(*columns.values(), strict=True))
                )

    def _targets_for_the_model(self, raw_targets: torch.Tensor) -> torch.Tensor | None:
        """Return targets for a model whose `forward` needs them: zeros, if the data has none."""
        task = self._recipe.task
        if raw_targets.shape[1:] != NO_TARGET:
            return (
                raw_targets.where(raw_targets >= 0, IGNORED)
                if self.tally.may_have_new_classes
                else raw_targets
            )
        dtype = torch.int64 if task.classes else torch.float32
        if task.shape == ANY_LENGTH:
            return None
        return torch.zeros(len(raw_targets), *task.shape, dtype=dtype)


def _with_a_row_each(scores: torch.Tensor, samples: int) -> torch.Tensor:
    if scores.shape[:1] == (samples,):
        return scores
    if samples == 1:  # a model that ends in squeeze() drops the batch's axis too
        return scores.unsqueeze(0)
    raise UsageError(
        f"The model returned shape {list(scores.shape)} for {samples} samples.\n"
        "Make it return a row of scores for each sample."
    )


def _short(file: bytes, data: str) -> str:
    folder = Path(data).expanduser()
    return os.path.relpath(os.fsdecode(bytes(file)), folder if folder.is_dir() else folder.parent)


def _require_writable(request: Request) -> None:
    out = request.out
    data = Path(request.data).expanduser()
    if out.exists() and data.exists() and out.samefile(data):
        raise UsageError(f"--out would replace {data}, which is the data.\nChoose another file.")
    if out.suffix.lower() != ".csv" or out.is_dir() or not os.access(out.parent, os.W_OK):
        raise UsageError(f"--out: cannot write {out}.\nName a .csv file in a folder that you have.")
