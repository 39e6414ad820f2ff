"""PowerSGD's products of a large matrix with factors of a few rows. All are contiguous.

A BLAS takes several times as long over them as one pass through memory would, so c/thin_products.c
makes them where it can.
"""

import ctypes

import torch

_BLOCK_BYTES = 256 << 10  # stays in a core's cache while its terms are added
_MOST_THREADS = 2  # the compiled loops use one


class ThinProducts:
    """A left factor has a column for each row of the matrix, and a right one for each column."""

    def __init__(self, loops: ctypes.CDLL | None) -> None:
        self._loops = loops

    def _compiled(self, name: str, matrix: torch.Tensor, *others: torch.Tensor) -> bool:
        """Whether that function has done it. The last of `others` is a factor."""
        suits = matrix.is_cpu and matrix.dtype is torch.float32
        if not (self._loops and suits and torch.get_num_threads() <= _MOST_THREADS):
            return False
        sizes = map(ctypes.c_int64, (len(others[-1]), *matrix.shape))
        addresses = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (matrix, *others))
        getattr(self._loops, f"ddp_{name}")(*sizes, *addresses)
        return True

    def add_and_project(
        self,
        total: torch.Tensor,
        matrix: torch.Tensor,
        factors: tuple[torch.Tensor, torch.Tensor],
        right: torch.Tensor,
        left: torch.Tensor,
    ) -> None:
        """`total` gains `matrix` and the factors' product, and `left` becomes `right @ total.T`."""
        if not self._compiled("add_and_project", total, matrix, *factors, right, left):
            total.add_(matrix).addmm_(factors[0].t(), factors[1])
            torch.mm(right, total.t(), out=left)

    def combine_rows(self, matrix: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
        """`right` becomes `left @ matrix`."""
        if not self._compiled("combine_rows", matrix, left, right, torch.empty_like(right)):
            torch.mm(left, matrix, out=right)

    def multiply_out(self, product: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
        """`product` becomes `left.T @ right`, term by term.

        A BLAS rounds by the processor and the number of threads, and replicas need the same bits.
        """
        if self._compiled("multiply_out", product, left, right):
            return
        rows = max(_BLOCK_BYTES // product[0].nbytes, 1) if product.is_cpu else len(product)
        for block, terms in zip(product.split(rows), left.unsqueeze(2).split(rows, 1), strict=True):
            torch.mul(terms[0], right[0], out=block)
            for term in range(1, len(left)):
                block.add_(terms[term] * right[term])
