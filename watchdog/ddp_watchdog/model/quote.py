"""A line of a log, as a report quotes it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Quote:
    """Lines count from 1, as in `grep -n`."""

    file: str
    line: int
    text: str

    def precedes(self, other: "Quote") -> bool:
        """The lines of different files have no order, since no clocks are compared."""
        return self.file == other.file and self.line < other.line
