"""Weights laid end to end, with one slice for each rank to update."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass

import torch

from ddp.comm.core.group import Group
from ddp.comm.ops import collectives
from ddp.comm.paths.library_path import Span
from ddp.comm.paths.tcp_ring import mpi_path_for
from ddp.comm.paths.tensors import contents
from ddp.comm.paths.window import Arena, open_window, split_evenly
from ddp.sync.averaging.slots import padded_count, shaped_like
from ddp.sync.reducer import Reducer
from ddp_watchdog.model.errors import UsageError

_SMALL_BYTES = 64 << 10


@dataclass(eq=False)
class Piece:
    """The part of one parameter that this rank updates, which may be empty."""

    parameter: torch.Tensor
    home: torch.Tensor  # the whole parameter, where it lies in the block
    span: slice  # this rank's part of it, counted in memory order
    weights: torch.Tensor  # a flat view of that part
    owners: list[Span]  # the parts of every rank that has one
    # The last gradient's place and our part of it. That part keeps the gradient's memory alive, so
    # no other tensor can come to have the same address.
    _cached: tuple[tuple[object, ...], torch.Tensor] | None = None

    def cut_gradient(self, grad: torch.Tensor) -> torch.Tensor:
        """Return this rank's part of the gradient.

        For a small tensor, making that view costs more than the update. So it is cached, since a
        gradient usually lies where it did a step ago.
        """
        if grad.is_sparse or grad.nbytes > _SMALL_BYTES:
            return self.cut(grad)
        strides = grad.stride()
        place = grad.data_ptr(), strides, grad.dtype
        if self._cached:
            cached_place, cached_part = self._cached
            if cached_place == place:
                return cached_part
        # Cut the bucket's own view, or it would seem that the program has kept this gradient.
        reducer = Reducer.of(self.parameter)
        slot = reducer.layout.slots.get(id(self.parameter)) if reducer else None
        whole = grad
        if slot and slot.holds(grad) and slot.view.stride() == strides:
            whole = slot.view if slot.view.dtype == grad.dtype else grad
        part = self.cut(whole)
        is_a_view = strides == self.home.stride()  # otherwise `cut` has made a copy
        self._cached = (place, part) if is_a_view else None
        return part

    def cut(self, like_parameter: torch.Tensor) -> torch.Tensor:
        """Return this rank's part of a gradient, or of a tensor of optimizer state."""
        whole = like_parameter.detach()
        if whole.is_sparse:
            whole = whole.to_dense()
        if whole.stride() != self.home.stride():
            whole = torch.empty_like(self.home, dtype=whole.dtype).copy_(whole)
        return whole.as_strided((whole.numel(),), (1,))[self.span]


class Block:
    """Parameters of one dtype, moved into one flat buffer."""

    def __init__(self, group: Group, parameters: list[torch.Tensor], share: bool) -> None:
        """Move the parameters, which is collective. With `share`, a host keeps only one copy."""
        self._group = group
        first = parameters[0]
        dtype = first.dtype
        count = sum(map(padded_count, parameters))
        window = None
        # A host's slices must be adjacent, to be sent to the other hosts as one.
        if share and first.is_cpu and group.layout().in_blocks:
            window = open_window(group, count * dtype.itemsize, each_rank=False, purpose="weights")
        self.shared = window is not None
        self._layout = window.layout if window else None
        arena = None
        if first.is_cpu:
            arena = window.regions[0] if window else Arena.private(count * dtype.itemsize)
        self._flat = arena.tensor(0, count, dtype) if arena else first.data.new_zeros(count)
        self._bounds = split_evenly(count, group.size)
        low, high = self._bounds[group.rank : group.rank + 2]

        self.pieces = []
        start = 0
        for parameter in parameters:
            size = parameter.numel()
            if arena:
                flat = arena.tensor(start * dtype.itemsize, size, dtype)
            else:
                flat = self._flat[start : start + size].data
            span = slice(min(max(low - start, 0), size), min(max(high - start, 0), size))
            piece = Piece(
                parameter=parameter,
                home=shaped_like(flat, parameter),
                span=span,
                weights=flat[span],
                owners=self._owners(start, size),
            )
            if self.shared:  # each rank writes only its own part
                piece.weights.copy_(piece.cut(parameter))
            else:
                piece.home.copy_(parameter.detach())
            parameter.data = piece.home
            self.pieces.append(piece)
            start += padded_count(parameter)
        if self.shared:
            self.gather()
            group.barrier("shared weights")

    def _owners(self, start: int, size: int) -> list[Span]:
        """Return each rank's part of the parameter that begins at `start`, counted from there."""
        bounds = self._bounds
        ranks = range(bisect_right(bounds, start) - 1, bisect_left(bounds, start + size))
        spans = (
            Span(max(bounds[r] - start, 0), min(bounds[r + 1] - start, size), r) for r in ranks
        )
        return [span for span in spans if span.low < span.high]

    def reclaim_parameters(self) -> None:
        """Move back into the block any parameter that `p.data = ...` has taken out of it."""
        for piece in self.pieces:
            parameter, home = piece.parameter, piece.home
            if parameter.data_ptr() == home.data_ptr():
                continue
            form = (
                parameter.device,
                parameter.dtype,
                parameter.shape,
                torch.empty_like(parameter, device="meta").stride(),
            )
            if form != (home.device, home.dtype, home.shape, home.stride()):
                raise UsageError(
                    "The model was converted after its ShardedOptimizer was made.\n"
                    "Convert it first, or make a new optimizer."
                )
            piece.weights.copy_(piece.cut(parameter))  # the other ranks bring the rest
            parameter.data = home

    def gather(self) -> None:
        """Give every rank the others' slices. Collective.

        Shared weights are complete only after a further barrier.
        """
        layout = self._layout
        if self._group.size == 1 or (layout and len(layout.hosts) == 1):
            return
        if not layout:
            return collectives.allgather_slices(self._group, self._flat, self._bounds, "weights")
        arguments = f"({contents(self._flat)})"
        with self._group.call("allgatherv", "weights", arguments, self._flat.nbytes):
            if layout.across and layout.local_rank == 0:
                bounds = [self._bounds[ranks[0]] for ranks in layout.hosts] + self._bounds[-1:]
                mpi_path_for(self._group.job, layout.across).allgather(self._flat, bounds)
