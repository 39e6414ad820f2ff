"""The methods that torch.distributed calls on a group, from Python and from C++."""

import atexit
import functools
import sys
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from mpi4py import MPI
from torch.utils._pytree import tree_leaves, tree_map_only

from ddp.comm.core.background import threads_may_call_mpi
from ddp.comm.core.group import Group
from ddp.comm.ops import all_to_all, collectives
from ddp.comm.ops.messages import Messages
from ddp.sync import engine
from ddp.sync.drift.check import is_checked
from ddp.torch_backend import debug_level, operations, splitting
from ddp.torch_backend.operations import operator_of
from ddp.torch_backend.profiling import begin_span
from ddp.torch_backend.replicas import Replicas
from ddp.torch_backend.work import MessageWork, Worker
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.frames import users_lines
from ddp_watchdog.recorders.torch_distributed import gpu
from ddp_watchdog.recorders.torch_distributed.compiler import with_hidden_methods
from ddp_watchdog.recorders.torch_distributed.training.hooks import report
from ddp_watchdog.recorders.torch_distributed.training.loop import Loop

NAME = "mpi4py"
_SAVING_THREAD = "AsyncCheckpointExecutor"  # of torch.distributed.checkpoint.async_save

Tensors = list[torch.Tensor]
_Base: Any = dist.ProcessGroup  # its stubs have overloads that no override could match


