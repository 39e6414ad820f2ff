"""Allocates the buffers in which gradients are averaged."""

from collections.abc import Sequence

import torch

from ddp.comm.core.group import Group
from ddp.comm.paths import choice, gpus
from ddp.comm.paths.window import Arena, aligned, open_window
from ddp.sync.averaging.gpu_buffer import GpuBuffer
from ddp.sync.averaging.host_buffer import HostBuffer
from ddp.sync.averaging.reduction import Reduction

Buffer = HostBuffer | GpuBuffer
Shape = tuple[int, torch.dtype, torch.device]


def allocate_buffers(group: Group, shapes: Sequence[Shape], reduction: Reduction) -> list[Buffer]:
    """Return a buffer for each count, dtype and device in `shapes`. Collective."""
    gpu = next((device for _, _, device in shapes if device.type != "cpu"), None)
    library = choice.library_for(group, gpu or torch.device("cpu"))
    if library or reduction.low_rank_on(group):  # these need no memory on the host
        flats = (torch.zeros(count, dtype=dtype, device=device) for count, dtype, device in shapes)
        return [GpuBuffer(group, flat, reduction, host=None) for flat in flats]

    # Unless every rank's MPI can read GPU memory, a GPU's values pass through a host buffer.
    stays_on_gpu = False
    if gpu:
        is_readable = group.size == 1 or gpus.mpi_reads_gpu_memory(gpu)
        stays_on_gpu = all(group.exchange(is_readable, "CUDA-aware MPI"))
    host_sizes = [
        0 if stays_on_gpu and device.type != "cpu" else aligned(count * dtype.itemsize)
        for count, dtype, device in shapes
    ]
    total_bytes = sum(host_sizes)
    window = open_window(group, total_bytes, each_rank=True, purpose="gradients")
    arena = window.regions[window.layout.local_rank] if window else Arena.private(total_bytes)
    pin = gpus.Pin(arena.tensor(0, total_bytes, torch.uint8), gpu) if gpu else None

    buffers: list[Buffer] = []
    offset = 0
    for (count, dtype, device), size in zip(shapes, host_sizes, strict=True):
        host = None
        if device.type == "cpu" or not stays_on_gpu:
            host = HostBuffer(
                group,
                arena=arena,
                window=window,
                offset=offset,
                count=count,
                dtype=dtype,
                reduction=reduction,
            )
        if host and device.type == "cpu":
            buffers.append(host)
        else:
            flat = torch.zeros(count, dtype=dtype, device=device)
            buffers.append(GpuBuffer(group, flat, reduction, host, pin))
        offset += size
    return buffers
