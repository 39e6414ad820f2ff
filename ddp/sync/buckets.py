"""Groups a model's gradients into buckets, each of which is averaged in one collective."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import nn

from ddp.comm.core.group import Group
from ddp.sync import replicas
from ddp.sync.averaging.buffers import Buffer, allocate_buffers
from ddp.sync.averaging.gpu_buffer import GpuBuffer
from ddp.sync.averaging.powersgd import PowerSgd
from ddp.sync.averaging.reduction import Reduction
from ddp.sync.averaging.slots import Slot, gradient_type, padded_count
from ddp_watchdog.recorders.torch_distributed.training.replica import Replica

DEFAULT_CAP_MB = 4


class Bucket:
    """Gradients that lie in one buffer, and are averaged in one collective."""

    def __init__(self, index: int, buffer: Buffer, members: list[nn.Parameter], key: str) -> None:
        self.buffer = buffer
        self.label = f"bucket {index}"
        self._arguments = f"(gradient layout {key})"
        self.missing = 0  # gradients that this step's backward has yet to give
        self.slots = []
        start = 0
        for parameter in members:
            self.slots.append(Slot(buffer, parameter, start))
            start += padded_count(parameter)

    def kept(self) -> list[Slot]:
        """Return the slots whose earlier gradient the program has kept.

        If there are any, fill the bucket only inside `sparing_kept`.
        """
        # The first test is part of the second, and saves a call for each parameter at every step.
        return [slot for slot in self.slots if slot.users() > slot.idle_users and slot.is_kept()]

    def take_gradients(self, final: bool = False, replica: Replica | None = None) -> None:
        """Move the parameters' gradients into the buffer.

        `final` says that no more can arrive. `.grad` can then point into the buffer at once, which
        saves a pass over the parameters later. `replica` looks for a NaN before that can spread.
        """
        self.buffer.forget()
        views, grads = [], []
        for slot in self.slots:
            grad = slot.parameter.grad
            if slot.large or grad is None or grad.requires_grad or grad.is_sparse:
                slot.take_gradient()
            else:  # copied in one call, since a model may have thousands
                views.append(slot.view)
                grads.append(grad)
                slot.filled = True
                slot.graph = None
                slot.placed = final
                slot.parameter.grad = slot.alias() if final else None
        if views:
            torch._foreach_copy_(views, grads)
        if replica:
            replica.before_averaging(self.buffer.flat)
        self.buffer.seal()

    def start(self) -> None:
        """Begin the average. On a GPU, later kernels may run beside it until `buffer.finish`."""
        self.buffer.start(self.label, self._arguments)

    def average(self) -> None:
        self.start()
        self.buffer.finish()

    def average_zeros(self) -> None:
        """Take part in the average, for a rank that has no gradients."""
        self.buffer.forget()
        with sparing_kept([self]):
            self.buffer.flat.zero_()
            self.buffer.seal()
            self.average()


@contextlib.contextmanager
def sparing_kept(buckets: Iterable[Bucket]) -> Iterator[None]:
    """Protect the gradients that the program has kept from an average that reuses their memory.

    None of the program's code may run inside.

    Afterwards a kept gradient gets its values back, and the new one moves out of the bucket.
    The kept one cannot move instead, since a NumPy array may point at its memory.
    """
    kept = [(slot, slot.view.clone()) for bucket in buckets for slot in bucket.kept()]
    try:
        yield
    finally:
        for slot, values in kept:
            if slot.holds(slot.parameter.grad):
                slot.parameter.grad = slot.view.clone()
            slot.view.copy_(values)


class Layout:
    """The buckets for a set of parameters, in the order in which every rank reduces them."""

    def __init__(
        self,
        group: Group,
        named: Sequence[tuple[str, nn.Parameter]],
        sparse: set[int],
        cap_bytes: int,
        reduction: Reduction,
    ) -> None:
        """Allocate the buckets, which is collective. Parameters with an id in `sparse` get none."""
        self.named = list(named)
        self._forms = {id(parameter): _form(parameter) for _, parameter in named}
        descriptions = _describe_layout(named, sparse, cap_bytes, reduction)
        replicas.require_same(group, descriptions, "models")
        self.key = replicas.digest(descriptions)

        # Backward usually reaches parameters in the reverse of the order they were made in.
        dense = [p for _, p in reversed(named) if id(p) not in sparse]
        contents = list(_fill(dense, cap_bytes))
        shapes = [(sum(map(padded_count, members)), *_kind(members[0])) for members in contents]
        buffers = allocate_buffers(group, shapes, reduction)
        self.buckets = [
            Bucket(index, buffer, members, self.key)
            for index, (buffer, members) in enumerate(zip(buffers, contents, strict=True))
        ]
        self.is_ordered = len(self.buckets) < 2  # see `learn_order`
        self.low_rank = reduction.low_rank_on(group)
        if self.low_rank:
            for bucket in self.buckets:
                assert isinstance(bucket.buffer, GpuBuffer)
                compressor = PowerSgd(group, bucket.slots, self.low_rank)
                bucket.buffer.compressed_average = compressor.average

        # Both are keyed by the id of the parameter.
        self.slots = {id(slot.parameter): slot for bucket in self.buckets for slot in bucket.slots}
        self.bucket_of = {id(s.parameter): bucket for bucket in self.buckets for s in bucket.slots}
        self.places = [(p, self.slots.get(id(p))) for _, p in named]  # in the order of `named`

    def learn_order(self, group: Group, filled: Sequence[Bucket]) -> None:
        """From now on, send the buckets in the order in which they were `filled`. Collective.

        All follow the rank that filled the most. What each bucket holds stays the same, and so
        does the rounding of its sums.
        """
        orders = group.exchange([bucket.label for bucket in filled], "bucket order")
        places = {label: place for place, label in enumerate(max(orders, key=len))}
        self.buckets.sort(key=lambda bucket: places.get(bucket.label, len(places)))
        self.is_ordered = bool(places)

    def fits(self, named: Sequence[tuple[str, nn.Parameter]]) -> bool:
        """Whether these are the parameters that it was made for, in the same form."""
        return len(named) == len(self.named) and all(
            self._forms.get(id(parameter)) == _form(parameter) for _, parameter in named
        )

    def holds(self, parameter: nn.Parameter) -> bool:
        return id(parameter) in self._forms


def _describe_layout(
    named: Sequence[tuple[str, nn.Parameter]],
    sparse: set[int],
    cap_bytes: int,
    reduction: Reduction,
) -> list[str]:
    """Put into words all that the ranks must agree on."""
    parameters = [
        replicas.describe(name, p) + (" with sparse gradients" if id(p) in sparse else "")
        for name, p in named
    ]
    compressed = f"rank {reduction.low_rank}" if reduction.low_rank else reduction.wire
    return [
        *parameters,
        f"buckets of {cap_bytes:,} bytes",
        f"{'means' if reduction.mean else 'sums'} of gradients",
        f"compression to {compressed}",
    ]


def _form(parameter: torch.Tensor) -> object:
    return gradient_type(parameter), parameter.shape, parameter.stride(), parameter.device


def _kind(parameter: torch.Tensor) -> tuple[torch.dtype, torch.device]:
    return gradient_type(parameter), parameter.device


def _fill(parameters: list[nn.Parameter], cap_bytes: int) -> Iterator[list[nn.Parameter]]:
    """Group by dtype and device. A group closes with the parameter that takes it to the cap."""
    filling: dict[object, list[nn.Parameter]] = {}
    sizes: dict[object, int] = {}
    for parameter in parameters:
        kind = _kind(parameter)
        filling.setdefault(kind, []).append(parameter)
        sizes[kind] = sizes.get(kind, 0) + parameter.numel() * gradient_type(parameter).itemsize
        if sizes[kind] >= cap_bytes:
            del sizes[kind]
            yield filling.pop(kind)
    yield from filling.values()
