"""Journals each call where torch's dispatcher passes it to a backend.

Calls that are made from C++, as by DDP's reducer and by compiled code, pass that point too.
"""

import functools
import os
import sys
import zlib
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

import torch
import torch.distributed as dist

from ddp_watchdog.journal.writer import Entry, Journal, describe
from ddp_watchdog.model.evidence import ANY, WHILE_EXITING, Kind
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.recorders.callers import users_frame
from ddp_watchdog.recorders.torch_distributed import arguments, gpu
from ddp_watchdog.recorders.torch_distributed.compiler import hidden_from_the_compiler
from ddp_watchdog.recorders.torch_distributed.groups import Group, Groups
from ddp_watchdog.recorders.torch_distributed.pending import Pending, PendingCalls
from ddp_watchdog.system.main_thread import main_frame

_NOT_THE_CALLER = (f"{os.path.dirname(torch.__file__)}/", f"{os.path.dirname(__file__)}/")
_LATER_KEYS = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
# We keep each library alive, since torch drops its kernels when it is garbage collected..
_libraries: list[torch.library.Library] = []


class Recording(Protocol):
    """The parts of a rank's `Recorder` that the kernels use."""

    journal: Journal
    groups: Groups
    pending: PendingCalls


Current = Callable[[], Recording | None]
# Counts a call, given the operator's arguments. It returns the call's group and entry, or None for
# a call that is not recorded.
Begin = Callable[[Recording, Any, tuple[Any, ...]], tuple[Group, Entry] | None]


def intercept(current: Current) -> None:
    """Register a kernel on each c10d operator. `current` returns the recorder in use, if any."""
    _libraries.append(library := torch.library.Library("c10d", "IMPL"))
    begins: dict[str, Begin] = {
        name: functools.partial(_begin_collective, op, described)
        for name, (op, described) in arguments.COLLECTIVES.items()
    }
    for name in ("send", "recv_", "recv_any_source_"):
        begins[name] = functools.partial(_begin_message, name)
    for name, begin in begins.items():
        library.impl(name, _kernel(current, name, begin), "BackendSelect", with_keyset=True)
    _patch(dist.Work, "wait", functools.partial(_watch_wait, current))
    _patch(dist.ProcessGroup, "_end_coalescing", functools.partial(_watch_batch, current))


def _kernel(current: Current, name: str, begin: Begin) -> Callable[..., Any]:
    operator = getattr(torch.ops.c10d, name).default
    place = [argument.name for argument in operator._schema.arguments].index("process_group")
    receives = name.startswith("recv")
    blocks = name == "monitored_barrier_"
    ends_by_itself = not name.lstrip("_").startswith(("reduce_scatter", "send", "recv"))

    def kernel(keys: Any, *args: Any) -> Any:
        recording = current()
        begun = None
        with ignoring(Exception):  # torch itself reports bad arguments
            begun = recording and begin(recording, dist.ProcessGroup.unbox(args[place]), args)
        if not (recording and begun):
            return operator.redispatch(keys & _LATER_KEYS, *args)
        group, entry = begun
        thread_log = recording.journal.thread_log()
        call = Pending(entry, group, receives, thread_log, _caller(name))
        if group.on_nccl:
            call.reached = gpu.mark(group.device)
        call.open(either=blocks)
        try:
            result = operator.redispatch(keys & _LATER_KEYS, *args)
        except BaseException:
            recording.pending.fail(call, issued=blocks)
            raise
        finally:
            call.close()
        if blocks:
            recording.pending.finish(call)
        else:
            work = dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)
            recording.pending.add(call, work, ends_by_itself)
        return result

    return hidden_from_the_compiler(kernel)


def _begin_collective(
    op: str,
    described: Callable[..., arguments.Described],
    recording: Recording,
    process_group: dist.ProcessGroup,
    args: tuple[Any, ...],
) -> tuple[Group, Entry] | None:
    tensor, key = described(*args)
    if not (group := _group(recording, process_group, tensor)):
        return None
    description, digest = _describe(op, key)  # a digest or a history of 0 means unknown
    if recording.journal.finalising:
        group.channel.trust_until(WHILE_EXITING)
    history = group.history = digest and group.history and hash((group.history, digest))
    return group, (description, group.channel.index, group.channel.enter(), history, ANY, ANY)


@functools.lru_cache(maxsize=4096)
def _describe(op: str, key: arguments.Key | None) -> tuple[bytes, int]:
    text = arguments.spell_out(key)
    digest = zlib.crc32(f"{op} {text}".encode()) + 1 if key else 0
    return describe(Kind.COLLECTIVE, op, (key and key[0]) or 0, text), digest


def _begin_message(
    name: str, recording: Recording, process_group: dist.ProcessGroup, args: tuple[Any, ...]
) -> tuple[Group, Entry] | None:
    tensors, _, *peers, tag = args  # a receive from any source has no peer
    if not (group := _group(recording, process_group, tensors[0])):
        return None
    kind, op = (Kind.SEND, "send") if name == "send" else (Kind.RECEIVE, "recv")
    description = describe(kind, op, arguments.size_of(tensors))
    peer = group.members[peers[0]] if peers else ANY
    seq = recording.journal.post_message(kind is Kind.SEND, peer)
    return group, (description, group.channel.index, seq, 0, peer, ANY if group.on_nccl else tag)


def _group(recording: Recording, process_group: Any, tensor: torch.Tensor) -> Group | None:
    group = recording.groups.find(process_group, "cpu" if tensor.is_cpu else tensor.device.type)
    if group and group.on_nccl:
        if gpu.is_capturing():  # the call does not run now, and the graph's replays are not seen
            return None
        group.device = tensor.device
    return group


def _caller(op: str = "") -> FrameType | None:
    """Return the frame of the program's line that led to the current call.

    On one of torch's own threads, as in backward, the main thread's line is used.
    """
    frame = _outside_torch(sys._getframe(1)) or _outside_torch(main_frame())
    return users_frame(frame, op) or frame


def _outside_torch(frame: FrameType | None) -> FrameType | None:
    while frame and frame.f_code.co_filename.startswith(_NOT_THE_CALLER):
        frame = frame.f_back
    return frame


def _watch_wait(current: Current, original: Callable[..., bool]) -> Callable[..., bool]:
    # Keep the names `wait` and `self`: pybind11 uses them to skip its search for an override.
    def wait(self: dist.Work, *args: Any, **kwargs: Any) -> bool:
        if not ((recording := current()) and (call := recording.pending.of(self))):
            return original(self, *args, **kwargs)
        call.reopen(recording.journal.thread_log(), _caller, either=bool(args or kwargs))
        try:
            done = original(self, *args, **kwargs)
        except Exception:
            if not (args or kwargs):  # with a timeout, the call itself may still succeed
                recording.pending.fail(call)
            raise
        finally:
            call.close()
        recording.pending.finish(call)
        return done

    return wait


def _watch_batch(current: Current, original: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the end of a batch of NCCL messages, which is when they are sent."""

    def _end_coalescing(self: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        work = original(self, *args, **kwargs)
        if recording := current():
            recording.pending.end_batch(work)
        return work

    return _end_coalescing


def _patch(cls: type, name: str, wrap: Callable[[Any], Callable[..., Any]]) -> None:
    setattr(cls, name, hidden_from_the_compiler(wrap(getattr(cls, name))))
