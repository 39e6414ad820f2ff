"""How a run reads the user's files: plain values, which are stored with it."""

from dataclasses import dataclass

SPLITS = {"train": "training", "val": "validation", "test": "test"}
SPLIT_NAMES = {name: split for split, word in SPLITS.items() for name in (split, word)}
SPLIT_NAMES |= {"valid": "val", "dev": "val", "testing": "test"}


@dataclass(frozen=True)
class Dates:
    """How the training file wrote a column's dates, and what is learnt besides their trend."""

    order: str  # "day first", "month first" or "year first", if its spelling depended on that
    first_year: int  # of the hundred in which a year of two digits lies
    cycles: tuple[str, ...]  # of "week", "year" and "day"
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
    # There 1.10 is 1.1, `none` is the empty cell, an image has 8 bits, and a text 512 tokens.
    as_format_1: bool = False
    text: str = ""  # the column to tokenise, in place of `columns`
    padding_id: int = 0
    image_size: tuple[int, int] = (0, 0)  # height and width
    image_mode: str = ""  # "L" or "RGB", and any depth above 8 bits, as in "L;16" or "L;F"
    image_range: tuple[float, ...] = ()  # the values of black and white
