"""The public face of the collectives."""

import functools

import torch

from ddp.comm import collectives, gpus
from ddp.comm.group import Group


class Communicator:
    """All ranks of the job. Get it from `ddp.init()`.

    Every rank must make the same calls in the same order, with the same dtype, number of values,
    `op`, `root` and `label`. If they do not, each raises `MismatchError` and no data moves.
    """

    def __init__(self, group: Group, local_rank: int) -> None:
        self._group = group
        self.rank = group.rank
        self.size = group.size
        self.local_rank = local_rank

    @functools.cached_property
    def device(self) -> torch.device:
        """This rank's GPU, which becomes the current one; or the CPU, if there is none."""
        return gpus.choose_device("auto", self.local_rank)

    def allreduce(self, t: torch.Tensor, op: str = "sum", label: str = "") -> torch.Tensor:
        """Reduce `t` in place and return it. `op` is sum, mean, prod, min, max, and, or, xor."""
        collectives.allreduce(self._group, t, op, label)
        return t

    def broadcast(self, t: torch.Tensor, root: int = 0, label: str = "") -> torch.Tensor:
        """Overwrite `t` with the values of rank `root`, and return it."""
        collectives.broadcast(self._group, t, root, label)
        return t

    def allgather(self, t: torch.Tensor, label: str = "") -> torch.Tensor:
        """Return every rank's `t`, stacked along a new first dimension."""
        return collectives.allgather(self._group, t, label)

    def barrier(self, label: str = "") -> None:
        """Wait until every rank has arrived."""
        self._group.barrier(label)
