"""Reduces an optimizer's gradients in our buckets, each of which is a named request."""

import contextlib
import weakref
from collections import Counter

import torch
from torch import nn

from ddp.horovod.errors import OutOfOrder
from ddp.horovod.negotiation import Negotiator, Request
from ddp.horovod.replicas import Named, Replicas, weakly
from ddp.horovod.terms import JoinedReply, Terms
from ddp.sync.allocator import keep_freed_memory
from ddp.sync.averaging.reduction import Reduction
from ddp.sync.buckets import DEFAULT_CAP_MB, Bucket, Layout, sparing_kept

# By the id of the parameter: its gradient when that was sent, and the gradient's version then.
Sent = dict[int, tuple[torch.Tensor | None, int]]


class Gradients(Replicas):
    """Sends one optimizer's buckets as backward fills them."""

    def __init__(
        self, negotiator: Negotiator, passes: int, reduction: Reduction, densify: bool
    ) -> None:
        super().__init__(negotiator, passes, stay_equal=True)
        self._reduction = reduction
        self._densify = densify
        self._requests: dict[Bucket, Request] = {}
        self._sent: Sent = {}
        keep_freed_memory()

    def watch(self, named: Named) -> None:
        """Collective. Follow these parameters' gradients, and lay them out in buckets."""
        super().watch(named)
        negotiator = self._negotiator

        def make_layout() -> Layout:
            return Layout(negotiator.group, named, set(), DEFAULT_CAP_MB << 20, self._reduction)

        self._layout: Layout = negotiator.call(self._name, Terms("allgather"), make_layout)
        for bucket in self._layout.buckets:
            bucket.missing = len(bucket.slots)
            name = self._name_of(bucket)
            negotiator.bucket_replies[name] = weakly(bucket.average_zeros)
            weakref.finalize(self, negotiator.bucket_replies.pop, name, None)

    def _name_of(self, bucket: Bucket) -> str:
        return f"{bucket.label} of {self._name}"

    def _on_gradient(self, parameter: nn.Parameter) -> None:
        super()._on_gradient(parameter)
        if self.seen[id(parameter)] == self.passes:
            bucket = self._layout.bucket_of[id(parameter)]
            bucket.missing -= 1
            if not bucket.missing and not bucket.kept():
                self._send(bucket)

    def _send(self, bucket: Bucket) -> None:
        """Copy the gradients into the bucket, and start to average it.

        Each `.grad` keeps this rank's own values until `synchronize`.
        """
        own = [(slot.parameter, slot.parameter.grad) for slot in bucket.slots]
        for parameter, grad in own:
            if grad is not None and grad.is_sparse:
                parameter.grad = grad.to_dense()
        bucket.take_gradients()
        for parameter, grad in own:
            parameter.grad = grad
            self._sent[id(parameter)] = grad, 0 if grad is None else grad._version
        name = self._name_of(bucket)
        terms = Terms("allreduce", joined_reply=JoinedReply(name))
        self._requests[bucket] = self._negotiator.submit(name, terms, bucket.average)

    def synchronize(self, named: Named) -> None:
        named = [(name, p) for name, p in named if p.requires_grad or self._layout.holds(p)]
        if not self._layout.fits(named):
            if self._requests:  # the other ranks may have sent more buckets than this one
                with self._sparing_kept():
                    self._finish()
            self.watch(named)
        with self._sparing_kept():
            self._set_gradients(named, self._finish())
        self._check_if_due()

    def _sparing_kept(self) -> contextlib.AbstractContextManager[None]:
        """Give any gradient that the program has kept in an unsent bucket its values back."""
        return sparing_kept(b for b in self._layout.buckets if b not in self._requests)

    def _set_gradients(self, named: Named, sent: Sent) -> None:
        """Put the averages into `.grad`, unless the program changed a gradient meanwhile."""
        for name, parameter in named:
            grad, version = sent[id(parameter)]
            slot = self._layout.slots[id(parameter)]
            if parameter.grad is not grad or (grad is not None and grad._version != version):
                raise OutOfOrder(
                    f"The gradient of {name} was changed while it was being averaged.\n"
                    "Call optimizer.synchronize() before you clip or unscale gradients, "
                    "and step inside `with optimizer.skip_synchronize():`."
                )
            if grad is not None and grad.is_sparse and not self._densify:
                parameter.grad = slot.view.to_sparse(grad.sparse_dim())
            elif grad is not None or parameter.requires_grad:
                parameter.grad = slot.alias()

    def _finish(self) -> Sent:
        """Send the remaining buckets, wait for all of them, and reset for the next step."""
        for bucket in self._layout.buckets:
            if bucket not in self._requests:
                self._send(bucket)
            bucket.missing = len(bucket.slots)
        requests = self._requests
        sent = self._sent
        self._requests = {}
        self._sent = {}
        self.seen = Counter()
        for request in requests.values():
            self._negotiator.wait(request)
        return sent
