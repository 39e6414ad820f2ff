"""Follows one host's ranks over the run, and makes the host's record of their trends."""

from collections import defaultdict
from collections.abc import Callable

from ddp_watchdog.diagnosis.running.growth import find_growths
from ddp_watchdog.diagnosis.running.history import History
from ddp_watchdog.model.evidence import JobSnapshot
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.model.training import Digest, Model, NonFinite, SameOrder
from ddp_watchdog.model.trends import (
    Growth,
    HostTimes,
    HostTrends,
    Pace,
    Reading,
    SampleRequest,
    Samples,
)
from ddp_watchdog.sources.source import RunningSource

_GROWTH_EVERY_S = 2.0
# Of older digests, only those of every second update are sent, then of every fourth, and so on.
# That keeps the record small, and yet any two hosts' records have some updates in common.
_DIGESTS_AT_EACH_SPACING = 48
_MOST_MODELS = 8


class TrendCollector:
    """Call `look` after each look at the job."""

    def __init__(self, source: RunningSource) -> None:
        self._source = source
        self._job = JobSnapshot(0, {})
        self._now_s = self._sent_at_s = 0.0
        self._histories: dict[int, History] = defaultdict(History)
        self._readings: dict[int, Reading] = {}
        self._digests: list[tuple[float, int, Digest]] = []  # with when, and from which rank
        self._models: list[Model] = []
        self._nonfinite: dict[int, NonFinite] = {}
        self._same_order: dict[int, SameOrder] = {}
        self._growths: tuple[Growth, ...] = ()
        self._growths_at_s = 0.0
        self.is_sampling = False  # until a record has had the samples
        self._request_id: int | None = None
        self._samples: Callable[[], Samples | None] = lambda: None

    def look(self, job: JobSnapshot, now_s: float) -> None:
        self._job, self._now_s = job, now_s
        for number, rank in job.ranks.items():
            with ignoring(OSError):  # a rank that has not yet joined the job has no journal
                self._take_notes(number, now_s)
                if rank.alive and not rank.finalising:
                    self._readings[number] = self._source.reading(number)
                    self._histories[number].add(rank, self._readings[number], now_s)

    def _take_notes(self, rank: int, now_s: float) -> None:
        for note in self._source.new_notes(rank):
            if isinstance(note, Digest):
                self._digests.append((now_s, rank, note))
            elif isinstance(note, Model):
                self._models = [*self._models, note][-_MOST_MODELS:]
            elif isinstance(note, NonFinite):
                self._nonfinite.setdefault(rank, note)
            else:
                self._same_order.setdefault(rank, note)

    def sample(self, request: SampleRequest) -> None:
        """Begin to take those samples, unless that has been done. A later record has them."""
        if request.id != self._request_id:
            self._request_id = request.id
            self._samples = self._source.start_sampling(request)
            self.is_sampling = True

    def trends(self, keep_s: float) -> HostTrends:
        """Make the record. A digest is in it for `keep_s`, in case the reader misses some."""
        now_s = self._now_s
        running = {n: r for n, r in self._job.ranks.items() if r.alive and not r.finalising}
        if now_s >= self._growths_at_s + _GROWTH_EVERY_S:
            self._growths_at_s = now_s
            growths = find_growths(running, self._histories, self._source.free_bytes, now_s)
            self._growths = ()
            with ignoring(Exception):
                self._growths = tuple(growths)
        paces = (
            Pace(
                rank=number,
                host=rank.host,
                windows=self._histories[number].windows(now_s) if number in running else {},
                step=rank.step,
                on_gpu=reading.account.on_gpu,
                is_bound=reading.is_bound,
            )
            for number, rank in self._job.ranks.items()
            if (reading := self._readings.get(number))
        )
        digests, weights = self._digests_to_send(now_s - keep_s)
        samples = self._samples()
        self.is_sampling &= samples is None
        return HostTrends(
            written=now_s,
            paces=tuple(paces),
            growths=self._growths,
            digests=digests,
            weights=weights,
            models=tuple(self._models),
            nonfinite=dict(self._nonfinite),
            same_order=dict(self._same_order),
            samples=samples,
        )

    def _digests_to_send(
        self, since_s: float
    ) -> tuple[tuple[tuple[int, Digest], ...], dict[str, str]]:
        latest = {(rank, digest.model): digest.updates for _, rank, digest in self._digests}

        def is_kept(seen_at: float, rank: int, digest: Digest) -> bool:
            spacing = digest.updates & -digest.updates  # its largest factor that is a power of two
            age = latest[rank, digest.model] - digest.updates
            is_recent = not spacing or age < _DIGESTS_AT_EACH_SPACING * spacing
            return seen_at >= self._sent_at_s or (seen_at >= since_s and is_recent)

        self._digests = [entry for entry in self._digests if is_kept(*entry)]
        self._sent_at_s = self._now_s
        keys = {
            text: str(place)
            for place, text in enumerate({digest.weights for _, _, digest in self._digests})
        }
        digests = ((rank, d._replace(weights=keys[d.weights])) for _, rank, d in self._digests)
        return tuple(digests), {key: text for text, key in keys.items()}

    def times(self, host: str) -> HostTimes:
        timelines = {rank: history.timeline() for rank, history in self._histories.items()}
        return HostTimes(host, {rank: parts for rank, parts in timelines.items() if parts})
