"""Orders deaths on different hosts.

Their clocks are unrelated. But no rank leaves a checked collective before every rank has entered
it, so a call that two ranks shared bounds how far one's clock can be ahead of the other's.
"""

import math
from collections.abc import Sequence

from ddp_watchdog.model.evidence import Counts, Kind, RankSnapshot

_LATEST_CALLS = 8  # over a longer time, the clocks could have drifted


def host_that_died_first(
    by_host: Sequence[Sequence[RankSnapshot]], margin_s: float
) -> Sequence[RankSnapshot] | None:
    """Return one host's dead ranks, if those of every other host were seen alive later."""

    def precede(early: Sequence[RankSnapshot], late: Sequence[RankSnapshot]) -> bool:
        return all(_outlived_by_s(rank, early[0]) > margin_s for rank in late)

    first = by_host[0]
    for other in by_host[1:]:
        first = first if precede(first, other) else other
    return first if all(other is first or precede(first, other) for other in by_host) else None


def fell_after_a_kill(
    failed: RankSnapshot, killed_elsewhere: Sequence[RankSnapshot], margin_s: float
) -> bool:
    """Whether the rank's fatal signal came from MPI losing a killed peer, as happens with UCX.

    `died_first` here implies Hydra. Hydra kills on no other host while the failed rank's monitor
    holds its output open, so a kill at the same moment did not come from the launcher.
    """
    inside_mpi = failed.failure and failed.failure.kind == "signal" and failed.waits
    return bool(inside_mpi and failed.seen_alive_at is not None) and any(
        rank.died_first and rank.died_silently and _outlived_by_s(rank, failed) <= margin_s
        for rank in killed_elsewhere
    )


def _outlived_by_s(survivor: RankSnapshot, dead: RankSnapshot) -> float:
    """Return a lower bound on how long `survivor` lived after `dead` died."""
    if survivor.seen_alive_at is None or dead.died_at is None:
        return -math.inf
    entered = {(call.comm, call.seq): call.started for call in dead.recent[-_LATEST_CALLS:]}
    leads = (
        call.ended - entered[call.comm, call.seq]
        for call in survivor.recent
        if call.kind is Kind.CHECKED
        and call.op != "init"
        and (call.comm, call.seq) in entered
        and call.ended
        and call.seq <= survivor.counts.get(call.comm, Counts()).completed
    )
    return survivor.seen_alive_at - min(leads, default=math.inf) - dead.died_at
