"""Reduces an optimizer's gradients in our buckets, each of which is a named request."""

import functools
import itertools
import weakref
from collections import Counter
from collections.abc import Callable

import torch
from torch import nn
from torch.utils.weak import WeakTensorKeyDictionary

from ddp.comm.averaging import Reduction
from ddp.horovod.basics import negotiator
from ddp.horovod.negotiation import Request
from ddp.sync import engine, replicas
from ddp.sync.allocator import keep_freed_memory
from ddp.sync.buckets import DEFAULT_CAP_MB, Bucket, Layout
from ddp.sync.drift.check import ReplicaCheck
from ddp_watchdog.model.errors import UsageError

Named = list[tuple[str, nn.Parameter]]

_numbers = itertools.count(1)
_hooks = WeakTensorKeyDictionary()  # a parameter reports to its latest optimizer


class OutOfOrder(UsageError, AssertionError):
    """Horovod raises AssertionError."""


class Gradients:
    """Sends one optimizer's buckets as backward fills them."""

    def __init__(self, named: Named, reduction: Reduction, passes: int, densify: bool) -> None:
        """Collective."""
        self._talks, self._name = negotiator(), f"optimizer {next(_numbers)}"
        self._reduction, self._densify, self.passes = reduction, densify, passes
        self.seen: Counter[int] = Counter()  # backward passes, by id of the parameter
        self._requests: dict[Bucket, Request] = {}
        self._sent: dict[int, tuple[torch.Tensor | None, int]] = {}  # with their versions
        self.check = ReplicaCheck(self._talks.group, f"{self._talks.group.name} {self._name}")
        self.check.advice = (
            "Start every rank from the same weights: "
            "hvd.broadcast_parameters(model.state_dict(), root_rank=0)."
        )
        weakref.finalize(self, self.check.close).atexit = False
        self._lay_out([(name, p) for name, p in named if p.requires_grad])
        keep_freed_memory()

    def _lay_out(self, named: Named) -> None:
        talks, cap_bytes = self._talks, DEFAULT_CAP_MB << 20
        replicas.require_supported(named)
        self.check.cover(dict(named))
        job = functools.partial(Layout, talks.group, named, set(), cap_bytes, self._reduction)
        self._layout: Layout = talks.wait(talks.submit(self._name, ["allgather", "", None], job))
        for bucket in self._layout.buckets:
            bucket.missing = len(bucket.slots)
            talks.stand_ins[name := self._name_of(bucket)] = _weakly(bucket.average_zeros)
            weakref.finalize(self, talks.stand_ins.pop, name, None)
        for _, parameter in named if talks.group.size > 1 else ():
            if earlier := _hooks.get(parameter):
                earlier.remove()
            _hooks[parameter] = engine.hook_gradient(parameter, _weakly(self._on_gradient))

    def _name_of(self, bucket: Bucket) -> str:
        return f"{bucket.label} of {self._name}"

    def _on_gradient(self, parameter: nn.Parameter) -> None:
        self.seen[id(parameter)] += 1
        if self.seen[id(parameter)] > self.passes:
            raise OutOfOrder(
                "Gradients were computed more than backward_passes_per_step times before step().\n"
                "Raise backward_passes_per_step, or call step() or synchronize() in between."
            )
        if self.seen[id(parameter)] == self.passes:
            bucket = self._layout.slots[id(parameter)].bucket
            bucket.missing -= 1
            if not bucket.missing:
                self._send(bucket)

    def _send(self, bucket: Bucket) -> None:
        """The program keeps its own gradients until `synchronize`."""
        own = [(slot.parameter, slot.parameter.grad) for slot in bucket.slots]
        for parameter, grad in own:
            if grad is not None and grad.is_sparse:
                parameter.grad = grad.to_dense()
        bucket.take_gradients()
        for parameter, grad in own:
            parameter.grad = grad
            self._sent[id(parameter)] = grad, 0 if grad is None else grad._version
        name = self._name_of(bucket)
        self._requests[bucket] = self._talks.submit(name, ["allreduce", "", [name]], bucket.average)

    def synchronize(self, named: Named) -> None:
        named = [(name, p) for name, p in named if p.requires_grad or self._layout.holds(p)]
        if not self._layout.fits(named):
            if self._requests:  # the other ranks may have sent more buckets than this one
                self._finish()
            self._lay_out(named)
        sent = self._finish()
        for name, parameter in named:
            (grad, version), average = sent[id(parameter)], self._layout.slots[id(parameter)].view
            if parameter.grad is not grad or (grad is not None and grad._version != version):
                raise OutOfOrder(
                    f"The gradient of {name} was changed while it was being averaged.\n"
                    "Call optimizer.synchronize() before you clip or unscale gradients, "
                    "and step inside `with optimizer.skip_synchronize():`."
                )
            if grad is not None and grad.is_sparse and not self._densify:
                parameter.grad = average.to_sparse(grad.sparse_dim())
            elif grad is not None or parameter.requires_grad:
                parameter.grad = average.detach()
        if self.check.count_pass() and not self._talks.stood_in:
            terms = ["allgather", "", None]
            self._talks.wait(
                self._talks.submit(f"check of {self._name}", terms, self.check.compare)
            )
        elif self._talks.stood_in:  # ranks that had joined missed updates, as they do in Horovod
            self.check.enabled = False

    def _finish(self) -> dict[int, tuple[torch.Tensor | None, int]]:
        for bucket in self._layout.buckets:
            if bucket not in self._requests:
                self._send(bucket)
            bucket.missing = len(bucket.slots)
        requests, sent = self._requests, self._sent
        self._requests, self._sent, self.seen = {}, {}, Counter()
        for request in requests.values():
            self._talks.wait(request)
        return sent


def _weakly(method: Callable[..., None]) -> Callable[..., None]:
    reference = weakref.WeakMethod(method)

    def call(*arguments: object) -> None:
        if alive := reference():
            alive(*arguments)

    return call
