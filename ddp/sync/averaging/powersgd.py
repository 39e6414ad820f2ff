"""Low-rank compression of gradients, after Vogels, Karimireddy and Jaggi's PowerSGD (2019).

A gradient matrix M travels as two thin factors, from one step of power iteration. That step starts
where the last one ended, and what the factors leave out is added to the next gradient. Every part
is linear in M, so the result is that of compressing the exact mean, however the ranks lie on hosts.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ddp.comm.core.group import Group
from ddp.comm.ops.allreduce import allreduce
from ddp.comm.ops.compiled import compiled_loops
from ddp.comm.paths.compression import COMPRESSIBLE
from ddp.comm.paths.one_thread import on_one_thread
from ddp.sync.averaging.slots import Slot
from ddp.sync.averaging.thin_products import ThinProducts


class Feedback(NamedTuple):
    """What PowerSGD remembers of one matrix from step to step. Checkpoints store these fields.

    The part of this rank's gradients that has not yet been sent is `total + left.T @ right`. That
    sum is only computed along with the next gradient, which saves a pass over memory.
    """

    total: torch.Tensor
    left: torch.Tensor
    right: torch.Tensor
    start: torch.Tensor  # the last right factor of the mean, in rows of length 1


# By parameter, so that it outlives a layout, and can be restored before a model is wrapped.
_feedback = WeakIdKeyDictionary()


def saved_feedback(parameter: torch.Tensor) -> dict[str, torch.Tensor] | None:
    return _feedback[parameter]._asdict() if parameter in _feedback else None


def restore_feedback(parameter: torch.Tensor, saved: Mapping[str, torch.Tensor] | None) -> None:
    _feedback.pop(parameter, None)
    if saved:
        _feedback[parameter] = Feedback(*(saved[name].clone() for name in Feedback._fields))


def _feedback_for(parameter: torch.Tensor, matrix: torch.Tensor, rank: int) -> Feedback:
    """Return the parameter's feedback. It starts afresh if the rank or the shape has changed."""
    rows, columns = matrix.shape
    shapes = [(rows, columns), (rank, rows), (rank, columns), (rank, columns)]
    parts = _feedback.get(parameter, ())
    if [part.shape for part in parts] != shapes:
        same_on_all_ranks = torch.Generator().manual_seed(0)
        start = torch.randn((rank, columns), generator=same_on_all_ranks, device="cpu")
        parts = Feedback(
            total=matrix.new_zeros(rows, columns),
            left=matrix.new_zeros(rank, rows),
            right=matrix.new_zeros(rank, columns),
            start=start / start.norm(dim=1, keepdim=True),
        )
    feedback = _feedback[parameter] = Feedback(*(part.to(matrix).contiguous() for part in parts))
    return feedback


def _as_matrix(gradient: torch.Tensor, rank: int) -> torch.Tensor | None:
    """View the gradient as a matrix, or return None unless compression would halve its bytes.

    The matrix has a row for each index of the dimension that is outermost in memory.
    """
    if gradient.dtype not in COMPRESSIBLE or gradient.ndim < 2 or gradient.numel() < 2:
        return None
    sides = zip(gradient.stride(), gradient.shape, strict=True)
    columns, rows = max((stride, side) for stride, side in sides if side > 1)
    sent = rank * (2 * rows + columns)  # the left factor, its basis, and the right factor
    pays = 2 * sent <= rows * columns
    return gradient.as_strided((rows, columns), (columns, 1)) if pays else None


