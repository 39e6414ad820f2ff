"""What can be seen from outside of ranks that keep no journal."""

from dataclasses import dataclass, field

from ddp_watchdog.model.host_evidence import HostEvidence

STILL_S = 4.0  # for how long nothing must move in the first round, and the length of the others
SOME_CALL = "wait"  # as an op: a wait for a request, a handle or the GPU, of an unknown call


@dataclass(frozen=True)
class HostView:
    """What has been seen so far of one job's ranks on one host."""

    evidence: HostEvidence
    job_name: str = ""
    change: str = ""  # a sign of progress, in words
    running: tuple[int, ...] = ()  # the ranks that wanted a core at most looks
    unread: dict[int, str] = field(default_factory=dict)  # why a rank's stacks are missing
    cure: str = ""  # what to do, if they are missing for lack of permission or of a tool
    communicates: bool = True  # some rank has started MPI or torch.distributed
    has_joined: bool = False  # some rank is sure to have met the others
    numbered_by_order: bool = False  # no launcher told the ranks their numbers
    always_talks: bool = False  # its messages are no sign of progress
    spins_in_calls: bool = True  # so a rank that uses a core may only be waiting
    # The length of the silence, without any time under a debugger or in a suspended job.
    counted_s: float = 0.0


@dataclass(frozen=True)
class StacksOnly:
    """What a report must know beyond the evidence, where that came from stacks alone."""

    views: tuple[HostView, ...]
    doubt: str = ""  # why the cause is undecided
    why_no_journal: str = ""  # only under `ddp watch`, which would have liked to have one
