"""Decides when to compare replicas, and what to make of a difference.

The ranks are only known to be together while they average gradients, which is in the middle of a
step, where weights may differ for a moment. So each takes its checksums after an update, and they
compare those at the next averaging.
"""

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from ddp.comm.core.group import Group
from ddp.comm.core.late_checks import EndCheck
from ddp.sync import engine, replicas
from ddp.sync.drift import buffers, optimizers, weights
from ddp.sync.drift.last_update import LastUpdate, judge_the_end
from ddp.sync.drift.weights import Checksums, Tensors
from ddp.sync.registry import Registry
from ddp_watchdog.model.frames import Site, site_text
from ddp_watchdog.model.verdict import odd_ones_out
from ddp_watchdog.report.phrases import counted, name_ranks

LONGEST_GAP = 256  # in backward passes; the first checks come after 2, 4, 8 and so on


def is_checked(group: Group) -> bool:
    return group.size > 1 and group.job.checks_replicas


class ReplicaCheck:
    """Watches the parameters whose gradients one group averages."""

    active: ClassVar[Registry["ReplicaCheck"]] = Registry()

    def __init__(self, group: Group, topic: str, enabled: bool = True) -> None:
        """`topic` is the same on the group's ranks, and on no other check of the job."""
        self._group, self.enabled = group, enabled and is_checked(group)
        self.parameters: dict[str, torch.Tensor] = {}
        self.ids: set[int] = set()  # also of parameters that are meant to differ
        self.module: Callable[[], nn.Module | None] = lambda: None  # to look at its buffers
        self.suspects = buffers.Suspects()
        self.advice = ""  # for replicas that differ from the start
        self.begun = 0  # steps that should end in an averaging
        self.site: Site = ()  # of the latest
        self._passes, self._due_at, self._updates = 0, 2, 0
        self._optimizer: Callable[[], Optimizer | None] = lambda: None
        self._last = LastUpdate()
        self._after_update: Checksums | None = None
        self._copies: dict[str, torch.Tensor | None] = {}
        self._updated = False  # since the last averaging
        self._said: set[str] = set()
        ReplicaCheck.active.add(self)
        _watch_updates()
        if self.enabled:
            group.job.late_checks.at_end[topic] = EndCheck(self._describe_end, self._judge_end)

    @property
    def line(self) -> str:
        return site_text(self.site[:1])

    @property
    def passes_to_wait(self) -> int:
        return max(self._due_at - self._passes, 1) if self.enabled else LONGEST_GAP

    def cover(self, named: Tensors) -> None:
        self._last.settle(self.parameters)
        self.parameters = {n: p for n, p in named.items() if weights.is_plain(p) and p.numel()}
        self.ids, self._after_update, self._copies = set(map(id, named.values())), None, {}

    def close(self) -> None:
        """Let go of the parameters, and keep what the check at the end needs."""
        if ReplicaCheck.active.discard(self):  # first, since a collection may call this again
            self.cover({})

    def _after_step(self, optimizer: Optimizer) -> None:
        if self.enabled and not self.ids.isdisjoint(map(id, optimizers.parameters_of(optimizer))):
            self._optimizer, self._updates = weakref.ref(optimizer), self._updates + 1
            self._note_update()

    def before_forward(self) -> None:
        """A program without an optimizer must have made its update by now."""
        if self.enabled and not self._updates and not self._updated:
            self._note_update()

    def _note_update(self) -> None:
        self._updated = True
        self._last.note(self.parameters, self._passes)
        if self._passes + 1 >= self._due_at:
            self._after_update = weights.checksums(self.parameters)
            self._copies = {
                name: self.parameters[name].detach().to("cpu", copy=True) for name in self._copies
            }

    def count_pass(self) -> bool:
        """After an averaging. Returns whether all ranks must now call `compare`."""
        self._passes, self._updated = self._passes + 1, False
        return self.enabled and self._passes >= self._due_at

    def postpone(self) -> None:
        """After an averaging that some ranks answered without data. They will catch up."""
        self._last, self._after_update = LastUpdate(), None

    def compare(self) -> None:
        """Collective. Mends rounding, raises for weights that differ, and warns of the rest."""
        group, (then, self._after_update) = self._group, (self._after_update, None)
        others = self._other_tensors()
        sums = weights.checksums(others)
        updated = replicas.digest(then) if then else None
        mine = updated, replicas.digest(sums), self.begun, self.line
        views = group.exchange([*mine, group.job.late_checks.values], "replica check")
        digests, other_digests, begun, lines, late_values = zip(*views, strict=True)
        if group.size == group.job.watchdog.identity.size:
            group.job.late_checks.compare(late_values)
        self.warn_of_skips(dict(zip(group.members, zip(begun, lines, strict=True), strict=True)))
        if len(set(other_digests)) > 1:
            self._warn_of_others(others, weights.differing(group, sums))
        if len(set(digests)) > 1 and not self._settle(then):
            return
        if any(digests) or self._passes >= 2 * self._due_at:
            self._due_at = self._passes + min(self._passes, LONGEST_GAP)

    def _settle(self, then: Checksums | None) -> bool:
        """Collective. False if that has to wait for copies, which the next update will leave."""
        group, now, copies = self._group, weights.checksums(self.parameters), self._copies
        still = set(weights.differing(group, now))  # the program may have aligned them itself
        names = [name for name in weights.differing(group, then or now) if name in still]
        evidence = {
            name: self.parameters[name] if not then or then[name] == now[name] else copies.get(name)
            for name in names
        }
        kept = {name: tensor for name, tensor in evidence.items() if tensor is not None}
        mine = len(kept) == len(names), self._updates, optimizers.options_of(self._optimizer())
        whole, updates, options = zip(*group.exchange(mine, "replica check"), strict=True)
        self._copies = {} if all(whole) else dict.fromkeys(names)
        if all(whole):
            by_rank = (dict(zip(group.members, each, strict=True)) for each in (updates, options))
            cause = optimizers.likely_cause(*by_rank) or self.advice * (self._due_at == 2)
            when = f"after {self._passes} backward passes"
            self.enabled = False  # a program that catches the error has been told enough
            weights.align(group, kept, self.parameters, when, cause)
            self.enabled = True
            self._last.rounds |= bool(names)
        return all(whole)

    def _other_tensors(self) -> Tensors:
        """Those whose difference may be meant, and has not been warned of."""
        known = set[int]().union(*(check.ids for check in ReplicaCheck.active))
        found = {} if "parameter" in self._said else optimizers.updated_outside(known)
        if (module := self.module()) is not None and "buffer" not in self._said:
            found |= {f"buffer {n}": b for n, b in buffers.stored_buffers(module).items()}
        return found

    def _warn_of_others(self, tensors: Tensors, names: list[str]) -> None:
        """Collective."""
        group, suspects = self._group, self.suspects
        unread = set.intersection(*map(set, group.exchange([*suspects.unread], "replica check")))
        for name in names:
            kind, _, rest = name.partition(" ")
            if kind in self._said or rest in unread:
                continue
            if not weights.far_from_usual(group, name, tensors[name].detach().double())[0]:
                continue
            if kind == "parameter":
                self._said.add(kind)
                group.warn(
                    f"{name}, differs between the ranks, since nothing averages its gradient. "
                    "Make it part of a wrapped model, or wrap the module that it belongs to."
                )
            elif name not in self._said:
                self._said.add(name)
                suspects.untried.append(rest)
            else:
                self._said.add(kind)
                group.warn(
                    f"{name} of {type(self.module()).__name__} differs between the ranks, and "
                    f"training reads it in the forward pass at {self.line}. Average what updates "
                    "it with comm.allreduce, or call model.sync_buffers() after each step."
                )

    def warn_of_skips(self, views: Mapping[int, tuple[int, str]]) -> None:
        """From each rank's `begun` and `line`."""
        counts = {rank: count for rank, (count, _) in views.items()}
        if "skip" in self._said or not odd_ones_out(counts):
            return
        self._said.add("skip")
        ahead = [rank for rank, count in counts.items() if count > min(counts.values())]
        extra = counted(counts[ahead[0]] - min(counts.values()), "more step")
        self._group.warn(
            f"{name_ranks(ahead)} began {extra} than the others, at {views[ahead[0]][1]}, within "
            f"{self._passes} backward passes. A rank that skips a backward pairs each later step "
            "with an earlier one of the others. Skip together, with `if comm.any(skip): continue`, "
            "and evaluate under torch.no_grad()."
        )

    def _describe_end(self) -> Any:
        self.close()
        return self._last.record if self.enabled else None

    def _judge_end(self, records: Mapping[int, Any]) -> None:
        if warning := judge_the_end(records):
            self._group.warn(warning)


@functools.cache
def _watch_updates() -> None:
    register_optimizer_step_post_hook(_after_any_step)


def _after_any_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling() or engine.inside_backward():  # there it is a partial update
        return
    optimizers.note_step(optimizer)
    for check in ReplicaCheck.active:
        check._after_step(optimizer)


def checked_parameters(ranks: int) -> list[torch.Tensor]:
    """Those that a check holds to be equal on all the ranks of the job."""
    checks = (c for c in ReplicaCheck.active if c.enabled and c._group.size == ranks)
    return [parameter for check in checks for parameter in check.parameters.values()]


def compare_before_saving(world: Group, models: Mapping[str, nn.Module]) -> None:
    """Collective. A checkpoint keeps the checked parameters of rank 0 alone, so all must agree."""
    if not is_checked(world):
        return
    checked = set(map(id, checked_parameters(world.size)))
    named = (pair for name, model in models.items() for pair in model.named_parameters(name))
    parameters = {name: p for name, p in named if id(p) in checked}
    sums = weights.checksums(parameters)
    if len(set(world.exchange(replicas.digest(sums), "replica check"))) > 1:
        unequal = {name: parameters[name] for name in weights.differing(world, sums)}
        weights.align(world, unequal, unequal, "before a checkpoint")
