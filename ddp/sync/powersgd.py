"""Low-rank compression of gradients, after Vogels, Karimireddy and Jaggi's PowerSGD (2019).

A gradient matrix M travels as two thin factors, from one step of power iteration. That step starts
where the last one ended, and what the factors leave out is added to the next gradient. Every part
is linear in M, so the result is that of compressing the exact mean, however the ranks lie on hosts.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ddp.comm.allreduce import allreduce
from ddp.comm.compression import COMPRESSIBLE
from ddp.comm.group import Group

if TYPE_CHECKING:
    from ddp.sync.buckets import Slot

_BLOCK_BYTES = 256 << 10  # stays in a core's cache while its terms are added


class Feedback(NamedTuple):
    """What one matrix carries from step to step."""

    error: torch.Tensor  # what this rank has yet to pass on
    start: torch.Tensor  # the right factor, in rows of length 1


# By parameter, so that it outlives a layout, and can be restored before a model is wrapped.
_feedback = WeakIdKeyDictionary()


def saved_feedback(parameter: torch.Tensor) -> dict[str, torch.Tensor] | None:
    return _feedback[parameter]._asdict() if parameter in _feedback else None


def restore_feedback(parameter: torch.Tensor, saved: Mapping[str, torch.Tensor] | None) -> None:
    _feedback.pop(parameter, None)
    if saved:
        _feedback[parameter] = Feedback(saved["error"].clone(), saved["start"].clone())


def _feedback_for(parameter: torch.Tensor, matrix: torch.Tensor, rank: int) -> Feedback:
    error, start = _feedback.get(parameter) or (None, None)
    if error is None or error.shape != matrix.shape:
        error = torch.zeros_like(matrix)
    if start is None or start.shape != (rank, matrix.shape[1]):
        noise = torch.Generator().manual_seed(0)
        start = torch.randn(rank, matrix.shape[1], generator=noise, device="cpu")
        start /= start.norm(dim=1, keepdim=True)
    feedback = _feedback[parameter] = Feedback(error.to(matrix), start.to(matrix))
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

    def __init__(self, group: Group, slots: Sequence["Slot"], rank: int) -> None:
        self._group, self._rank = group, rank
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
                self._expand(feedback, self._average_rights(feedback, label))

    def _average_lefts(self, feedback: list[Feedback], label: str) -> None:
        for (error, start), (_, matrix), left in zip(
            feedback, self._matrices, self._lefts, strict=True
        ):
            torch.mm(start, error.add_(matrix).t(), out=left)
        self._used.copy_(torch.tensor([slot.filled for slot, _ in self._matrices]))
        if self._exact:
            torch._foreach_copy_(self._packed_exact, self._exact)
        allreduce(self._group, self._first, "mean", label)
        if self._exact:
            torch._foreach_copy_(self._exact, self._packed_exact)

    def _average_rights(self, feedback: list[Feedback], label: str) -> list[torch.Tensor]:
        """Returns this rank's own right factors."""
        own = []
        for (error, _), left, basis, right in zip(
            feedback, self._lefts, self._bases, self._rights, strict=True
        ):
            basis.copy_(torch.linalg.qr(left.t()).Q.t())
            own.append(basis @ error)
            torch.div(own[-1], self._group.size, out=right)
            # Unlike processors round a QR differently, so all take the basis of rank 0.
            if self._group.rank:
                basis.zero_()
        allreduce(self._group, self._second, "sum", f"{label}, right factors")
        return own

    def _expand(self, feedback: list[Feedback], own: list[torch.Tensor]) -> None:
        for (error, start), (_, matrix), used, basis, right, mine in zip(
            feedback,
            self._matrices,
            self._used.tolist(),
            self._bases,
            self._rights,
            own,
            strict=True,
        ):
            if not used:  # it gets no `.grad`, so what we took from its error would be lost
                continue
            _multiply_out(basis, right, matrix)
            lengths = right.norm(dim=1, keepdim=True)
            if lengths.isfinite().all():
                error.addmm_(basis.t(), mine, alpha=-1)
                # A start of zeros would never find a direction again.
                start.copy_(torch.where(lengths > 0, right / lengths, start))
            else:  # a loss scaler skips this step, and the next must not inherit its overflow
                error.zero_()


def _multiply_out(left: torch.Tensor, right: torch.Tensor, product: torch.Tensor) -> None:
    """Term by term. A matrix product's rounding depends on the processor and the number of
    threads, and replicas must get the same bits.
    """
    in_blocks = product.is_cpu and len(left) > 1
    rows = max(_BLOCK_BYTES // product[0].nbytes, 1) if in_blocks else len(product)
    for block, factors in zip(product.split(rows), left.unsqueeze(2).split(rows, 1), strict=True):
        torch.mul(factors[0], right[0], out=block)
        for term in range(1, len(left)):
            block.add_(factors[term] * right[term])


def _packed(
    like: torch.Tensor, shapes: Sequence[Sequence[int]]
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """One flat tensor, and views of it in those shapes."""
    counts = [torch.Size(shape).numel() for shape in shapes]
    flat = like.new_zeros(sum(counts))
    return flat, [part.view(shape) for part, shape in zip(flat.split(counts), shapes, strict=True)]
