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
from ddp.sync.averaging.slots import Slot
from ddp.sync.averaging.thin_products import ThinProducts


class Feedback(NamedTuple):
    """What one matrix carries from step to step.

    This rank has yet to pass on `total + left.T @ right`. Adding those up waits for the next
    gradient, which saves a pass over memory.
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
    """It starts afresh if what was restored is of another rank or shape."""
    rows, columns = matrix.shape
    shapes = [(rows, columns), (rank, rows), (rank, columns), (rank, columns)]
    parts = _feedback.get(parameter, ())
    if [part.shape for part in parts] != shapes:
        start = torch.randn(shapes[-1], generator=torch.Generator().manual_seed(0), device="cpu")
        parts = *map(matrix.new_zeros, shapes[:-1]), start / start.norm(dim=1, keepdim=True)
    feedback = _feedback[parameter] = Feedback(*(part.to(matrix).contiguous() for part in parts))
    return feedback


def _as_matrix(gradient: torch.Tensor, rank: int) -> torch.Tensor | None:
    """A view with a row for each index of the outermost dimension, if that halves its bytes."""
    if gradient.dtype not in COMPRESSIBLE or gradient.ndim < 2 or gradient.numel() < 2:
        return None
    sides = zip(gradient.stride(), gradient.shape, strict=True)
    columns, rows = max((stride, side) for stride, side in sides if side > 1)
    pays = 2 * rank * (2 * rows + columns) <= rows * columns
    return gradient.as_strided((rows, columns), (columns, 1)) if pays else None


class PowerSgd:
    """Averages one bucket in two small allreduces. Vectors and small matrices stay exact."""

    def __init__(self, group: Group, slots: Sequence[Slot], rank: int) -> None:
        self._group, self._rank = group, rank
        self._products = ThinProducts(compiled_loops(group.journal))
        views = [(slot, _as_matrix(slot.view, rank)) for slot in slots]
        self._matrices = [(slot, matrix) for slot, matrix in views if matrix is not None]
        self._exact = [slot.view for slot, matrix in views if matrix is None]
        shapes = [matrix.shape for _, matrix in self._matrices]
        lefts, rights = ([(rank, shape[side]) for shape in shapes] for side in (0, 1))
        like, count = slots[0].view, len(shapes)
        self._first, (self._used, *parts) = _packed(
            like, [(count,), *lefts, *(view.shape for view in self._exact)]
        )
        self._lefts, self._packed_exact = parts[:count], parts[count:]
        self._second, parts = _packed(like, [*lefts, *rights])
        self._bases, self._rights = parts[:count], parts[count:]

    def average(self, label: str) -> None:
        # The main thread also comes here, inside whatever modes the program has set.
        with torch.no_grad(), torch.autocast(self._first.device.type, enabled=False):
            feedback = [_feedback_for(s.parameter, m, self._rank) for s, m in self._matrices]
            self._average_lefts(feedback, label)
            if feedback:
                self._average_rights(feedback, label)
                self._expand(feedback)

    def _average_lefts(self, feedback: list[Feedback], label: str) -> None:
        for kept, (_, matrix), left in zip(feedback, self._matrices, self._lefts, strict=True):
            taken = kept.left, kept.right
            self._products.add_and_project(kept.total, matrix, taken, kept.start, left)
        self._used.copy_(torch.tensor([slot.filled for slot, _ in self._matrices]))
        if self._exact:
            torch._foreach_copy_(self._packed_exact, self._exact)
        allreduce(self._group, self._first, "mean", label)
        if self._exact:
            torch._foreach_copy_(self._exact, self._packed_exact)

    def _average_rights(self, feedback: list[Feedback], label: str) -> None:
        factors = zip(feedback, self._lefts, self._bases, self._rights, strict=True)
        for kept, left, basis, right in factors:
            # A QR in float32 leaves the rows of the basis oblique by 1e-5 or more. Where the
            # gradient's rank is lower than ours, that error gathers in a few of its rows.
            basis.copy_(torch.linalg.qr(left.t().double()).Q.t())
            self._products.combine_rows(kept.total, basis, kept.right)
            torch.div(kept.right, self._group.size, out=right)
            # Unlike processors round a QR differently, so all take the basis of rank 0.
            if self._group.rank:
                basis.zero_()
        allreduce(self._group, self._second, "sum", f"{label}, right factors")

    def _expand(self, feedback: list[Feedback]) -> None:
        factors = zip(feedback, self._bases, self._rights, self._used.tolist(), strict=True)
        for (_, matrix), (kept, basis, right, used) in zip(self._matrices, factors, strict=True):
            self._products.multiply_out(matrix, basis, right)
            lengths = right.norm(dim=1, keepdim=True)
            if not lengths.isfinite().all():
                # A loss scaler skips this step, and the next must not inherit its overflow.
                torch._foreach_zero_([kept.total, kept.left, kept.right])
            elif not used:  # it gets no `.grad`, so nothing has been passed on
                kept.left.zero_()
            else:
                torch.neg(basis, out=kept.left)
                # A start of zeros would never find a direction again.
                kept.start.copy_(torch.where(lengths > 0, right / lengths, kept.start))


def _packed(
    like: torch.Tensor, shapes: Sequence[Sequence[int]]
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """One flat tensor, and views of it in those shapes."""
    counts = [torch.Size(shape).numel() for shape in shapes]
    flat = like.new_zeros(sum(counts))
    return flat, [part.view(shape) for part, shape in zip(flat.split(counts), shapes, strict=True)]
