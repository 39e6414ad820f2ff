"""The reductions that treat each tensor on its own, and so cannot use buckets."""

from collections.abc import Callable
from typing import Any

import torch

from ddp.horovod.compression import compress_all, decompress_all, is_built_in
from ddp.horovod.handles import synchronize
from ddp.horovod.negotiation import Negotiator
from ddp.horovod.operations import Tensors, start_allreduce
from ddp.horovod.reduction import Adasum
from ddp.horovod.replicas import Named, Replicas
from ddp_watchdog.model.errors import UsageError


class _Tensorwise(Replicas):
    def __init__(self, negotiator: Negotiator, passes: int, op: int, compression: Any) -> None:
        # A program's own compressor may use a context that differs between ranks, so the weights
        # may rightly differ too.
        super().__init__(negotiator, passes, stay_equal=is_built_in(compression))
        self._op = op
        self._compression = compression

    def _reduced(self, named: Named, tensors: Tensors) -> Tensors:
        """Compress, reduce and decompress the tensors, of which each parameter has one."""
        self.seen.clear()
        if not tensors:
            return []
        compressed, contexts = compress_all(self._compression, tensors)
        if not is_built_in(self._compression):
            # The reduction is in place, and the compressor may keep a tensor or return one twice.
            compressed = [tensor.clone() for tensor in compressed]
        handle = start_allreduce(self._negotiator, compressed, name=self._name, op=self._op)
        totals = synchronize(handle)
        results = decompress_all(self._compression, totals, contexts)
        for (name, parameter), result in zip(named, results, strict=True):
            if not torch.is_tensor(result) or result.shape != parameter.shape:
                got = list(result.shape) if torch.is_tensor(result) else type(result).__name__
                raise UsageError(
                    f"The compressor's decompress returned {got} for {name}, which has the shape "
                    f"{list(parameter.shape)}.\nMake it return a tensor of that shape."
                )
        return results


class CompressedGradients(_Tensorwise):
    """Passes each gradient through the program's own compressor, once backward has ended."""

    def __init__(
        self, negotiator: Negotiator, passes: int, op: int, compression: Any, densify: bool
    ) -> None:
        super().__init__(negotiator, passes, op, compression)
        self._densify = densify

    @torch.no_grad()
    def synchronize(self, named: Named) -> None:
        named = self._trained(named)
        own = [torch.zeros_like(p) if p.grad is None else p.grad for _, p in named]
        results = self._reduced(named, [grad.to_dense() for grad in own])
        for (_, parameter), grad, result in zip(named, own, results, strict=True):
            if grad.is_sparse and not self._densify:
                parameter.grad = result.to(grad.dtype).to_sparse(grad.sparse_dim())
            else:
                parameter.grad = torch.empty_like(parameter, dtype=grad.dtype).copy_(result)


class AdasumUpdates(_Tensorwise):
    """Each rank steps on its own gradients, and the changes to each weight tensor are combined."""

    def __init__(self, negotiator: Negotiator, passes: int, compression: Any) -> None:
        super().__init__(negotiator, passes, Adasum, compression)

    def synchronize(self, named: Named) -> None:
        """Leave the gradients as they are: `update` combines the changes to the weights."""
        self.seen.clear()

    def update(self, named: Named, step: Callable[[], object]) -> object:
        """Run `step`, then replace its change to each weight by the Adasum of all ranks'."""
        named = self._trained(named)
        weights = [parameter.detach() for _, parameter in named]
        starts = [weight.clone() for weight in weights]
        enabled = self.check.enabled
        self.check.enabled = False  # the ranks' weights differ after `step`
        try:
            loss = step()
        finally:
            self.check.enabled = enabled
        changes = [weight - start for weight, start in zip(weights, starts, strict=True)]
        for weight, start in zip(weights, starts, strict=True):
            weight.copy_(start)
        changes = self._reduced(named, changes)
        self._check_if_due()
        for weight, change in zip(weights, changes, strict=True):
            weight.add_(change)
        # The check was off during `step`, so this is how it learns that there was an update.
        self.check.before_forward()
        return loss
