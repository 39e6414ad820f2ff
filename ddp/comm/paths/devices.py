"""Choosing a device and moving tensors to it. It needs no MPI."""

import torch

from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.recorders.torch_distributed import gpu


def choose_device(name: str, local_rank: int) -> torch.device:
    """Return this rank's device for a value of --device. A host's ranks take GPUs in turn."""
    visible = [] if name == "cpu" else [d for d in gpu.visible() if name in ("auto", d.type)]
    if not visible and name in ("auto", "cpu"):
        return torch.device("cpu")
    if not visible:
        reason = "it sees no GPU" if gpu.is_built_in(name) else f"it was not built for {name}"
        raise UsageError(
            f"The device is {name}, but torch {torch.__version__} cannot use one: {reason}.\n"
            f"Ask the scheduler for GPUs and install a build of torch for {name}, or choose cpu."
        )
    device = visible[local_rank % len(visible)]
    gpu.use(device)
    return device


def send_to(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    """Move a tensor to `device`, without waiting for the GPU's queued work as `to` would."""
    if device.type != "cpu" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
