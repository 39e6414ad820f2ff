"""What identifies an allreduce, apart from its values."""

from typing import NamedTuple

import torch


class AllreduceSpec(NamedTuple):
    """The arguments that a plan for an allreduce is made for."""

    op: str
    label: str
    dtype: torch.dtype
    size: int  # in bytes
    arguments: str  # in words, as the argument check compares them
