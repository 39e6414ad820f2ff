"""A collection of the objects that belong to the program's live models."""

from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class Registry(Generic[T]):
    """Keeps its members in the order of their arrival, and lets one leave at any moment.

    A member leaves when the garbage collector finds its model, which may be in the middle of any
    line. A loop over a list would then pass over the next member, on that rank alone.
    """

    def __init__(self) -> None:
        self._members: dict[T, bool] = {}

    def add(self, member: T) -> None:
        self._members[member] = True

    def discard(self, member: T) -> bool:
        """Remove the member, and return whether this call was the one that did."""
        return self._members.pop(member, False)

    def __contains__(self, member: object) -> bool:
        return member in self._members

    def __iter__(self) -> Iterator[T]:
        return filter(self._members.__contains__, list(self._members))

    def __len__(self) -> int:
        return len(self._members)
