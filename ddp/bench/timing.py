"""Times contenders in turns, so that changes in the machine's load affect them all alike."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch

from ddp.comm.communicator import Communicator

Name = TypeVar("Name")


class Spread(NamedTuple):
    """The median of some measurements, with their quartiles."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        if len(values) == 1:  # `quantiles` needs two
            values = [*values, *values]
        low, median, high = statistics.quantiles(values, method="inclusive")
        return cls(median, low, high)

    @classmethod
    def of_ratios(cls, above: Sequence[float], below: Sequence[float]) -> "Spread":
        """Return the spread of the ratios between measurements of the same round."""
        return cls.of([a / b for a, b in zip(above, below, strict=True)])


def interleave(
    comm: Communicator, contenders: Mapping[Name, Callable[[], object]], rounds: int, turn_s: float
) -> dict[Name, list[float]]:
    """Return each contender's seconds for a call on the slowest rank, in each round. Collective.

    A turn is one untimed call, and then as many as fill about `turn_s`.
    """

    def turn(call: Callable[[], object], repeats: int) -> float:
        call()
        comm.barrier("turn")
        started = time.perf_counter()
        for _ in range(repeats):
            call()
        elapsed = torch.tensor(time.perf_counter() - started, dtype=torch.float64)
        return comm.allreduce(elapsed, "max", "turn").item() / repeats

    repeats = {name: math.ceil(turn_s / turn(call, 1)) for name, call in contenders.items()}
    times: dict[Name, list[float]] = {name: [] for name in contenders}
    order = list(contenders)
    for _ in range(rounds):
        for name in order:
            times[name].append(turn(contenders[name], repeats[name]))
        order = [*order[1:], order[0]]
    return times
