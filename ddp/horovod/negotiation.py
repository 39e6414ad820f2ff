"""Matches calls by name, so that ranks may issue them in any order.

The ranks meet in rounds, each of which is a collective. In a round they tell each other their new
requests, and then carry out those that all of them have made. A rank enters a round only if it has
a new request, if its program is waiting for one, or if another rank wakes it. So a job that is
stuck makes no more calls, and the watchdog sees which rank is missing.
"""

import itertools
import threading
import weakref
from array import array
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from ddp.comm.core.argument_check import Signature
from ddp.comm.core.background import threads_may_call_mpi, wait_for_background
from ddp.comm.core.group import Group
from ddp.comm.ops.deferred import Outcome, portable
from ddp.horovod import reduction
from ddp.horovod.terms import JOIN, JoinedReply, Terms
from ddp_watchdog.journal.writer import Role
from ddp_watchdog.model.errors import MismatchError, UsageError
from ddp_watchdog.model.verdict import odd_ones_out
from ddp_watchdog.report.phrases import describe_disagreement, name_ranks

_WAKE_TAG = 1  # the data of collectives travels under tag 0
_POLL_S = 0.001
_negotiators: "weakref.WeakSet[Negotiator]" = weakref.WeakSet()


class Request(Outcome):
    """A named call that waits until every rank has made it."""

    def __init__(self, group: Group, name: str, terms: Terms, job: Callable[[], Any]) -> None:
        super().__init__(group)
        self.name = name
        self.terms = terms
        self.job = job
        self.key = terms.key(name)


