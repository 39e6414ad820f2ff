"""Reads tables as the trainer and `ddp predict` do, into the inputs that a model would get."""

from contextlib import closing

import numpy as np

from ddp.train.common.options import Options
from ddp.train.data import tables
from ddp.train.data.records import Expanded
from ddp.train.data.scratch import Scratch


def _arrays(scratch, reading):
    mapped = {name: np.array(stored.map()) for name, stored in scratch.arrays.items()}
    return {n: Expanded(a, reading.columns)[:] if n[0] == "x" else a for n, a in mapped.items()}


def read(path, earlier=None, **options):
    paths = path if isinstance(path, dict) else {"train": path}
    with closing(Scratch()) as scratch:
        given = Options(**{"target": "kind"} | options)
        description = tables.read_for_training(paths, given, None, scratch, earlier)
        return _arrays(scratch, description.reading), description


def read_new(path, reading, is_mine=lambda places: places >= 0):
    """The inputs, the targets, and what is said about them."""
    with closing(Scratch()) as scratch:
        remarks = tables.read_to_predict(path, reading, None, scratch, is_mine)
        arrays = _arrays(scratch, reading)
    return arrays["x_test"], arrays["y_test"], remarks


def save_columns(path, separator=",", **columns):
    """With no quoting, and with two classes in turn unless `kind` is given."""
    count = len(next(iter(columns.values())))
    columns.setdefault("kind", [("ant", "bee")[row % 2] for row in range(count)])
    rows = [columns, *zip(*columns.values(), strict=True)]
    path.write_text("".join(f"{separator.join(map(str, row))}\n" for row in rows))
    return path
