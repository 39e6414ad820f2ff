"""The one way to a GPU, of any maker, for the recorder and for the library.

Streams and events come from torch's module for the device, and not from `torch.accelerator`, since
that module also serves the CPU, where they do nothing.
"""

import ctypes
import functools
import threading
import weakref
from collections import defaultdict, deque
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch

from ddp_watchdog.model.gpu_kinds import DEVICE_TYPES, GPU_KINDS, ROCM, GpuKind
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.rank.watchdog import Watchdog

_CAPTURE_MODE_RELAXED = 2
_capturing: "weakref.WeakSet[Any]" = weakref.WeakSet()  # the graphs that are being captured
captures_held_back = threading.Lock()  # while a thread holds this, no capture begins


def kind_of(device: torch.device) -> GpuKind | None:
    """Return the device's row of the table, or None if it is not a GPU that we know."""
    if torch.version.hip and device.type == ROCM.device_type:
        return ROCM
    return next((kind for kind in GPU_KINDS.values() if kind.device_type == device.type), None)


@functools.cache
def note_kind(device: torch.device) -> None:
    """Tell the watchdog whose GPU this is, so that its advice names the right tools."""
    if (watchdog := Watchdog.running) and (kind := kind_of(device)):
        watchdog.correct(route=replace(watchdog.identity.route, gpu=kind.name))


def holds(tensor: torch.Tensor) -> bool:
    """Whether the tensor is on a GPU that we know."""
    return not tensor.is_cpu and tensor.device.type in DEVICE_TYPES


def visible() -> list[torch.device]:
    """List the GPUs that this process can use."""
    accelerator = torch.accelerator.is_available() and torch.accelerator.current_accelerator()
    if not accelerator or accelerator.type not in DEVICE_TYPES:
        return []
    count = torch.accelerator.device_count()
    return [torch.device(accelerator.type, index) for index in range(count)]


def is_built_in(device_type: str) -> bool:
    """Whether this torch was built for that type of GPU."""
    is_rocm = device_type == ROCM.device_type and torch.version.hip
    return bool(is_rocm or getattr(torch.version, device_type, None))


def in_use() -> torch.device | None:
    """Return this thread's GPU, or None if the process has not started one. It starts none."""
    for device_type in DEVICE_TYPES:
        if torch.get_device_module(device_type).is_initialized():
            return torch.device(device_type, torch.accelerator.current_device_index())
    return None


def use(device: torch.device) -> None:
    """Make it this thread's GPU. A thread that skips this makes a context on GPU 0."""
    torch.accelerator.set_device_index(device.index)


def identity(device: torch.device) -> str:
    """Return a text that is the same for all the processes of this host that have that GPU."""
    return str(torch.get_device_module(device).get_device_properties(device).uuid)


def new_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream(device)


def current_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).current_stream(device)


def on_stream(device: torch.device, stream: Any) -> Any:
    """Return a context in which `stream` is the current one. With None, it does nothing."""
    return torch.get_device_module(device).stream(stream)


class Mark:
    """An event on a stream, with the methods of torch's own. It is reused, and never destroyed.

    To destroy an event takes a lock of the driver, which a launch holds while it waits for the GPU.
    So in a hang, the thread that let go of the event would hang too.
    """

    __slots__ = ("_event", "_spare")
    _spares: ClassVar[defaultdict[object, deque[Any]]] = defaultdict(deque)

    def __init__(self, device: torch.device, stream: Any, takes_time: bool) -> None:
        self._event: Any = None
        self._spare = self._spares[getattr(stream, "device", device), takes_time]
        try:
            self._event = self._spare.pop()
        except IndexError:
            options = {"enable_timing": True} if takes_time else {}
            self._event = torch.get_device_module(device).Event(**options)
        self._event.record(stream)

    def __del__(self) -> None:
        if self._event is not None:
            self._spare.append(self._event)

    def query(self) -> bool:
        return bool(self._event.query())

    def wait(self, stream: Any = None) -> None:
        self._event.wait(stream)

    def elapsed_time(self, end: "Mark") -> float:
        """Return the milliseconds from this mark to that one."""
        return float(self._event.elapsed_time(end._event))


