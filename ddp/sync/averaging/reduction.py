"""The settings by which gradients are combined: the mean or the sum, exact or compressed."""

from dataclasses import dataclass

import torch

from ddp.comm.core.group import Group
from ddp.comm.paths import compression, transfers
from ddp_watchdog.model.errors import UsageError

DEFAULT_LOW_RANK = 4


@dataclass(frozen=True)
class Reduction:
    """How gradients are combined over the ranks."""

    mean: bool = True  # or the sum
    wire: torch.dtype | None = None  # a 16-bit float that is sent in place of full precision
    low_rank: int = 0  # the rank of PowerSGD's factors, or 0 for no PowerSGD

    @classmethod
    def named(cls, compress: str | None, rank: int | None) -> "Reduction":
        """Check and convert the wrapper's `compress` and `compress_rank`."""
        names = [*compression.WIRE_TYPES, "powersgd"]
        if compress is not None and compress not in names:
            raise UsageError(f"compress is {compress!r}.\nGive one of {names}, or None.")
        if rank is not None and compress != "powersgd":
            raise UsageError('compress_rank is for PowerSGD.\nAdd compress="powersgd", or drop it.')
        if rank is not None and (type(rank) is not int or rank < 1):
            raise UsageError(f"compress_rank is {rank!r}.\nGive a whole number from 1, such as 4.")
        if compress == "powersgd":
            return cls(low_rank=rank or DEFAULT_LOW_RANK)
        return cls(wire=compression.WIRE_TYPES.get(compress or ""))

    def low_rank_on(self, group: Group) -> int:
        """Return PowerSGD's rank for that group. On one host there is no link to spare, so 0."""
        return self.low_rank if len(group.hosts) > 1 else 0

    def scale(self, ranks: int) -> float:
        return 1 / ranks if self.mean else 1.0

    def wire_for(self, flat: torch.Tensor) -> torch.dtype | None:
        """Return the dtype that this tensor is compressed to, or None if it is sent as it is."""
        return self.wire if flat.dtype in compression.COMPRESSIBLE else None


def average_over(path: transfers.DataPath, flat: torch.Tensor, reduction: Reduction) -> None:
    """Replace `flat` by its mean or its sum over the path's ranks, inside a call."""
    if path.size == 1:
        return
    if wire := reduction.wire_for(flat):
        compression.scaled_sum(path, flat, reduction.scale(path.size), wire)
    else:
        path.allreduce(flat, "mean" if reduction.mean else "sum")