class Negotiator:
    """Holds the rounds in which ranks match their requests, and carries those out."""

    def __init__(self, group: Group) -> None:
        """Nothing else may make calls on `group`."""
        self.group = group
        self.group.checks_steps = False
        self.optimizer_numbers = itertools.count(1)
        # For each bucket's name, how this rank sends zeros for it once it has joined.
        self.bucket_replies: dict[str, Callable[[], None]] = {}
        self.has_missed_updates = False  # some rank had joined, and sent zeros to an optimizer
        self._unnamed: Counter[str] = Counter()  # calls so far, by op
        self._changed = threading.Condition()
        self._pending: dict[str, Request] = {}  # this rank's unfinished requests, by key
        self._unannounced: list[Request] = []
        self._awaited: Request | None = None
        # The terms of all ranks' unfinished requests, by key and rank. It is the same on all ranks.
        self._announced: dict[str, dict[int, Terms]] = {}
        self._round = 0
        self._threaded = group.size > 1 and threads_may_call_mpi()
        self._worker: threading.Thread | None = None
        self._closed = False
        _negotiators.add(self)

    def name_for(self, op: str, name: str | None) -> str:
        """Return the call's name. Unnamed calls are numbered, and so match in their order."""
        if name is not None:
            return name
        self._unnamed[op] += 1
        return f"unnamed {op} {self._unnamed[op]}"

    def submit(
        self, name: str, terms: Terms, job: Callable[[], Any], tensor: torch.Tensor | None = None
    ) -> Request:
        """Start a request. `job` runs once all ranks have made it, on the device of `tensor`."""
        self.group.refuse_if_forked(f"hvd.{terms.op}")
        if self._closed:
            raise UsageError(
                f"The process set of ranks {list(self.group.members)} has been removed.\n"
                "Remove a set only when its optimizers have made their last step."
            )
        request = Request(self.group, name, terms, portable(job, tensor))
        with self._changed:
            if request.key in self._pending:
                raise UsageError(
                    f'The {terms.op} "{name}" is already under way.\n'
                    "Synchronize it first, or give this one another name."
                )
            self._pending[request.key] = request
            self._unannounced.append(request)
            self._changed.notify()
            if self._threaded and not self._worker:
                self._worker = threading.Thread(target=self._work, name="ddp-horovod", daemon=True)
                self._worker.start()
        return request

    def call(self, name: str, terms: Terms, job: Callable[[], Any]) -> Any:
        """Make a request, wait for it, and return the result of `job`."""
        return self.wait(self.submit(name, terms, job))

    def wait(self, request: Request) -> Any:
        with self._changed:
            self._awaited = request
            self._changed.notify()
        try:
            while not (self._threaded or request.done.is_set()):
                self._hold_round()
            if not request.done.is_set() and self._other_sets_are_busy():
                # The journal shows the rounds of other process sets as waits of this rank too.
                # This marks them as no proof of a deadlock.
                wait_for_background(self.group, request.done.wait, may_give_up=True)
            return request.result()
        finally:
            self._awaited = None

    def _other_sets_are_busy(self) -> bool:
        return any(other._pending for other in list(_negotiators) if other is not self)

    def poll(self, request: Request) -> bool:
        """Whether the request is done. Without a worker thread, this waits until it is."""
        while not (self._threaded or request.done.is_set()):
            self._awaited = request
            self._hold_round()
        return request.done.is_set()

    def finish_requests(self) -> None:
        for request in list(self._pending.values()):
            self.wait(request)
        if worker := self._worker:
            wait_for_background(self.group, worker.join)

    def close(self) -> None:
        """Free a process set's communicator, once all its ranks have finished their requests."""
        self._closed = True
        self._receive_wakeups()  # a later communicator might otherwise receive them
        self.group.free()

    def _work(self) -> None:
        self.group.journal.thread_log(Role.WORKER)
        # The journal has room for few threads, and a job may have many process sets. So only the
        # global set keeps its thread while it has no requests.
        is_global_set = isinstance(self.group.members, range)
        while True:
            with self._changed:
                while not self._needs_round():
                    if not (self._pending or is_global_set):
                        self._worker = None
                        return
                    self._changed.wait(_POLL_S if self._pending else None)
            self._hold_round()

    def _needs_round(self) -> bool:
        if self._unannounced or self._blocked_by():
            return True
        return bool(self._pending) and self._receive_wakeups()

    def _blocked_by(self) -> Request | None:
        """Return the request that the program is waiting for, if any."""
        awaited = self._awaited
        return awaited if awaited and not awaited.done.is_set() else None

    def _receive_wakeups(self) -> bool:
        """Receive all waiting wake-up messages, and return whether any is for the coming round."""
        is_woken = False
        round_number = array("q", [0])
        while message := self.group.mpi.Improbe(tag=_WAKE_TAG):
            message.Recv(round_number)
            is_woken |= round_number[0] == self._round
        return is_woken

    def _wake_the_others(self) -> None:
        """Ask the ranks with unfinished requests into this round.

        Their programs may only be polling, which is no reason to enter one.
        """
        round_number = array("q", [self._round])
        for peer in set().union(*self._announced.values()) - {self.group.rank}:
            self.group.mpi.Send(round_number, peer, _WAKE_TAG)

    def _hold_round(self) -> None:
        with self._changed:
            new = self._unannounced
            self._unannounced = []
            blocked = self._blocked_by()
            shown = blocked or next(iter(self._pending.values()))  # in a report of a hang
        try:
            self._receive_wakeups()  # so that the messages do not pile up
            if new:
                self._wake_the_others()
            new_terms = [(request.name, request.terms) for request in new]
            awaited_key = blocked.key if blocked else None
            signature = Signature(shown.terms.op, shown.name, arguments="", step=None, size=0)
            with self.group.call("allgather", "requests", on_behalf_of=signature):
                reports = self.group.allgather_json((new_terms, awaited_key))
            self._round += 1
            self._act_on(reports)
        except BaseException as error:
            for key in list(self._pending):
                self._take(key).fail(error)
            if not self._threaded:
                raise

    def _act_on(self, reports: list[Any]) -> None:
        """Carry out what is ready. Each rank reports its new requests, and the key it awaits."""
        awaited: dict[int, str] = {}
        for rank, (new_terms, awaited_key) in enumerate(reports):
            for name, fields in new_terms:
                terms = Terms.from_json(fields)
                self._announced.setdefault(terms.key(name), {})[rank] = terms
            if awaited_key:
                awaited[self.group.members[rank]] = awaited_key
        joined = self._announced.get(JOIN, {})
        size = self.group.size
        ready = [
            key
            for key, callers in self._announced.items()
            if key != JOIN and len(callers.keys() | joined.keys()) == size
        ]
        for key in ready:
            self._carry_out(key, self._announced.pop(key))
        if len(joined) == size:
            self._unnamed.clear()  # the ranks have made different numbers of calls
            last_to_join = list(self._announced.pop(JOIN))[-1]
            self._take(JOIN).produce(lambda: last_to_join)
        elif not ready and len(awaited) == size:
            self._fail_deadlock(awaited)

    def _take(self, key: str) -> Request:
        with self._changed:
            return self._pending.pop(key)

    def _carry_out(self, key: str, callers: dict[int, Terms]) -> None:
        """Run a call that every rank has made, apart from any that have joined."""
        terms = next(iter(callers.values()))
        reply = terms.joined_reply
        error = self._error_of(key, callers)
        if len(callers) < self.group.size and _updates_weights(terms):
            self.has_missed_updates = True
        if self.group.rank in callers:
            request = self._take(key)
            if error:
                request.fail(error)
            else:
                request.produce(request.job)
        elif reply and not error:
            self._send_zeros(reply)

    def _error_of(self, key: str, callers: dict[int, Terms]) -> Exception | None:
        """Return the reason why a call cannot run, if there is one. All ranks find the same."""
        arguments = {self.group.members[rank]: terms.arguments for rank, terms in callers.items()}
        views = _first_difference(key, arguments)
        if culprits := odd_ones_out(views):
            return MismatchError(
                f"{describe_disagreement(views, 'called')}.\nNo data was exchanged.\n"
                "Give a call of that name the same arguments on every rank.",
                culprits,
            )
        terms = next(iter(callers.values()))
        joined = set(range(self.group.size)) - callers.keys()
        if joined and terms.joined_reply is None:
            return UsageError(
                f"{key} cannot go on, because {name_ranks(joined)} called hvd.join().\n"
                "Ranks that have joined take part only in allreduce. "
                f"Make the {terms.op} after the join."
            )
        return None

    def _send_zeros(self, reply: JoinedReply) -> None:
        """Take part in the other ranks' call, on a rank that has joined."""
        if reply.op is not None:
            zeros = [
                torch.zeros(count, dtype=getattr(torch, dtype), device="cpu")
                for count, dtype in reply.tensors
            ]
            reduction.allreduce(self.group, zeros, reply.op, reply.name)
        elif reply.name:
            self.bucket_replies[reply.name]()

    def _fail_deadlock(self, awaited: dict[int, str]) -> None:
        """Fail the awaited requests: every rank waits, each for a call that some other lacks."""
        error = MismatchError(
            f"{describe_disagreement(awaited, 'waited for')}.\n"
            "None of these can finish, since no other rank is going to make it.\n"
            "Make every rank issue the same calls under the same names, or end with hvd.join().",
            odd_ones_out(awaited),
        )
        for key in set(awaited.values()):
            if self.group.rank in self._announced.pop(key):
                self._take(key).fail(error)


def _first_difference(key: str, arguments: dict[int, str | list[str]]) -> dict[int, str]:
    """Return each rank's text for the first argument that differs, or nothing if none does."""
    lists = ([each] if isinstance(each, str) else each for each in arguments.values())
    for texts in itertools.zip_longest(*lists):
        if len(set(texts)) > 1:
            return {rank: f"{key} {text}" for rank, text in zip(arguments, texts, strict=True)}
    return {}


def _updates_weights(terms: Terms) -> bool:
    """Whether the call may be an optimizer's: that of a bucket, or an Adasum."""
    reply = terms.joined_reply
    return terms.op == "allreduce" and reply is not None and reply.op in (None, reduction.Adasum)
