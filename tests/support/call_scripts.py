"""Makes up the journals of a job from a line of text for each rank.

A call is OP@LINE, with 0 for no line. It may go on with >PEER or <PEER, then :TAG or :ARGUMENTS,
then /COMMUNICATOR, and ends in `...` if the rank waits in it. `end` says that the rank has
finished. The communicator `side` is the world's, used from a side thread.
"""

import re
from collections import Counter, defaultdict
from dataclasses import replace

from ddp_watchdog.model.evidence import ANY, Call, Counts, Frame, Kind, RankSnapshot, Traffic
from simulation import job_of

_CALL = re.compile(r"(\w+)@(\d+)(?:[<>](\d))?(?::(\w+))?(?:/(\w+))?(\.\.\.)?")
_KINDS = {"send": Kind.SEND, "recv": Kind.RECEIVE, "win_flush": Kind.LOCAL, "win_put": Kind.LOCAL}


def job_from(*scripts, file="/project/job.py", last_rank=None):
    """`last_rank` has fields that replace that rank's."""
    comms = {"world", *re.findall(r"/(\w+)", " ".join(scripts))}
    ranks = [_rank(number, script.split(), comms, file) for number, script in enumerate(scripts)]
    return job_of(*ranks[:-1], replace(ranks[-1], **last_rank or {}))


def _rank(number, words, comms, file):
    counts, traffic = dict.fromkeys(comms, Counts()), defaultdict(Counter)
    recent, waits = [], []
    for started, word in enumerate(word for word in words if word != "end"):
        op, line, peer, detail, comm, waiting = _CALL.fullmatch(word).groups()
        kind = _KINDS.get(op, Kind.SHARED if op.startswith("win_") else Kind.COLLECTIVE)
        call = Call(op, 0, kind=kind, peer=int(peer or ANY), started=started, main=comm != "side")
        call = call._replace(
            site=Frame(file, int(line), "main") if int(line) else None, arguments=detail or ""
        )
        call = call._replace(comm=comm if comm and call.main else "world")
        if call.collective:
            seq = counts[call.comm].entered + 1
            counts[call.comm] = Counts(seq, seq - bool(waiting))
            rooted = op in ("bcast", "reduce", "gather")
            amount = f"{detail} float32" if detail else "root 0" * rooted
            call = call._replace(seq=seq, arguments=amount)
        elif kind in (Kind.SEND, Kind.RECEIVE):
            column, row = "sent" if op == "send" else "receives_posted", traffic[call.peer]
            row.update({column: 1, "received": int(op == "recv" and not waiting)})
            call = call._replace(seq=row[column], tag=int(detail), arguments="")
        recent.append(call)
        waits += [call] * bool(waiting)
    return RankSnapshot(
        number,
        finalising="end" in words,
        counts=counts,
        traffic={peer: Traffic(**row) for peer, row in traffic.items()},
        waits=tuple(waits),
        recent=tuple(recent),
    )
