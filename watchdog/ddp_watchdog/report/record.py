"""The report as `report.json` stores it. A new field needs a default, so that old files open."""

from dataclasses import dataclass

from msgspec import UNSET, Struct, UnsetType, field

from ddp_watchdog.model.evidence import ANY, UNKNOWN_ARGUMENTS, Call, Kind
from ddp_watchdog.model.host_evidence import HostFacts, Wait
from ddp_watchdog.model.network import Port
from ddp_watchdog.model.quote import Quote
from ddp_watchdog.model.route import Route
from ddp_watchdog.model.verdict import Cause

FORMAT = 1


class FrameRecord(Struct, frozen=True, omit_defaults=True):
    """One frame of a stack. The text and the page fold a run of `internal` ones into a line."""

    file: str
    line: int
    function: str
    source: str | None = None
    internal: bool = False


class CallRecord(Struct):
    """One call. What is unset is left out of the file, and a peer or tag of None means any."""

    op: str
    seq: int
    label: str
    step: int | None
    comm: str
    bytes: int
    to: int | UnsetType | None = UNSET
    from_: int | UnsetType | None = field(default=UNSET, name="from")
    tag: int | UnsetType | None = UNSET
    arguments: str | UnsetType = UNSET
    file: str | UnsetType = UNSET
    line: int | UnsetType = UNSET
    # In seconds from the host's last journalled event. A call that is still open has no end.
    started_s: float | UnsetType = UNSET
    ended_s: float | UnsetType | None = UNSET

    @classmethod
    def of(cls, call: Call) -> "CallRecord":
        record = cls(*call[:6])
        if call.kind in (Kind.SEND, Kind.RECEIVE):
            peer, record.tag = (None if value == ANY else value for value in (call.peer, call.tag))
            setattr(record, "to" if call.kind is Kind.SEND else "from_", peer)
        if call.arguments not in ("", UNKNOWN_ARGUMENTS):
            record.arguments = call.arguments
        if call.site:
            record.file, record.line = call.site.file, call.site.line
        return record

    @property
    def is_message(self) -> bool:
        return self.to is not UNSET or self.from_ is not UNSET


class WaitsOn(Struct):
    """What a process is blocked on. docs/troubleshooting.md lists the kinds."""

    kind: str
    detail: str

    @classmethod
    def of(cls, wait: Wait | None) -> "WaitsOn | None":
        return cls(wait.kind, wait.detail) if wait else None


class ChildRecord(Struct):
    """A process that a rank started, such as a loader worker."""

    pid: int
    stack: tuple[FrameRecord, ...]
    waits_on: WaitsOn | None = None


class RankRecord(Struct):
    """Where one rank was, and the calls that it made last."""

    rank: int
    host: str = ""
    pid: int = 0
    step: int | None = None
    stack: tuple[FrameRecord, ...] = ()
    stack_note: str = ""
    native: tuple[str, ...] = ()
    polling: tuple[str, ...] = ()
    failure: str | None = None
    traceback: str = ""
    children: tuple[ChildRecord, ...] = ()
    calls: tuple[CallRecord, ...] = ()
    waits_on: WaitsOn | None = None


class WaitRecord(Struct):
    """The `ranks` in one wait, and the ranks that they `need`."""

    ranks: list[int]
    need: list[int]


class BlockedRecord(Struct, rename={"sender": "from", "receiver": "to"}):
    """A TCP connection whose data gets no acknowledgement."""

    sender: str
    receiver: str
    local: str
    remote: str
    idle_s: float
    unsent_bytes: int
    timeouts: int


@dataclass(frozen=True)
class PortRecord(Port):
    """An RDMA port, with the host that has it."""

    host: str = ""


@dataclass(frozen=True)
class TransportRecord(Route):
    """The route that the job took, and the state of its connections and ports."""

    blocked: tuple[BlockedRecord, ...] = ()
    ports: tuple[PortRecord, ...] = ()


class Report(Struct, kw_only=True):
    """Why a job failed. The text and the page are both made from this alone."""

    format: int = FORMAT
    cause: Cause
    culprits: list[int]
    waiting: list[int]
    collective: CallRecord | None
    summary: str
    evidence: list[str] = field(default_factory=list)
    advice: list[str]
    waited_s: float = 0.0
    wait_for: list[WaitRecord] = field(default_factory=list)
    attempt: str = ""
    time: str | None = None  # in ISO 8601, with the offset from UTC
    job_id: str | None = None
    program: str | None = None
    quotes: list[Quote] = field(default_factory=list)  # for a verdict from logs
    transport: TransportRecord = field(default_factory=TransportRecord)
    hosts: list[HostFacts] = field(default_factory=list)
    ranks: list[RankRecord]

    @property
    def blamed(self) -> list[RankRecord]:
        culprits = set(self.culprits)
        return [rank for rank in self.ranks if rank.rank in culprits]
