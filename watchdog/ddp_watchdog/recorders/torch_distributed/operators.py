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

from ddp_watchdog.journal.writer import MOST_WAITS, Entry, Journal, describe
from ddp_watchdog.model.evidence import ANY, BATCHED, WHILE_EXITING, Kind
from ddp_watchdog.model.log import log
from ddp_watchdog.recorders.callers import users_frame
from ddp_watchdog.recorders.torch_distributed import arguments, gpu
from ddp_watchdog.recorders.torch_distributed.compiler import hidden_from_the_compiler, patch
from ddp_watchdog.recorders.torch_distributed.groups import Group, Groups
from ddp_watchdog.recorders.torch_distributed.pending import Pending, PendingCalls
from ddp_watchdog.recorders.torch_distributed.training import hooks
from ddp_watchdog.recorders.torch_distributed.training.loop import Loop
from ddp_watchdog.system.main_thread import main_frame

_NOT_THE_CALLER = (f"{os.path.dirname(torch.__file__)}/", f"{os.path.dirname(__file__)}/")
_LATER_KEYS = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
_unbox_group, _unbox_work = dist.ProcessGroup.unbox, dist.Work.unbox
# We keep each library alive, since torch drops its kernels when it is garbage collected.
_libraries: list[torch.library.Library] = []


class Recording(Protocol):
    """The parts of a rank's `Recorder` that the kernels use."""

    journal: Journal
    groups: Groups
    pending: PendingCalls
    loop: Loop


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
    _libraries.append(functional := torch.library.Library("_c10d_functional", "IMPL"))
    functional.impl("wait_tensor", _wait_kernel(current), "BackendSelect", with_keyset=True)
    patch(dist.Work, "wait", functools.partial(_watch_wait, current))
    patch(dist.ProcessGroup, "_start_coalescing", functools.partial(_watch_batch_start, current))
    patch(dist.ProcessGroup, "_end_coalescing", functools.partial(_watch_batch_end, current))


def _kernel(current: Current, name: str, begin: Begin) -> Callable[..., Any]:
    operator = getattr(torch.ops.c10d, name).default
    place = [argument.name for argument in operator._schema.arguments].index("process_group")
    receives = name.startswith("recv")
    blocks = name == "monitored_barrier_"
    ends_by_itself = not name.lstrip("_").startswith(("reduce_scatter", "send", "recv"))
    is_allreduce = name == "allreduce_"

    @hidden_from_the_compiler
    def issue(pending: PendingCalls, call: Pending, keys: Any, args: tuple[Any, ...]) -> Any:
        call.open(blocks)
        try:
            return operator.redispatch(keys & _LATER_KEYS, *args)
        except BaseException:
            pending.fail(call, issued=blocks)
            pending.drop_failed()
            raise
        finally:
            call.close()

    def kernel(keys: Any, *args: Any) -> Any:
        recording = current()
        try:
            begun = recording and begin(recording, _unbox_group(args[place]), args)
        except Exception as error:  # torch itself reports bad arguments
            log.debug("%s is not recorded: %r", name, error)
            begun = None
        if not (recording and begun):
            return operator.redispatch(keys & _LATER_KEYS, *args)
        group, entry = begun
        loop, pending = recording.loop, recording.pending
        if is_allreduce and loop.replicas and torch._C._current_graph_task_id() >= 0:
            hooks.report(_before_allreduce, args[place], args[0][0])
        on_gpu_since = loop.stopwatch.device and loop.stopwatch.mark_gpu()
        call = Pending(entry, group, receives, recording.journal.thread_log(), _caller(name))
        pending.expect(call)
        if group.batch is None or group.is_connected or call.is_collective:
            result = issue(pending, call, keys, args)
            group.is_connected |= call.is_collective
        else:
            with recording.groups.connecting(group):
                result = issue(pending, call, keys, args)
            group.is_connected = True
        if blocks:
            pending.finish(call)
        elif group.batch is not None:  # its own work, if it has one, never ends
            group.batch.append(call)
        else:
            work = _unbox_work(result[-1] if type(result) is tuple else result)
            pending.add(call, work, ends_by_itself)
            if work is None:  # it was a blocking call
                loop.stopwatch.add_gpu_wait(on_gpu_since)
        return result

    return hidden_from_the_compiler(kernel)


