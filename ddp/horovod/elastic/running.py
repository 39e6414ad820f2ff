"""hvd.elastic.run, on the checkpoints and the backup in memory that `ddp run` restarts from."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from ddp.checkpoint import signals
from ddp.checkpoint.saver import Cadence, Saver
from ddp.data.batches import random_state
from ddp.horovod.elastic.commits import LastCommit
from ddp.horovod.elastic.sampler import ElasticSampler
from ddp.horovod.elastic.state import State
from ddp.horovod.process_sets import require_initialized
from ddp.session import current_session
from ddp_watchdog.launch.settings import RUN_ID
from ddp_watchdog.model.errors import UsageError

Result = TypeVar("Result")

# The program decides how often it commits, so the backup in memory must copy every commit.
_TO_DISK = Cadence(steps=None, minutes=10, keep=2, backup_may_skip_steps=False)
_calls = itertools.count(1)


def run(func: Callable[..., Result]) -> Callable[..., Result]:
    """Decorate a function that takes a state. After a restart, it gets the last commit."""

    @functools.wraps(func)
    def wrapper(state: State, *args: Any, **kwargs: Any) -> Result:
        require_initialized()
        if not isinstance(state, State):
            raise UsageError(
                f"The first argument of {func.__name__} is a {type(state).__name__}.\n"
                "Under hvd.elastic.run it must be the state, such as a hvd.elastic.TorchState."
            )
        if RUN_ID in os.environ and not state._after_commit:  # only `ddp run` restarts a job
            with _keeping_commits(state):
                return func(state, *args, **kwargs)
        state.sync()
        return func(state, *args, **kwargs)

    return wrapper


@contextlib.contextmanager
def _keeping_commits(state: State) -> Iterator[None]:
    """Collective. Load the last commit or else rank 0's state, and store the block's commits."""
    session = current_session()
    number = next(_calls)
    last = LastCommit(state)
    folder = session.run_dir / ("commits" if number == 1 else f"commits-{number}")
    saver = Saver(session, last, folder, _TO_DISK)

    def keep() -> None:
        last.take(saver.step + 1)
        saver.after_step()

    try:
        resumed = saver.resume()
        if not resumed:
            state.sync()
        elif session.rank == 0:
            print(f"ddp: resuming from commit {saver.step}, in {saver.latest}", flush=True)
        state.save()
        last.take(saver.step)  # what cannot be stored is refused before any training
        saver.begin()
        state._after_commit = keep
        if resumed:
            for thing in state._attributes().values():
                if isinstance(thing, ElasticSampler):
                    thing._random_state = random_state()
            state.on_reset()
        yield
        last.is_current = False
        # The job may still fail after the function has returned. A restart then calls it again.
        if saver.step > saver.saved_step:
            saver.save()
        saver.wait_for_write()
        saver.backup.close()
    finally:
        state._after_commit = None
        saver.release()
        signals.stop_listening()
