"""Compares the replicas of PyTorch's own DistributedDataParallel, on one of our groups."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ddp.comm.core.group import Group
from ddp.sync import engine
from ddp.sync.drift.check import LONGEST_GAP, ReplicaCheck
from ddp.torch_backend.work import Worker
from ddp_watchdog.model.frames import users_lines
from ddp_watchdog.recorders.torch_distributed.compiler import with_hidden_methods
from ddp_watchdog.recorders.torch_distributed.training.hooks import (
    keeps_replicas_equal,
    unseen_by_dispatch_modes,
)

_checks: "weakref.WeakKeyDictionary[nn.Module, ReplicaCheck]" = weakref.WeakKeyDictionary()


@with_hidden_methods
class Replicas:
    """Checks the wrappers that use one group. A backward that reduces on it counts for them all."""

    def __init__(self, group: Group, worker: Worker) -> None:
        self._group = group
        self._worker = worker
        self._made = 0  # how many wrappers have been adopted, which numbers them
        self._wrappers: dict[int, weakref.ref[Any]] = {}
        self._passes = 0
        self._due_at = 0
        self._joins = False  # whether any wrapper has been used with PyTorch's Join
        # A weak reference to the callback at the end of the running backward, once there is one.
        self._closer: Callable[[], object] = lambda: None
        _find_wrappers()

    def adopt(self, wrapper: DistributedDataParallel, module: nn.Module) -> None:
        """Begin to check a new wrapper's module."""
        self._made += 1
        topic = f"model {self._made} of {self._group.name}, from rank {self._group.members[0]}"
        check = _checks[wrapper] = ReplicaCheck(self._group, topic)
        trained = ((n, p) for n, p in module.named_parameters() if p.requires_grad)
        check.cover({n: p for n, p in trained if n not in wrapper.parameters_to_ignore})
        check.ids = set(map(id, module.parameters()))
        weakref.finalize(wrapper, check.close).atexit = False
        wrapper.register_forward_pre_hook(_before_forward)
        self._wrappers[self._made] = weakref.ref(wrapper)
        self._due_at = self._passes + 2

    def on_bucket(self) -> None:
        """Note an allreduce inside backward, and arrange to count that pass when it ends."""
        if self._wrappers and not self._closer():
            self._closer = engine.EndOfBackward.schedule(self._after_backward)

    def _after_backward(self) -> None:
        self._closer = lambda: None
        self._passes += 1
        alive = {n: w for n, reference in self._wrappers.items() if (w := reference()) is not None}
        for wrapper in alive.values():
            _checks[wrapper].enabled &= keeps_replicas_equal(wrapper)
        due = [n for n, wrapper in alive.items() if _checks[wrapper].count_pass()]
        self._joins |= any(wrapper._join_config.enable for wrapper in alive.values())
        if self._passes >= self._due_at and not self._joins:
            self._worker.run(functools.partial(self._compare, alive, due), [], later=False)

    def _compare(self, alive: dict[int, Any], due: list[int]) -> None:
        # A wrapper may already have been garbage-collected on some ranks, so agree on what is due.
        everyones = self._group.exchange(due, "replica check")
        checks = [_checks[alive[n]] for n in due if all(n in theirs for theirs in everyones)]
        for check in checks:
            check.compare()
        waits = [_checks[wrapper].passes_to_wait for wrapper in alive.values()]
        wait = min(self._group.exchange(min(waits, default=LONGEST_GAP), "replica check"))
        self._due_at = self._passes + wait


@functools.cache
def _find_wrappers() -> None:
    """Learn of each new wrapper, through the hook that runs as it sets its `module`."""
    nn.modules.module.register_module_module_registration_hook(_on_submodule)


def _on_submodule(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    if isinstance(parent, DistributedDataParallel) and module is not None and parent not in _checks:
        replicas = getattr(getattr(parent, "process_group", None), "replicas", None)
        if replicas and name == "module":
            replicas.adopt(parent, module)


def _before_forward(wrapper: Any, _: object) -> None:
    if torch.compiler.is_compiling() or not torch.is_grad_enabled() or engine.inside_backward():
        return
    if check := _checks.get(wrapper):
        with unseen_by_dispatch_modes():
            check.before_forward()
        if wrapper.module.training and wrapper.require_backward_grad_sync:
            check.begun += 1
            check.site = users_lines()
