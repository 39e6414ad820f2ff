"""Made-up views of ranks that keep no journal."""

from dataclasses import replace

from ddp_watchdog.model.evidence import Counts, Frame, JobSnapshot, RankSnapshot
from ddp_watchdog.model.host_evidence import Activity, HostEvidence, HostFacts, Sample
from ddp_watchdog.model.host_view import HostView
from ddp_watchdog.model.network import Connection, NetworkState, Port
from ddp_watchdog.sources.stacks.calls import call_in_symbols

SYMBOLS = {"gpu": "cudaStreamSynchronize"}
OUTSIDE = ("idle", "busy", "stopped", "in_kernel", "finalising", "prints")
ACTIVE = Port("mlx5_0:1", "ACTIVE", "InfiniBand")


def host(doings, size=None, first=0, network=None, wait=None, silent_s=4, variables=None, **view):
    """`doings` has a word for each rank: one of OUTSIDE, or the name of an MPI call."""
    ranks, activity, samples = {}, {}, {}
    for number, doing in enumerate(doings.split(), first):
        symbol = SYMBOLS.get(doing, f"MPI_{doing.capitalize()}")
        waits = () if doing in OUTSIDE else (call_in_symbols([symbol]),)
        state = {doing: True} if doing in OUTSIDE[2:-1] else {}
        counts = {call.comm: Counts() for call in waits}
        ranks[number] = RankSnapshot(number, f"h{first}", waits=waits, counts=counts, **state)
        activity[number] = Activity(float(doing == "busy"), 0, writes=doing == "prints")
        samples[number] = Sample((Frame("/project/train.py", len(doing), "main"),), waits_on=wait)
    job = JobSnapshot(size or len(ranks), ranks)
    network = network or NetworkState(connections=())
    evidence = HostEvidence(
        f"h{first}", job, silent_s=silent_s, activity=activity, samples=samples, network=network
    )
    evidence = replace(evidence, facts=HostFacts(variables=variables or {}))
    return HostView(evidence, **{"counted_s": silent_s} | view)


def link(near, far, **state):
    ends = f"10.0.0.{near}:4000", f"10.0.0.{far}:4000"
    return NetworkState((f"10.0.0.{near}",), (Connection(*ends, **{"idle_s": 60} | state),))
