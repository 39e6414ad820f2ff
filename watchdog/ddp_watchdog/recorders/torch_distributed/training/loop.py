"""One rank's training loop: its steps, its replicas and its loaders."""

import functools
import hashlib
import sys
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch.optim import Optimizer

from ddp_watchdog.model.evidence import Frame
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.model.training import SameOrder
from ddp_watchdog.rank import gc_time
from ddp_watchdog.rank.watchdog import Watchdog
from ddp_watchdog.recorders.callers import users_frame
from ddp_watchdog.recorders.torch_distributed import gpu
from ddp_watchdog.recorders.torch_distributed.training.epochs import Epochs
from ddp_watchdog.recorders.torch_distributed.training.replica import Replica
from ddp_watchdog.recorders.torch_distributed.training.steps import StepCounter
from ddp_watchdog.recorders.torch_distributed.training.stopwatch import Stopwatch

T = TypeVar("T")

_GPU_MEMORY_EVERY_S = 1.0
_engine = torch.autograd.Variable._execution_engine


class Loop:
    """What the hooks of `hooks.py`, the recorder and the library report to."""

    current: ClassVar["Loop | None"] = None

    def __init__(self, watchdog: Watchdog, checks: bool) -> None:
        """Without `checks`, it only measures time and memory."""
        self.watchdog = watchdog
        self._log = watchdog.journal.training
        self.checks = checks
        self.stopwatch = Stopwatch(self._log)
        self.epochs = Epochs()
        self.gives_reports_the_step = False  # the library's loader does that itself
        # By the object that keeps the model's replicas equal, with the name of its group.
        self.replicas: weakref.WeakKeyDictionary[Any, tuple[Replica, str]]
        self.replicas = weakref.WeakKeyDictionary()
        self._models: Counter[str] = Counter()
        self._trained: weakref.WeakKeyDictionary[Optimizer, list[weakref.ref[Replica]]]
        self._trained = weakref.WeakKeyDictionary()
        self._steps = StepCounter()
        self._stepping: Callable[[], Optimizer | None] = _nobody  # the outermost, during its step
        self._timed_backward = -1
        self._is_reading = False
        self._has_said_same_order = False
        self._gpu_memory_at = 0.0
        watchdog.before_close.append(self.stopwatch.close)

    def follow(
        self, owner: Any, parameters: Mapping[str, torch.Tensor], group: str, members: Sequence[int]
    ) -> Replica:
        """Follow a model for as long as `owner` lives. Those ranks of `group` have its replicas."""
        facts = repr((sorted(members), [(name, p.shape) for name, p in parameters.items()]))
        name = hashlib.blake2b(facts.encode(), digest_size=6).hexdigest()
        self._models[name] += 1
        replica = Replica(
            f"{name}-{self._models[name]}",
            parameters if self.checks else {},
            replicas=len(members),
            is_first=self.watchdog.identity.rank == min(members),
            log=self._log,
            stopwatch=self.stopwatch,
        )
        self.replicas[owner] = replica, group
        self._trained.clear()
        return replica

    def before_allreduce(self, group: str, values: torch.Tensor) -> None:
        """Note an allreduce. Inside a backward pass, it may be PyTorch's wrapper that makes it."""
        backward = torch._C._current_graph_task_id()
        if backward < 0 or self.stopwatch.is_capturing():
            return
        replicas = [replica for replica, own in self.replicas.values() if own == group]
        for replica in replicas:
            if len(replicas) == 1 or replica.is_training:
                replica.before_averaging(values)
        if replicas and backward != self._timed_backward:
            self._timed_backward = backward
            _engine.queue_callback(self._before_the_wrapper_waits)

    def _before_the_wrapper_waits(self) -> None:
        """The wrapper waits in a callback of its own, which comes between this one and the next."""
        _engine.queue_callback(functools.partial(self.stopwatch.add_wait, self.stopwatch.start()))

    def read_batch(self, read: Callable[..., T], *arguments: Any) -> T:
        """Return what `read` does, and count its time as a wait for input."""
        if self._is_reading or threading.current_thread() is not threading.main_thread():
            return read(*arguments)
        start = self.stopwatch.start()
        try:
            self._is_reading = True
            return read(*arguments)
        finally:
            self._is_reading = False
            self.stopwatch.add_input(start)

    def before_update(self, optimizer: Optimizer) -> None:
        # An optimizer inside another, or inside backward, updates only a part of the weights.
        is_inner = self._stepping() not in (None, optimizer)
        if is_inner or torch._C._current_graph_task_id() >= 0 or self.stopwatch.is_capturing():
            return
        self._stepping = weakref.ref(optimizer)
        step = self._steps.updates_of(optimizer) + 1
        rate = optimizer.param_groups[0].get("lr")
        for replica in self._trained_by(optimizer):
            if not replica.updates:
                replica.where = _users_line()
            replica.before_update(step, float(rate) if isinstance(rate, int | float) else None)

    def after_update(self, optimizer: Optimizer) -> None:
        ends_a_step = self._steps.after_update(optimizer)
        step = self._steps.updates
        if self.gives_reports_the_step:
            self.watchdog.journal.note_counted_step(step + 1)
        if ends_a_step:
            self.stopwatch.in_turn(functools.partial(self._log.end_step, step, gc_time.total_s()))
        if self._stepping() is not optimizer:
            return
        self._stepping = _nobody
        step = self._steps.updates_of(optimizer)
        for replica in self._trained_by(optimizer):
            replica.after_update(step)
        if (sampler := self.epochs.repeating_sampler(optimizer)) and not self._has_said_same_order:
            self._has_said_same_order = True
            self._log.write(SameOrder(sampler, step, _users_line()))
        if device := self.stopwatch.device:
            self._look_at_the_gpu(device)

    def _trained_by(self, optimizer: Optimizer) -> list[Replica]:
        if (known := self._trained.get(optimizer)) is None:
            ids = {id(p) for group in optimizer.param_groups for p in group["params"]}
            replicas = (replica for replica, _ in self.replicas.values() if replica.ids & ids)
            known = self._trained[optimizer] = list(map(weakref.ref, replicas))
        return [replica for reference in known if (replica := reference())]

    def _look_at_the_gpu(self, device: torch.device) -> None:
        if (now := time.monotonic()) >= self._gpu_memory_at:
            self._gpu_memory_at = now + _GPU_MEMORY_EVERY_S
            self.stopwatch.use(device)  # the stream of an update is that of the training
            with ignoring(AttributeError, LookupError, RuntimeError):
                self._log.note_gpu_memory(*gpu.memory(device))


def _nobody() -> None:
    return None


def _users_line() -> Frame | None:
    frame = users_frame(sys._getframe(1), "")
    return frame and Frame(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
