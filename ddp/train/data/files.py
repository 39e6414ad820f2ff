"""Chooses the reader for a path, and makes datasets from the arrays that it gives."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ddp.train.common.options import Options, refuse_options
from ddp.train.common.reading import SPLIT_NAMES, Reading
from ddp.train.data import array_files, text
from ddp.train.data.datasets import Arrays, Description
from ddp.train.data.records import Expanded
from ddp.train.data.scratch import Scratch, Stored
from ddp.train.data.tokenizer import load_tokenizer
from ddp_watchdog.model.errors import UsageError

TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".jsonl")
FOR_TABLES = ("target", "text", "ignore", "keep")  # options


def read_files(
    path: Path, options: Options, scratch: Scratch, earlier: Reading | None
) -> tuple[dict[str, Stored], Description]:
    """Read the files at `path` into arrays that can be mapped, and describe them.

    What has to be unpacked or converted is written to `scratch`.
    """
    converted = None
    with array_files.reading(path):
        if path.exists() and not array_files.has_arrays(path):
            if paths := _by_split(path, TABLE_SUFFIXES):
                return scratch.arrays, _read_tables(paths, options, scratch, earlier)
            converted = _convert(path, options, earlier)
    if not converted:
        located = array_files.locate_arrays(path, scratch)
        refuse_options(options, "arrays", [*FOR_TABLES, "image_size", "augment"])
        return located, Description()
    arrays, description = converted
    for name, array in arrays.items():
        scratch.append(name, array)
    return scratch.arrays, description


def _read_tables(
    paths: Mapping[str, Path], options: Options, scratch: Scratch, earlier: Reading | None
) -> Description:
    from ddp.train.data import tables  # and with it Arrow, which no other data needs

    refuse_options(options, "a table", ["image_size", "augment"])
    if options.pretrained and not options.text:
        raise UsageError(f"{options.model} reads text.\nName its column, with --text COLUMN.")
    return tables.read_for_training(paths, options, _tokenizer(options, earlier), scratch, earlier)


def _convert(
    path: Path, options: Options, earlier: Reading | None
) -> tuple[dict[str, np.ndarray], Description] | None:
    """Read a text file or a folder of images. Returns None if `path` is neither."""
    if options.pretrained and (paths := _by_split(path, (".txt",))):
        refuse_options(options, "a text file", [*FOR_TABLES, "task", "augment"])
        return text.read_for_training(paths, options, _tokenizer(options))
    if path.is_dir():
        from ddp.train.data import image_folders  # and with it Pillow, which no other data needs

        if found := image_folders.read_for_training(path, options, earlier):
            unusable = ["task"] if options.task in ("regression", "multilabel") else []
            refuse_options(options, "a folder of images", [*FOR_TABLES, *unusable])
        return found
    return None


def _tokenizer(options: Options, earlier: Reading | None = None) -> Any:
    if not options.pretrained:
        return None
    return load_tokenizer(options.pretrained, as_format_1=bool(earlier))


def _by_split(path: Path, suffixes: tuple[str, ...]) -> dict[str, Path]:
    """Find each split's file: `path` itself, or the files in it that are named for the splits."""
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
    inputs = arrays[f"x_{split}"]
    targets = arrays.get(f"y_{split}")
    if targets is None or reading.text:
        return text.Tokens(inputs, arrays[f"ends_{split}"], targets)
    if reading.kind == "images":
        from ddp.train.data.images import Images

        return Images(inputs, targets, reading, augment_seed if split == "train" else None)
    if reading.columns:
        return Arrays(Expanded(inputs, reading.columns), targets)
    if len(inputs) > 1 and targets.shape == (1, len(inputs)):  # a row vector, as MATLAB saves one
        targets = targets[0]
    if len(inputs) != len(targets):
        raise UsageError(
            f"--data: the {split} set has {len(inputs):,} samples but {len(targets):,} labels "
            f"(shapes {inputs.shape} and {targets.shape}).\n"
            "Give both one row for each sample, along the first axis."
        )
    return Arrays(inputs, targets)
