"""What a rank writes in its journal about its time and its training."""

from typing import NamedTuple

from ddp_watchdog.model.evidence import Frame

CHECKSUM_DIGITS = 8
# For how many digests in a row replicas must differ before that is a finding. Where the wrapper did
# not average the gradients, the program may average the weights itself every so often.
PATIENCE_IF_AVERAGED, PATIENCE_IF_BYPASSED, PATIENCE_UNDER_NO_SYNC = 3, 64, 1024


class Account(NamedTuple):
    """Where a rank's time has gone since its start. On a GPU, waits are those of its stream."""

    at: float = 0.0  # when its latest wait ended; only differences have a meaning
    waited_s: float = 0.0  # for other ranks, until then
    input_s: float = 0.0
    gc_s: float = 0.0
    gpu_idle_s: float = 0.0
    failed_polls: int = 0  # the time between two of these may be work or waiting
    on_gpu: bool = False
    gpu_bytes: int = 0  # of its tensors, just after an update
    gpu_free_bytes: int = 0  # at the peak of a step


class Round(NamedTuple):
    """A rank's seconds in one step, or in one collective if the program makes no steps."""

    waited_s: float
    input_s: float = 0.0
    gc_s: float = 0.0


class Model(NamedTuple):
    """A model that has replicas. The first rank of its group writes this once."""

    model: str  # the same on all its replicas, and on no other model
    names: tuple[str, ...]  # of the parameters, in the order of their checksums
    where: Frame | None  # the line of its update


class Digest(NamedTuple):
    """One replica, just before an update."""

    model: str
    replicas: int
    updates: int  # how many this replica has had
    step: int  # the program's number for the latest of those
    weights: str  # a checksum of each parameter, or empty if the replicas may differ
    inputs: str  # a checksum of the latest batch that it has trained on, if any
    patience: int
    learning_rate: float | None


class NonFinite(NamedTuple):
    """The weights hold a NaN or an infinity, which was first in this rank's gradient at `step`."""

    model: str
    replicas: int
    step: int
    is_sampled: bool  # only some of the gradient's values are looked at
    where: Frame | None


class SameOrder(NamedTuple):
    """A shuffling sampler has begun an epoch with the order of the previous one."""

    sampler: str  # its class
    step: int
    where: Frame | None


Note = Model | Digest | NonFinite | SameOrder
