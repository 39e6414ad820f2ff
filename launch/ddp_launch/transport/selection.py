"""Chooses a transport from what each host has. Pure: no clock, file or variable."""

import ipaddress
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.network import Interface, Port
from ddp_watchdog.model.route import Choice, Route

# Bridges and tunnels that often lead nowhere, even when their addresses differ between hosts.
_VIRTUAL = ("docker", "virbr", "br-", "lxc", "lxd", "podman", "cni", "veth", "tun", "tap", "usb")


@dataclass(frozen=True)
class Host:
    """The network hardware of one host."""

    name: str
    interfaces: tuple[Interface, ...] = ()
    ports: tuple[Port, ...] = ()
    other_fabric: bool = False  # one that is fast, and that only MPI knows how to drive


@dataclass(frozen=True)
class Decision:
    """The choice of transport for all hosts. `route_for` turns it into one host's devices."""

    choice: Choice  # with an empty transport, MPI's defaults stay
    tcp_iface: str = ""  # beside RDMA, for what that does not carry
    alternatives: tuple[Choice, ...] = ()
    warning: str = ""


def decide(asked: Choice, hosts: Sequence[Host]) -> Decision:
    """Choose the transport.

    Raises UsageError for a request that cannot work, since MPI would silently use something else.
    """
    alone = len(hosts) == 1
    if asked.iface:
        _require_iface(asked.iface, hosts)
    networks = [] if alone else shared_networks(hosts)
    rdma = all(_ports(host, asked.iface) for host in hosts) and _one_link_layer(hosts, asked.iface)
    if asked.transport == "ib" and not rdma:
        raise _no_rdma(hosts, asked.iface)
    names_port = bool(asked.iface) and not all(_interfaces(h, asked.iface) for h in hosts)
    if names_port and (asked.transport == "tcp" or not rdma):
        raise _no_such_iface(asked.iface, next(h for h in hosts if not _interfaces(h, asked.iface)))
    if asked.transport == "auto" and not asked.iface and (alone or _other_fabric(hosts)):
        return Decision(Choice(""), alternatives=tuple(Choice("tcp", n) for n in networks))

    if rdma and asked.transport != "tcp":
        # TCP over the adapter that has just failed is the last thing to try.
        networks.sort(key=lambda network: any(_ports(host, network) for host in hosts))
        alternatives = [Choice("tcp", network) for network in networks] or [Choice("tcp")]
        return Decision(Choice("ib", asked.iface), next(iter(networks), ""), tuple(alternatives))
    iface = asked.iface or ("lo" if alone else next(iter(networks), ""))
    others = (n for n in networks if any(_interfaces(h, n) != _interfaces(h, iface) for h in hosts))
    decision = Decision(Choice("tcp", iface), "", tuple(Choice("tcp", n) for n in others))
    if not iface:
        return replace(
            decision,
            warning="the hosts have no subnet or interface name in common, so MPI chooses its "
            f"own. {_inventory(hosts[0])} If the job hangs, give --iface or DDP_IFACE.",
        )
    if not alone and _has_duplicate_address([_interfaces(host, iface)[0] for host in hosts]):
        raise UsageError(
            f"--iface {iface} cannot join the hosts: two of them have the same address there.\n"
            f"Give one that they share{f', such as {networks[0]}' if networks else ''}."
        )
    lacking = [host.name for host in hosts if not _ports(host, asked.iface)]
    if asked.transport == "auto" and 0 < len(lacking) < len(hosts):
        return replace(
            decision, warning=f"using TCP, as host {lacking[0]} has no active RDMA port."
        )
    return decision


def route_for(choice: Choice, host: Host) -> Route:
    if choice.transport == "ib":
        devices = [port.name for port in _ports(host, choice.iface)]
    else:
        devices = [found.name for found in _interfaces(host, choice.iface)[:1]]
    return Route(choice.transport, choice.iface, tuple(devices))


