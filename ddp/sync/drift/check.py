"""Decides when to compare replicas, and what to make of a difference.

The ranks are only known to be together while they average gradients, which is in the middle of a
step, where weights may differ for a moment. So each takes its checksums after an update, and they
compare those at the next averaging.
"""

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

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
from ddp_watchdog.recorders.torch_distributed.training.checksums import is_plain
from ddp_watchdog.recorders.torch_distributed.training.hooks import loop_of
from ddp_watchdog.report.phrases import counted, name_ranks

LONGEST_GAP = 256  # in backward passes; the first checks come after 2, 4, 8 and so on
_FIRST_CHECK_AT = 2


class _RankState(NamedTuple):
    """What each rank brings to a comparison."""

    weights_digest: str | None  # after its last update, if it has made one since the last check
    others_digest: str  # of the buffers, and of the parameters that nothing averages
    begun: int
    line: str
    late_values: dict[str, str]


def is_checked(group: Group) -> bool:
    return group.size > 1 and group.job.checks_replicas


class ReplicaCheck:
    """Checks that the parameters whose gradients one group averages stay equal on its ranks."""

    active: ClassVar[Registry["ReplicaCheck"]] = Registry()

    def __init__(self, group: Group, topic: str, enabled: bool = True) -> None:
        """`topic` is the same on the group's ranks, and on no other check of the job."""
        self._group = group
        self.enabled = enabled and is_checked(group)
        self.parameters: dict[str, torch.Tensor] = {}  # those that are compared
        self.ids: set[int] = set()  # of those, and of parameters that are meant to differ
        self.module: Callable[[], nn.Module | None] = lambda: None  # to look at its buffers
        self.suspects = buffers.Suspects()
        self.advice = ""  # for replicas that differ from the start
        self.begun = 0  # how many steps have begun that should end in an averaging
        self.site: Site = ()  # where the latest of those began
        self._passes = 0  # backward passes that have been averaged
        self._due_at = _FIRST_CHECK_AT  # the pass at which the ranks compare next
        self._updates = 0
        self._updated = False  # since the last averaging
        self._optimizer: Callable[[], Optimizer | None] = lambda: None
        self._last = LastUpdate()
        self._after_update: Checksums | None = None
        # Parameters whose checksums differed. The next update copies them, to measure by how much.
        self._copies: dict[str, torch.Tensor | None] = {}
        self._said: set[str] = set()  # the kinds of warning given, and the buffers seen to differ
        ReplicaCheck.active.add(self)
        _watch_updates()
        loop_of(group.job.watchdog)  # each of our interfaces comes here before it trains
        if self.enabled:
            group.job.late_checks.at_end[topic] = EndCheck(self._describe_end, self._judge_end)

    @property
    def line(self) -> str:
        return site_text(self.site[:1])

    @property
    def passes_to_wait(self) -> int:
        return max(self._due_at - self._passes, 1) if self.enabled else LONGEST_GAP

    def cover(self, named: Tensors) -> None:
        """Check these parameters from now on, in place of any earlier ones."""
        self._last.settle(self.parameters)
        self.parameters = {n: p for n, p in named.items() if is_plain(p) and p.numel()}
        self.ids = set(map(id, named.values()))
        self._after_update = None
        self._copies = {}

    def close(self) -> None:
        """Let go of the parameters, and keep what the check at the end needs."""
        # Leave the registry first, since the garbage collector may call this again meanwhile.
        if ReplicaCheck.active.discard(self):
            self.cover({})

    def _after_step(self, optimizer: Optimizer) -> None:
        if self.enabled and not self.ids.isdisjoint(map(id, optimizers.parameters_of(optimizer))):
            self._optimizer = weakref.ref(optimizer)
            self._updates += 1
            self._note_update()

    def before_forward(self) -> None:
        """Note the update of a program with no optimizer, which must have made it by now."""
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
        """Count an averaging, and return whether all ranks must now call `compare`."""
        self._passes += 1
        self._updated = False
        return self.enabled and self._passes >= self._due_at

    def postpone(self) -> None:
        """Forget the last update, which ranks without data have missed. They will catch up."""
        self._last = LastUpdate()
        self._after_update = None

    def compare(self) -> None:
        """Compare the replicas. Collective.

        Weights that differ by rounding are aligned, and a larger difference raises. Skipped
        passes, and differences in other tensors, give warnings.
        """
        group = self._group
        after_update, self._after_update = self._after_update, None
        others = self._other_tensors()
        other_sums = weights.checksums(others)
        mine = _RankState(
            weights_digest=replicas.digest(after_update) if after_update else None,
            others_digest=replicas.digest(other_sums),
            begun=self.begun,
            line=self.line,
            late_values=group.job.late_checks.values,
        )
        states = [_RankState(*fields) for fields in group.exchange(mine, "replica check")]
        if group.size == group.job.watchdog.identity.size:
            group.job.late_checks.compare([state.late_values for state in states])
        by_rank = zip(group.members, states, strict=True)
        self.warn_of_skips({rank: (state.begun, state.line) for rank, state in by_rank})
        if len({state.others_digest for state in states}) > 1:
            self._warn_of_others(others, weights.differing(group, other_sums))
        digests = {state.weights_digest for state in states}
        if len(digests) > 1 and not self._resolve_difference(after_update):
            return
        # With no update to compare yet, stay due, but only until the passes have doubled.
        if any(digests) or self._passes >= 2 * self._due_at:
            self._due_at = self._passes + min(self._passes, LONGEST_GAP)

    def _resolve_difference(self, then: Checksums | None) -> bool:
        """Align or raise for the weights whose checksums differed after the update. Collective.

        That needs the values of that moment. If some have changed since, this returns False, and
        the next update leaves copies for another try.
        """
        group = self._group
        now = weights.checksums(self.parameters)
        still = set(weights.differing(group, now))  # the program may have aligned some itself
        names = [name for name in weights.differing(group, then or now) if name in still]
        values_then = {}
        for name in names:
            is_unchanged = not then or then[name] == now[name]
            values = self.parameters[name] if is_unchanged else self._copies.get(name)
            if values is not None:
                values_then[name] = values
        has_all = len(values_then) == len(names)
        mine = has_all, self._updates, optimizers.options_of(self._optimizer())
        have_all, updates, options = zip(*group.exchange(mine, "replica check"), strict=True)
        if not all(have_all):
            self._copies = dict.fromkeys(names)
            return False
        self._copies = {}
        cause = optimizers.likely_cause(
            updates=dict(zip(group.members, updates, strict=True)),
            options=dict(zip(group.members, options, strict=True)),
        )
        if not cause and self._due_at == _FIRST_CHECK_AT:
            cause = self.advice
        when = f"after {self._passes} backward passes"
        self.enabled = False  # stays so if `align` raises, so a program that goes on is told once
        weights.align(group, values_then, self.parameters, when, cause)
        self.enabled = True
        self._last.rounds |= bool(names)
        return True

    def _other_tensors(self) -> Tensors:
        """Return the buffers and unaveraged parameters, unless that kind has had its warning."""
        known = set[int]().union(*(check.ids for check in ReplicaCheck.active))
        found = {} if "parameter" in self._said else optimizers.updated_outside(known)
        if (module := self.module()) is not None and "buffer" not in self._said:
            found |= {f"buffer {n}": b for n, b in buffers.stored_buffers(module).items()}
        return found

    def _warn_of_others(self, tensors: Tensors, names: list[str]) -> None:
        """Warn of the `names` that differ by more than rounding. Collective.

        A buffer is first traced through a forward pass, and is warned of only if training reads it.
        """
        group, suspects = self._group, self.suspects
        unread = set.intersection(*map(set, group.exchange([*suspects.unread], "replica check")))
        for name in names:
            kind, _, rest = name.partition(" ")
            if kind in self._said or rest in unread:
                continue
            values = tensors[name].detach().double()
            if not weights.compare_with_majority(group, name, values).culprits:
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
        """Warn once if some ranks began more steps. `views` has each rank's count and its line."""
        counts = {rank: count for rank, (count, _) in views.items()}
        if "skip" in self._said or not odd_ones_out(counts):
            return
        self._said.add("skip")
        ahead = [rank for rank, count in counts.items() if count > min(counts.values())]
        extra = counted(counts[ahead[0]] - min(counts.values()), "more step")
        _, line = views[ahead[0]]
        self._group.warn(
            f"{name_ranks(ahead)} began {extra} than the others, at {line}, within "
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
    # An optimizer that steps inside backward updates only a part of the model.
    if torch.compiler.is_compiling() or engine.inside_backward():
        return
    optimizers.note_step(optimizer)
    for check in ReplicaCheck.active:
        check._after_step(optimizer)


def checked_parameters(ranks: int) -> list[torch.Tensor]:
    """Return the parameters that are checked to be equal on all `ranks` of the job."""
    checks = (c for c in ReplicaCheck.active if c.enabled and c._group.size == ranks)
    return [parameter for check in checks for parameter in check.parameters.values()]


def compare_before_saving(world: Group, models: Mapping[str, nn.Module]) -> None:
    """Compare the checked parameters, since a checkpoint keeps only rank 0's. Collective."""
    if not is_checked(world):
        return
    checked = set(map(id, checked_parameters(world.size)))
    named = (pair for name, model in models.items() for pair in model.named_parameters(name))
    parameters = {name: p for name, p in named if id(p) in checked}
    sums = weights.checksums(parameters)
    if len(set(world.exchange(replicas.digest(sums), "replica check"))) > 1:
        unequal = {name: parameters[name] for name in weights.differing(world, sums)}
        weights.align(world, unequal, unequal, "before a checkpoint")
