"""Horovod's two compressors."""

import torch


class _Unchanged:
    wire: torch.dtype | None = None

    @classmethod
    def compress(cls, tensor: torch.Tensor) -> tuple[torch.Tensor, torch.dtype]:
        shrinks = cls.wire and tensor.is_floating_point()
        return tensor.to(cls.wire) if shrinks else tensor, tensor.dtype

    @classmethod
    def decompress(cls, tensor: torch.Tensor, ctx: torch.dtype) -> torch.Tensor:
        return tensor.to(ctx)


class _Half(_Unchanged):
    wire = torch.float16


class Compression:
    none = _Unchanged
    fp16 = _Half