def _unsupported(name: str, instead: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise UsageError(f"ddp.torch_backend does not support {name}.\n{instead}")

    return refuse


@with_hidden_methods
class MpiProcessGroup(_Base):  # type: ignore[misc]
    """One torch.distributed group, on a communicator of its own."""

    def __init__(self, group: Group, timeout_s: float | None) -> None:
        super().__init__(group.rank, group.size)
        self._group = group
        self._worker = Worker(group, timeout_s)
        self._messages = Messages(group)
        self._timeout = self._worker.timeout
        self._timeout.on_giving_up = self._messages.give_up
        with group.call("comm_dup", "saves"):
            self._for_saves = group.mpi.Dup()
        self._saver: Worker | None = None
        self._name = self._description = ""
        self._splits = 0
        self._open = True
        self.replicas = Replicas(group, self._worker) if is_checked(group) else None
        atexit.register(self._finish_at_exit)

    def _run(
        self, title: str, options: Any, operation: Callable[..., Any], arguments: tuple[Any, ...]
    ) -> Any:
        """Call `operation(group, *arguments)`, now or later as `options` say. Returns its handle.

        The first of the arguments holds the outputs.
        """
        self._require_open()
        outputs, *rest = tree_map_only(torch.Tensor, _plain, arguments)
        worker = self._worker
        later = getattr(options, "asyncOp", True)
        if threading.current_thread().name.startswith(_SAVING_THREAD):
            worker = self._worker_for_saves()
            later = False
        return worker.run(
            functools.partial(operation, worker.group, outputs, *rest),
            tree_leaves(outputs),
            later=later,
            timeout_s=_own_timeout_s(options),
            at_end=begin_span(f"{NAME}:{title}"),
        )

    def _worker_for_saves(self) -> Worker:
        """Return the worker for `async_save`, which has a communicator of its own.

        A save's calls come between those of the training, in an order that differs by rank.
        """
        if not threads_may_call_mpi():
            raise UsageError(
                "async_save communicates from a thread, which this MPI does not allow.\n"
                'Use save, or give it process_group=dist.new_group(backend="gloo").'
            )
        if not self._saver:
            ours = self._group
            group = Group(self._for_saves, f"saves {ours.name}", ours.job, ours.members, ours.hosts)
            self._saver = Worker(group, self._timeout.seconds)
        return self._saver

    def allreduce(self, tensors: Tensors | torch.Tensor, opts: Any = None) -> Any:
        replicas = self.replicas if engine.inside_backward() else None
        if replicas:
            report(Loop.before_allreduce, self.group_name, _only(tensors))
        work = self.allreduce_coalesced([_only(tensors)], opts)
        if replicas:
            replicas.on_bucket()
        return work

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Any:
        reduce = functools.partial(operations.allreduce, op=operator_of(opts), site=users_lines())
        return self._run("all_reduce", opts, reduce, (tensors,))

    def reduce(self, tensors: Tensors, opts: Any) -> Any:
        reduce = functools.partial(operations.reduce, site=users_lines())
        return self._run("reduce", opts, reduce, (_only(tensors), operator_of(opts), opts.rootRank))

    def broadcast(self, tensors: Tensors | torch.Tensor, opts: Any = 0) -> Any:
        root = getattr(opts, "rootRank", opts)
        return self._run("broadcast", opts, collectives.broadcast, (_only(tensors), root, ""))

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> Any:
        return self._run("all_gather", opts, operations.allgather, (_only(outputs), _only(inputs)))

    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> Any:
        by_input = list(map(list, zip(*outputs, strict=True)))
        return self._run("all_gather", opts, _for_each(operations.allgather), (by_input, inputs))

    def all_gather_single(self, output: torch.Tensor, input: torch.Tensor, opts: Any = None) -> Any:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Any:
        operation = _for_each(collectives.allgather_into)
        return self._run("all_gather", opts, operation, (outputs, inputs, ""))

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Any:
        parts = _only(outputs) if outputs else []
        return self._run("gather", opts, operations.gather, (parts, _only(inputs), opts.rootRank))

    def gather_single(self, output: torch.Tensor, input: torch.Tensor, opts: Any) -> Any:
        return self._run("gather", opts, operations.gather_whole, (output, input, opts.rootRank))

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Any:
        parts = _only(inputs) if inputs else []
        arguments = _only(outputs), parts, opts.rootRank
        return self._run("scatter", opts, operations.scatter, arguments)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = None) -> Any:
        arguments = _only(outputs), _only(inputs), operator_of(opts)
        return self._run("reduce_scatter", opts, operations.reduce_scatter, arguments)

    def reduce_scatter_single(
        self, output: torch.Tensor, input: torch.Tensor, opts: Any = None
    ) -> Any:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Any:
        operation = _for_each(operations.reduce_scatter_whole)
        return self._run("reduce_scatter", opts, operation, (outputs, inputs, operator_of(opts)))

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Any:
        return self._run("all_to_all", opts, operations.alltoall, (outputs, inputs))

    def all_to_all_single(
        self,
        output: torch.Tensor,
        input: torch.Tensor,
        output_splits: list[int],
        input_splits: list[int],
        opts: Any = None,
    ) -> Any:
        arguments = output, input, output_splits, input_splits
        return self._run("all_to_all", opts, all_to_all.alltoall_rows, arguments)

    def barrier(self, opts: Any = None) -> Any:
        return self._run("barrier", opts, lambda group, _: group.barrier(), ([],))

    # Earlier versions of torch call these names.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def send(self, tensors: Tensors, dst: int, tag: int = 0) -> MessageWork:
        return self._post("send", self._messages.send, tensors, dst, tag)

    def recv(self, tensors: Tensors, src: int | None, tag: int = 0) -> MessageWork:
        return self._post("recv", self._messages.receive, tensors, src, tag)

    def _post(
        self, title: str, post: Callable[..., Any], tensors: Tensors, peer: int | None, tag: int
    ) -> MessageWork:
        self._require_open()
        self._group.refuse_if_forked("torch.distributed")
        self._timeout.require_usable()
        message = post(_plain(_only(tensors)), peer, tag, begin_span(f"{NAME}:{title}"))
        return MessageWork(self._messages, message, self._timeout)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> MessageWork:
        return self.recv(tensors, None, tag)

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Any = None,
    ) -> Any:
        """Return the new group of `ranks`, or None if this rank is not among them.

        Every member calls it, with the ranks of its own part.
        """
        self._require_open()
        self._splits += 1
        agree = functools.partial(splitting.agree_on_parts, self._group, ranks)
        self._worker.run(agree, [], later=False)
        if self._group.rank not in ranks:
            return None
        members = [self._group.members[rank] for rank in ranks]
        name = group_name or splitting.name_of_part(self._name, self._splits, members)
        return splitting.make_part(NAME, members, name, timeout, group_desc)

    merge_remote_group = _unsupported("merge_remote_group", "Start all ranks in one job.")
    monitored_barrier = _unsupported("monitored_barrier", "Use barrier, which names late ranks.")
    _start_coalescing = _unsupported("coalescing by device", "Leave the device out.")

    # From 2.14 on, torch asks a group for its backend, to see what that can do.
    supports_coalescing = supports_shrinking = supports_splitting = supports_time_estimate = False

    def _get_backend(self, device: torch.device) -> "MpiProcessGroup":
        return self

    @property
    def _device_types(self) -> list[torch.device]:
        names = ["cpu", *{device.type for device in gpu.visible()}]
        return [torch.device(name) for name in names]

    def set_timeout(self, timeout: timedelta) -> None:
        for worker in filter(None, [self._worker, self._saver]):
            worker.timeout.set(timeout.total_seconds())

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _require_open(self) -> None:
        if not self._open:
            raise UsageError(
                "This process group has been destroyed.\nDestroy it after its last use."
            )

    def shutdown(self) -> None:
        if self._open:
            self._open = False
            debug_level.follow_variable()
            atexit.unregister(self._finish_at_exit)
            # A `finally` may bring a failed rank here. It must not wait for the others.
            if sys.exc_info()[1] is None:
                self._worker.stop()
                self._free()

    def _free(self) -> None:
        """Free the communicators, except one with an abandoned call: MPI would reuse its id."""
        if not self._timeout.has_run_out():
            self._messages.close()
            self._group.free()
        if not self._saver:
            self._for_saves.Free()
        elif not self._saver.timeout.has_run_out():
            self._saver.group.free()

    def _finish_at_exit(self) -> None:
        if not (hasattr(sys, "last_value") or self._group.is_forked or MPI.Is_finalized()):
            self.shutdown()


def _own_timeout_s(options: Any) -> float | None:
    """Return a call's own timeout, as in `barrier(timeout=...)`. torch marks none as negative."""
    timeout = getattr(options, "timeout", None)
    return timeout.total_seconds() if timeout and timeout.days >= 0 else None


def _only(items: Any) -> Any:
    """Unpack the list of one in which torch passes a rank's tensor."""
    if isinstance(items, torch.Tensor):
        return items
    if len(items) != 1:
        raise UsageError(
            "ddp.torch_backend does not support several tensors from one rank in one call.\n"
            "Make a call for each."
        )
    return items[0]


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """Unwrap the pending result of a functional collective, by waiting for it."""
    wait = getattr(tensor, "trigger_wait", None)
    return wait() if wait else tensor


def _for_each(operation: Callable[..., None]) -> Callable[..., None]:
    """Turn an operation on one output and input into one on lists of them."""

    def run(group: Group, outputs: list[Any], inputs: Tensors, *rest: Any) -> None:
        for output, input in zip(outputs, inputs, strict=True):
            operation(group, output, input, *rest)

    return run
