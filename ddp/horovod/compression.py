"""Horovod's two compressors."""

import torch


class _Unchanged:
    """Sends a tensor as it is."""

    wire: torch.dtype | None = None

    @classmethod
    def compress(cls, tensor: torch.Tensor) -> tuple[torch.Tensor, torch.dtype]:
        shrinks = cls.wire and tensor.is_floating_point()
        return tensor.to(cls.wire) if shrinks else tensor, tensor.dtype

    @classmethod
    def decompress(cls, tensor: torch.Tensor, ctx: torch.dtype) -> torch.Tensor:
        return tensor.to(ctx)


class _Half(_Unchanged):
    """Sends floats as float16."""

    wire = torch.float16


class Compression:
    """The values of Horovod's `compression` argument."""

    none = _Unchanged
    fp16 = _Half
