"""Chooses the reader for a path, and makes datasets from the arrays that it gives."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ddp.train import pretrained
from ddp.train.data import array_files, text
from ddp.train.data.array_files import Stored
from ddp.train.data.datasets import Arrays, Description
from ddp.train.options import Options, refuse_options
from ddp.train.reading import SPLIT_NAMES, Reading
from ddp_watchdog.model.errors import UsageError

TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".jsonl")


def read_files(
    path: Path, options: Options, scratch: Path
) -> tuple[dict[str, Stored], Description]:
    """What has to be unpacked or converted goes into `scratch`, where it can be mapped."""
    with array_files.reading(path):
        converted = path.exists() and not array_files.has_arrays(path) and _convert(path, options)
    if not converted:
        located = array_files.locate_arrays(path, scratch)
        refuse_options(options, "arrays", "target", "text", "ignore", "image_size", "augment")
        return located, Description()
    arrays, description = converted
    return {name: array_files.store(a, scratch / name) for name, a in arrays.items()}, description


def _convert(path: Path, options: Options) -> tuple[dict[str, np.ndarray], Description] | None:
    """Arrow and Pillow are imported only for the data that needs them."""
    if paths := _by_split(path, TABLE_SUFFIXES):
        from ddp.train.data import tables

        refuse_options(options, "a table", "image_size", "augment")
        if options.pretrained and not options.text:
            raise UsageError(f"{options.model} reads text.\nName its column, with --text COLUMN.")
        return tables.read_for_training(paths, options, _tokenizer(options))
    if options.pretrained and (paths := _by_split(path, (".txt",))):
        refuse_options(options, "a text file", "target", "text", "ignore", "task", "augment")
        return text.read_for_training(paths, options, _tokenizer(options))
    if path.is_dir():
        from ddp.train.data import image_folders

        if found := image_folders.read_for_training(path, options):
            unusable = ["task"] * (options.task in ("regression", "multilabel"))
            refuse_options(options, "a folder of images", "target", "text", "ignore", *unusable)
        return found
    return None


def _tokenizer(options: Options) -> Any:
    return pretrained.load_tokenizer(options.pretrained) if options.pretrained else None


def _by_split(path: Path, suffixes: tuple[str, ...]) -> dict[str, Path]:
    """A lone file, or those in a folder that are named for the splits."""
    if not path.is_dir():
        return {"train": path} if path.suffix.lower() in suffixes else {}
    found: dict[str, Path] = {}
    for file in sorted(path.iterdir()):
        split = SPLIT_NAMES.get(file.stem.lower())
        if split and file.suffix.lower() in suffixes and found.setdefault(split, file) != file:
            raise UsageError(
                f"--data: {path} has both {found[split].name} and {file.name}.\nKeep one there."
            )
    # A list of the labels often lies beside a folder of images.
    return found if "train" in found and not found["train"].with_suffix("").is_dir() else {}


def make_dataset(
    reading: Reading, arrays: Mapping[str, np.ndarray], split: str, augment_seed: int | None = None
) -> Any:
    inputs, targets = arrays[f"x_{split}"], arrays.get(f"y_{split}")
    if targets is None or reading.text:
        return text.Tokens(inputs, arrays[f"ends_{split}"], targets)
    if reading.kind == "images":
        from ddp.train.data.images import Images

        return Images(inputs, targets, reading, augment_seed if split == "train" else None)
    if len(inputs) > 1 and targets.shape == (1, len(inputs)):  # a row vector, as MATLAB saves one
        targets = targets[0]
    if len(inputs) != len(targets):
        raise UsageError(
            f"--data: the {split} set has {len(inputs):,} samples but {len(targets):,} labels "
            f"(shapes {inputs.shape} and {targets.shape}).\n"
            "Give both one row for each sample, along the first axis."
        )
    return Arrays(inputs, targets)
