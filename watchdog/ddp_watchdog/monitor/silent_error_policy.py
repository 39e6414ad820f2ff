"""Turns the hosts' digests, notes and growths into findings, each of which is made once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ddp_watchdog.diagnosis.running.growth import urgent_growths
from ddp_watchdog.diagnosis.running.replicas import Comparison
from ddp_watchdog.model.finding import Finding, Trouble
from ddp_watchdog.model.trends import HostTrends
from ddp_watchdog.report.explain import silent_errors as words

_MOST_MODELS = 4096
_TO_GATHER_S = 1.5  # for the other ranks to say the same, on top of the age of their records


class SilentErrorPolicy:
    """A kind of trouble is told again only for ranks that it has not named."""

    def __init__(self) -> None:
        self._comparisons: dict[str, Comparison] = defaultdict(Comparison)
        self._named: dict[Trouble, set[int]] = {}
        self._noticed_at_s: dict[Trouble, float] = {}

    def note(self, finding: Finding) -> None:
        """Remember what has been said."""
        self._named.setdefault(finding.kind, set()).update(finding.ranks)

    def decide(
        self, hosts: Sequence[HostTrends], age_s: float, now_s: float, *, ended: str = ""
    ) -> Iterator[Finding]:
        """`ended` is "well" or "badly" at the job's end, when there is no more to wait for."""
        yield from self._compare_replicas(hosts, has_finished=ended == "well")

        def has_gathered(kind: Trouble) -> bool:
            noticed_at_s = self._noticed_at_s.setdefault(kind, now_s)
            has_waited = bool(ended) or now_s - noticed_at_s >= _TO_GATHER_S + age_s
            return has_waited and kind not in self._named

        nonfinite = {rank: note for host in hosts for rank, note in host.nonfinite.items()}
        if nonfinite and has_gathered(Trouble.NONFINITE):
            yield words.nonfinite_finding(nonfinite)
        same_order = {rank: note for host in hosts for rank, note in host.same_order.items()}
        if same_order and has_gathered(Trouble.SAME_ORDER):
            yield words.same_order_finding(same_order)
        growths = [growth for host in hosts for growth in host.growths]
        if not ended and (
            urgent := urgent_growths(growths, self._named.get(Trouble.MEMORY, set()))
        ):
            yield words.memory_finding(urgent)

    def _compare_replicas(
        self, hosts: Sequence[HostTrends], has_finished: bool
    ) -> Iterator[Finding]:
        changed = set()
        for host in hosts:
            for rank, digest in host.digests:
                whole = digest._replace(weights=host.weights[digest.weights])
                self._comparisons[digest.model].add(rank, whole)
                changed.add(digest.model)
        for name in list(self._comparisons)[:-_MOST_MODELS]:
            del self._comparisons[name]
        models = {model.model: model for host in hosts for model in host.models}
        for name in sorted(self._comparisons if has_finished else changed):
            comparison = self._comparisons[name]
            comparison.compare()
            divergence = comparison.divergence(has_finished)
            if divergence and self._is_new(Trouble.DIVERGED, divergence.ranks):
                yield words.diverged_finding(divergence, models.get(name))
            if self._is_new(Trouble.SAME_DATA, ranks := comparison.with_the_same_data()):
                yield words.same_data_finding(ranks, comparison.step, models.get(name))

    def _is_new(self, kind: Trouble, ranks: Sequence[int]) -> bool:
        return not self._named.get(kind, set()).issuperset(ranks)
