"""Turns tables into arrays."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ddp.train.data import columns, target_column, text
from ddp.train.data.cells import Cells
from ddp.train.data.datasets import Description, hold_out, refuse_second_validation_set, strata
from ddp.train.data.table_files import listed, read_table
from ddp.train.options import Options
from ddp.train.reading import Reading
from ddp.train.task import NO_TARGET, Task
from ddp_watchdog.model.errors import UsageError


def read_for_training(
    paths: Mapping[str, Path], options: Options, tokenizer: Any
) -> tuple[dict[str, np.ndarray], Description]:
    named = [name for name in (options.target, options.text, *options.ignore) if name]
    files = {split: Cells(read_table(path, named)) for split, path in paths.items()}
    table = (first := files["train"]).table
    if not options.target:
        raise UsageError(
            f"{table.path} is a table, with the columns {listed([*table.columns])}.\n"
            "Name the one to predict, with --target COLUMN."
        )
    target, *spoken_for = map(table.require, named)
    labels, choice = target_column.find_labels(first, target, options.task)
    targets = {s: target_column.checked_targets(f, target, labels) for s, f in files.items()}
    rows = {split: (split, np.arange(len(values))) for split, values in targets.items()}
    if "val" in files:
        refuse_second_validation_set(options.val_fraction)
    else:
        held = hold_out(strata(targets["train"], bool(labels)), options.val_fraction, options.seed)
        rows |= {split: ("train", some) for split, some in held.items()}

    reading, notes = Reading("table", target, labels), {"target": choice}
    arrays = {f"y_{split}": targets[file][some] for split, (file, some) in rows.items()}
    if options.text:
        reading = replace(reading, text=spoken_for[0], padding_id=tokenizer.pad_token_id)
        for split, (file, some) in rows.items():
            texts = files[file].table.cells(reading.text).take(some).to_pylist()
            arrays |= text.tokenised(tokenizer, texts, split)
        notes["text"] = f"{reading.text}: {text.describe_lengths(tokenizer, arrays['ends_train'])}"
    else:
        names = [name for name in table.columns if name not in (target, *spoken_for)]
        fitted, about_columns = columns.fit_columns(first, names, rows["train"][1])
        reading, notes = replace(reading, columns=fitted), notes | about_columns
        inputs = {split: columns.encode(cells, fitted) for split, cells in files.items()}
        arrays |= {f"x_{split}": inputs[file][some] for split, (file, some) in rows.items()}
    return arrays, Description(reading, Task(len(labels), () if labels else (1,)), notes)


def read_to_predict(path: Path, reading: Reading, tokenizer: Any) -> dict[str, np.ndarray]:
    needed = [reading.text] if reading.text else [column.name for column in reading.columns]
    cells = Cells(table := read_table(path, needed))
    targets = np.zeros((len(table.rows), *NO_TARGET))
    if table.find(reading.target):
        targets = target_column.encode_targets(cells, reading.target, reading.labels)
    if reading.text:
        texts = table.cells(reading.text).to_pylist()
        return text.tokenised(tokenizer, texts, "test") | {"y_test": targets}
    return {"x_test": columns.encode(cells, reading.columns), "y_test": targets}
