"""What a rank tells the others about each of its calls."""

from collections.abc import Sequence
from typing import Any, NamedTuple

JOIN = "join"


class JoinedReply(NamedTuple):
    """How a rank that has called `join` takes part in a call that only the others make.

    With `tensors`, it reduces zeros of those sizes. With a name alone, it sends zeros for the
    optimizer's bucket of that name. With neither, as for a barrier, it has nothing to do.
    """

    name: str = ""
    op: int | None = None
    tensors: Sequence[tuple[int, str]] = ()  # each one's number of values, and its dtype


class Terms(NamedTuple):
    """The description of a call. It is sent as JSON."""

    op: str
    # What all ranks must agree on. Of several texts, an error shows the first that differs.
    arguments: str | list[str] = ""
    joined_reply: JoinedReply | None = None  # None if the call fails once any rank has joined

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Terms":
        op, arguments, reply = fields
        return cls(op, arguments, None if reply is None else JoinedReply(*reply))

    def key(self, name: str) -> str:
        """Return the text by which the ranks match this call, such as `allreduce "loss"`."""
        return f'{self.op} "{name}"' if name else self.op
