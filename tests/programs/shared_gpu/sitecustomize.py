"""On PYTHONPATH, this lets NCCL put several ranks on one GPU, by giving each a host of its own."""

import os

os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")  # so that kernels out of order surely hang
if rank := os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ.get("PMI_RANK"):
    os.environ["NCCL_HOSTID"] = f"host-{rank}"
