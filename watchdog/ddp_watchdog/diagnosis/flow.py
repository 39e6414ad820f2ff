"""Whether data still moves between a job's ranks, from what their hosts say."""

import math
from collections import Counter
from dataclasses import dataclass

from ddp_watchdog.model.host_evidence import JobEvidence
from ddp_watchdog.model.network import Connection, Port


@dataclass(frozen=True)
class Blockage:
    """A TCP connection between ranks whose data is not acknowledged."""

    sender: str
    receiver: str  # a host of the job, or a bare address
    connection: Connection


@dataclass(frozen=True)
class Flow:
    """When data last crossed the network, and what blocks it."""

    tcp_idle_s: float | None = None  # since data last passed between two ranks; None if unknown
    rdma_idle_s: float | None = None  # a port's counters cover other jobs too
    blockages: tuple[Blockage, ...] = ()
    ports: tuple[tuple[str, Port], ...] = ()  # each with its host

    @property
    def broken(self) -> bool:
        return bool(self.blockages) or any(not port.active for _, port in self.ports)

    @property
    def common_receiver(self) -> str | None:
        """The one host that several others cannot reach."""
        pairs = {(blockage.sender, blockage.receiver) for blockage in self.blockages}
        receivers = Counter(receiver for _, receiver in pairs)
        return next(iter(receivers)) if len(receivers) == 1 and len(pairs) > 1 else None


def measure_flow(evidence: JobEvidence) -> Flow:
    networks = {seen.host: seen.network for seen in evidence.hosts}
    owners = {address: host for host, net in networks.items() for address in net.addresses}
    seen = [(host, c) for host, net in networks.items() for c in net.connections or ()]
    ends = {(c.local, c.remote) for _, c in seen}
    # Ranks have other connections too, to a logging service say, which prove nothing.
    paired = [c for _, c in seen if (c.remote, c.local) in ends]
    # NCCL asks the store for news every second, even when it hangs.
    store_port = f":{evidence.route.store.rpartition(':')[2]}"
    paired = [c for c in paired if not any(end.endswith(store_port) for end in (c.local, c.remote))]
    blockages = []
    for host, connection in seen:
        address = connection.remote.rpartition(":")[0]
        if connection.stuck and address in owners:
            receiver = host if address in networks[host].addresses else owners[address]
            blockages.append(Blockage(host, receiver, connection))
    visible = bool(networks) and all(net.connections is not None for net in networks.values())
    idle_ports = [net.ports_idle_s for net in networks.values() if net.ports]
    return Flow(
        min((c.idle_s for c in paired), default=math.inf) if visible else None,
        min(s or 0.0 for s in idle_ports) if idle_ports else None,
        tuple(blockages),
        tuple((host, port) for host, net in networks.items() for port in net.ports),
    )
