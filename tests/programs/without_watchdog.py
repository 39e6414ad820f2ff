"""Jobs on Gloo that nothing watches, and that leave only a log and perhaps flight-recorder dumps.

Usage, under torchrun: without_watchdog.py CASE [dumps]
"""

import contextlib
import ctypes
import os
import signal
import sys
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

RANK = int(os.environ["RANK"])
TIMEOUT = timedelta(seconds=4)


def train(fault=lambda: None, ranks=(), group=None):
    for step in range(6):
        if step == 3 and RANK in ranks:
            fault()
        dist.all_reduce(torch.ones(256), group=group)


def sleep():
    time.sleep(600)


def read_sample():
    raise ValueError("sample 17 has no label")


def log_an_error():
    try:
        read_sample()
    except ValueError:
        traceback.print_exc()


def pairs():
    groups = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]
    dist.distributed_c10d._set_pg_timeout(TIMEOUT, groups[RANK // 2])
    return groups[RANK // 2]


def healthy():
    train(log_an_error, [0, 1])


def first_stalls():
    train(sleep, [0])


def two_stall():
    train(sleep, [1, 3])


def stalls_after_a_handled_error():
    train(log_an_error, [1])
    train(sleep, [2])


def stalls_behind_a_subgroup():
    group = pairs()
    train(sleep, [3], group)
    train()


def stalls_after_messages():
    for _ in range(3):
        if RANK < 2:
            (dist.recv if RANK else dist.send)(torch.ones(4), 1 - RANK)
        dist.broadcast(torch.ones(4), 0)
        dist.all_gather([torch.ones(3) for _ in range(4)], torch.ones(3))
    train(sleep, [1])


def victims_handle_their_error():
    try:
        train(sleep, [2])
    except RuntimeError:
        traceback.print_exc()
        sys.exit(1)


def raises():
    train(read_sample, [2])


def killed():
    train(lambda: os.kill(os.getpid(), signal.SIGKILL), [1])


def segfault():
    train(lambda: ctypes.string_at(0), [3])


def other_call():
    train(lambda: dist.broadcast(torch.ones(5), 2), [1])


def dump():
    Path("dumps").mkdir(exist_ok=True)
    Path(f"dumps/rank_{RANK}").write_bytes(torch._C._distributed_c10d._dump_fr_trace())


def main():
    with contextlib.ExitStack() as at_the_end:
        if "dumps" in sys.argv:  # NCCL writes them by itself, but Gloo does not
            os.environ["TORCH_FR_BUFFER_SIZE"] = "100"
            signal.signal(signal.SIGTERM, lambda *_: (dump(), os._exit(1)))
            at_the_end.callback(dump)
        dist.init_process_group("gloo")
        dist.barrier()
        dist.distributed_c10d._set_pg_timeout(TIMEOUT)
        globals()[sys.argv[1]]()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
