"""How many ranks a SLURM allocation gets, and on which nodes.

SLURM's own count of tasks is no guide unless the user gave one: on a node that the job has to
itself, it is one for each CPU.
"""

import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from ddp_watchdog.launch import slurm
from ddp_watchdog.launch.programs import output_of
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.report.phrases import counted

HETEROGENEOUS = (
    "This is a heterogeneous SLURM job, and the ranks would run on its first component alone.\n"
    "Ask for all the nodes in one request, with no hetjob line and no ':'. "
    "To mix kinds of node, use --constraint or --nodelist."
)
# As in gpu:a100:2(IDX:0-1). Older versions leave out the count.
_GPUS = re.compile(r"\bgpu(?::[^,(\s]*?)??(?::(\d+))?(?:\((IDX|CNT):([\d,-]+)\)|(?=[,\s]|$))")


@dataclass(frozen=True)
class AllocationPlan:
    """The ranks of a job in an allocation, with the reason for their number."""

    ranks: int
    room: Mapping[str, int]  # the most ranks for each node, in SLURM's order
    per_host: int | None  # fill each node to this many, so that the last ones stay free
    reason: str

    def __str__(self) -> str:
        return f"{counted(self.ranks, 'rank')}: {self.reason}."


def plan_ranks(
    ranks: int | None, per_host: int | None, spare_nodes: int = 0, hosts_named: bool = False
) -> AllocationPlan | None:
    """Choose the number of ranks and their nodes. Return None outside an allocation.

    `ranks` and `per_host` come from our own flags.
    """
    if ranks and hosts_named:  # which leaves nothing to choose
        return None
    if slurm.job_id() and max(_number("SLURM_HET_SIZE"), _number("SLURM_PACK_SIZE")) > 1:
        raise UsageError(HETEROGENEOUS)
    if not (by_cpus := slurm.allocated_nodes()):
        if spare_nodes:
            raise UsageError("--spare-nodes needs a SLURM job.\nUse it in a batch script.")
        return None
    gpus = _allocated_gpus(list(by_cpus))
    room = {node: max(count, gpus.get(node, 0)) for node, count in by_cpus.items()}
    if ranks:
        return AllocationPlan(ranks, room, per_host, "as -n asks")
    shares, reason = _shares(list(room), gpus, per_host)
    if spare_nodes >= len(shares):
        raise UsageError(
            f"--spare-nodes is {spare_nodes}, and the job has {counted(len(shares), 'node')} "
            "to run on.\nAsk for more nodes, or fewer spare ones."
        )
    wanted = sum(list(shares.values())[: len(shares) - spare_nodes])
    asked = _number("SLURM_NTASKS")
    # SLURM also sets its total from a count for each node, and then includes the spare ones.
    if asked and (asked != sum(shares.values()) or not _asked_for_each(per_host)):
        fits_the_gpus = gpus and asked == sum(gpus.values()) and not per_host
        return AllocationPlan(asked, gpus if fits_the_gpus else room, per_host, "as --ntasks asks")
    if spare_nodes:
        reason += f", with {counted(spare_nodes, 'node')} to spare"
    return AllocationPlan(wanted, shares, max(shares.values()), reason)


def _asked_for_each(per_host: int | None) -> bool:
    return bool(per_host or _number("SLURM_NTASKS_PER_NODE") or _number("SLURM_NTASKS_PER_GPU"))


def _shares(
    nodes: list[str], gpus: Mapping[str, int], per_host: int | None
) -> tuple[dict[str, int], str]:
    """Return the number of ranks for each node that gets any, and the reason in words."""
    if each := per_host or _number("SLURM_NTASKS_PER_NODE"):
        flag = "--ranks-per-host" if per_host else "--ntasks-per-node"
        return dict.fromkeys(nodes, each), f"{each} on each node, as {flag} asks"
    if not gpus:
        reason = "one on each node, since the job has no GPUs. For more, give --ntasks-per-node"
        return dict.fromkeys(nodes, 1), reason
    each = _number("SLURM_NTASKS_PER_GPU")
    reason = f"{each} for each GPU, as --ntasks-per-gpu asks" if each else "one for each GPU"
    if idle := len(nodes) - len(gpus):
        reason += f", which leaves {counted(idle, 'node')} without a GPU idle"
    return {node: count * (each or 1) for node, count in gpus.items()}, reason


def step_options(hosts: Mapping[str, int]) -> list[str]:
    """Return the options that make srun start exactly that many ranks on each node."""
    if len(set(hosts.values())) == 1:
        options = [f"--nodes={len(hosts)}", f"--nodelist={','.join(hosts)}"]
        # srun refuses this beside an --ntasks-per-gpu, which it inherits.
        if not _number("SLURM_NTASKS_PER_GPU"):
            options.append(f"--ntasks-per-node={max(hosts.values())}")
    else:
        each_rank = (host for host, count in hosts.items() for _ in range(count))
        options = ["--distribution=arbitrary", f"--nodelist={','.join(each_rank)}"]
    # A job that asks only for GPUs may get a single CPU on each node.
    by_cpus = slurm.allocated_nodes()
    crowded = any(count > by_cpus.get(host, count) for host, count in hosts.items())
    return [*options, "--overcommit"] if crowded else options


def _number(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0


def _allocated_gpus(nodes: list[str]) -> dict[str, int]:
    """Count the job's GPUs on each node that has any. SLURM's variables cover only the first."""
    jobs = output_of(["scontrol", "--details", "show", "job", slurm.job_id()])
    # The id of an array's last task is also that of the whole array.
    ours = "".join(job for job in jobs.split("\n\n") if job.startswith(f"JobId={slurm.job_id()} "))
    lines = re.findall(r"^\s+Nodes=(\S+) CPU_IDs=.*?(?:GRES\w*=(.*))?$", ours, re.MULTILINE)
    found = Counter({} if lines else dict.fromkeys(nodes, _number("SLURM_GPUS_ON_NODE")))
    for listed, resources in lines:
        if count := gpus_in(resources):
            found.update(dict.fromkeys(_expanded(listed), count))
    return {node: found[node] for node in nodes if found[node]}


def gpus_in(resources: str) -> int:
    """How many GPUs a list of SLURM's generic resources names, as in gpu:a100:2,nic:1."""
    total = 0
    for count, kind, detail in _GPUS.findall(resources):
        total += len(_numbers_in(detail)) if kind == "IDX" else int(count or detail or 1)
    return total


def _expanded(listed: str) -> list[str]:
    """Expand one of SLURM's lists of nodes, such as a[08-10,12],b."""
    if len(entries := re.findall(r"(?:[^,\[]|\[.*?\])+", listed)) > 1:
        return [name for entry in entries for name in _expanded(entry)]
    if not (match := re.fullmatch(r"(.*?)\[(.*?)\](.*)", listed)):
        return [listed]
    before, ranges, after = match.groups()
    return [before + number + rest for number in _numbers_in(ranges) for rest in _expanded(after)]


def _numbers_in(ranges: str) -> list[str]:
    bounds = (part.split("-") for part in ranges.split(","))
    return [str(n).zfill(len(b[0])) for b in bounds for n in range(int(b[0]), int(b[-1]) + 1)]
