"""Words for the verdicts that concern the network."""

from collections.abc import Sequence

from ddp_watchdog.diagnosis.flow import Blockage, Flow, measure_flow
from ddp_watchdog.model.conclusion import Conclusion
from ddp_watchdog.model.evidence import START_UP_CHECK
from ddp_watchdog.report.phrases import capitalised, name_hosts, size_text

_MOST_LINES = 3


def transport_summary(conclusion: Conclusion) -> str:
    route, call = conclusion.evidence.route, conclusion.verdict.call
    over = f" over {route}" if route.networked else ""
    what = f"{call.op} of {size_text(call.bytes)}" if call and call.bytes else "call"
    when = "the start-up " if call and call.label == START_UP_CHECK else "the "
    noticed = [rank for rank in conclusion.job.ranks.values() if rank.network_failed]
    if noticed and not any(rank.timed_out for rank in noticed):
        rank = noticed[0]
        return (
            f"transport: the network library failed in {when}{what}{over}. "
            f"Rank {rank.rank} on host {rank.host} noticed."
        )
    return f"transport: every rank has entered {when}{what}{over}, and it does not finish."


def transport_evidence(conclusion: Conclusion) -> list[str]:
    flow, call = measure_flow(conclusion.evidence), conclusion.verdict.call
    noticed = [r for r in conclusion.job.ranks.values() if r.network_failed]
    failures = [r.failure for r in noticed if r.failure and not any(r.timed_out for r in noticed)]
    lines = [f"{capitalised(failure.message.splitlines()[0])}." for failure in failures[:1]]
    if call and call.label == START_UP_CHECK and call.seq > 1:
        lines.append("A small allreduce had just passed, so it is large messages that fail.")
    if host := flow.common_receiver:
        lines.append(f"Every blocked connection leads to host {host}.")
    return lines + _connections(flow, conclusion.waited_s) + _ports(flow)


def blockage_lines(blockages: Sequence[Blockage]) -> list[str]:
    return [
        f"TCP from {b.sender} to {b.receiver} ({b.connection.remote}): "
        f"{size_text(b.connection.unsent_bytes)} unacknowledged after "
        f"{b.connection.timeouts} retransmissions."
        for b in blockages[:_MOST_LINES]
    ]


def _connections(flow: Flow, waited_s: float) -> list[str]:
    lines = blockage_lines(flow.blockages)
    if flow.tcp_idle_s is not None and not flow.ports and waited_s:
        lines.append(
            f"No data has passed between ranks for {min(flow.tcp_idle_s, waited_s):.0f} s."
        )
    return lines


def _ports(flow: Flow) -> list[str]:
    worst_first = sorted(flow.ports, key=lambda pair: (pair[1].active, not pair[1].errors))
    lines = []
    for host, port in worst_first[:_MOST_LINES]:
        details = [f"{name} {count}" for name, count in port.errors.items()]
        if port.received is not None:
            total = size_text(port.received) if port.counts_bytes else f"{port.received:,} packets"
            details.insert(0, f"{total} received")
        lines.append(f"Port {port.name} on {host} is {', '.join([port.state, *details])}.")
    if flow.rdma_idle_s:
        lines.append(f"The ports have received next to nothing for {flow.rdma_idle_s:.0f} s.")
    return lines


def transport_advice(conclusion: Conclusion) -> list[str]:
    route, flow = conclusion.evidence.route, measure_flow(conclusion.evidence)
    advice = [
        f"Run again with {choice.options} (or {choice.variables})."
        for choice in route.alternatives[:2]
    ]
    if route.overruled_by:
        advice.insert(0, f"Change or unset your own {' '.join(route.overruled_by)}.")
    # On our own path, the library follows the choice of transport.
    if route.library in ("Gloo", "NCCL") and not advice:
        variable = f"{route.library.upper()}_SOCKET_IFNAME"
        advice = [f"Run again on another network, by setting {variable} to its interface."]
        if route.library == "NCCL":
            advice.append("NCCL_DEBUG=INFO shows which one NCCL chose.")
    if not route.networked:
        return ["Run again with --transport tcp --no-shm (or DDP_TRANSPORT=tcp DDP_NO_SHM=1)."]
    return [*advice, network_checks(conclusion, flow.blockages)]


def network_checks(conclusion: Conclusion, blockages: Sequence[Blockage]) -> str:
    """Say what to check, and on which hosts if the evidence points at some."""
    flow = measure_flow(conclusion.evidence)
    down = sorted({host for host, port in flow.ports if not port.active})
    suspects = down or sorted({blockage.receiver for blockage in blockages})
    where = f" of {name_hosts(suspects)}" if suspects else ""
    checks = "link, cable and `ibstat`" if flow.ports else "MTU and firewall"
    doctor = (
        ""
        if conclusion.evidence.route.library
        else " `ddp doctor` under the launcher tests each pair."
    )
    return f"Check the {checks}{where}.{doctor}"
