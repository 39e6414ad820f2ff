"""Decides which spellings in a column are one category or class."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-")  # in a column of numbers
UNKNOWN = -1
REPEATED = 3  # a spelling in this many rows is not a typo
_PLAIN_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?")
_WHOLE_WITH_ZEROS = re.compile(r"([+-]?[0-9]+)\.0+")
_DECIMAL_COMMA = re.compile(r"-?[0-9]+,[0-9]+")
_FRACTION = re.compile(r"[+-]?[0-9]+\.0*[1-9][0-9]*")


def typed(text: str, decimal_mark: str) -> str:
    """Return a cell with single spaces, and with a point as its decimal mark."""
    if decimal_mark == "," and _DECIMAL_COMMA.fullmatch(text):
        return text.replace(",", ".")
    return " ".join(text.split())


def _normal(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).split())


def caseless(text: str) -> str:
    return _normal(text).casefold()


def _loose(text: str) -> str:
    """Return a key that is equal for `Yes` and `yes`, for `1` and `1.0`, and for `0` and `-0`."""
    if (value := value_of(text)) is None:
        return caseless(text)
    text = text.lstrip("+" if value else "+-")
    return whole[1] if (whole := _WHOLE_WITH_ZEROS.fullmatch(text)) else text


def value_of(text: str) -> Decimal | None:
    return Decimal(text) if _PLAIN_NUMBER.fullmatch(text) else None


def _grouped(
    counts: Mapping[str, int], key: Callable[[str], object]
) -> dict[object, dict[str, int]]:
    groups = defaultdict[object, dict[str, int]](dict)
    for text, count in counts.items():
        groups[key(text)][text] = count
    return groups


def _as_one(groups: Iterable[Mapping[str, int]]) -> dict[str, int]:
    """Add up each group's counts, under its commonest spelling, or the shortest of those."""
    return {max(g, key=lambda text: (g[text], -len(text))): sum(g.values()) for g in groups}


def merge(counts: Mapping[str, int]) -> Counter[str]:
    """Add up the rows of the spellings of each category, under its commonest spelling."""
    counts = _as_one(_grouped(counts, _normal).values())
    has_fractions = any(map(_FRACTION.fullmatch, counts))
    are_symbols = all(len(text) <= 2 or text.lower() in MISSING for text in counts)
    merged = Counter[str]()
    for group in _grouped(counts, _loose).values():
        first = next(iter(group))
        if value_of(first) is not None:
            keep_distinct = has_fractions  # 1 and 1.0, among 1.1 and 1.2
        else:  # a and A, or AA and Aa
            repeated = sum(count >= REPEATED for count in group.values())
            keep_distinct = len(first) == 1 or (are_symbols and repeated > 1)
        merged.update(group if keep_distinct else _as_one([group]))
    return merged


def count_equal_values(counts: Mapping[str, int]) -> int:
    """Count the repeated spellings that have the value of another, as `1.1` and `1.10` do."""
    repeated = {text: count for text, count in counts.items() if count >= REPEATED}
    once_each = _as_one(_grouped(repeated, _loose).values())
    groups = _grouped(once_each, value_of)
    return sum(len(g) for value, g in groups.items() if value is not None and len(g) > 1)


class Vocabulary:
    """Finds a cell among the categories: as it is typed, or else as the only one like it."""

    def __init__(self, names: Sequence[str], as_format_1: bool, are_classes: bool) -> None:
        keys: list[Callable[[str], object]] = [_normal, _loose]
        values = [value for value in map(value_of, names) if value is not None]
        if len(set(values)) == len(values):  # so no zero has been seen to matter
            keys.append(value_of)
        if as_format_1:
            keys = [_format_1_class if are_classes else _format_1_category]
        self._ways = [(key, _places(map(key, names))) for key in keys]

    def place(self, text: str) -> int:
        for key, places in self._ways:
            if (place := places.get(key(text))) is not None:
                return place
        return UNKNOWN


def _places(keys: Iterable[object]) -> dict[object, int]:
    """Map each key to its index, or to UNKNOWN if several names have that key."""
    places: dict[object, int] = {}
    for place, key in enumerate(keys):
        if key is not None:
            places[key] = UNKNOWN if key in places else place
    return places


def _format_1_class(text: str) -> str:
    whole, point, rest = text.partition(".")
    if point and whole.lstrip("-").isdecimal() and rest.isdecimal():
        return text.rstrip("0").rstrip(".")
    return caseless(text) if len(_normal(text)) > 1 else _normal(text)


def _format_1_category(text: str) -> str:
    return "" if text.lower() in MISSING else _format_1_class(text)
