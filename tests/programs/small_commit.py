"""Commits a small state that differs between ranks, or resumes it.

`ddp run -n 2` of this program wrote the samples of stored commits.
"""

import torch
from torch import nn

import ddp.horovod as hvd


@hvd.elastic.run
def train(state):
    if not state.seen:
        state.seen = [hvd.rank()]
        state.model.running_mean += 1 + hvd.rank()
        state.model.weight.data += 2
        state.commit()
        return "committed"
    return "resumed"


def run():
    hvd.init()
    model = nn.BatchNorm1d(1)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0.1))
    state = hvd.elastic.TorchState(model, optimizer, seen=[])
    return [train(state), state.seen, model.running_mean.item(), model.weight.item()]


if __name__ == "__main__":
    run()
