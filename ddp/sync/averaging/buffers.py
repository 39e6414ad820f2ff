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
    """Collective."""
    devices = [device for _, _, device in shapes if device.type == "cuda"]
    on_gpu = bool(devices)
    library = choice.library_for(group, devices[0] if on_gpu else torch.device("cpu"))
    if library or reduction.low_rank_on(group):
        flats = (torch.zeros(count, dtype=dtype, device=device) for count, dtype, device in shapes)
        return [GpuBuffer(group, flat, reduction, None) for flat in flats]
    readable = on_gpu and (group.size == 1 or gpus.mpi_reads_gpu_memory())
    direct = on_gpu and all(group.exchange(readable, "CUDA-aware MPI"))
    sizes = [
        0 if direct and device.type == "cuda" else aligned(count * dtype.itemsize)
        for count, dtype, device in shapes
    ]
    window = open_window(group, sum(sizes), each_rank=True, purpose="gradients")
    mine = window.regions[window.layout.local_rank] if window else Arena.private(sum(sizes))
    pin = gpus.Pin(mine.tensor(0, sum(sizes), torch.uint8)) if on_gpu else None
    buffers: list[Buffer] = []
    offset = 0
    for (count, dtype, device), size in zip(shapes, sizes, strict=True):
        host = None
        if device.type == "cpu" or not direct:
            host = HostBuffer(group, mine, window, offset, count, dtype, reduction)
        if host and device.type == "cpu":
            buffers.append(host)
        else:
            flat = torch.zeros(count, dtype=dtype, device=device)
            buffers.append(GpuBuffer(group, flat, reduction, host, pin))
        offset += size
    return buffers
