"""Predicts a step's time on any number of hosts, from figures that `ddp bench` prints."""

import math
from dataclasses import dataclass

_BUCKET_BYTES = 4 << 20


@dataclass(frozen=True)
class Cluster:
    compute_s: float  # a step with no sync
    latency_s: float  # of a 4 B allreduce on two hosts
    bytes_per_s: float  # of a large allreduce on two hosts

    def step_s(self, hosts: int, gradient_bytes: int) -> float:
        """A bucket costs an argument check, a reduce-scatter and an allgather: log2 rounds each."""
        calls = 3 * math.ceil(gradient_bytes / _BUCKET_BYTES) + 2
        delay_s = calls * math.ceil(math.log2(hosts)) * self.latency_s / 2
        transfer_s = 2 * (hosts - 1) / hosts * gradient_bytes / self.bytes_per_s
        return self.compute_s + delay_s + transfer_s
