"""Proves at start-up that the transport works, and finds out which one it is."""

from array import array
from collections import Counter

from mpi4py import MPI

from ddp.comm.core.group import Group
from ddp_watchdog.model.errors import CorruptionError
from ddp_watchdog.model.evidence import START_UP_CHECK
from ddp_watchdog.model.route import Route
from ddp_watchdog.report.phrases import size_text
from ddp_watchdog.system import adapters

DEADLINE_S = 10.0
_BUCKET_BYTES = 4 << 20
_PERIOD = 1024  # the test values repeat after so many, which makes them quick to build
_SMALLEST_PACKET_BYTES = 4096  # at the largest MTU of RDMA, so the fewest packets to expect


def prove_transport(world: Group, route: Route) -> list[str]:
    """Check a small and a large allreduce. Collective.

    Returns the interfaces or RDMA ports of this host that carried the data, by their counters.
    """
    _check_allreduce(world, count=1)
    before = _received_bytes() if route.networked else Counter()
    world.barrier(START_UP_CHECK)
    _check_allreduce(world, count=_BUCKET_BYTES // 4)
    after = _received_bytes() if route.networked else Counter()
    # A host receives the whole sum, less its own ranks' part, perhaps over several ports.
    return sorted(name for name, size in (after - before).items() if size >= _BUCKET_BYTES // 16)


def _check_allreduce(world: Group, count: int) -> None:
    """Sum `count` 32-bit integers whose total is known, and raise if it comes out wrong."""
    values = _progression(count, first=world.rank + 1, step=1)
    with world.call("allreduce", START_UP_CHECK, size=4 * count):
        world.mpi.Allreduce(MPI.IN_PLACE, [values, MPI.UINT32_T])
    ranks = world.size
    expected = _progression(count, first=ranks * (ranks + 1) // 2, step=ranks)
    if values.tobytes() != expected.tobytes():
        raise CorruptionError(f"an allreduce of {size_text(4 * count)} gave a wrong sum")


def _progression(count: int, first: int, step: int) -> "array[int]":
    period = min(count, _PERIOD)
    one_period = array("I", [(first + step * i) % 2**32 for i in range(period)])
    return one_period * (count // period)


def _received_bytes() -> Counter[str]:
    received = Counter(adapters.received_by_interface())
    for port in adapters.read_ports():
        unit = 1 if port.counts_bytes else _SMALLEST_PACKET_BYTES
        received[port.name] = unit * (port.received or 0)
    return received


def confirmation(route: Route, carriers: list[str]) -> str:
    """Say in a few words what the counters showed, for the trainer's opening lines."""
    if any(device in carriers for device in route.devices):
        return "confirmed by its counters"
    if carriers:
        return f"the counters show {', '.join(carriers)}"
    return "unused within one host" if route.hosts == 1 and route.transport else ""


def missed_rdma(route: Route, carriers: list[str]) -> bool:
    """Whether the counters prove that TCP carried what RDMA should have."""
    countable = [p.name for p in adapters.read_ports() if p.received is not None]
    return (
        route.transport == "ib"
        and all(device in countable for device in route.devices)
        and bool(set(carriers) - {"lo"})
        and not any(device in carriers for device in route.devices)
    )
