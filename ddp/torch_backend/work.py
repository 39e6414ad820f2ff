"""The handles that torch.distributed returns, and the thread behind those of collectives."""

import queue
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ddp.comm.core.background import threads_may_call_mpi, wait_for_background
from ddp.comm.core.group import Group
from ddp.comm.ops.deferred import Outcome, portable
from ddp.comm.ops.messages import Message, Messages
from ddp.sync import engine
from ddp.torch_backend.timeouts import Timeout
from ddp_watchdog.journal.writer import Role
from ddp_watchdog.recorders.torch_distributed import gpu
from ddp_watchdog.recorders.torch_distributed.compiler import with_hidden_methods
from ddp_watchdog.recorders.torch_distributed.training.hooks import unseen_by_dispatch_modes


@with_hidden_methods
class _Work(dist.Work):
    """A handle whose future is made only when somebody asks for it."""

    def __init__(self, outputs: list[torch.Tensor]) -> None:
        super().__init__()
        self._outputs = outputs
        self._lock = threading.Lock()
        self._future: Any = None
        self._announced = False

    def _is_done(self) -> bool:
        raise NotImplementedError

    def get_future(self) -> Any:
        with self._lock:
            # With the GPUs, it orders the kernels of its callbacks and of those who wait for it.
            gpus: list[Any] = [*{tensor.device for tensor in self._outputs if gpu.holds(tensor)}]
            self._future = self._future or torch.futures.Future(devices=gpus)
        self.announce()
        return self._future

    def announce(self) -> None:
        """Complete the future, once there is one and the work is done."""
        with self._lock:
            if not self._future or self._announced or not self._is_done():
                return
            self._announced = True
        if isinstance(error := self.exception(), Exception):
            self._future.set_exception(error)
        else:
            self._future.set_result(self._outputs)

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[torch.Tensor]:
        return self._outputs

    def synchronize(self) -> None:
        self.wait()


@with_hidden_methods
class CollectiveWork(_Work):
    """The handle of a collective."""

    def __init__(self, group: Group, outputs: list[torch.Tensor]) -> None:
        super().__init__(outputs)
        self.outcome = Outcome(group)

    def _is_done(self) -> bool:
        return self.outcome.done.is_set()

    def is_completed(self) -> bool:
        return self._is_done()

    def exception(self) -> Any:
        return self.outcome.error

    def wait(self, timeout: timedelta | None = None) -> bool:
        self.outcome.result(timeout.total_seconds() if timeout else None)
        return True

    def get_future(self) -> Any:
        if engine.inside_backward():
            # PyTorch's wrapper is about to wait for it in C++, where the watchdog would not see
            # the wait, and an error would lose its class.
            engine.EndOfBackward.schedule(self.synchronize)
        return super().get_future()


@with_hidden_methods
class MessageWork(_Work):
    """The handle of a send or a receive."""

    def __init__(self, messages: Messages, message: Message, timeout: Timeout) -> None:
        super().__init__([message.tensor])
        self._messages = messages
        self._message = message
        self._timeout = timeout

    def _is_done(self) -> bool:
        return self._message.done

    def is_completed(self) -> bool:
        return self._messages.test(self._message)

    def exception(self) -> Any:
        return self._message.error

    def wait(self, timeout: timedelta | None = None) -> bool:
        timeout_s = timeout.total_seconds() if timeout else None
        self._messages.wait(self._message, timeout_s, self._timeout.check)
        return True

    def get_future(self) -> Any:
        self._message.when_done.append(self.announce)
        return super().get_future()

    def source_rank(self) -> int:
        return self._message.source

    _source_rank = source_rank


class Worker:
    """Makes one group's collectives in the order in which they were issued."""

    def __init__(self, group: Group, timeout_s: float | None) -> None:
        group.checks_steps = False
        self.group = group
        self.timeout = Timeout(group, timeout_s)
        self._turn = threading.RLock()  # the program may call from several threads
        self._jobs: queue.Queue[tuple[CollectiveWork, Callable[[], Any]] | None] = queue.Queue()
        self._threaded = group.size > 1 and threads_may_call_mpi()
        self._thread: threading.Thread | None = None

    def run(
        self,
        collective: Callable[[], Any],
        outputs: list[torch.Tensor],
        later: bool,
        timeout_s: float | None = None,
        at_end: Callable[[], None] = lambda: None,
    ) -> dist.Work:
        """Make the collective now, or with `later` on our thread, and return its handle."""

        def job() -> None:
            try:
                with self._turn, unseen_by_dispatch_modes():
                    self.timeout.run(collective, timeout_s)
            finally:
                at_end()

        self.group.refuse_if_forked("torch.distributed")
        work = CollectiveWork(self.group, outputs)
        # A future's callback runs on our thread, and may itself wait for a collective.
        in_callback = threading.current_thread() is self._thread
        if later and self._threaded and not in_callback:
            self._jobs.put((work, portable(job, next(iter(outputs), None))))
            if not self._thread:
                name = f"ddp-{self.group.name}"
                self._thread = threading.Thread(target=self._work, name=name, daemon=True)
                self._thread.start()
        else:
            if not in_callback:
                self._drain()
            with torch.no_grad():
                job()
            work.outcome.done.set()
        return work

    def _drain(self) -> None:
        if self._jobs.unfinished_tasks:
            wait_for_background(self.group, self._jobs.join)

    def _work(self) -> None:
        self.group.journal.thread_log(Role.WORKER)
        while item := self._jobs.get():
            work, job = item
            work.outcome.produce(job)
            work.announce()
            del item, work, job  # or their tensors would live until the next call
            self._jobs.task_done()

    def stop(self) -> None:
        self._drain()
        if self._thread:
            self._jobs.put(None)
            self._thread.join()
