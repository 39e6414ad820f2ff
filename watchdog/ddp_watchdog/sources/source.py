"""What a source of evidence must give, whether it reads journals or only looks from outside."""

from collections.abc import Callable
from typing import Protocol

from ddp_watchdog.diagnosis.silence import Work
from ddp_watchdog.journal.folder import Identity
from ddp_watchdog.model.evidence import JobSnapshot, RankSnapshot
from ddp_watchdog.model.host_evidence import Sample
from ddp_watchdog.model.training import Note
from ddp_watchdog.model.trends import Limit, Reading, SampleRequest, Samples


class EvidenceSource(Protocol):
    """One job's ranks on this host. Only the last two methods may disturb them."""

    name: str  # of this host's part of the job

    @property
    def settings(self) -> Identity: ...

    @property
    def silent_before_end_s(self) -> float:
        """How long the job had made no progress, when all its ranks were last alive."""

    def look(self) -> JobSnapshot | None:
        """A snapshot of each rank, or None once there is no job to see."""

    def note_silence(self, seconds: float) -> None: ...

    def wait_for_a_death(self, timeout_s: float) -> None: ...

    def work(self, rank: RankSnapshot) -> Work: ...

    def sample(self, rank: int, native_samples: int) -> Sample: ...

    def prepare_end(self, samples: dict[int, Sample]) -> dict[int, Sample]:
        """The job is about to be ended. Returns `samples`, with any stacks that were missing."""

    def let_waits_time_out(self) -> None:
        """The waits now under way may raise, each when its own timeout has passed."""


class RunningSource(Protocol):
    """What tells whether the ranks on this host are slow or wrong. Nothing here disturbs them."""

    def reading(self, rank: int) -> Reading: ...

    def new_notes(self, rank: int) -> list[Note]: ...

    def free_bytes(self, rank: int, limit: Limit) -> int | None:
        """Return None if the rank has no such limit."""

    def start_sampling(self, request: SampleRequest) -> Callable[[], Samples | None]:
        """Return at once, with a function that gives the samples when they have been taken."""
