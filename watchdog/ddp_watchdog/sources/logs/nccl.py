"""Reads the lines that NCCL's watchdog and Gloo write outside any traceback."""

import re
from collections.abc import Iterator

from ddp_watchdog.model.evidence import Frame
from ddp_watchdog.model.gave_up import how_it_gave_up
from ddp_watchdog.model.log_evidence import (
    WORLD,
    CallStack,
    Error,
    Event,
    Fact,
    GroupStatus,
    Notice,
    Timeout,
)
from ddp_watchdog.sources.logs.calls import call_of
from ddp_watchdog.sources.logs.lines import Passage, number, shortened

WORDS = dict.fromkeys([b"WorkNCCL", b"Watchdog ", b"enqueued", b"dump signal", b"op.nbytes"], 1000)
WORDS[b"failed collective"] = 8000

# These three patterns are for text without its spaces.
_TIMEOUT = re.compile(
    r"(?:\[Rank(?P<inner>\d{1,6})\])?(?:Watchdogcaughtcollectiveoperationtimeout:|Work)?"
    r"WorkNCCL\((?:SeqNum=(?P<seq>\d{1,15}),)?OpType=(?P<op>\w{1,40}),"
    r"(?:NumelIn=(?P<in>\d{1,15}),NumelOut=(?P<out>\d{1,15}),)?.{0,200}?"
    r"Timeout\(ms\)=(?P<limit>\d{1,15})\)(?:ranfor(?P<ran>\d{1,15})milli|timedout)"
)
_STATUS = re.compile(
    r"\[PG(?:ID)?(?P<id>\d{1,9})(?:PGGUID(?P<guid>\w{1,64}?))?(?:\([^()]{0,80}\))?"
    r"Rank(?P<inner>\d{1,6})\]"
    r"(?:[^\[]{0,80}?(?:work|sequenceid):(?P<failed>\d{1,15})|[^\[]{0,600}?)"
    r"[^\[]{0,12}?[Ll]astenqueued(?:NCCL)?work:(?P<enqueued>-?\d{1,15}),"
)
_SIZES_DIFFER = re.compile(r"op\.preamble\.length<=op\.nbytes")
_STACK = re.compile(r"Stack trace of the failed collective:\n((?:.{0,100}#\d+ .+ from .+:\d+\n)+)")
_FRAME = re.compile(r"#\d+ (\S{1,200}) from (.{1,1000}):(\d{1,9})$", re.MULTILINE)
_THREAD_DIED = re.compile(r"watchdog thread terminated with exception: ((CUDA|HIP|NCCL) .+)")
_GLOO_GAVE_UP = re.compile(r"what\(\): +(\[.{0,300}gloo/transport.+)")


def read(passage: Passage) -> Iterator[Fact]:
    if "WorkNCCL" in passage.squeezed:
        yield from _timeouts(passage)
    for found, origin in passage.find_squeezed(_STATUS):
        name = found["guid"] or found["id"]
        yield GroupStatus(
            *origin,
            rank_in_group=int(found["inner"]),
            group=WORLD if name == "0" else name,
            is_named_alike=bool(found["guid"]) or name == "0",
            failed=number(found["failed"]),
            enqueued=max(int(found["enqueued"]), 0),
        )
    for found, origin in passage.find(_STACK):
        frames = (Frame(file, int(line), name) for name, file, line in _FRAME.findall(found[1]))
        yield CallStack(*origin, stack=tuple(frames))
    for _, origin in passage.find_squeezed(_SIZES_DIFFER):
        yield Notice(*origin, event=Event.SIZES_DIFFER)
    for pattern in (_THREAD_DIED, _GLOO_GAVE_UP):
        for found, origin in passage.find(pattern):
            message = shortened(found[1])
            otherwise = "exception" if message.startswith(("CUDA", "HIP")) else "connection"
            kind = how_it_gave_up(message, from_torch=otherwise != "exception") or otherwise
            yield Error(*origin, kind=kind, message=message, is_fatal=True)


def _timeouts(passage: Passage) -> Iterator[Timeout]:
    for found, origin in passage.find_squeezed(_TIMEOUT):
        counts = (int(found["in"]), int(found["out"])) if found["in"] else None
        call = call_of(found["op"], int(found["seq"] or 0), counts, "elements")
        part, whole = sorted(counts or (0, 0))
        is_split = call.op in ("allgather", "reduce_scatter") and 0 < part < whole
        yield Timeout(
            *origin,
            rank_in_group=number(found["inner"]),
            call=call,
            ran_ms=int(found["ran"] or found["limit"]),
            group_size=whole // part if is_split and whole <= part * 10**6 else 0,
        )
