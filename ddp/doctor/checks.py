"""From the ranks' facts to findings, each with its fix. No I/O."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ddp.doctor.facts import HostFacts, Link, RankFacts
from ddp_watchdog.model.route import Route
from ddp_watchdog.model.verdict import odd_ones_out
from ddp_watchdog.report.phrases import counted, name_hosts, name_ranks, size_text

OK, WARNING, ERROR = "ok", "warning", "error"
_MUST_AGREE = ("python", "mpi-ddp", "torch", "mpi4py", "MPI")
_ENOUGH_LOCKED_BYTES = 4 << 30
_ENOUGH_SHM_BYTES = 1 << 30
_SLOW_FACTOR = 4


@dataclass(frozen=True)
class Finding:
    """The result of one check, with its fix if it failed."""

    check: str
    level: str
    message: str
    fix: str = ""


def assess(
    ranks: Sequence[RankFacts], route: Route, run_dir: str, hosts_share_folder: bool
) -> Iterator[Finding]:
    """Yield the findings of every check that needs only the ranks' facts."""
    hosts = [rank.about_host for rank in ranks if rank.about_host]
    checks = {
        "versions": _versions(hosts),
        "locked memory": _locked_memory(hosts, route),
        "shared memory": _shared_memory(hosts),
        "py-spy": _py_spy(hosts),
        "run folder": _run_folder(hosts, run_dir, hosts_share_folder),
        "cores": _cores(ranks, hosts),
        "links": _links([link for rank in ranks for link in rank.links], route),
    }
    for check, results in checks.items():
        yield from (Finding(check, *result) for result in results)


_Results = Iterator[tuple[str, str, str]]  # each finding's level, message and fix


def _on(hosts: Sequence[HostFacts]) -> str:
    return name_hosts(facts.host.name for facts in hosts)


def _versions(hosts: Sequence[HostFacts]) -> _Results:
    agreed = []
    for name in dict.fromkeys([*_MUST_AGREE, *(n for facts in hosts for n in facts.versions)]):
        views = {index: facts.versions.get(name, "none") for index, facts in enumerate(hosts)}
        if not (odd := odd_ones_out(views)):
            if name in _MUST_AGREE and views.get(0) == "none":
                yield ERROR, f"{name} is not installed", f"pip install {name}"
            elif views:
                agreed.append(views[0] if name == "MPI" else f"{name} {views[0]}")
            continue
        sides = [
            f"{_on([hosts[i] for i in odd if views[i] == version])} has {version}"
            for version in dict.fromkeys(views[index] for index in odd)
        ]
        if usual := [version for index, version in views.items() if index not in odd]:
            sides.append(f"the others have {usual[0]}")
        # Builds of one release of Python or torch still work together.
        releases = {
            ".".join(version.partition("+")[0].split(".")[:2]) for version in views.values()
        }
        level = ERROR if name in _MUST_AGREE and len(releases) > 1 else WARNING
        fix = "Use one environment, on a shared file system."
        if name not in _MUST_AGREE:
            fix = "Ask the administrators to align it, or leave the odd host out."
        yield level, f"{name} differs: {'; '.join(sides)}", fix
    yield OK, ", ".join(agreed), ""


def _locked_memory(hosts: Sequence[HostFacts], route: Route) -> _Results:
    with_rdma = [facts for facts in hosts if any(port.active for port in facts.host.ports)]
    low = [
        f for f in with_rdma if f.locked_bytes is not None and f.locked_bytes < _ENOUGH_LOCKED_BYTES
    ]
    if low:
        yield (
            ERROR if route.transport == "ib" else WARNING,
            f"ranks on {_on(low)} may lock only {size_text(low[0].locked_bytes or 0)}, "
            "and RDMA needs more",
            "Run `ulimit -l unlimited` before submitting, or ask for that limit to be raised.",
        )
    else:
        yield OK, "enough for RDMA" if with_rdma else "not needed without an active RDMA port", ""


def _shared_memory(hosts: Sequence[HostFacts]) -> _Results:
    least = size_text(min((facts.shm_free_bytes for facts in hosts), default=0))
    if low := [facts for facts in hosts if facts.shm_free_bytes < _ENOUGH_SHM_BYTES]:
        yield (
            WARNING,
            f"only {least} of /dev/shm is free on {_on(low)}, so larger models sync more slowly",
            "Enlarge /dev/shm (docker run --shm-size=8g), or clear it.",
        )
    else:
        yield OK, f"{least} of /dev/shm is free", ""


