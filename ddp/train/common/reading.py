"""Describes how a run reads the user's files, in plain values that are stored with the run."""

from dataclasses import dataclass

# The word for each split in the output, and the split that each name of a file or folder means.
SPLITS = {"train": "training", "val": "validation", "test": "test"}
SPLIT_NAMES = {name: split for split, word in SPLITS.items() for name in (split, word)}
SPLIT_NAMES |= {"valid": "val", "dev": "val", "testing": "test"}


@dataclass(frozen=True)
class Dates:
    """How the training file wrote a column's dates, and which inputs are made from them."""

    order: str  # "day first", "month first" or "year first", if its spelling depended on that
    first_year: int  # a year of two digits lies in the 100 years that begin with this one
    cycles: tuple[str, ...]  # which of "week", "year" and "day" give inputs, beside the trend
    zones: tuple[int, ...]  # in minutes ahead of UTC, the commonest first


@dataclass(frozen=True)
class Column:
    """How a column of a table becomes inputs: as numbers, unless it has categories or dates."""

    name: str
    categories: tuple[str, ...] = ()
    mean: float = 0.0
    scale: float = 1.0
    has_gaps: bool = False  # then a second input says whether the value is missing
    dates: Dates | None = None  # then the mean and the scale are in days


@dataclass(frozen=True)
class Reading:
    """How samples are made from the user's files."""

    kind: str = "arrays"  # or "table", "images", or "text" for a plain text file
    target: str = ""  # a column, or a key of a sample
    labels: tuple[str, ...] = ()  # the classes' names, if they have any
    ignored: tuple[str, ...] = ()  # keys of a sample
    columns: tuple[Column, ...] = ()
    # Read the data as format 1 did: the categories 1.10 and 1.1 are the same, `none` is an empty
    # cell, images have 8 bits, and texts are cut at 512 tokens.
    as_format_1: bool = False
    text: str = ""  # the column to tokenise, in place of `columns`
    padding_id: int = 0
    image_size: tuple[int, int] = (0, 0)  # height and width
    image_mode: str = ""  # "L" or "RGB", and any depth above 8 bits, as in "L;16" or "L;F"
    image_range: tuple[float, ...] = ()  # the values of black and white
