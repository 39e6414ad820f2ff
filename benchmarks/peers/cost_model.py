"""Predicts a step's time on any number of hosts, from figures that `ddp bench` prints."""

import math
from dataclasses import dataclass

_BUCKET_BYTES = 4 << 20
_OVERLAPPED = 1 / 3  # of a step: the part of backward that follows the first bucket


@dataclass(frozen=True)
class Cluster:
    compute_s: float  # a step with no sync
    latency_s: float  # of a 4 B allreduce on two hosts
    bytes_per_s: float  # of a large allreduce on two hosts

    def step_s(self, hosts: int, gradient_bytes: int, spare_core: bool) -> float:
        """A bucket costs a roll call, a reduce-scatter and an allgather, each of log2 rounds."""
        calls = 3 * math.ceil(gradient_bytes / _BUCKET_BYTES) + 2
        delay_s = calls * math.ceil(math.log2(hosts)) * self.latency_s / 2
        transfer_s = 2 * (hosts - 1) / hosts * gradient_bytes / self.bytes_per_s
        hidden_s = _OVERLAPPED * self.compute_s if spare_core else 0.0
        return self.compute_s + max(delay_s + transfer_s - hidden_s, 0.0)