def shared_networks(hosts: Sequence[Host]) -> list[str]:
    """List the networks that all hosts share, best first, as --iface would name them."""
    usable = [
        interface
        for host in hosts[:1]
        for interface in host.interfaces
        if interface.up and not (interface.ip.is_loopback or interface.ip.is_link_local)
    ]
    ranked: dict[tuple[Interface, ...], tuple[object, ...]] = {}
    labels = {}
    # Where racks have subnets of their own and routers between them, only the name is common.
    for by_name in (False, True):
        for interface in usable:
            label = interface.name if by_name else str(interface.ip.network)
            members = tuple(found for host in hosts for found in _interfaces(host, label)[:1])
            if (
                len(members) == len(hosts)
                and not _has_duplicate_address(members)
                and members not in ranked
            ):
                virtual = any(member.name.startswith(_VIRTUAL) for member in members)
                megabits = min(member.megabits for member in members)
                ranked[members] = virtual, by_name, -megabits, interface.ip
                labels[members] = label
    return [labels[members] for members in sorted(ranked, key=ranked.__getitem__)]


def _has_duplicate_address(members: Sequence[Interface]) -> bool:
    """Whether two hosts have the same address, as on a local bridge, which cannot connect them."""
    return len({member.ip.ip for member in members}) < len(members)


def _interfaces(host: Host, iface: str) -> list[Interface]:
    if "/" in iface:
        subnet = ipaddress.IPv4Network(iface)
        return [found for found in host.interfaces if found.up and found.ip.ip in subnet]
    return [found for found in host.interfaces if found.up and found.name == iface]


def _named_ports(host: Host, iface: str) -> Iterator[Port]:
    names = {iface, *(found.name for found in _interfaces(host, iface))}
    for port in host.ports:
        if not iface or names & {port.name, port.name.partition(":")[0], *port.interfaces}:
            yield port


def _ports(host: Host, iface: str) -> list[Port]:
    """List the host's active RDMA ports of the best kind. Mixed kinds may be unable to connect."""
    active = [port for port in _named_ports(host, iface) if port.active and port.speaks_verbs]

    def merit(port: Port) -> tuple[bool, float]:
        return port.link_layer == "InfiniBand", port.gigabits

    return [port for port in active if merit(port) == max(map(merit, active))]


def _one_link_layer(hosts: Sequence[Host], iface: str) -> bool:
    return len({port.link_layer for host in hosts for port in _ports(host, iface)}) == 1


def _other_fabric(hosts: Sequence[Host]) -> bool:
    return all(
        host.other_fabric or any(port.active and not port.speaks_verbs for port in host.ports)
        for host in hosts
    )


def _require_iface(iface: str, hosts: Sequence[Host]) -> None:
    for host in hosts:
        if not _interfaces(host, iface) and not any(_named_ports(host, iface)):
            raise _no_such_iface(iface, host)


def _inventory(host: Host) -> str:
    ports = f" Its RDMA ports: {', '.join(map(str, host.ports))}." if host.ports else ""
    return f"Host {host.name} has {', '.join(map(str, host.interfaces))}.{ports}"


def _no_such_iface(iface: str, host: Host) -> UsageError:
    return UsageError(
        f"--iface {iface} matches no interface that is up. {_inventory(host)}\n"
        "Set --iface or DDP_IFACE to one of these. If names differ between hosts, give a subnet."
    )


def _no_rdma(hosts: Sequence[Host], iface: str) -> UsageError:
    lacking = next((host for host in hosts if not _ports(host, iface)), None)
    problem = "the hosts' active ports are a mixture of InfiniBand and RoCE"
    if lacking:
        problem = f"host {lacking.name} has no active InfiniBand or RoCE port"
        problem += f" on {iface}" if iface else ""
    return UsageError(
        f"--transport ib cannot work: {problem}. {_inventory(lacking or hosts[0])}\n"
        "Check the adapter with `ibstat`, or use --transport tcp."
    )
