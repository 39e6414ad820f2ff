"""Adds up each step's loss over the ranks, and ends a run whose loss is NaN or infinite."""

import math
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ddp.comm.core.group import Group
from ddp.comm.ops import collectives
from ddp.comm.paths import gpus
from ddp.data.loader import Batch
from ddp_watchdog.model.errors import DdpError
from ddp_watchdog.recorders.torch_distributed import gpu
from ddp_watchdog.report.phrases import name_ranks


class _Unread(NamedTuple):
    """This rank's term of a step's loss, which may still be being copied from the GPU."""

    term: torch.Tensor
    arrived: Any  # the GPU event that follows the copy
    step: int
    samples: int
    log: Callable[[float], None]


def steps_of_lag(device: torch.device) -> int:
    """Return how many steps late a loss is read. Reading it at once would leave a GPU idle."""
    return int(device.type != "cpu")


class Losses:
    """Reads each step's loss from all ranks, and logs it. Every method is collective."""

    def __init__(self, world: Group, device: torch.device) -> None:
        self._world = world
        self._device = device
        self._lag = steps_of_lag(device)
        self._unread: deque[_Unread] = deque()

    def add(self, term: torch.Tensor, batch: Batch, log: Callable[[float], None]) -> None:
        """Queue this rank's term. `log` gets the global mean loss once it is known to be finite."""
        on_host = term.to("cpu", non_blocking=True)
        arrived = gpu.mark(self._device)
        self._unread.append(_Unread(on_host, arrived, batch.step, batch.global_size, log))
        while len(self._unread) > self._lag:
            self._read(self._unread.popleft())

    def catch_up(self) -> None:
        """Read all queued losses. Call it before the state is saved or evaluated."""
        while self._unread:
            self._read(self._unread.popleft())

    def _read(self, unread: _Unread) -> None:
        world = self._world
        gpus.wait_for(unread.arrived)
        terms: list[float] = collectives.allgather(world, unread.term, "loss").tolist()
        broken = [rank for rank, value in enumerate(terms) if not math.isfinite(value)]
        if world.rank in broken:
            everyone = len(broken) == min(world.size, unread.samples)
            raise DdpError(
                f"The loss is {'NaN' if math.isnan(terms[world.rank]) else 'infinite'} "
                f"at step {unread.step}. It began on {name_ranks(broken)}.\n"
                + ("Lower --lr, or set --clip-norm. " if everyone else "")
                + "Look for NaN or infinity in the data."
            )
        if broken:
            # The ranks that raised never come here, so this waits until the watchdog ends the job.
            world.barrier("loss check")
        unread.log(sum(terms))
