"""Turns tables into arrays in the scratch space, a batch of rows at a time."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ddp.train.common.options import Options
from ddp.train.common.reading import Reading
from ddp.train.common.task import NO_TARGET, Task
from ddp.train.data import columns, identifiers, target_column, text
from ddp.train.data.datasets import Description, choose_held, refuse_second_validation_set, strata
from ddp.train.data.encoding import Encoder
from ddp.train.data.scratch import Scratch
from ddp.train.data.table_files import Batch, Table, listed
from ddp.train.data.target_column import Targets
from ddp_watchdog.model.errors import UsageError


def read_for_training(
    paths: Mapping[str, Path],
    options: Options,
    tokenizer: Any,
    scratch: Scratch,
    earlier: Reading | None = None,
) -> Description:
    """Encode each split's table into `scratch`, and describe how it was read.

    `earlier` is how a resumed run read its tables, if that has to be kept.
    """
    named = [
        name for name in (options.target, options.text, *options.ignore, *options.keep) if name
    ]
    files = {s: Table(path, named, as_format_1=bool(earlier)) for s, path in paths.items()}
    table = files["train"]
    if not options.target:
        raise UsageError(
            f"{table.path} is a table, with the columns {listed([*table.places])}.\n"
            "Name the one to predict, with --target COLUMN."
        )
    keep = {*map(table.require, options.keep)}
    target, *not_inputs = map(table.require, named[: len(named) - len(options.keep)])
    if both := keep.intersection([target, *not_inputs]):
        raise UsageError(f"--keep: {both.pop()!r} is the target, or is ignored.\nName it once.")
    earlier = earlier if earlier and earlier.target == target else None
    reading, notes, targets = _read_targets(table, target, options, earlier)
    held = np.zeros(len(targets), bool)
    if "val" in files:
        refuse_second_validation_set(options.val_fraction)
    else:
        held = choose_held(
            strata(targets, bool(reading.labels)), options.val_fraction, options.seed
        )

    dates = None
    if options.text:
        column = table.require(options.text)
        reading = replace(reading, text=column, padding_id=tokenizer.pad_token_id)
    elif not earlier:
        names = [name for name in table.places if name not in (target, *not_inputs)]
        blocks = identifiers.count_blocks(targets, len(reading.labels))
        fitted, dates, about_columns = columns.fit_columns(table, names, ~held, keep, blocks)
        reading = replace(reading, columns=fitted)
        notes = notes | about_columns
    for split, file in files.items():
        writer = _Writer(file, reading, tokenizer, scratch, dates if file is table else None)
        for batch in file.batches():
            if file is table:
                parts = {"train": ~held[batch.span]}
                if held.any():
                    parts["val"] = held[batch.span]
                writer.add(batch, targets[batch.span], parts)
            else:
                checked = writer.targets.checked(batch.cells(target))
                writer.add(batch, checked, {split: np.ones(len(checked), bool)})
    if options.text:
        lengths = text.describe_lengths(tokenizer, scratch.arrays["ends_train"].map())
        notes["text"] = f"{reading.text}: {lengths}"
    pa.default_memory_pool().release_unused()
    return Description(reading, Task(len(reading.labels), () if reading.labels else (1,)), notes)


def _read_targets(
    table: Table, name: str, options: Options, earlier: Reading | None
) -> tuple[Reading, dict[str, str], np.ndarray]:
    column = [batch.cells(name) for batch in table.batches()]
    if earlier:
        reading = earlier
        choice = f"{name}, with the columns read as when this run began"
    else:
        labels, choice = target_column.find_labels(column, options.task)
        reading = Reading("table", name, labels)
    targets = np.concatenate([*map(Targets(reading).checked, column)])
    return reading, {"target": choice}, targets


def read_to_predict(
    path: Path,
    reading: Reading,
    tokenizer: Any,
    scratch: Scratch,
    is_mine: Callable[[np.ndarray], np.ndarray],
) -> list[str]:
    """Encode the rows that `is_mine` chooses by index. Returns remarks about the whole table."""
    needed = [reading.text] if reading.text else [column.name for column in reading.columns]
    table = Table(path, needed, with_empty_rows=True, as_format_1=reading.as_format_1)
    writer = _Writer(table, reading, tokenizer, scratch)
    for batch in table.batches():
        targets = np.zeros((len(batch.block.rows), *NO_TARGET))
        if table.find(reading.target):
            targets = writer.targets.encode(batch.cells(reading.target))
        writer.add(batch, targets, {"test": is_mine(np.arange(batch.span.start, batch.span.stop))})
    return writer.encoder.describe_unknown()


class _Writer:
    """Appends the batches of one file to the arrays of the splits."""

    def __init__(
        self, table: Table, reading: Reading, tokenizer: Any, scratch: Scratch, dates: Any = None
    ) -> None:
        self.encoder = Encoder(table, reading, dates)
        self.targets = Targets(reading)
        self._text = reading.text
        self._tokenizer = tokenizer
        self._scratch = scratch
        self._tokens = Counter[str]()

    def add(self, batch: Batch, targets: np.ndarray, parts: Mapping[str, np.ndarray]) -> None:
        inputs: Any = batch.text(self._text) if self._text else self.encoder.encode(batch)
        for split, chosen in parts.items():
            self._scratch.append(f"y_{split}", targets[chosen])
            if self._text:
                self._add_tokens(inputs.filter(chosen).to_pylist(), split)
            else:
                self._scratch.append(f"x_{split}", inputs[chosen])

    def _add_tokens(self, texts: list[str], split: str) -> None:
        ids = np.zeros(0, np.int32)
        ends = np.zeros(0, np.int64)
        if texts:
            arrays = text.tokenised(self._tokenizer, texts, split)
            ids = arrays[f"x_{split}"]
            ends = arrays[f"ends_{split}"]
        self._scratch.append(f"x_{split}", ids)
        self._scratch.append(f"ends_{split}", ends + self._tokens[split])
        self._tokens[split] += len(ids)
