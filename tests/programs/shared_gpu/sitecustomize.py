"""On PYTHONPATH, this lets NCCL put several ranks on one GPU, by giving each a host of its own."""

import os

os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
if rank := os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ.get("PMI_RANK"):
    os.environ["NCCL_HOSTID"] = f"host-{rank}"
