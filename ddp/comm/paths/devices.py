"""Choosing a device and moving tensors to it. It needs no MPI."""

import torch

from ddp_watchdog.model.errors import UsageError


def choose_device(name: str, local_rank: int) -> torch.device:
    """Return this rank's device for auto, cpu or cuda. A host's ranks take its GPUs in turn."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        reason = "it sees no GPU" if torch.version.cuda else "it was built for the CPU alone"
        raise UsageError(
            f"The device is cuda, but torch {torch.__version__} cannot use one: {reason}.\n"
            "Ask the scheduler for GPUs and install a CUDA build of torch, or choose cpu."
        )
    device = torch.device("cuda", local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def send_to(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    """Move a tensor to `device`, without waiting for the GPU's queued work as `to` would."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
