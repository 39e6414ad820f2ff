"""The share of a training step that the checks for silent mistakes take.

It is far below the noise between two steps, so the time inside the checks is added up instead.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

import ddp
from ddp.bench.workload import adamw, stepper
from ddp.sync import wrapper
from ddp.sync.drift.check import LONGEST_GAP, ReplicaCheck
from peers.models import MODELS

comm = ddp.init()
inside_s = 0.0


def timed(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def run(*arguments: Any) -> Any:
        global inside_s
        started = time.perf_counter()
        result = function(*arguments)
        inside_s += time.perf_counter() - started
        return result

    return run


for name in ("_after_step", "before_forward", "count_pass", "compare"):
    setattr(ReplicaCheck, name, timed(getattr(ReplicaCheck, name)))
wrapper.users_lines = timed(wrapper.users_lines)

for name in ("mlp", "tiny tensors"):
    build, shape = MODELS[name]
    model = ddp.DistributedDataParallel(build())
    step = stepper(model, adamw(model), comm.rank, shape)
    for stretch in ("the first", "the next"):
        inside_s = 0.0
        started = time.perf_counter()
        for _ in range(LONGEST_GAP):
            step()
        if comm.rank == 0:
            share = inside_s / (time.perf_counter() - started)
            print(f"{name}, {stretch} {LONGEST_GAP} steps: {share:.2%}", flush=True)
