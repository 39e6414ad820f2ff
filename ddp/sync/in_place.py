"""Has a large linear layer's backward write its weight's gradient straight into the bucket.

The graph stays as PyTorch built it. While such a layer's node runs, the one matrix product that
makes the weight's gradient is given the bucket as its output, which saves a pass over memory.
Whatever is not recognised takes the usual way, by a copy.
"""

from collections.abc import Callable, Container, Iterator
from typing import Any

import torch

from ddp.sync import engine

# Returns the place for a parameter's gradient, or None if that may not be written now.
Lender = Callable[[torch.Tensor], torch.Tensor | None]

_PRODUCTS = ("AddmmBackward0", "MmBackward0")


def redirect_gradients(root: Any, weights: Container[int], lend: Lender) -> None:
    """Hook the layers below `root` whose weights have an id in `weights`.

    Call it inside backward, before the node `root` has run.
    """
    for node in _nodes_below(root):
        if node.name() in _PRODUCTS:
            weight = _transposed_leaf(node.next_functions[-1][0])
            if id(weight) in weights and not engine.recomputes_its_inputs(node):
                _Redirection(node, weight, lend)


def _nodes_below(root: Any) -> Iterator[Any]:
    seen = {root}
    pending = [root]
    while pending:
        node = pending.pop()
        yield node
        for below, _ in node.next_functions:
            if below is not None and below not in seen:
                seen.add(below)
                pending.append(below)


def _transposed_leaf(node: Any) -> Any:
    """Return the leaf tensor that `node` transposes, or None if it is another kind of node."""
    is_transpose = node is not None and node.name() == "TBackward0"
    return getattr(node.next_functions[0][0], "variable", None) if is_transpose else None


class _Redirection(engine.Interceptor):
    """Redirects the weight's product during one run of one node. The node's hooks keep it alive."""

    def __init__(self, node: Any, weight: torch.Tensor, lend: Lender) -> None:
        self._weight = weight
        self._lend = lend
        # The address and strides by which we will know the left factor of the weight's product.
        self._factor: tuple[int, tuple[int, ...]] | None = None
        self._hooks = node.register_prehook(self._before), node.register_hook(self._after)

    def _before(self, gradients: tuple[torch.Tensor | None, ...]) -> None:
        self._factor = None
        gradient = gradients[0]
        if type(gradient) is not torch.Tensor or gradient.layout is not torch.strided:
            return
        # The weight's product starts with this gradient transposed; the input's, with it as it is.
        if gradient.stride(0) != gradient.stride(1) and engine.is_plain_backward():
            self._factor = gradient.data_ptr(), gradient.stride()[::-1]
            self.start()

    def _after(self, *_: object) -> None:
        if self._factor:
            self.stop()
        for hook in self._hooks:
            hook.remove()

    def intercept(self, function: Any, args: Any, kwargs: Any) -> Any:
        if function is torch.ops.aten.mm.default and self._is_for_the_weight(*args):
            place = self._lend(self._weight)
            if place is not None:
                return torch.mm(*args, out=place).detach()
        return function(*args, **kwargs)

    def _is_for_the_weight(self, left: torch.Tensor, right: torch.Tensor) -> bool:
        weight = self._weight
        return (
            type(right) is torch.Tensor
            and left.layout is right.layout is torch.strided
            and (left.data_ptr(), left.stride()) == self._factor
            and right.data_ptr() != weight.data_ptr()
            and (left.shape[0], right.shape[1], left.dtype) == (*weight.shape, weight.dtype)
        )
