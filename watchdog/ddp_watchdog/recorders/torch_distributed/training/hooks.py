"""Hooks torch's optimizers, loaders, streams and wrapper, so that they report to the `Loop`.

The hooks cannot be taken out again, so each looks up the current loop. An error of ours in one is
dropped, and the program goes on.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ddp_watchdog.launch.settings import checks_replicas
from ddp_watchdog.model.log import ignoring, probe
from ddp_watchdog.rank.watchdog import Watchdog
from ddp_watchdog.recorders.torch_distributed import gpu
from ddp_watchdog.recorders.torch_distributed.compiler import (
    hidden_from_the_compiler,
    never_compiled_alone,
    patch,
)
from ddp_watchdog.recorders.torch_distributed.training.loop import Loop
from ddp_watchdog.recorders.torch_distributed.training.replica import Replica

# Other hooks, such as that of local SGD, may let replicas differ on purpose.
_AVERAGING_HOOKS = ("default_hooks", "powerSGD_hook")


def loop_of(watchdog: Watchdog) -> Loop:
    """Return the rank's loop, which the recorder and the library share."""
    if not Loop.current or Loop.current.watchdog is not watchdog:
        _add_hooks()
        Loop.current = Loop(watchdog, checks=probe(checks_replicas, True))
    return Loop.current


@functools.cache
def _add_hooks() -> None:
    register_optimizer_step_pre_hook(_before_update)
    register_optimizer_step_post_hook(_after_update)
    with ignoring(AttributeError):  # another release of torch may lack one of these
        for cls, name, watch in (
            (_BaseDataLoaderIter, "__next__", _watch_next_batch),
            (_BaseDataLoaderIter, "_next_index", _watch_next_index),
            (DistributedDataParallel, "__init__", _watch_wrapping),
            (DistributedDataParallel, "_pre_forward", _watch_forward),
        ):
            setattr(cls, name, never_compiled_alone(watch(getattr(cls, name))))
    os.register_at_fork(after_in_child=lambda: setattr(Loop, "current", None))


def unseen_by_dispatch_modes() -> contextlib.AbstractContextManager[Any]:
    """Hide our tensor operations from a mode that counts, traces or replays the program's."""
    in_force = torch._C._len_torch_dispatch_stack()
    return torch._C._DisableTorchDispatch() if in_force else contextlib.nullcontext()


@hidden_from_the_compiler
def report(event: Callable[..., None], *arguments: Any) -> None:
    """Call `event` with the current loop, if there is one, and these arguments."""
    if loop := Loop.current:
        with ignoring(Exception), unseen_by_dispatch_modes():
            event(loop, *arguments)


def _before_update(optimizer: Any, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        report(Loop.before_update, optimizer)


def _after_update(optimizer: Any, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        report(Loop.after_update, optimizer)


def _watch_next_batch(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def __next__(self: Any) -> Any:
        if not (loop := Loop.current):
            return original(self)
        try:
            batch = loop.read_batch(original, self)
        except StopIteration:
            loop.epochs.note_batch(self, is_the_end=True)
            raise
        loop.epochs.note_batch(self, is_the_end=False)
        return batch

    return __next__


def _watch_next_index(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def _next_index(self: Any) -> Any:
        indices = original(self)
        if (loop := Loop.current) and loop.checks:
            with ignoring(Exception):
                loop.epochs.note_indices(self, indices)
        return indices

    return _next_index


def use_gpu(loop: Loop, device: torch.device) -> None:
    """Time the loop's waits on that GPU, unless it has one already."""
    if loop.stopwatch.device is None and device.index is not None and not gpu.is_capturing(device):
        loop.stopwatch.use(device)
        _watch_streams(gpu.stream_class(device))


@functools.cache
def _watch_streams(stream_class: type) -> None:
    """FSDP makes its calls on other streams, and then has the stream of the training wait."""

    def watch(original: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
        def wait_event(self: Any, event: Any) -> None:
            if not ((loop := Loop.current) and self == loop.stopwatch.stream):
                return original(self, event)
            start = loop.stopwatch.mark_gpu()
            original(self, event)
            loop.stopwatch.add_gpu_wait(start)

        return wait_event

    patch(stream_class, "wait_event", watch)


def follow(
    loop: Loop,
    owner: Any,
    parameters: Mapping[str, torch.Tensor],
    group: str,
    members: Sequence[int],
) -> Replica:
    """Do as `Loop.follow`, for a model that may be on a GPU."""
    for parameter in filter(gpu.holds, parameters.values()):
        use_gpu(loop, parameter.device)
    return loop.follow(owner, parameters, group, members)


def _watch_wrapping(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        report(_follow_wrapper, self)

    return __init__


def _follow_wrapper(loop: Loop, wrapper: Any) -> None:
    group = wrapper.process_group
    members = dist.get_process_group_ranks(group)
    if len(members) > 1 and dist.get_rank() == loop.watchdog.identity.rank:
        trained = [(name, p) for name, p in wrapper.module.named_parameters() if p.requires_grad]
        averaged = {name: p for name, p in trained if name not in wrapper.parameters_to_ignore}
        replica = follow(loop, wrapper, averaged, group.group_name, members)
        # Ranks with weights of their own may be parts of one model, and so share their input.
        replica.compares_inputs = len(averaged) == len(trained)
        # Our own backend compares the weights itself, and ends the job if they differ.
        replica.compares_weights = not hasattr(group, "replicas")


def keeps_replicas_equal(wrapper: Any) -> bool:
    """Whether PyTorch's wrapper is set up to give all its replicas the same updates."""
    homes = (getattr(hook, "__module__", "") for hook, _ in wrapper._comm_hooks)
    return not wrapper._join_config.enable and all(h.endswith(_AVERAGING_HOOKS) for h in homes)


def _watch_forward(original: Callable[..., Any]) -> Callable[..., Any]:
    def _pre_forward(self: Any, *inputs: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            report(_before_forward, self, (inputs, kwargs))
        return original(self, *inputs, **kwargs)

    return _pre_forward


def _before_forward(loop: Loop, wrapper: Any, inputs: Any) -> None:
    if torch.is_grad_enabled() and wrapper in loop.replicas and not loop.stopwatch.is_capturing():
        replica, _ = loop.replicas[wrapper]
        replica.compares_weights &= keeps_replicas_equal(wrapper)
        replica.before_forward(inputs, averages=wrapper.require_backward_grad_sync)
