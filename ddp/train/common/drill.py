"""`--inject`: causes a fault on purpose, to show what the report of a real one looks like."""

import argparse
import time
from dataclasses import dataclass

from ddp_watchdog.model.errors import UsageError


@dataclass(frozen=True)
class Drill:
    """A stall or a crash on one rank at one step."""

    kind: str
    rank: int
    step: int

    @classmethod
    def parse(cls, text: str) -> "Drill":
        kind, _, rest = text.partition(":")
        fields = dict(part.strip().partition("=")[::2] for part in rest.split(","))
        numeric = all(value.isdecimal() for value in fields.values())
        if kind not in ("stall", "crash") or fields.keys() != {"rank", "step"} or not numeric:
            raise argparse.ArgumentTypeError(
                f"{text!r} is not like stall:rank=2,step=5 or crash:rank=2,step=5"
            )
        return cls(kind, int(fields["rank"]), int(fields["step"]))

    def check(self, ranks: int, steps: int) -> None:
        if self.rank >= ranks or not 1 <= self.step <= steps:
            raise UsageError(
                f"--inject names rank {self.rank} at step {self.step}, which would never happen.\n"
                f"Choose a rank from 0 to {ranks - 1} and a step from 1 to {steps}."
            )

    def strike(self, rank: int, step: int) -> None:
        if (rank, step) != (self.rank, self.step):
            return
        if self.kind == "crash":
            raise RuntimeError("a crash injected by --inject")
        while True:
            time.sleep(3600)  # a stall injected by --inject