def _py_spy(hosts: Sequence[HostFacts]) -> _Results:
    if denied := [facts for facts in hosts if facts.py_spy_problem]:
        yield (
            WARNING,
            f"on {_on(denied)}, {denied[0].py_spy_problem}, so reports will have fewer stacks",
            "pip install py-spy. Allow ptrace: kernel.yama.ptrace_scope at most 1, "
            "or docker run --cap-add SYS_PTRACE.",
        )
    else:
        yield OK, "it can read a rank's stack", ""


def _run_folder(hosts: Sequence[HostFacts], run_dir: str, is_shared: bool) -> _Results:
    if barred := [facts for facts in hosts if facts.run_dir_problem]:
        message = f"{_on(barred)} cannot write to {barred[0].run_dir_problem}"
        yield ERROR, message, "Choose another with --run-dir or DDP_RUN_DIR."
    elif not is_shared:
        message = f"the hosts do not see the same {run_dir}, so cannot pool their evidence"
        yield WARNING, message, "Give --run-dir or DDP_RUN_DIR on a shared file system."
    else:
        yield OK, f"{run_dir} can be written", ""


def _cores(ranks: Sequence[RankFacts], hosts: Sequence[HostFacts]) -> _Results:
    problems: dict[tuple[str, str], list[str]] = {}
    for facts in hosts:
        local = [rank for rank in ranks if rank.host == facts.host.name]
        if problem := _binding_problem(local, facts.physical_cores):
            problems.setdefault(problem, []).append(facts.host.name)
    for (message, fix), names in problems.items():
        yield WARNING, f"on {name_hosts(names)}, {message}", fix
    if not problems and ranks:
        yield OK, f"each rank may use {counted(min(len(r.cores) for r in ranks), 'core')}", ""


def _binding_problem(local: Sequence[RankFacts], available: int) -> tuple[str, str] | None:
    unbind = "Launch with --bind-to none or socket (srun --cpu-bind=none), or use `ddp run`."
    used = {core for rank in local for core in rank.cores}
    if len(local) > available:
        return f"{len(local)} ranks are crowded on {counted(available, 'core')}", "Use fewer ranks."
    for cores, count in Counter(tuple(rank.cores) for rank in local).items():
        if count > len(cores):
            crowd = name_ranks(rank.rank for rank in local if tuple(rank.cores) == cores)
            return f"{crowd} are crowded on {counted(len(cores), 'core')} of {available}", unbind
    if len(used) * 2 <= available:
        return f"the ranks are bound to only {len(used)} of {available} cores", unbind
    if (threads := sum(rank.threads or 0 for rank in local)) > 2 * len(used):
        return f"{threads} threads share {counted(len(used), 'core')}", "Unset OMP_NUM_THREADS."
    return None


def _links(links: Sequence[Link], route: Route) -> _Results:
    other = f" Or try {route.alternatives[0].options}." if route.alternatives else ""
    sound = [link for link in links if link.lost_bytes is None and link.megabits]
    best = max((link.megabits or 0 for link in sound), default=0)
    for link in links:
        pair = f"between {link.hosts[0]} and {link.hosts[1]}"
        if link.latency_us is None:
            fix = f"Check the cables, routes and firewalls of both.{other}"
            yield ERROR, f"the link {pair} is dead", fix
        elif link.lost_bytes:
            lost = f"{pair}, small messages pass but one of {size_text(link.lost_bytes)} does not"
            yield ERROR, lost, f"Check that both and their switch have one MTU.{other}"
        elif link.megabits and link.megabits * _SLOW_FACTOR < best:
            speeds = f"{link.megabits:,.0f} Mbit/s, against {best:,.0f} for the best pair"
            fix = f"Check the negotiated speed and the load of both.{other}"
            yield WARNING, f"the link {pair} is slow: {speeds}", fix
    if sound:
        latency_us = max(link.latency_us or 0 for link in sound)
        megabits = min(link.megabits or 0 for link in sound)
        figures = f"at worst {latency_us:,.0f} µs and {megabits:,.0f} Mbit/s"
        yield OK, f"{counted(len(sound), 'pair')} of hosts can talk, {figures}", ""


def as_text(findings: Sequence[Finding]) -> str:
    lines = []
    for finding in findings:
        lines.append(f"{finding.level:9}{finding.check:15}{finding.message}")
        if finding.fix:
            lines.append(f"{'':24}Fix: {finding.fix}")
    tally = Counter(finding.level for finding in findings)
    counts = [counted(tally[level], level) for level in (ERROR, WARNING) if tally[level]]
    conclusion = "A job will not work here" if tally[ERROR] else "A job should work here"
    if counts:
        conclusion += f": {', '.join(counts)}"
    return "\n".join([*lines, "", f"{conclusion}."])
