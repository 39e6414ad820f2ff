"""How hosts pass small records to each other, without MPI and without opening a port."""

from typing import Protocol, TypeVar

T = TypeVar("T")


class Mailbox(Protocol):
    """Named records under topics. No method raises or hangs: one that fails returns nothing."""

    @property
    def lag_s(self) -> float:
        """How long another host's record may stay unseen."""

    def write(self, topic: str, name: str, record: object) -> bool: ...

    def claim(self, topic: str, name: str, record: object = None) -> bool | None:
        """Write a record unless it exists. Of all hosts, one gets True. None if we cannot tell."""

    def names(self, topic: str) -> list[str]:
        """Ask this before reading. The empty topic lists the topics."""

    def read(self, topic: str, name: str, kind: type[T]) -> T | None: ...

    def delete(self, topic: str, name: str) -> None: ...

    def remove(self) -> None:
        """Drop everything, once the job is over."""
