"""Prints the bytes that rank 0's host sends for each byte of gradient, in four ways."""

import psutil
import torch

import ddp

comm = ddp.init()
# The gradient has rank 1, so PowerSGD leaves out nothing but float32's rounding, of 2**-24 an
# operation. A right factor sums 2,048 rows as 32 blocks of 64, which is 96 roundings. An entry
# takes that error once from the first factor, and at most twice from the spare ones, whose entries
# sum to 2 in size. The step before passes its own error on, which doubles it. So the mean of 2.5 is
# off by at most 2.5 * 96 * 3 * 2 * 2**-24, or 8.6e-5.
POWERSGD_ROUNDING = 1e-4


def sent_for_each_byte(compress=None, make_optimizer=None):
    model = ddp.DistributedDataParallel(torch.nn.Linear(2048, 2048), compress=compress)
    optimizer = make_optimizer and make_optimizer(model, torch.optim.SGD, True)
    comm.barrier()
    before = psutil.net_io_counters(pernic=True)["eth1"].bytes_sent
    for _ in range(3):
        model.zero_grad()
        model(torch.full((1, 2048), comm.rank + 1.0)).sum().backward()
        error = model.module.weight.grad - (comm.size + 1) / 2
        assert error.abs().max() <= POWERSGD_ROUNDING * (compress == "powersgd")
        if optimizer:
            optimizer.step()
    comm.barrier()
    sent = psutil.net_io_counters(pernic=True)["eth1"].bytes_sent - before
    return sent / 3 / sum(parameter.nbytes for parameter in model.parameters())


def main():
    from ddp.sync.sharded import HostShardedOptimizer

    ways = [], ["bf16"], ["powersgd"], [None, HostShardedOptimizer]
    found = [sent_for_each_byte(*way) for way in ways]
    if comm.rank == 0:
        print(*found)


main()
