"""What a rank keeps of its latest update, for the comparison at the end of the job.

By then the model may be gone, or rank 0 may have loaded its best weights to test them.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from ddp.sync import replicas
from ddp.sync.drift import weights
from ddp.sync.drift.weights import Tensors
from ddp_watchdog.model.verdict import odd_ones_out
from ddp_watchdog.recorders.torch_distributed.training.checksums import is_plain
from ddp_watchdog.report.phrases import name_ranks

_SAMPLES = 32


class Record(NamedTuple):
    """A rank's weights after its last update."""

    passes: int
    name: str  # of the parameter that the samples are from
    samples: tuple[float, ...]
    latest: tuple[float, ...]  # the same ones at the end, when the program may have aligned them
    rounding: float
    digest: str  # of all weights; empty if they were edited afterwards, or differ by rounding


class LastUpdate:
    """Keeps a few weights from the latest update. So few are cheap enough to copy every time."""

    def __init__(self) -> None:
        self.record: Record | None = None
        self.rounds = False  # the replicas have been seen to differ by rounding
        self._noted: tuple[int, str, torch.Tensor, list[int]] | None = None

    def note(self, parameters: Tensors, passes: int) -> None:
        """Copy the first values of the last parameter, just after an update."""
        if parameters:
            name = next(reversed(list(parameters)))
            self._noted = passes, name, _sample(parameters[name]), _versions(parameters)

    def settle(self, parameters: Tensors) -> None:
        """Make `record` from the latest note, before the parameters are let go."""
        noted, self._noted = self._noted, None
        if noted and all(map(is_plain, parameters.values())):
            passes, name, samples, versions = noted
            then = _numbers(samples)
            now = _numbers(_sample(parameters[name]))
            exact = then == now and versions == _versions(parameters) and not self.rounds
            digest = replicas.digest(weights.checksums(parameters)) if exact else ""
            rounding = weights.rounding_of(parameters[name].detach())
            self.record = Record(
                passes=passes, name=name, samples=then, latest=now, rounding=rounding, digest=digest
            )


def _sample(parameter: torch.Tensor) -> torch.Tensor:
    return parameter.detach().flatten()[:_SAMPLES].clone()


def _numbers(samples: torch.Tensor) -> tuple[float, ...]:
    return tuple((samples.abs() if samples.is_complex() else samples).tolist())


def _versions(parameters: Tensors) -> list[int]:
    return [parameter._version for parameter in parameters.values()]


def judge_the_end(records: Mapping[int, Record | None]) -> str:
    """Raise if the samples prove a difference, or return a warning if only the digests show one."""
    known = {rank: record for rank, record in records.items() if record}
    moments = {(record.passes, record.name) for record in known.values()}
    if len(known) < len(records) or len(moments) != 1:  # the records cannot be compared
        return ""
    odd = odd_ones_out({rank: repr(record.samples) for rank, record in known.items()})
    usual = next((r for rank, r in known.items() if rank not in odd), known[min(known)])
    gaps = (
        abs(a - b) for r in known.values() for a, b in zip(r.samples, usual.samples, strict=True)
    )
    if (gap := max(gaps)) > usual.rounding and len({r.latest for r in known.values()}) > 1:
        raise weights.diverged(usual.name, odd, gap, "after the last update", "")
    if odd := odd_ones_out({rank: r.digest for rank, r in known.items() if r.digest}):
        return f"the replicas' weights differ at the end, on {name_ranks(odd)}. {weights.ADVICE}"
    return ""
