"""Everything that a report is made from."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ddp_watchdog.model.evidence import (
    UNJOURNALLED,
    Call,
    Frame,
    JobSnapshot,
    Kind,
    RankSnapshot,
    Stack,
)
from ddp_watchdog.model.frames import (
    called_back_from_mpi,
    is_ours,
    shows_the_program,
    telling_frame,
    without_interception,
)
from ddp_watchdog.model.host_evidence import JobEvidence, Sample
from ddp_watchdog.model.host_view import StacksOnly
from ddp_watchdog.model.verdict import Verdict

if TYPE_CHECKING:  # every watched job loads this module as it starts, and reads no log
    from ddp_watchdog.model.log_evidence import FromLogs


@dataclass(frozen=True)
class Conclusion:
    """A verdict, with the snapshot and the evidence that it rests on."""

    job: JobSnapshot
    verdict: Verdict
    waited_s: float = 0.0
    evidence: JobEvidence = field(default_factory=JobEvidence)
    stacks_only: StacksOnly | None = None  # if the ranks keep no journal
    logs: "FromLogs | None" = None  # if nothing watched the job

    def rank(self, number: int) -> RankSnapshot:
        return self.job.ranks.get(number) or self.job.mute[number]

    def stack(self, rank: int) -> Stack:
        """Where the rank is. For a mismatch that it has left behind, where it made that call."""
        seen, sample = self.rank(rank), self.evidence.samples.get(rank)
        stack = seen.failure.stack if seen.failure else (sample and sample.stack) or seen.last_stack
        if not seen.failure and seen.noted and seen.noted.is_exit:
            stack = seen.noted.stack
        stack = without_interception(stack)
        if seen.failure and seen.failure.kind == "signal" and not shows_the_program(stack):
            stack = _where_it_last_received(seen) or stack
        in_call = not stack and rank in self.job.ranks and next(iter(seen.waits), None)
        call = self.verdict.versions.get(rank) or in_call
        if not (call and call.site) or call.site in stack:
            return stack
        # A Python stack ends where it enters the extension that made the call.
        from_c = stack and stack[0].file.endswith(".py") and not call.site.file.endswith(".py")
        still_in_it = any(wait.started == call.started for wait in seen.waits)
        return (call.site, *stack) if from_c and still_in_it else (call.site,)

    @property
    def culprit(self) -> RankSnapshot:
        """The culprit whose details stand for all of them."""
        known = (r for r in self.verdict.culprits if r in self.job.ranks or r in self.job.mute)
        return self.rank(next(known))

    @property
    def line(self) -> Frame | None:
        stack = self.stack(self.culprit.rank)
        frame = telling_frame(stack)
        return None if frame and is_ours(frame) and not shows_the_program(stack) else frame


def _where_it_last_received(rank: RankSnapshot) -> Stack:
    """MPI may write past a buffer that is too small, and the rank then dies at any allocation."""
    calls = (*rank.waits, *rank.recent[-1:])
    return tuple(call.site for call in calls if call.kind is Kind.RECEIVE and call.site)[:1]


def _inside_another_backend(stack: Stack) -> str | None:
    """The call of torch.distributed in which a rank waits for Gloo or NCCL."""
    in_c10d = stack and stack[0].file.endswith("torch/distributed/distributed_c10d.py")
    return stack[0].function if in_c10d else None


def corrected_by_stacks(job: JobSnapshot, samples: Mapping[int, Sample]) -> JobSnapshot:
    """A rank may be inside MPI with no call open, or back in its own code with one open."""
    ranks = dict(job.ranks)
    for number, sample in samples.items():
        rank = ranks[number]
        held = any(call.main for call in rank.waits)
        inside = sample.inside_mpi or _inside_another_backend(sample.stack)
        if inside and not held and not rank.finalising:
            call = Call(UNJOURNALLED, 0, label=inside, comm="", kind=Kind.SHARED)
            ranks[number] = dataclasses.replace(rank, waits=(*rank.waits, call))
        elif held and called_back_from_mpi(sample.stack):
            ranks[number] = dataclasses.replace(rank, waits=())
    return dataclasses.replace(job, ranks=ranks)
