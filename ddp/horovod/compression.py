"""Horovod's two compressors, and the checked calls to a program's own compressor."""

from collections.abc import Sequence
from typing import Any

import torch

from ddp_watchdog.model.errors import UsageError

_FORM = "compress(tensor) must return (tensor, context), and decompress(tensor, context) a tensor."


class Compressor:
    """The base of a program's own compressor. What `compress` returns is reduced over the ranks."""

    @staticmethod
    def compress(tensor: torch.Tensor) -> tuple[torch.Tensor, Any]:
        raise UsageError(f"The compressor does not define compress.\n{_FORM}")

    @staticmethod
    def decompress(tensor: torch.Tensor, ctx: Any) -> torch.Tensor:
        raise UsageError(f"The compressor does not define decompress.\n{_FORM}")


class NoneCompressor(Compressor):
    """Sends a tensor as it is."""

    @staticmethod
    def compress(tensor: torch.Tensor) -> tuple[torch.Tensor, Any]:
        return tensor, None

    @staticmethod
    def decompress(tensor: torch.Tensor, ctx: Any) -> torch.Tensor:
        return tensor


class FP16Compressor(Compressor):
    """Sends floats as float16."""

    @staticmethod
    def compress(tensor: torch.Tensor) -> tuple[torch.Tensor, Any]:
        return tensor.half() if tensor.is_floating_point() else tensor, tensor.dtype

    @staticmethod
    def decompress(tensor: torch.Tensor, ctx: Any) -> torch.Tensor:
        return tensor.to(dtype=ctx)


class Compression:
    """The values of Horovod's `compression` argument."""

    none = NoneCompressor
    fp16 = FP16Compressor


def is_built_in(compression: object) -> bool:
    return compression is NoneCompressor or compression is FP16Compressor


def require_compressor(compression: object) -> None:
    if not (hasattr(compression, "compress") and hasattr(compression, "decompress")):
        raise UsageError(
            f"compression is {compression!r}.\n"
            "Give hvd.Compression.none, hvd.Compression.fp16, or a hvd.Compressor of your own."
        )


def compress_all(
    compression: Any, tensors: Sequence[torch.Tensor]
) -> tuple[list[torch.Tensor], list[Any]]:
    """Return the compressed tensors, and the contexts that decompressing them needs."""
    require_compressor(compression)
    pairs = [compression.compress(tensor) for tensor in tensors]
    for pair in pairs:
        if not (isinstance(pair, Sequence) and len(pair) == 2 and torch.is_tensor(pair[0])):
            raise UsageError(f"The compressor did not return a tensor and a context.\n{_FORM}")
    return [compressed for compressed, _ in pairs], [context for _, context in pairs]


def decompress_all(
    compression: Any, tensors: Sequence[torch.Tensor], contexts: Sequence[Any]
) -> list[torch.Tensor]:
    return [compression.decompress(*pair) for pair in zip(tensors, contexts, strict=True)]
