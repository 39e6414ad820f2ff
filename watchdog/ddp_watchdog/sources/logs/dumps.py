"""Reads PyTorch's flight-recorder dumps, without torch.

A dump is a pickle, and a pickle can name any function to call. We refuse all of those. Even plain
data can be made to take all memory or time, so a child process with limits does the loading.
"""

import io
import json
import math
import multiprocessing
import pickle
import re
import resource
import signal
from collections import Counter
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import Annotated, NoReturn

import msgspec

from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.evidence import UNKNOWN_ARGUMENTS, Call, Frame, Kind, Stack
from ddp_watchdog.model.frames import telling_frame
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.model.log_evidence import WORLD, Dump
from ddp_watchdog.sources.logs.calls import call_of
from ddp_watchdog.sources.logs.lines import plain, shortened

MOST_DUMP_BYTES = 64 * 2**20
_MOST_MEMORY_BYTES = 2 * 2**30
_MOST_SECONDS = 10
_MOST_CALLS = 512  # of each rank. A CPU is seldom further ahead of its GPU.
_MOST_FRAMES = 100
_DTYPES = {"Float": "float32", "Double": "float64", "Half": "float16", "Long": "int64"}
_DTYPES |= {"Int": "int32", "Short": "int16", "Byte": "bytes", "Char": "bytes", "Bool": "bytes"}

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
_Rank = Annotated[int, msgspec.Meta(ge=0, lt=10**6)]


class _Frame(msgspec.Struct):
    name: str = ""
    filename: str = ""
    line: _Count = 0


class _Entry(msgspec.Struct):
    process_group: tuple[str, str] = ("0", "")
    collective_seq_id: _Count = 0
    p2p_seq_id: _Count = 0
    seq_id: _Count = 0  # its name before torch 2.4
    record_id: _Count = 0
    profiling_name: str = ""
    input_sizes: list[list[_Count]] = []
    output_sizes: list[list[_Count]] = []
    input_dtypes: list[str] = []
    is_p2p: bool = False
    state: str = ""
    retired: bool = False
    frames: list[_Frame] = []

    @property
    def has_ended(self) -> bool:
        return self.state == "completed" or self.retired

    @property
    def batch(self) -> object:
        """What the calls of one batch have in common."""
        return self.process_group, self.collective_seq_id, self.p2p_seq_id


class _Group(msgspec.Struct):
    ranks: str | list[_Rank] = "[]"


class _Contents(msgspec.Struct):
    version: str
    entries: list[_Entry] = []
    pg_config: dict[str, _Group] = {}


class CutShortError(UsageError):
    """The rank was ended while it wrote its dump."""


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise UsageError(f"it names the code {shortened(plain(f'{module}.{name}'))}")


def is_pickle(start: bytes) -> bool:
    return re.match(rb"\x80[\x02-\x05]", start) is not None


class DumpReader:
    """Loads dumps, one after another, in one child process. Close it afterwards."""

    def __init__(self) -> None:
        self._child = _new_child()

    def read(self, name: str, rank: int, data: bytes) -> Dump:
        """Raises UsageError with the reason alone, since the caller knows what to do about it."""
        try:
            return self._child.submit(_load, name, rank, data).result()
        except BrokenExecutor:
            self._child = _new_child()
            raise UsageError("it takes too much time or memory to load") from None

    def close(self) -> None:
        self._child.shutdown()


def _new_child() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _limit_memory)


def _limit_memory() -> None:
    with ignoring(ValueError):  # the limit in force is lower already
        resource.setrlimit(resource.RLIMIT_AS, (_MOST_MEMORY_BYTES, _MOST_MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)


def _load(name: str, rank: int, data: bytes) -> Dump:
    signal.alarm(_MOST_SECONDS)
    try:
        return _dump(
            name, rank, msgspec.convert(_PlainUnpickler(io.BytesIO(data)).load(), _Contents)
        )
    except UsageError:
        raise
    except Exception as error:  # a damaged pickle can raise almost anything
        if isinstance(error, EOFError) or "truncated" in str(error):
            raise CutShortError("it is cut short") from None
        raise UsageError("it does not hold what a flight recorder writes") from None
    finally:
        signal.alarm(0)


def _dump(name: str, rank: int, contents: _Contents) -> Dump:
    members = {}
    for group, config in contents.pg_config.items():
        ranks = json.loads(config.ranks) if isinstance(config.ranks, str) else config.ranks
        if ranks := msgspec.convert(ranks, list[_Rank]):
            members[group] = ranks
    # Gloo lists one group, without its name. That is the world only if there is no other.
    if "" in members and all(entry.process_group[0] == "0" for entry in contents.entries):
        members.setdefault("0", members[""])
    members.pop("", None)
    entries = contents.entries[-_MOST_CALLS:]
    known: dict[Stack, Stack] = {}  # most calls come from the same few lines
    stacks = [known.setdefault(stack, stack) for stack in map(_stack, entries)]
    sites = {stack: telling_frame(stack) for stack in known}
    calls = [
        _call(entry)._replace(comm=_group_name(entry.process_group[0], members), site=sites[stack])
        for entry, stack in zip(entries, stacks, strict=True)
    ]
    # The parts of a coalesced call share a number, and ranks may have different parts.
    parts = Counter((call.comm, call.seq) for call in calls)
    for index, call in enumerate(calls):
        if call.seq and parts[call.comm, call.seq] > 1:
            calls[index] = call._replace(op="coalesced", arguments=UNKNOWN_ARGUMENTS)
    # The calls of a batch stay "scheduled" for ever. Only an entry after them shows their end.
    ended = {e.batch for e in entries if e.has_ended and e.profiling_name.endswith(":coalesced")}
    unfinished = (
        call
        for call, entry in zip(calls, entries, strict=True)
        if entry.profiling_name.startswith("nccl")
        if not (entry.has_ended or entry.batch in ended)
    )
    groups = {_group_name(group, members): ranks for group, ranks in members.items()}
    is_whole = all(entry.record_id == 0 for entry in entries[:1])
    return Dump(name, rank, calls, stacks, groups, next(unfinished, None), is_whole and bool(calls))


def _group_name(name: str, members: dict[str, list[int]]) -> str:
    """The groups that one split makes can share a name, so the lowest member tells them apart."""
    if name == "0":
        return WORLD
    return plain(name[:64]) + (f" of rank {min(members[name])}" if name in members else "")


def _stack(entry: _Entry) -> Stack:
    return tuple(
        Frame(plain(frame.filename[:1000]), frame.line, plain(frame.name[:200]))
        for frame in entry.frames[:_MOST_FRAMES]
    )


def _call(entry: _Entry) -> Call:
    name = plain(entry.profiling_name[:60]).rpartition(":")[2].partition(" ")[0]
    inputs, outputs = (
        sum(math.prod(shape[:16]) for shape in shapes)
        for shapes in (entry.input_sizes, entry.output_sizes)
    )
    dtype = next((_DTYPES.get(name, plain(name[:30]).lower()) for name in entry.input_dtypes), "")
    counts = (inputs, outputs) if entry.input_sizes else None
    call = call_of(name, entry.collective_seq_id or entry.seq_id, counts, dtype or "elements")
    return call._replace(seq=0, kind=Kind.SHARED) if entry.is_p2p else call