def mark(device: torch.device) -> Mark:
    """Record an event that follows all the work now queued on the current stream."""
    return Mark(device, current_stream(device), takes_time=False)


def random_state() -> dict[str, torch.Tensor]:
    """Return the state of the GPU's generator under its type of device, if a GPU is in use."""
    device = in_use()
    return {device.type: torch.get_device_module(device).get_rng_state()} if device else {}


def seeded_state(seed: int) -> dict[str, torch.Tensor]:
    """Return what `random_state` would, if the generator had just been given that seed."""
    device = in_use()
    return {device.type: torch.Generator(device).manual_seed(seed).get_state()} if device else {}


def set_random_state(states: dict[str, Any]) -> None:
    if (device := in_use()) and device.type in states:
        torch.get_device_module(device).set_rng_state(states[device.type].clone())


def host_memory_runtime(device: torch.device) -> Any:
    """Return what can pin memory that is already allocated, or None if the GPU has no such call."""
    return getattr(torch.get_device_module(device), "cudart", lambda: None)()


def is_capturing(device: torch.device) -> bool:
    """Whether work on the current stream now goes into a graph, and does not run."""
    asks = getattr(torch.get_device_module(device), "is_current_stream_capturing", None)
    return bool(device.index is not None and asks and asks())


def is_any_capturing() -> bool:
    """Whether a thread is capturing a graph, so that no event may be queried.

    On ROCm 7.0 a query by any thread, in any mode, spoils a capture.
    """
    return bool(_capturing)


@functools.cache
def notice_captures(device: torch.device) -> None:
    """Wrap the start and the end of torch's graph captures, for `is_any_capturing`."""
    kind = kind_of(device)
    if graph_class := kind and getattr(torch.get_device_module(device), kind.graph_class, None):
        _wrap_captures(graph_class)


@functools.cache  # all the GPUs of a process share the class
def _wrap_captures(graph_class: Any) -> None:
    begin, end = graph_class.capture_begin, graph_class.capture_end

    @functools.wraps(begin)
    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
        with captures_held_back:
            begin(graph, *args, **kwargs)
            _capturing.add(graph)

    @functools.wraps(end)
    def capture_end(graph: Any) -> None:
        try:
            end(graph)
        finally:
            _capturing.discard(graph)

    graph_class.capture_begin = capture_begin
    graph_class.capture_end = capture_end


def prepare_to_query(device: torch.device) -> None:
    """Make it safe for this thread to query events, also during a capture that is not torch's."""
    with ignoring(OSError, AttributeError, RuntimeError, ValueError):
        use(device)
        if (kind := kind_of(device)) and kind.set_capture_mode:
            # It must be the copy that torch has loaded, which for ROCm lies in torch's own folder.
            loaded = Path("/proc/self/maps").read_text().split()
            for path in {path for path in loaded if f"/{kind.driver}" in path}:
                mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
                ctypes.CDLL(path)[kind.set_capture_mode](ctypes.byref(mode))


def mark_time(device: torch.device, stream: Any) -> Mark:
    """Record an event on that stream which also takes the time, once the GPU reaches it."""
    return Mark(device, stream, takes_time=True)


def stream_class(device: torch.device) -> type:
    stream: type = torch.get_device_module(device).Stream
    return stream


def memory(device: torch.device) -> tuple[int, int]:
    """Return the bytes that tensors take now, and how many more could be had at their peak."""
    module = torch.get_device_module(device)
    counts = module.memory_stats_as_nested_dict(device)
    allocated = counts["allocated_bytes"]["all"]
    available = module.mem_get_info(device)[0] + counts["reserved_bytes"]["all"]["current"]
    return allocated["current"], max(available - allocated["peak"], 0)
