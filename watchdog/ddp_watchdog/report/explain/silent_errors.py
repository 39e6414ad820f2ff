"""Puts the findings about a job's replicas, samplers and memory into words."""

from collections.abc import Mapping, Sequence

from ddp_watchdog.diagnosis.running.replicas import Divergence, origin_of
from ddp_watchdog.model.finding import Finding, Trouble
from ddp_watchdog.model.frames import place_text
from ddp_watchdog.model.training import (
    PATIENCE_IF_BYPASSED,
    PATIENCE_UNDER_NO_SYNC,
    Model,
    NonFinite,
    SameOrder,
)
from ddp_watchdog.model.trends import Growth, Limit
from ddp_watchdog.report.phrases import describe_disagreement, name_ranks, size_text

_LIMITS = {
    Limit.HOST: "the memory that the job may use on {host}",
    Limit.ADDRESS_SPACE: "its limit of address space (ulimit -v)",
    Limit.GPU: "its GPU's memory",
}


def diverged_finding(divergence: Divergence, model: Model | None) -> Finding:
    step = max(digest.step for digest in divergence.digests.values())
    first, *others = divergence.parameters
    name = model.names[first] if model and first < len(model.names) else f"parameter {first}"
    equal_at = divergence.equal_at_step
    if equal_at is None:
        when = "They were never seen to be equal"
    elif equal_at >= step - 1:
        when = f"That began at step {step}"
    else:
        when = f"That began between steps {equal_at + 1} and {step}"
    which = f"The first of the {len(others) + 1} parameters that differ" if others else ""
    return Finding(
        kind=Trouble.DIVERGED,
        ranks=tuple(sorted(divergence.ranks)),
        step=step or None,
        where=model and model.where,
        summary=f"the replicas' weights differ, on {name_ranks(divergence.ranks)}. {when}. "
        f"{which or 'The one parameter that differs'} is {name}.",
        advice=(_cure_for(divergence), "If it is meant, set DDP_CHECK_REPLICAS=0."),
    )


def _cure_for(divergence: Divergence) -> str:
    digests = divergence.digests
    patiences = {digest.patience for digest in digests.values()}
    if PATIENCE_IF_BYPASSED in patiences:
        return (
            "No forward pass went through DistributedDataParallel, so no gradient was averaged. "
            "Call the wrapper, and not the module inside it."
        )
    if PATIENCE_UNDER_NO_SYNC in patiences:
        return "The last forward pass before each update was under no_sync(). Make it outside."
    rates = {r: f"{d.learning_rate:g}" for r, d in digests.items() if d.learning_rate is not None}
    if len(set(rates.values())) > 1:
        return f"Give every rank the same learning rate: {describe_disagreement(rates, 'had')}."
    return (
        "Look for what not every rank does alike at that step: clipping, a skipped update, a "
        "scheduler, or an edit of the weights. If there is none, suspect the rank's hardware."
    )


def nonfinite_finding(notes: Mapping[int, NonFinite]) -> Finding:
    ranks, first = origin_of(notes)
    if not ranks:
        origin = f"It was in every rank's gradients by step {first.step}; its origin is not known."
    elif len(ranks) >= first.replicas:
        origin = f"It began at step {first.step}, on every replica at once."
    else:
        origin = f"It began on {name_ranks(ranks)} at step {first.step}, and the average spread it."
    alone = 0 < len(ranks) < first.replicas
    cure = (
        f"Look at the batch that {name_ranks(ranks)} had at that step, and at its loss."
        if alone
        else "Look at the learning rate, and for a log, a root or a division that can meet zero."
    )
    return Finding(
        kind=Trouble.NONFINITE,
        ranks=tuple(sorted(ranks)),
        step=first.step,
        where=first.where,
        summary=f"a NaN or an infinity has reached the weights. {origin}",
        advice=(cure, f"Go back to a checkpoint from before step {first.step}."),
    )


def same_data_finding(ranks: Sequence[int], step: int, model: Model | None) -> Finding:
    return Finding(
        kind=Trouble.SAME_DATA,
        ranks=tuple(sorted(ranks)),
        step=step,
        where=model and model.where,
        summary=f"{name_ranks(ranks)} train on the same batches, so they repeat each other's work.",
        advice=("Give the loader a DistributedSampler, or have each rank read its own shard.",),
    )


def same_order_finding(notes: Mapping[int, SameOrder]) -> Finding:
    first = notes[min(notes)]
    loop = f" The loop's update is at {place_text(first.where)}." if first.where else ""
    cure = "Do not seed the sampler's generator with the same value before each epoch."
    if "Distributed" in first.sampler:
        cure = "Call sampler.set_epoch(epoch) before each epoch."
    return Finding(
        kind=Trouble.SAME_ORDER,
        ranks=tuple(sorted(notes)),
        step=first.step,
        where=first.where,
        summary=f"the {first.sampler} of {name_ranks(notes)} shuffles, but gives each epoch the "
        f"same order.{loop}",
        advice=(cure,),
    )


def memory_finding(growths: Sequence[Growth]) -> Finding:
    """The first growth is the most urgent."""
    first = growths[0]
    ranks = sorted(growth.rank for growth in growths)
    others = [rank for rank in ranks if rank != first.rank]
    likewise = f" So does that of {name_ranks(others)}." if others else ""
    return Finding(
        kind=Trouble.MEMORY,
        ranks=tuple(ranks),
        step=first.step,
        summary=f"the memory of rank {first.rank} on host {first.host} grows by "
        f"{size_text(first.bytes_per_s)} a second.{likewise} {size_text(first.free_bytes)} is left "
        f"of {_LIMITS[first.limit].format(host=first.host)}, which lasts for about "
        f"{_rough_time(first.left_s)}.",
        advice=(
            "Look for what each step keeps: a loss without .item(), a list of outputs, or a cache "
            "with no bound.",
        ),
    )


def _rough_time(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.0f} hours"
