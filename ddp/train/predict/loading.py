"""Opens a run's model, and new data as that run would have read it."""

import itertools
from collections.abc import Iterator
from contextlib import closing
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ddp.data.batches import is_stream
from ddp.train.common import user_code
from ddp.train.common.options import BUILT_IN_MODELS, PRETRAINED
from ddp.train.common.task import NO_TARGET
from ddp.train.data import array_files, text
from ddp.train.data.collating import Collator
from ddp.train.data.files import TABLE_SUFFIXES, make_dataset
from ddp.train.data.own_data import from_function
from ddp.train.data.scratch import Scratch
from ddp.train.data.tokenizer import load_tokenizer
from ddp.train.model import pretrained
from ddp.train.output.recipe import Recipe
from ddp.train.output.run_folder import BEST_NAME, WEIGHTS_NAME
from ddp.train.output.weights import load_built_in, load_weights
from ddp_watchdog.model.errors import UsageError


def choose_weights(run_dir: Path) -> Path:
    for name in (BEST_NAME, WEIGHTS_NAME):
        if (run_dir / name).exists():
            return run_dir / name
    raise UsageError(f"The run in {run_dir} has saved no weights yet.\nFinish it, with --resume.")


def open_model(recipe: Recipe, weights: Path, own: str | None) -> nn.Module:
    if recipe.model in BUILT_IN_MODELS and not own:
        return load_built_in(weights)
    if recipe.model.startswith(PRETRAINED) and not own:
        model = pretrained.build_model(str(weights.parent), recipe.reading)
    else:
        model = user_code.make_module(own or recipe.model)
    load_weights(model, weights)
    return model.eval()


def open_tokenizer(recipe: Recipe, run_dir: Path) -> Any:
    if not recipe.model.startswith(PRETRAINED):
        return None
    return load_tokenizer(str(run_dir), recipe.reading.as_format_1)


@dataclass(frozen=True)
class Turns:
    """Says which batches are this rank's: the ranks take batches of `size` samples in turn."""

    size: int
    rank: int
    ranks: int

    def is_mine(self, places: np.ndarray) -> np.ndarray:
        mine: np.ndarray = places // self.size % self.ranks == self.rank
        return mine


@dataclass(frozen=True)
class Samples:
    """The samples to predict for."""

    dataset: Any
    collate: Collator
    turns: Turns
    remarks: list[str] = field(default_factory=list)  # about all of them, for the user

    def batches(self) -> Iterator[tuple[int, Any]]:
        """Yield this rank's batches, each with the index of its first sample in the dataset."""
        dataset = self.dataset
        size, rank, ranks = astuple(self.turns)
        if is_stream(dataset):
            stream = iter(dataset)
            batches = iter(lambda: list(itertools.islice(stream, size)), [])
            yield from itertools.islice(zip(itertools.count(0, size), batches), rank, None, ranks)
            return
        many = getattr(dataset, "__getitems__", lambda some: [dataset[index] for index in some])
        for start in range(rank * size, len(dataset), ranks * size):
            yield start, many(list(range(start, min(start + size, len(dataset)))))


def open_samples(recipe: Recipe, data: str, tokenizer: Any, turns: Turns) -> Samples:
    """Open the data as the run read its own. If it has several splits, take the test set."""
    reading = recipe.reading
    path = Path(data).expanduser()
    remarks = []
    if user_code.names_function(data):
        user_code.seed_all(recipe.seed)
        source = from_function(data, reading)
        return Samples([*source.splits.values()][-1], source.collate, turns)
    if not path.exists():
        raise UsageError(f"--data: there is nothing at {path.absolute()}.\nCheck the path.")
    with closing(Scratch()) as scratch, array_files.reading(path):
        if reading.kind == "table":
            from ddp.train.data import tables

            _require_table(path)
            remarks = tables.read_to_predict(path, reading, tokenizer, scratch, turns.is_mine)
            arrays = {key: stored.map() for key, stored in scratch.arrays.items()}
            turns = replace(turns, rank=0, ranks=1)  # it has kept only its own rows
        else:
            arrays = _read(recipe, path, tokenizer, scratch)
    collate = Collator(padding_id=reading.padding_id)
    return Samples(make_dataset(reading, arrays, "test"), collate, turns, remarks)


def _require_table(path: Path) -> None:
    if path.suffix.lower() not in TABLE_SUFFIXES:
        raise UsageError(
            f"--data: this run learnt from a table, and {path} is none.\n"
            f"Give a file that ends in {', '.join(TABLE_SUFFIXES)}."
        )


def _read(recipe: Recipe, path: Path, tokenizer: Any, scratch: Scratch) -> dict[str, np.ndarray]:
    reading = recipe.reading
    if reading.kind == "images":
        from ddp.train.data import image_folders

        return image_folders.read_to_predict(path, reading)
    if reading.kind == "text":
        return text.read_to_predict(path, tokenizer)
    arrays = {key: each.map() for key, each in array_files.locate_to_predict(path, scratch).items()}
    return {"y_test": np.zeros((len(arrays["x_test"]), *NO_TARGET))} | arrays


def require_like_training(recipe: Recipe, inputs: Any) -> None:
    if not (recipe.input_shape and isinstance(inputs, torch.Tensor)):
        return
    shape = tuple(inputs.shape[1:])
    pixels = inputs.dtype == torch.uint8
    if shape != recipe.input_shape or pixels != recipe.pixels:
        dtypes = {True: "uint8, which is divided by 255", False: "not uint8"}
        raise UsageError(
            f"--data: a sample has shape {list(shape)} and is {dtypes[pixels]}. In training "
            f"it had {list(recipe.input_shape)} and was {dtypes[recipe.pixels]}.\n"
            "Save the samples as those were saved."
        )
