"""Matches calls by name, so that ranks may issue them in any order.

The ranks meet in rounds, each a collective. In one, they tell each other their new requests, and
then carry out those that all have made. A rank comes to a round only if it has news, is waiting,
or is called for. So a job that cannot go on falls silent, and the watchdog sees who is missing.
"""

import itertools
import threading
import weakref
from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ddp.comm.core.argument_check import Signature
from ddp.comm.core.background import threads_may_call_mpi, wait_for_background
from ddp.comm.core.group import Group
from ddp.comm.ops.deferred import Outcome, portable
from ddp.horovod import reduction
from ddp_watchdog.journal.writer import Role
from ddp_watchdog.model.errors import MismatchError, UsageError
from ddp_watchdog.model.verdict import odd_ones_out
from ddp_watchdog.report.phrases import describe_disagreement, name_ranks

JOIN = "join"
_CALL_TAG = 1  # the data of collectives travels under 0
_NAP_S = 0.001
_living: "weakref.WeakSet[Negotiator]" = weakref.WeakSet()

# An op, what the ranks must agree on, and for an allreduce what a rank that has joined must do.
# The second is one text, or a list of them of which a message shows the first that differs.
Terms = list[Any]


class Request(Outcome):
    """A named call that waits until every rank has made it."""

    def __init__(self, group: Group, name: str, terms: Terms, job: Callable[[], Any]) -> None:
        super().__init__(group)
        self.name, self.terms, self.job = name, terms, job


