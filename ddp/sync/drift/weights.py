"""Compares tensors that should be equal on all ranks."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ddp.comm.core.group import Group
from ddp.comm.ops import collectives
from ddp_watchdog.model.errors import DivergedError
from ddp_watchdog.model.verdict import odd_ones_out
from ddp_watchdog.report.phrases import name_ranks

Tensors = Mapping[str, torch.Tensor]
Checksums = dict[str, list[int]]

# Relative to a tensor's largest value: how far different CPUs can drift between two checks.
_ROUNDING = {torch.float16: 4e-3, torch.bfloat16: 2e-2}
_ROUNDING_OTHERWISE = 1e-5
_WORDS = {1: torch.uint8, 2: torch.int16}
ADVICE = (
    "Look for an update that not every rank makes alike: a learning rate, clipping, a skipped "
    "step, or weights loaded on one rank. If it is meant, set DDP_CHECK_REPLICAS=0."
)


def checksums(tensors: Tensors) -> Checksums:
    """Return two sums of each tensor's bits, computed on its own device.

    The second takes only every seventh word, so that it notices values in another order.
    """
    sums = {}
    for name, tensor in tensors.items():
        values = tensor.detach().resolve_conj().contiguous().view(-1)
        if values.numel():
            words = values.view(_WORDS.get(values.itemsize, torch.int32))
            sums[name] = words.sum(dtype=torch.int32), words[::7].sum(dtype=torch.int32)
    return {name: [int(whole), int(part)] for name, (whole, part) in sums.items()}


def differing(group: Group, mine: Mapping[str, Any]) -> list[str]:
    """Return the keys that all ranks have, but with different values. Collective."""
    everyones = group.exchange(mine, "replica check")
    shared = (key for key in everyones[0] if all(key in values for values in everyones))
    return [key for key in shared if any(v[key] != everyones[0][key] for v in everyones)]


def rounding_of(tensor: torch.Tensor) -> float:
    """Return the largest difference in this tensor that rounding can explain."""
    largest: float = tensor.abs().max().item()
    return _ROUNDING.get(tensor.dtype, _ROUNDING_OTHERWISE) * largest


class Comparison(NamedTuple):
    """How the ranks' copies of one tensor differ from that of the majority."""

    culprits: list[int]  # the ranks of the world that are further off than rounding explains
    largest_gap: float
    usual: torch.Tensor  # the majority's values, or on a tie those of the first rank


def compare_with_majority(group: Group, name: str, tensor: torch.Tensor) -> Comparison:
    """Measure each rank's distance from the values that most ranks have. Collective."""
    views = group.exchange(checksums({name: tensor})[name], "replica check")
    odd = odd_ones_out(dict(enumerate(map(tuple, views))))
    usual = tensor.detach().clone()
    collectives.broadcast(group, usual, min(set(range(group.size)) - set(odd), default=0), name)
    own_gap = (tensor.detach() - usual).abs().max().double().nan_to_num(torch.inf)
    gaps = collectives.allgather(group, own_gap, name).tolist()
    limit = rounding_of(usual)
    far = [rank for rank, gap in enumerate(gaps) if not gap <= limit]  # the limit may be NaN
    is_tie = len(odd) == group.size
    culprits = odd if far and is_tie else far
    return Comparison([group.members[rank] for rank in culprits], max(gaps), usual)


def align(group: Group, then: Tensors, now: Tensors, when: str, cause: str = "") -> None:
    """Raise if the tensors `then` differ between the ranks by more than rounding. Collective.

    Otherwise take that difference out of `now`, which holds the same weights as they are now.
    """
    # Decided first, since another rank may soon write to weights that we share.
    moved = {name for name, t in then.items() if not torch.equal(t.to(now[name].device), now[name])}
    for name, tensor in then.items():
        culprits, gap, usual = compare_with_majority(group, name, tensor)
        if culprits:
            raise diverged(name, culprits, gap, when, cause)
        weights = now[name].data
        if name in moved:
            weights.add_((usual - tensor.detach()).to(weights.device))
        else:
            weights.copy_(usual)
        group.warn(
            "the replicas' weights differed by rounding, as on unlike CPUs, and were aligned."
        )


def diverged(
    name: str, culprits: Sequence[int], gap: float, when: str, cause: str
) -> DivergedError:
    return DivergedError(
        f"{name} differs between replicas, on {name_ranks(culprits)}, by up to {gap:.3g}.\n"
        f"It is the first such parameter, at the check {when}.\n{cause or ADVICE}",
        culprits,
    )
