"""A loop, and a model for the trainer, that lose a rank in each of the first TEST_KILLS attempts.

Rank 0 logs every step that it completes, so that a test can count those that were done twice.
"""

import functools
import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn

import ddp
from ddp_watchdog.launch.launcher import detect_launch
from own_code import NoisyPoints, noisy_model


def die_inside(owner, name, calls_before, chance):
    """At a random moment of one call. The kernel ends a process that does not handle an alarm."""
    original, lengths_s = getattr(owner, name), []

    def timed(*arguments, **options):
        if fatal := len(lengths_s) == calls_before:
            within_s = min(lengths_s, default=0.001)
            signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-6, within_s))
        started = time.perf_counter()
        result = original(*arguments, **options)
        lengths_s.append(time.perf_counter() - started)
        if fatal:
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    setattr(owner, name, timed)


def plant_a_kill(attempt):
    from ddp.checkpoint import backup, contents, writing

    chance, launch = random.Random(attempt), detect_launch()
    moments = [
        (torch.autograd, "backward", chance.randint(2, 6)),
        (contents.TrainingState, "restore", 0),
        (torch.optim.AdamW, "step", chance.randint(2, 6)),
        (backup.Slot, "fill", chance.randint(2, 6)),
        (writing, "write_synced", 1),
    ]
    if chance.randrange(launch.size) == launch.rank:
        die_inside(*moments[attempt % len(moments)], chance)


def log_steps():
    from ddp.checkpoint.saver import Saver

    after_step = Saver.after_step

    def logged(saver):
        with open("steps.log", "a") as log:
            print(saver.step + 1, file=log)
        after_step(saver)

    if detect_launch().rank == 0:
        Saver.after_step = logged


@functools.cache
def prepare():
    log_steps()
    if (attempt := int(os.environ["DDP_RESTART_COUNT"])) < int(os.environ["TEST_KILLS"]):
        plant_a_kill(attempt)


def model():
    prepare()
    return noisy_model()


def own_loop(epochs):
    comm = ddp.init()
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(comm.rank)
    wrapped = ddp.DistributedDataParallel(model())
    optimizer = torch.optim.AdamW(wrapped.parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    loader = ddp.DataLoader(NoisyPoints(), batch_size=8)
    state = {"model": wrapped, "optimizer": optimizer, "schedule": schedule, "loader": loader}
    with ddp.Checkpoints(state, every_steps=5) as checkpoints:
        for _ in loader.epochs(epochs):
            for batch in loader:
                optimizer.zero_grad()
                nn.functional.cross_entropy(wrapped(batch.data[0]), batch.data[1]).backward()
                optimizer.step()
                checkpoints.step()
            schedule.step()
    path = Path(os.environ["DDP_RUN_DIR"], f"model-{comm.rank}.safetensors")
    save_file({k: value.clone() for k, value in wrapped.module.state_dict().items()}, path)


if __name__ == "__main__":
    own_loop(epochs=int(sys.argv[1]))
