"""Tells a column that only names the rows from one that measures something."""

import re

import numpy as np

from ddp.train.data.cells import to_numbers
from ddp.train.data.profiles import Profile

_FEW_ROWS = 20
_MOST_ROWS_AN_ID = 10
_EVEN_GAPS = 2.5
_SURPRISING_TIES = 5
_SURELY = re.compile(
    r"(.* )?(ids?|uu?id|guid|identifier)( \d+| no| nr| num| number)?|id .*"
    r"|unnamed( \d+)*|index|idx|level 0|#"
)
_PERHAPS = re.compile(
    r"(.* )?(no|nr|num|number|nummer|numero|index|idx|key|pk|code|ref|reference|serial|#)"
    r"|row|rownum|rownames?|record|case|sample|subject|patient|participant|respondent|person"
    r"|passenger|customer|client|user|member|student|employee|account|order|invoice|ticket"
    r"|transaction|entry|item|specimen|accession|obs|observation|seq|mrn|sku"
    r"|.*(?<!a|b|o)(?<!ac|gr|br|al|ol|um|ip|ap|qu|lu)id"  # userid, but not paid, valid or humid
)
_AMOUNT = re.compile(
    r"\b(price|cost|amount|total|sum|value|income|salary|wage|pay|fee|revenue|sale|profit|budget"
    r"|balance|debt|loan|rent|spend|usd|eur|gbp|dollar|euro|cent|count|quantity|qty|population"
    r"|view|visit|score|point|rank|rate|level|dose|size|length|width|height|depth|weight|mass|area"
    r"|sqft|volume|distance|mileage|mile|km|kg|mm|cm|gram|byte|altitude|elevation|speed|rpm|load"
    r"|pressure|temp|temperature|humid|humidity|power|energy|voltage|frequency|wavelength|reading"
    r"|measurement|age|year|yr|month|week|day|hour|minute|second|ms|time|timestamp|duration"
    r"|cycle|step|period|bid|paid|valid)s?\b"
)


def words_of(name: str) -> str:
    """Split a column's name into lower-case words, so that `userId` becomes `user id`."""
    parted = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z]{2})(?=Id\b)", " ", name)
    return " ".join(re.findall(r"[^\W\d_]+|\d+|#", parted.lower()))


def is_named_as_id(name: str) -> bool:
    return bool(_SURELY.fullmatch(words_of(name)))


def may_be_named_as_id(name: str) -> bool:
    words = words_of(name)
    return is_named_as_id(name) or bool(_PERHAPS.fullmatch(words) and not _AMOUNT.search(words))


def is_id_by_name(name: str, profile: Profile, different: int, filled: int) -> bool:
    """Whether a column is named like an ID, and its values are distinct enough for one.

    The name is not enough: a `shop_id` with many rows for each value holds categories.
    """
    if not may_be_named_as_id(name) or not (profile.whole or profile.words) or filled < 2:
        return False
    if different >= 0.99 * filled and (is_named_as_id(name) or filled > _FEW_ROWS):
        return True
    if not is_named_as_id(name) or different <= _FEW_ROWS:
        return False
    rows_lie_together = (np.diff(profile.first.dictionary_encode().indices) >= 0).all()
    return different > filled / 2 or bool(
        rows_lie_together and different * _MOST_ROWS_AN_ID >= filled
    )


def numbers_the_rows(name: str, profile: Profile, decimal_mark: str, blocks: int) -> bool:
    """Whether a column merely numbers the rows of a table that is sorted by its target.

    Such a column would give the target away. Sorted amounts rise from row to row too, but they have
    ties if they lie close together, and uneven gaps if they do not.
    """
    if not (blocks and profile.whole) or _AMOUNT.search(words_of(name)):
        return False
    values = to_numbers(profile.first, decimal_mark).values
    values = values[~np.isnan(values)]
    gaps = np.diff(values)
    if len(values) <= _FEW_ROWS or len(np.unique(values)) < 0.99 * len(values):
        return False
    if max((gaps > 0).sum(), (gaps < 0).sum()) < len(gaps) - blocks - len(gaps) // 50:
        return False
    usual, large = np.quantile(np.abs(gaps), [0.5, 0.9])
    return bool(large < _EVEN_GAPS * usual or len(values) / (2 * usual) > _SURPRISING_TIES)


def count_blocks(targets: np.ndarray, classes: int) -> int:
    """Count the runs of rows with one class in a table that is sorted by its target.

    Returns 0 if it is not sorted. A sorted numeric target is one block. A class may have a few
    runs, since several sorted tables may have been joined.
    """
    values = targets.reshape(-1)
    rises = (values[1:] > values[:-1]).sum()
    falls = (values[1:] < values[:-1]).sum()
    if not classes:
        return int(min(rises, falls) <= len(values) // 100)
    blocks = int(rises + falls) + 1
    return blocks if blocks <= max(classes, min(4 * classes, len(values) // 20)) else 0
