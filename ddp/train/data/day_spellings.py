"""The days that a date's spelling may stand for."""

import datetime
import functools
import re

DAY_FIRST = "day first"
MONTH_FIRST = "month first"
YEAR_FIRST = "year first"
CERTAIN = ""
_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {name[:size]: n for n, name in enumerate(_MONTHS.split(), 1) for size in (3, 4, 9)}
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ")
_ORDINAL = re.compile(r"(?<=\d)(st|nd|rd|th)\b( of)?")
_FIELDS = {
    "d": r"(?P<day>\d\d?)",
    "m": r"(?P<month>\d\d?)",
    "y": r"(?P<year>\d\d(\d\d)?)",
    "year": r"(?P<year>\d{4})",
    "name": r"(?P<month>[a-z]{3,9})",
    "gap": r"(?P<gap>[-/.]|\. )",
    "_": r"[-/., ]*",
}
_FORMS = [
    (order, re.compile(form.format_map(_FIELDS)))
    for order, form in [
        (CERTAIN, "{year}{gap}{m}(?P=gap){d}"),
        (CERTAIN, "{d}{_}{name}{_}{y}"),
        (CERTAIN, "{name}{_}{d}[-/., ]+{y}"),
        (CERTAIN, "{year}{_}{name}{_}{d}"),
        (CERTAIN, "{name}{_}{year}"),
        (CERTAIN, r"{year}[-/](?P<month>\d\d)"),
        (CERTAIN, r"(?P<year>(19|20)\d\d)(?P<month>\d\d)(?P<day>\d\d)"),
        (DAY_FIRST, "{d}{gap}{m}(?P=gap){y}"),
        (MONTH_FIRST, "{m}{gap}{d}(?P=gap){y}"),
        (YEAR_FIRST, r"(?P<year>\d\d){gap}(?P<month>\d\d)(?P=gap)(?P<day>\d\d)"),
    ]
]
_VERSION = re.compile(r"\d\.\d\d?\.\d\d|\d\d\.\d\.\d\d")
_NUMBER_OR_SCHOOL_YEAR = re.compile(r"\d{8}|\d{4}[-/]\d\d")
_EPOCH = datetime.date(1970, 1, 1).toordinal()
_LEAP_CENTURY = 2000

Day = tuple[int, int, int]  # its year, which may have two digits, its month and its day


@functools.lru_cache(maxsize=8192)
def readings(text: str) -> dict[str, Day]:
    """Return the day that a lower-case text means under each order of day and month that fits."""
    text = _ORDINAL.sub("", _WEEKDAY.sub("", text))
    found = {}
    for order, form in _FORMS:
        if match := form.fullmatch(text):
            fields = match.groupdict()
            name = fields["month"]
            year = int(fields["year"])
            month = int(name) if name.isdecimal() else _MONTH_NUMBERS.get(name, 0)
            day = year, month, int(fields.get("day", 1))
            try:
                day_number(day, _LEAP_CENTURY)
            except ValueError:
                continue
            found[order] = day
    return found


def may_be_version(text: str) -> bool:
    return bool(_VERSION.fullmatch(text))


def may_be_no_date(text: str) -> bool:
    return may_be_version(text) or bool(_NUMBER_OR_SCHOOL_YEAR.fullmatch(text))


def full_year(year: int, first_year: int) -> int:
    """Place a year of two digits in the 100 years that begin with `first_year`."""
    return year if year >= 100 else first_year + (year - first_year) % 100


def day_number(day: Day, first_year: int) -> int:
    """Count the days since the start of 1970."""
    year, month, day_of_month = day
    return datetime.date(full_year(year, first_year), month, day_of_month).toordinal() - _EPOCH
