"""The public interface to the collectives."""

import functools
from typing import Any

import torch

from ddp.comm.core.group import Group
from ddp.comm.ops import collectives
from ddp.comm.ops.allreduce import allreduce
from ddp.comm.paths.devices import choose_device
from ddp.comm.paths.tensors import require_dense
from ddp.mpi_library import in_a_child
from ddp_watchdog.recorders.torch_distributed.compiler import with_hidden_methods


@with_hidden_methods
class Communicator:
    """All ranks of the job. Get it from `ddp.init()`.

    Every rank must make the same calls in the same order, with the same dtype, number of values,
    `op`, `root` and `label`. If they do not, each raises `MismatchError` and no tensor changes.
    """

    def __init__(self, group: Group, local_rank: int) -> None:
        self._group = group
        self.rank = group.rank
        self.size = group.size
        self.local_rank = local_rank

    @functools.cached_property
    def device(self) -> torch.device:
        """This rank's GPU, which becomes the current one; or the CPU, if there is none."""
        return choose_device("auto", self.local_rank)

    def allreduce(self, t: torch.Tensor, op: str = "sum", label: str = "") -> torch.Tensor:
        """Reduce `t` in place and return it. `op` is sum, mean, prod, min, max, and, or, xor."""
        # Only the caller's lines can tell apart calls that have no label.
        allreduce(self._group, t, op, label, () if label else None)
        return t

    def broadcast(self, t: torch.Tensor, root: int = 0, label: str = "") -> torch.Tensor:
        """Overwrite `t` with the values of rank `root`, and return it."""
        collectives.broadcast(self._group, t, root, label)
        return t

    def allgather(self, t: torch.Tensor, label: str = "") -> torch.Tensor:
        """Return every rank's `t`, stacked along a new first dimension.

        Gradients flow back to every rank's `t`, so a backward through it is collective too.
        """
        require_dense(t, "allgather")
        rows: torch.Tensor = _Allgather.apply(t, self._group, label)  # type: ignore[no-untyped-call]
        return rows

    def any(self, flag: object, label: str = "") -> bool:
        """Whether `flag` is true on some rank. With it, all can skip a batch or stop together."""
        return bool(self.allreduce(torch.tensor(int(bool(flag)), device="cpu"), "max", label))

    def barrier(self, label: str = "") -> None:
        """Wait until every rank has arrived."""
        self._group.barrier(label)


class _Allgather(torch.autograd.Function):
    """Each rank's loss may depend on every row, so a row's gradient is the sum over the ranks."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, group: Group, label: str) -> torch.Tensor:
        ctx.group = group
        ctx.label = f"gradient of {label or 'allgather'}"
        return collectives.allgather(group, tensor, label)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        total = gradient.clone(memory_format=torch.contiguous_format)
        allreduce(ctx.group, total, "sum", ctx.label)
        return total[ctx.group.rank], None, None


class ChildCommunicator(Communicator):
    """What a spawned loader worker gets when it runs the script again. It only knows its rank."""

    def __init__(self, rank: int, size: int, local_rank: int) -> None:
        self.rank = rank
        self.size = size
        self.local_rank = local_rank

    def __getattr__(self, name: str) -> Any:
        raise in_a_child() if name == "_group" else AttributeError(name)
