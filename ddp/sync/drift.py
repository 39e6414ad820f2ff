"""Checks now and then that the replicas still hold the same weights."""

import zlib
from collections.abc import Sequence

import torch
from torch import nn

from ddp.comm import collectives
from ddp.comm.group import Group
from ddp.session import current_session
from ddp_watchdog.model.errors import DivergedError
from ddp_watchdog.model.verdict import odd_ones_out
from ddp_watchdog.report.phrases import name_ranks

CHECK_EVERY_STEPS = 250
# Relative to a parameter's largest value: what unlike CPUs can add up between two checks.
_ROUNDING = {torch.float16: 4e-3, torch.bfloat16: 2e-2}
_ROUNDING_OTHERWISE = 1e-5


def check_replicas(group: Group, named: Sequence[tuple[str, nn.Parameter]], steps: int) -> None:
    """Collective. Mends a difference of mere rounding, and raises on every rank for any other."""
    mine = torch.tensor([_checksum(parameter) for _, parameter in named], dtype=torch.int64)
    checksums = collectives.allgather(group, mine, "replica check").t().tolist()
    for (name, parameter), views in zip(named, checksums, strict=True):
        if not (odd := odd_ones_out(dict(enumerate(views)))):
            continue
        usual = next((rank for rank in range(group.size) if rank not in odd), 0)
        reference = parameter.detach().clone()
        collectives.broadcast(group, reference, usual, name)
        gap = (parameter.detach() - reference).abs().max().double().nan_to_num(torch.inf)
        gaps = collectives.allgather(group, gap, name).tolist()
        limit = _ROUNDING.get(parameter.dtype, _ROUNDING_OTHERWISE) * reference.abs().max().item()
        if far := [rank for rank, gap in enumerate(gaps) if not gap <= limit]:
            culprits = odd if len(odd) == group.size else far
            raise DivergedError(
                f"{name} differs between replicas, on {name_ranks(culprits)}, "
                f"by up to {max(gaps):.3g}.\n"
                f"It is the first such parameter, at the check after {steps} backward passes.\n"
                "Look for an update that not every rank makes alike: a learning rate, clipping, "
                "a skipped step, or weights loaded on one rank.",
                culprits,
            )
        parameter.data.copy_(reference)
        current_session().warn(
            "the replicas' weights differed by rounding, as on unlike CPUs, and were aligned."
        )


def _checksum(parameter: nn.Parameter) -> int:
    values = parameter.detach().cpu().contiguous().view(-1)
    return zlib.crc32(values.view(torch.uint8).numpy().data) if values.numel() else 0
