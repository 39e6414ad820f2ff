"""Where each gradient lives while it is averaged."""

from collections.abc import Iterator, Sequence

import torch
from torch import nn

from ddp.comm.averaging import AveragingBuffer, allocate_buffers
from ddp.comm.group import Group
from ddp.comm.window import aligned
from ddp.sync import replicas

_LARGE_BYTES = 1 << 20  # below this, one plain copy is quicker than saving part of it


def gradient_type(parameter: torch.Tensor) -> torch.dtype:
    return getattr(parameter, "grad_dtype", None) or parameter.dtype


def padded_count(parameter: torch.Tensor) -> int:
    """Room for a tensor in a flat buffer, such that the next one starts on a cache line."""
    return aligned(parameter.numel(), 32)


def shaped_like(flat: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    """`flat` in the parameter's own memory format, as autograd and fused optimizers expect."""
    strides = torch.empty_like(parameter, device="meta").stride()
    return flat.as_strided(parameter.shape, strides)


class Slot:
    """One parameter's place in a bucket."""

    __slots__ = ("_address", "_start", "bucket", "filled", "graph", "parameter", "view")

    def __init__(self, bucket: "Bucket", parameter: nn.Parameter, start: int) -> None:
        self.bucket, self.parameter = bucket, parameter
        self.view = shaped_like(bucket.buffer.part(start, parameter.numel()), parameter)
        self._start, self._address = start, self.view.data_ptr()
        self.filled = False
        self.graph: torch.Tensor | None = None  # this rank's gradient, under create_graph=True

    def take_gradient(self) -> None:
        """Move a dense gradient into the bucket, and leave `.grad` free for a late addition."""
        grad, self.graph = self.parameter.grad, None
        self.filled = grad is not None and not grad.is_sparse
        if grad is None or not self.filled:
            self.view.zero_()
            return
        if grad.requires_grad:
            self.graph, grad = grad, grad.detach()
        if grad.data_ptr() != self._address:
            if grad.nbytes >= _LARGE_BYTES and grad.stride() == self.view.stride():
                self.bucket.buffer.put(self._start, grad.as_strided((grad.numel(),), (1,)))
            else:
                self.view.copy_(grad)
        self.parameter.grad = None


class Bucket:
    def __init__(
        self, index: int, buffer: AveragingBuffer, members: list[nn.Parameter], key: str
    ) -> None:
        self.buffer = buffer
        self._label = f"bucket {index}"
        self._arguments = f"(gradient layout {key})"
        self.missing: set[Slot] = set()
        self.slots, start = [], 0
        for parameter in members:
            self.slots.append(Slot(self, parameter, start))
            start += padded_count(parameter)

    def take_gradients(self) -> None:
        self.buffer.forget()
        for slot in self.slots:
            slot.take_gradient()

    def average(self) -> None:
        self.buffer.average(self._label, self._arguments)


class Layout:
    """The buckets for a set of parameters, in the order in which every rank reduces them."""

    def __init__(
        self,
        group: Group,
        named: Sequence[tuple[str, nn.Parameter]],
        sparse: set[int],
        cap_bytes: int,
    ) -> None:
        """Collective. Parameters whose id is in `sparse` get no slot."""
        self.named = list(named)
        self._forms = {id(parameter): _form(parameter) for _, parameter in named}
        descriptions = [
            replicas.describe(name, p) + (" with sparse gradients" if id(p) in sparse else "")
            for name, p in named
        ]
        descriptions.append(f"buckets of {cap_bytes:,} bytes")
        replicas.require_same(group, descriptions, "models")
        self.key = replicas.digest(descriptions)
        # Backward usually reaches parameters in the reverse of the order they were made in.
        groups = list(_fill([p for _, p in reversed(named) if id(p) not in sparse], cap_bytes))
        shapes = [
            (sum(map(padded_count, members)), gradient_type(members[0])) for members in groups
        ]
        buffers = allocate_buffers(group, shapes)
        self.buckets = [
            Bucket(index, buffer, members, self.key)
            for index, (buffer, members) in enumerate(zip(buffers, groups, strict=True))
        ]
        self.slots = {id(slot.parameter): slot for bucket in self.buckets for slot in bucket.slots}

    def fits(self, named: Sequence[tuple[str, nn.Parameter]]) -> bool:
        return len(named) == len(self.named) and all(
            self._forms.get(id(parameter)) == _form(parameter) for _, parameter in named
        )

    def holds(self, parameter: nn.Parameter) -> bool:
        return id(parameter) in self._forms


def _form(parameter: torch.Tensor) -> object:
    return gradient_type(parameter), parameter.shape, parameter.stride(), parameter.is_cpu


def _fill(parameters: list[nn.Parameter], cap_bytes: int) -> Iterator[list[nn.Parameter]]:
    """Group by dtype. A group closes with the parameter that takes it to the cap."""
    filling: dict[torch.dtype, list[nn.Parameter]] = {}
    sizes: dict[torch.dtype, int] = {}
    for parameter in parameters:
        dtype = gradient_type(parameter)
        filling.setdefault(dtype, []).append(parameter)
        sizes[dtype] = sizes.get(dtype, 0) + parameter.numel() * dtype.itemsize
        if sizes[dtype] >= cap_bytes:
            del sizes[dtype]
            yield filling.pop(dtype)
    yield from filling.values()