def _before_allreduce(loop: Loop, boxed_group: Any, values: torch.Tensor) -> None:
    loop.before_allreduce(_unbox_group(boxed_group).group_name, values)


def _wait_kernel(current: Current) -> Callable[..., Any]:
    """Time the waits of compiled code and of `DTensor`, which do not pass through `Work.wait`."""
    operator = torch.ops._c10d_functional.wait_tensor.default

    def kernel(keys: Any, tensor: torch.Tensor) -> Any:
        if not (recording := current()):
            return operator.redispatch(keys & _LATER_KEYS, tensor)
        start = recording.loop.stopwatch.start()
        result = operator.redispatch(keys & _LATER_KEYS, tensor)
        recording.loop.stopwatch.add_wait(start)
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
    label = "" if group.batch is None else BATCHED
    description = describe(kind, op, arguments.size_of(tensors), label=label)
    peer = group.members[peers[0]] if peers else ANY
    seq = recording.journal.post_message(kind is Kind.SEND, peer)
    return group, (description, group.channel.index, seq, 0, peer, ANY if group.gpu else tag)


def _group(recording: Recording, process_group: Any, tensor: torch.Tensor) -> Group | None:
    group = recording.groups.find(process_group, "cpu" if tensor.is_cpu else tensor.device.type)
    if group and group.gpu:
        if gpu.is_capturing(tensor.device):  # it does not run now, and replays are not seen
            return None
        group.gpu.device = tensor.device
        hooks.use_gpu(recording.loop, tensor.device)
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
        if not (recording := current()):
            return original(self, *args, **kwargs)
        stopwatch = recording.loop.stopwatch
        on_gpu_since = stopwatch.device and stopwatch.mark_gpu()
        if call := recording.pending.of(self):
            call.reopen(recording.journal.thread_log(), _caller, bool(args or kwargs))
        try:
            done = original(self, *args, **kwargs)
        except Exception:
            if not call:
                recording.pending.drop_failed()
            elif not (args or kwargs):  # with a timeout, the call itself may still succeed
                recording.pending.fail(call)
            raise
        finally:
            if call:
                call.close()
        if call:
            recording.pending.finish(call)
        if on_gpu_since is not None:
            stopwatch.add_gpu_wait(on_gpu_since)
        return done

    return wait


def _watch_batch_start(current: Current, original: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the start of a coalescing block, as of `batch_isend_irecv`, which only queues calls."""

    def _start_coalescing(self: dist.ProcessGroup, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if group := _batching_group(current(), self, *args, **kwargs):
            group.batch = []

    return _start_coalescing


def _watch_batch_end(current: Current, original: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the end of a coalescing block, which launches its calls with one work for them all.

    The host waits here for any peer that NCCL has yet to connect.
    """

    def _end_coalescing(self: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        group = _batching_group(recording := current(), self, *args, **kwargs)
        if not (recording and group):
            return original(self, *args, **kwargs)
        calls, group.batch = group.batch or [], None
        thread_log, caller = recording.journal.thread_log(), _caller()
        for call in calls[:MOST_WAITS]:
            call.open_beside(thread_log, caller)
        try:
            work = original(self, *args, **kwargs)
        except BaseException:
            for call in calls:
                recording.pending.fail(call, issued=False)
            raise
        finally:
            for call in calls:
                call.close()
        for call in calls:
            recording.pending.add(call, work, ends_by_itself=True)
        return work

    return _end_coalescing


def _batching_group(
    recording: Recording | None, process_group: dist.ProcessGroup, device_type: Any
) -> Group | None:
    """Return the group on a GPU that the block is for. torch's `device_type` is a device."""
    group = recording and recording.groups.find(process_group, torch.device(device_type).type)
    return group if group and group.gpu else None
