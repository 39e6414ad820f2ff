"""The learning rate at each step."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    """A linear warm-up, and then a cosine or a constant rate."""

    peak: float
    steps: int
    warmup_steps: int
    cosine: bool

    def rate(self, step: int) -> float:
        """Return the learning rate of a step, counted from 1. No step gets a rate of zero."""
        if step <= self.warmup_steps:
            return self.peak * step / self.warmup_steps
        if not self.cosine:
            return self.peak
        done = (step - 1 - self.warmup_steps) / (self.steps - self.warmup_steps)
        return self.peak * (1 + math.cos(math.pi * done)) / 2
