"""The way that a job's messages take between ranks."""

import shlex
from dataclasses import dataclass

from ddp_watchdog.model.gpu_kinds import GPU_LIBRARIES


@dataclass(frozen=True)
class Choice:
    """Values of --transport and --iface."""

    transport: str
    iface: str = ""

    @property
    def options(self) -> str:
        iface = ["--iface", self.iface] if self.iface else []
        return shlex.join(["--transport", self.transport, *iface])

    @property
    def variables(self) -> str:
        iface = f" DDP_IFACE={shlex.quote(self.iface)}" if self.iface else ""
        return f"DDP_TRANSPORT={self.transport}{iface}"


@dataclass(frozen=True)
class Route:
    """The transport in force on one host, and what to try if it fails."""

    transport: str = ""  # "tcp" or "ib"; empty where MPI chooses for itself
    iface: str = ""  # as --iface would name the network
    devices: tuple[str, ...] = ()  # this host's interfaces or RDMA ports
    hosts: int = 1  # 0 for several, of unknown number
    alternatives: tuple[Choice, ...] = ()  # best first
    overruled_by: tuple[str, ...] = ()  # the user's own settings, as NAME=value
    library: str = ""  # "Gloo", "NCCL" or "XCCL"; empty for MPI
    store: str = ""  # where the ranks of torch.distributed met: ADDRESS:PORT, or a file
    gpu: str = ""  # a key of `GPU_KINDS`, once the rank has made a call on one

    @property
    def is_on_gpus(self) -> bool:
        return self.library in GPU_LIBRARIES

    @property
    def networked(self) -> bool:
        return self.hosts != 1 or bool(self.transport or self.overruled_by or self.library)

    def __str__(self) -> str:
        if self.library:
            return self.library
        if self.overruled_by:
            return f"your own settings ({' '.join(self.overruled_by)})"
        if not self.transport:
            return "MPI's own choice of transport"
        where = f" on {', '.join(self.devices)}" if self.devices else ""
        subnet = f" ({self.iface})" if "/" in self.iface else ""
        return f"{'TCP' if self.transport == 'tcp' else 'RDMA'}{where}{subnet}"
