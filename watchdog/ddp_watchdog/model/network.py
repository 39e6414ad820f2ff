"""What is known about a host's network."""

import ipaddress
from dataclasses import dataclass, field

# Fabrics that MPI drives by other means than verbs, and that we leave to it.
_OTHER_FABRICS = ("efa", "rdmap", "hfi1", "qib", "usnic")
_FEWEST_TIMEOUTS = 2


@dataclass(frozen=True)
class Interface:
    """One IPv4 address of a network interface."""

    name: str
    address: str  # IPv4, with its prefix length
    up: bool = True
    megabits: int = 0  # 0 if unknown

    @property
    def ip(self) -> ipaddress.IPv4Interface:
        return ipaddress.IPv4Interface(self.address)

    def __str__(self) -> str:
        return f"{self.name} ({self.address}{'' if self.up else ', down'})"


@dataclass(frozen=True)
class Port:
    """One port of an InfiniBand or RoCE adapter, with its counters."""

    name: str  # as UCX has it: mlx5_0:1
    state: str
    link_layer: str
    gigabits: float = 0.0
    firmware: str = ""
    driver: str = ""
    interfaces: tuple[str, ...] = ()  # for RoCE or IP over InfiniBand
    received: int | None = None  # in bytes, or in packets if not `counts_bytes`
    counts_bytes: bool = True
    errors: dict[str, int] = field(default_factory=dict)

    @property
    def active(self) -> bool:
        return self.state == "ACTIVE"

    @property
    def speaks_verbs(self) -> bool:
        return self.link_layer in ("InfiniBand", "Ethernet") and not any(
            name.startswith(_OTHER_FABRICS) for name in (self.name, self.driver)
        )

    def __str__(self) -> str:
        kind = "RoCE" if self.link_layer == "Ethernet" else self.link_layer
        return f"{self.name} ({', '.join(filter(None, [kind, self.state, *self.interfaces]))})"


@dataclass(frozen=True)
class Connection:
    """One of a rank's TCP connections, as the kernel describes it."""

    local: str  # address:port
    remote: str
    idle_s: float  # since data last arrived
    unsent_bytes: int = 0
    timeouts: int = 0  # retransmissions in a row that got no answer

    @property
    def stuck(self) -> bool:
        return self.timeouts >= _FEWEST_TIMEOUTS


@dataclass(frozen=True)
class NetworkState:
    """A host's addresses, and the connections and ports that the job uses."""

    addresses: tuple[str, ...] = ()
    connections: tuple[Connection, ...] | None = None  # None if they cannot be seen
    ports: tuple[Port, ...] = ()  # those that the job uses
    ports_idle_s: float | None = None  # since they last received much; None if unknown
