"""PowerSGD's products of a large matrix with factors of a few rows. All are contiguous.

A BLAS takes several times as long over them as one pass through memory would. So
ddp/comm/ops/c/thin_products.c makes them where it can, and torch does otherwise.
"""

import ctypes
from collections.abc import Sequence

import torch

_BLOCK_BYTES = 256 << 10  # stays in a core's cache while its terms are added


class ThinProducts:
    """For a matrix of shape (m, n), a left factor has shape (rank, m) and a right one (rank, n)."""

    def __init__(self, loops: ctypes.CDLL | None) -> None:
        self._loops = loops

    def _try_in_c(self, name: str, matrix: torch.Tensor, others: Sequence[torch.Tensor]) -> bool:
        """Call that C function if it suits the matrix, and return whether it did.

        The last of `others` must be a factor, since it gives the rank.
        """
        suits = matrix.is_cpu and matrix.dtype is torch.float32
        if not (self._loops and suits):
            return False
        rank = len(others[-1])
        sizes = map(ctypes.c_int64, (rank, *matrix.shape))
        addresses = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (matrix, *others))
        getattr(self._loops, name)(*sizes, *addresses)
        return True

    def add_and_project(
        self,
        total: torch.Tensor,
        matrix: torch.Tensor,
        factors: tuple[torch.Tensor, torch.Tensor],
        right: torch.Tensor,
        left: torch.Tensor,
    ) -> None:
        """Add `matrix` and the factors' product to `total`. Set `left` to `right @ total.T`."""
        if not self._try_in_c("ddp_add_and_project", total, [matrix, *factors, right, left]):
            left_factor, right_factor = factors
            total.add_(matrix).addmm_(left_factor.t(), right_factor)
            torch.mm(right, total.t(), out=left)

    def combine_rows(self, matrix: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
        """Set `right` to `left @ matrix`."""
        scratch = torch.empty_like(right)
        if not self._try_in_c("ddp_combine_rows", matrix, [left, right, scratch]):
            torch.mm(left, matrix, out=right)

    def multiply_out(self, product: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
        """Set `product` to `left.T @ right`, adding the terms in a fixed order.

        Replicas need the same bits, and a BLAS's rounding depends on the processor and the threads.
        """
        if self._try_in_c("ddp_multiply_out", product, [left, right]):
            return
        rows = max(_BLOCK_BYTES // product[0].nbytes, 1) if product.is_cpu else len(product)
        for block, terms in zip(product.split(rows), left.unsqueeze(2).split(rows, 1), strict=True):
            torch.mul(terms[0], right[0], out=block)
            for term in range(1, len(left)):
                block.add_(terms[term] * right[term])
