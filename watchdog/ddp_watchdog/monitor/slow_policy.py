"""Takes a suspicion that a job is slow through its sampling, and on to a finding."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from ddp_watchdog.diagnosis.running.history import PARTS, SCALES_S
from ddp_watchdog.diagnosis.running.reasons import find_reason, what_to_sample
from ddp_watchdog.diagnosis.running.slowness import Pattern, Suspicion, suspect
from ddp_watchdog.model.finding import Finding, Why
from ddp_watchdog.model.log import log
from ddp_watchdog.model.trends import HostTrends, Pace, SampleRequest
from ddp_watchdog.report.explain.slowness import slow_finding

# For a large loss, the samples are taken early, while the rest of the window fills.
_EARLY_PARTS, _LARGE_LOSS = 3, 0.3
# A record is compared only if its window must overlap ours. Otherwise a change in the pace of all
# ranks would look like a difference between them.
_OLDEST = 0.6  # of the length of a window
_TO_ANSWER_S = 15.0
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 20.0, 1800.0  # before the same suspicion is looked into again


@dataclass(frozen=True)
class _Inquiry:
    """A suspicion whose samples have been asked for."""

    suspicion: Suspicion
    request: SampleRequest
    asked_at_s: float


class SlowPolicy:
    """Names each slow rank once, and each trouble that all ranks share once."""

    def __init__(self, ask: Callable[[SampleRequest], None], first_id: int) -> None:
        self._ask = ask
        self._ids = itertools.count(first_id)
        self._inquiry: _Inquiry | None = None
        self._named: set[int] = set()
        self._shared: set[Why | None] = set()
        # Stacks take about a second of CPU time. So after some were taken in vain, only a large
        # loss through a whole window gets more for a while.
        self._wary_until_s = 0.0
        self._wary_for_s = _FIRST_PAUSE_S
        self._pauses: dict[object, tuple[float, float]] = {}  # until when, and for how long

    @property
    def awaits_samples(self) -> bool:
        return self._inquiry is not None

    def note(self, finding: Finding, size: int) -> None:
        """Remember what has been said."""
        if 0 < len(finding.ranks) < size:
            self._named.update(finding.ranks)
        else:
            self._shared.add(finding.why)

    def decide(
        self, hosts: Sequence[HostTrends], size: int, age_s: float, now_s: float
    ) -> Finding | None:
        """`age_s` is how old the oldest of the records may be."""
        paces = {pace.rank: pace for host in hosts for pace in host.paces}
        if len(paces) < size:  # the slowest rank may be on a host that we have not heard from
            return None
        inquiry = self._inquiry
        for scale_s in SCALES_S:
            if inquiry and scale_s >= inquiry.suspicion.scale_s:
                return self._conclude(inquiry, hosts, paces, age_s, now_s)
            found = self._suspect(paces, scale_s, _EARLY_PARTS, age_s)
            is_wary = now_s < self._wary_until_s
            if found and (found.lost < _LARGE_LOSS or is_wary):
                found = self._suspect(paces, scale_s, PARTS, age_s)
            if found and found.lost < _LARGE_LOSS and is_wary:
                continue
            if found and now_s >= self._pauses.get(_key(found), (0.0, 0.0))[0]:
                # Many a healthy job waits this much, so stacks are left until they are needed.
                self._inquire(found, now_s, wants_stacks=found.pattern is not Pattern.ALL_WAIT)
                break
        return None

    def _inquire(self, suspicion: Suspicion, now_s: float, wants_stacks: bool) -> None:
        request = what_to_sample(suspicion, next(self._ids))
        request = request if wants_stacks else replace(request, ranks=())
        self._inquiry = _Inquiry(suspicion, request, now_s)
        log.debug(
            "sampling for %s, %.0f%% lost: %s", suspicion.pattern, 100 * suspicion.lost, request
        )
        self._ask(request)

    def _suspect(
        self, paces: Mapping[int, Pace], scale_s: int, parts: int, age_s: float
    ) -> Suspicion | None:
        """Return a suspicion of something that has not been said yet."""
        if not (found := suspect(list(paces.values()), len(paces), scale_s, parts)):
            return None
        if age_s > _OLDEST * PARTS * min(part.seconds for part in found.usual.values()):
            return None
        if found.pattern is Pattern.SOME_RANKS:
            new = tuple(rank for rank in found.ranks if rank not in self._named)
            return replace(found, ranks=new) if new else None
        why = {Pattern.ALL_READ: Why.INPUT, Pattern.ALL_QUEUE: Why.CPU}.get(found.pattern)
        return None if why and why in self._shared else found

    def _conclude(
        self,
        inquiry: _Inquiry,
        hosts: Sequence[HostTrends],
        paces: Mapping[int, Pace],
        age_s: float,
        now_s: float,
    ) -> Finding | None:
        first, request = inquiry.suspicion, inquiry.request
        samples = [host.samples for host in hosts if host.samples and host.samples.id == request.id]
        is_overdue = now_s - inquiry.asked_at_s > 2 * (request.seconds + age_s) + _TO_ANSWER_S
        if len(samples) < len(hosts) and not is_overdue:
            return None

        def still_holds(parts: int) -> Suspicion | None:
            found = self._suspect(paces, first.scale_s, parts, age_s)
            is_same = found and found.pattern is first.pattern and first.ranks[0] in found.ranks
            return found if is_same else None

        confirmed = still_holds(PARTS)
        if not (confirmed or is_overdue) and still_holds(_EARLY_PARTS):
            return None
        self._inquiry = None
        if not confirmed:
            if request.ranks:
                self._wary_for_s = min(2 * self._wary_for_s, _LONGEST_PAUSE_S)
                self._wary_until_s = now_s + self._wary_for_s
            return None
        _, pause_s = self._pauses.get(_key(first), (0.0, _FIRST_PAUSE_S))
        self._pauses[_key(first)] = now_s + pause_s, min(2 * pause_s, _LONGEST_PAUSE_S)
        if not (slowness := find_reason(confirmed, samples, paces[first.ranks[0]])):
            return None
        if first.pattern is Pattern.ALL_WAIT:
            if slowness.why in self._shared or (
                slowness.ranks and self._named >= {*slowness.ranks}
            ):
                return None
            if slowness.ranks and not request.ranks:  # they are late in turns
                self._inquire(replace(confirmed, ranks=slowness.ranks), now_s, wants_stacks=True)
                return None
        return slow_finding(slowness, paces)


def _key(suspicion: Suspicion) -> object:
    """A larger loss is another suspicion, so that a link which turns slow is looked at at once."""
    return suspicion.pattern, suspicion.ranks[0], round(5 * suspicion.lost)