class Negotiator:
    """Holds the rounds in which ranks match their requests, and carries those out."""

    def __init__(self, group: Group) -> None:
        """`group` is for this object alone."""
        self.group = group
        self.group.checks_steps = False
        self.optimizer_numbers = itertools.count(1)
        self.stand_ins: dict[str, Callable[[], None]] = {}  # by name, for more than plain zeros
        self._unnamed: Counter[str] = Counter()
        self._changed = threading.Condition()
        self._mine: dict[str, Request] = {}
        self._news: list[Request] = []
        self._awaited: Request | None = None
        self._table: dict[str, dict[int, Terms]] = {}  # the same on all ranks
        self._round = 0
        self.stood_in = False  # a rank that had joined has answered an optimizer with zeros
        self._threaded = group.size > 1 and threads_may_call_mpi()
        self._worker: threading.Thread | None = None
        self._closed = False
        _living.add(self)

    def name_for(self, op: str, name: str | None) -> str:
        if name is None:
            self._unnamed[op] += 1
        return f"unnamed {op} {self._unnamed[op]}" if name is None else name

    def submit(
        self, name: str, terms: Terms, job: Callable[[], Any], tensor: torch.Tensor | None = None
    ) -> Request:
        self.group.refuse_if_forked(f"hvd.{terms[0]}")
        if self._closed:
            raise UsageError(
                f"The process set of ranks {list(self.group.members)} has been removed.\n"
                "Remove a set only when its optimizers have made their last step."
            )
        request = Request(self.group, name, terms, portable(job, tensor))
        with self._changed:
            if _key(name, terms) in self._mine:
                raise UsageError(
                    f'The {terms[0]} "{name}" is already under way.\n'
                    "Synchronize it first, or give this one another name."
                )
            self._mine[_key(name, terms)] = request
            self._news.append(request)
            self._changed.notify()
            if self._threaded and not self._worker:
                self._worker = threading.Thread(target=self._work, name="ddp-horovod", daemon=True)
                self._worker.start()
        return request

    def call(self, name: str, terms: Terms, job: Callable[[], Any]) -> Any:
        return self.wait(self.submit(name, terms, job))

    def wait(self, request: Request) -> Any:
        with self._changed:
            self._awaited = request
            self._changed.notify()
        try:
            while not (self._threaded or request.done.is_set()):
                self._hold_round()
            if not request.done.is_set() and any(o._mine for o in list(_living) if o is not self):
                # The journal shows other sets' rounds as our waits too. They prove no deadlock.
                wait_for_background(self.group, request.done.wait, may_give_up=True)
            return request.result()
        finally:
            self._awaited = None

    def poll(self, request: Request) -> bool:
        while not (self._threaded or request.done.is_set()):
            self._awaited = request
            self._hold_round()
        return request.done.is_set()

    def finish_requests(self) -> None:
        for request in list(self._mine.values()):
            self.wait(request)
        if worker := self._worker:
            wait_for_background(self.group, worker.join)

    def close(self) -> None:
        """Of a process set, once all its ranks have finished their requests."""
        self._closed = True
        self._is_called()  # or a later communicator might receive those
        self.group.free()

    def _work(self) -> None:
        self.group.journal.lane(Role.WORKER)
        # The journal has room for few threads, and a job may have many sets.
        stays = isinstance(self.group.members, range)
        while True:
            with self._changed:
                while not (self._news or self._blocked_by() or (self._mine and self._is_called())):
                    if not (self._mine or stays):
                        self._worker = None
                        return
                    self._changed.wait(_NAP_S if self._mine else None)
            self._hold_round()

    def _blocked_by(self) -> Request | None:
        awaited = self._awaited
        return awaited if awaited and not awaited.done.is_set() else None

    def _is_called(self) -> bool:
        called, number = False, array("q", [0])
        while message := self.group.mpi.Improbe(tag=_CALL_TAG):
            message.Recv(number)
            called |= number[0] == self._round
        return called

    def _call_the_others(self) -> None:
        """Ranks with unanswered requests may only be polling, and have no other reason to come."""
        number = array("q", [self._round])
        for peer in set().union(*self._table.values()) - {self.group.rank}:
            self.group.mpi.Send(number, peer, _CALL_TAG)

    def _hold_round(self) -> None:
        with self._changed:
            news, self._news, blocked = self._news, [], self._blocked_by()
            first = blocked or next(iter(self._mine.values()))
        try:
            self._is_called()  # so that calls do not pile up
            if news:
                self._call_the_others()
            mine = [[r.name, r.terms] for r in news], blocked and _key(blocked.name, blocked.terms)
            shown = Signature(first.terms[0], first.name, "", None, 0)
            with self.group.call("allgather", "requests", on_behalf_of=shown):
                reports = self.group.allgather_json(mine)
            self._round += 1
            self._act_on(reports)
        except BaseException as error:
            for key in list(self._mine):
                self._take(key).fail(error)
            if not self._threaded:
                raise

    def _act_on(self, reports: list[Any]) -> None:
        for rank, (news, _) in enumerate(reports):
            for name, terms in news:
                self._table.setdefault(_key(name, terms), {})[rank] = terms
        joined, size = self._table.get(JOIN, {}), self.group.size
        ready = [
            key
            for key, makers in self._table.items()
            if key != JOIN and len(makers.keys() | joined.keys()) == size
        ]
        for key in ready:
            self._carry_out(key, self._table.pop(key))
        if len(joined) == size:
            self._unnamed.clear()  # the ranks have made different numbers of calls
            last = list(self._table.pop(JOIN))[-1]
            self._take(JOIN).produce(lambda: last)
        elif not ready and all(blocked for _, blocked in reports):
            self._give_up({r: key for r, (_, key) in zip(self.group.members, reports, strict=True)})

    def _take(self, key: str) -> Request:
        with self._changed:
            return self._mine.pop(key)

    def _carry_out(self, key: str, makers: dict[int, Terms]) -> None:
        op, _, recipe = next(iter(makers.values()))
        members = self.group.members
        views = _first_difference(key, {members[rank]: terms[1] for rank, terms in makers.items()})
        error: Exception | None = None
        if culprits := odd_ones_out(views):
            error = MismatchError(
                f"{describe_disagreement(views, 'called')}.\nNo data was exchanged.\n"
                "Give a call of that name the same arguments on every rank.",
                culprits,
            )
        elif recipe is None and (absent := set(range(self.group.size)) - makers.keys()):
            error = UsageError(
                f"{key} cannot go on, because {name_ranks(absent)} called hvd.join().\n"
                f"Ranks that have joined take part only in allreduce. Make the {op} after the join."
            )
        for_optimizer = recipe and op != "barrier" and recipe[1:2] in ([], [reduction.Adasum])
        self.stood_in |= len(makers) < self.group.size and bool(for_optimizer)
        if self.group.rank in makers:
            request = self._take(key)
            request.fail(error) if error else request.produce(request.job)
        elif not error:
            self._stand_in(*recipe)

    def _stand_in(self, name: str, op: int = 0, forms: Sequence[tuple[int, str]] = ()) -> None:
        if forms:
            zeros = [
                torch.zeros(count, dtype=getattr(torch, dtype), device="cpu")
                for count, dtype in forms
            ]
            reduction.allreduce(self.group, zeros, op, name)
        elif name:
            self.stand_ins[name]()

    def _give_up(self, awaited: dict[int, str]) -> None:
        error = MismatchError(
            f"{describe_disagreement(awaited, 'waited for')}.\n"
            "None of these can finish, since no other rank is going to make it.\n"
            "Make every rank issue the same calls under the same names, or end with hvd.join().",
            odd_ones_out(awaited),
        )
        for key in set(awaited.values()):
            if self.group.rank in self._table.pop(key):
                self._take(key).fail(error)


def _first_difference(key: str, agreed: dict[int, str | list[str]]) -> dict[int, str]:
    """Each rank's side of it, or nothing if there is none."""
    lists = ([each] if isinstance(each, str) else each for each in agreed.values())
    differing = (texts for texts in itertools.zip_longest(*lists) if len(set(texts)) > 1)
    return {rank: f"{key} {text}" for rank, text in zip(agreed, next(differing, ()), strict=False)}


def _key(name: str, terms: Terms) -> str:
    return f'{terms[0]} "{name}"' if name else str(terms[0])
