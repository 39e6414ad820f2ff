"""Makes the snapshot that the rest of the diagnosis works on, from logs and dumps."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from ddp_watchdog.model.evidence import (
    GAVE_UP,
    Call,
    Counts,
    Failure,
    JobSnapshot,
    Kind,
    RankSnapshot,
    Stack,
)
from ddp_watchdog.model.frames import telling_frame
from ddp_watchdog.model.log_evidence import (
    WORLD,
    CallStack,
    Dump,
    Error,
    Exit,
    Fact,
    GroupStatus,
    LogEvidence,
    Timeout,
    op_of,
)

_Entered = Mapping[str, Mapping[int, int]]  # for each group, how many calls each rank has made


def make_snapshot(evidence: LogEvidence, size: int) -> JobSnapshot:
    """A rank has waits only if the evidence shows, or leaves likely, that it waited."""
    facts: dict[int, list[Fact]] = defaultdict(list)
    for fact in evidence.facts:
        if fact.rank is not None:
            facts[fact.rank].append(fact)
    dumps = {dump.rank: dump for dump in evidence.dumps}
    entered = _entered(evidence)
    groups = {name: ranks for dump in evidence.dumps for name, ranks in dump.groups.items()}
    groups[WORLD] = range(size)
    gave_up = {rank for rank in facts if any(map(shows_a_victim, facts[rank]))}
    unexplained = [rank for rank in range(size) if rank not in dumps and rank not in gave_up]
    # Any rank of which nothing is known may belong to a group whose members are not listed.
    guessed = {name: sorted({*ranks, *unexplained}) for name, ranks in entered.items()}
    groups = guessed | groups
    progress = {name: _Progress(entered[name], groups[name]) for name in entered}
    ranks = {}
    for rank in sorted({*facts, *dumps}):
        counts = {g: Counts(made[rank], made[rank]) for g, made in entered.items() if rank in made}
        ranks[rank] = _rank(rank, facts[rank], dumps.get(rank), counts, progress)
    return JobSnapshot(size, ranks, groups)


def shows_a_victim(fact: Fact) -> bool:
    return isinstance(fact, Timeout) or (isinstance(fact, Error) and fact.kind in GAVE_UP)


def _entered(evidence: LogEvidence) -> _Entered:
    entered: dict[str, dict[int, int]] = defaultdict(dict)

    def note(group: str, rank: int | None, count: int) -> None:
        if group and rank is not None:
            entered[group][rank] = max(entered[group].get(rank, 0), count)

    for dump in evidence.dumps:
        for group in {WORLD, *dump.groups} if dump.is_whole else ():
            if dump.rank in dump.groups.get(group, [dump.rank]):
                note(group, dump.rank, 0)
        for call in dump.calls:
            note(call.comm, dump.rank, call.seq)
    dumped = {dump.rank for dump in evidence.dumps}  # a dump may have other names for the groups
    for status in evidence.of(GroupStatus):
        if status.group == WORLD or not dumped:
            note(status.group, status.rank, status.enqueued)
    for timeout in evidence.of(Timeout):
        if timeout.call.seq and (timeout.call.comm == WORLD or not dumped):
            note(timeout.call.comm, timeout.rank, timeout.call.seq)
    return entered


class _Progress:
    """How far the members of one group have come."""

    def __init__(self, entered: Mapping[int, int], members: Sequence[int]) -> None:
        self.least, self.most = min(entered.values()), max(entered.values())
        self.may_lack_a_member = len(entered) < len(members) or len(members) == 1


def _rank(
    rank: int,
    facts: list[Fact],
    dump: Dump | None,
    counts: dict[str, Counts],
    progress: Mapping[str, _Progress],
) -> RankSnapshot:
    timeout = next((fact for fact in facts if isinstance(fact, Timeout)), None)
    errors = [fact for fact in facts if isinstance(fact, Error)]
    gave_up = next((error for error in reversed(errors) if error.kind in GAVE_UP), None)
    stack: Stack = next((fact.stack for fact in facts if isinstance(fact, CallStack)), ())
    stack = stack or (gave_up.stack if gave_up else ())
    recent = tuple(dump.calls if dump else [timeout.call] if timeout and timeout.call.comm else [])
    wait = dump and _wait_in_dump(dump, progress, timeout, gave_up)
    if dump and wait and not stack:
        stack = dump.stacks[dump.calls.index(wait)]
    if timeout and not wait:
        wait = timeout.call._replace(site=telling_frame(stack))
        wait = wait if wait.comm in counts else wait._replace(kind=Kind.SHARED)
    elif gave_up and not wait:
        wait = Call(_op_in(gave_up.stack), 0, comm="", kind=Kind.SHARED, site=telling_frame(stack))
    end = next((fact for fact in facts if isinstance(fact, Exit)), None)
    failure = Failure(gave_up.kind, gave_up.message, stack) if gave_up else None
    return RankSnapshot(
        rank,
        host=end.host if end else "",
        pid=end.pid if end else 0,
        counts=counts,
        forgot_communicators=True,  # so a group of which nothing is known proves nothing
        waits=(wait,) if wait else (),
        recent=recent,
        failure=failure,
        last_stack=stack,
    )


def _wait_in_dump(
    dump: Dump, progress: Mapping[str, _Progress], timeout: Timeout | None, gave_up: Error | None
) -> Call | None:
    """Gloo's dumps do not say which call is unfinished, so the other ranks' counts have to."""
    if dump.unfinished or not dump.calls:
        return dump.unfinished
    numbered = [call for call in dump.calls if call.seq]
    if timeout:
        same = (c for c in numbered if (c.op, c.seq) == (timeout.call.op, timeout.call.seq))
        return next(same, None)
    if gave_up and _op_in(gave_up.stack) in ("send", "recv"):
        return None  # Gloo does not record those
    if ahead := [call for call in numbered if call.seq > progress[call.comm].least]:
        return ahead[0]
    if not (last := dump.calls[-1]).seq or last.seq < progress[last.comm].most:
        return None
    has_raised = gave_up and _op_in(gave_up.stack) == last.op
    return last if has_raised or progress[last.comm].may_lack_a_member else None


def _op_in(stack: Stack) -> str:
    """Name the call of torch.distributed that the program has made, from a traceback."""
    names = (f.function for f in reversed(stack) if f.file.endswith("/distributed_c10d.py"))
    name = next(names, "a call")
    return "init" if name == "init_process_group" else op_of(name)