class PowerSgd:
    """Averages one bucket in two small allreduces. Vectors and small matrices stay exact."""

    def __init__(self, group: Group, slots: Sequence[Slot], rank: int) -> None:
        self._group = group
        self._rank = rank
        self._products = ThinProducts(compiled_loops(group.journal))
        views = [(slot, _as_matrix(slot.view, rank)) for slot in slots]
        self._matrices = [(slot, matrix) for slot, matrix in views if matrix is not None]
        self._exact = [slot.view for slot, matrix in views if matrix is None]
        count = len(self._matrices)
        left_shapes = [(rank, matrix.size(0)) for _, matrix in self._matrices]
        right_shapes = [(rank, matrix.size(1)) for _, matrix in self._matrices]
        exact_shapes = [view.shape for view in self._exact]
        like = slots[0].view
        # The first allreduce carries which matrices got a gradient, their left factors, and the
        # tensors that stay exact.
        self._first, parts = _packed(like, [(count,), *left_shapes, *exact_shapes])
        self._used, *parts = parts
        self._lefts, self._packed_exact = parts[:count], parts[count:]
        # The second carries an orthonormal basis of each left factor, and the right factors.
        self._second, parts = _packed(like, [*left_shapes, *right_shapes])
        self._bases, self._rights = parts[:count], parts[count:]

    @on_one_thread
    def average(self, label: str) -> None:
        # This may run on the main thread, inside whatever modes the program has set.
        with torch.no_grad(), torch.autocast(self._first.device.type, enabled=False):
            feedback = [_feedback_for(s.parameter, m, self._rank) for s, m in self._matrices]
            self._average_lefts(feedback, label)
            if feedback:
                self._average_rights(feedback, label)
                self._expand(feedback)

    def _average_lefts(self, feedback: list[Feedback], label: str) -> None:
        for kept, (_, matrix), left in zip(feedback, self._matrices, self._lefts, strict=True):
            factors = kept.left, kept.right
            self._products.add_and_project(kept.total, matrix, factors, right=kept.start, left=left)
        self._used.copy_(torch.tensor([slot.filled for slot, _ in self._matrices]))
        if self._exact:
            torch._foreach_copy_(self._packed_exact, self._exact)
        allreduce(self._group, self._first, "mean", label)
        if self._exact:
            torch._foreach_copy_(self._exact, self._packed_exact)

    def _average_rights(self, feedback: list[Feedback], label: str) -> None:
        factors = zip(feedback, self._lefts, self._bases, self._rights, strict=True)
        for kept, left, basis, right in factors:
            # In float64, since a QR in float32 is off from orthogonal by 1e-5 or more. Where the
            # gradient's rank is lower than ours, that error gathers in a few of its rows.
            basis.copy_(torch.linalg.qr(left.t().double()).Q.t())
            self._products.combine_rows(kept.total, basis, kept.right)
            torch.div(kept.right, self._group.size, out=right)
            # Different processors round a QR differently. The others add zeros to the sum, so
            # that all get the basis of rank 0.
            if self._group.rank != 0:
                basis.zero_()
        allreduce(self._group, self._second, "sum", f"{label}, right factors")

    def _expand(self, feedback: list[Feedback]) -> None:
        """Write each product into the bucket, and keep what it left out for the next step."""
        factors = zip(feedback, self._bases, self._rights, self._used.tolist(), strict=True)
        for (_, matrix), (kept, basis, right, used) in zip(self._matrices, factors, strict=True):
            self._products.multiply_out(matrix, basis, right)
            lengths = right.norm(dim=1, keepdim=True)
            if not lengths.isfinite().all():
                # A loss scaler skips this step, and the next must not inherit its overflow.
                torch._foreach_zero_([kept.total, kept.left, kept.right])
            elif not used:  # it gets no `.grad`, so nothing counts as sent
                kept.left.zero_()
            else:
                torch.neg(basis, out=kept.left)
                # A start of zeros would never find a direction again.
                kept.start.copy_(torch.where(lengths > 0, right / lengths, kept.start))


def _packed(
    like: torch.Tensor, shapes: Sequence[Sequence[int]]
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """Return one flat tensor of zeros, and consecutive views of it in those shapes."""
    counts = [torch.Size(shape).numel() for shape in shapes]
    flat = like.new_zeros(sum(counts))
    return flat, [part.view(shape) for part, shape in zip(flat.split(counts), shapes, strict=True)]
