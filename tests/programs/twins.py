"""Trains a model twice: as one plain process on whole batches, and over the ranks on shares."""

import copy
import itertools
import random

import torch
from torch import nn

import ddp
from ddp.session import current_session

comm = ddp.init()
# Each is a share of the tensor's largest entry. The twins add the same terms in different orders,
# and each term may be rounded by half of the type's epsilon. For float32 that allows 335 roundings,
# about the length of the longest sums here. A 16-bit sum is made in float32 and then rounded once,
# so 10 roundings cover the layers and the ranks. Float64 only has to lie far below float32's 6e-8.
_TOLERANCES = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}


def on_both_paths():
    def path(shared):
        def run(case):
            current_session().world.job.may_share_memory = shared
            seed = 2 * comm.size + shared  # so that each job tries other models
            random.seed(seed)
            torch.manual_seed(seed)
            case()

        return run

    return {"-window": path(True), "-mpi": path(False)}


def mlp(*widths):
    widths = widths or (6, *(random.randint(3, 40) for _ in range(random.randint(1, 3))), 2)
    pairs = itertools.pairwise(widths)
    return nn.Sequential(*(layer for pair in pairs for layer in (nn.Linear(*pair), nn.Tanh())))


def wrap(plain):
    """A wrapped copy, with buckets of a random size."""
    cap_mb = random.choice([1e-5, 1e-3, 25])
    return ddp.DistributedDataParallel(copy.deepcopy(plain), bucket_cap_mb=cap_mb)


def shares(*shape, make=torch.randn):
    """Every rank's part of a global batch."""
    return [make(3, *(shape or (6,))) for _ in range(comm.size)]


def square_loss(model, x, rank):
    return model(x).float().square().mean()


def backward_both(plain, wrapped, batch, loss=square_loss, **options):
    (sum(loss(plain, x, rank) for rank, x in enumerate(batch)) / comm.size).backward(**options)
    loss(wrapped, batch[comm.rank], comm.rank).backward(**options)


def assert_same_on_all_ranks(tensor):
    everyone = comm.allgather(tensor)
    assert all(torch.equal(everyone[0], other) for other in everyone), "replicas differ"


def assert_close(actual, expected, name, tolerance=None):
    real = actual.real.dtype if actual.is_complex() else actual.dtype
    tolerance = tolerance or _TOLERANCES[real]
    scale = expected.abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(
        actual, expected, rtol=0, atol=tolerance * (scale + 1e-2), msg=lambda m: f"{name}: {m}"
    )


def pairs(plain, wrapped):
    return zip(plain.named_parameters(), wrapped.parameters(), strict=True)


def assert_same_gradients(plain, wrapped, tolerance=None):
    for (name, expected), actual in pairs(plain, wrapped):
        assert (actual.grad is None) == (expected.grad is None), name
        if actual.grad is not None:
            assert actual.grad.layout == expected.grad.layout, name
            assert_same_on_all_ranks(actual.grad.to_dense())
            assert_close(actual.grad.to_dense(), expected.grad.to_dense(), name, tolerance)


def assert_same_weights(plain, wrapped, tolerance=None):
    for (name, expected), actual in pairs(plain, wrapped):
        assert_same_on_all_ranks(actual)
        assert_close(actual, expected, name, tolerance)


def train_both(plain, wrapped=None, batch=shares, loss=square_loss, tolerance=None, steps=3):
    """Each step zeroes the gradients in a randomly chosen way, or lets them accumulate."""
    wrapped = wrap(plain) if wrapped is None else wrapped
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in (plain, wrapped)]
    for _ in range(steps):
        backward_both(plain, wrapped, batch(), loss)
        assert_same_gradients(plain, wrapped, tolerance)
        zeroing = random.choice([True, True, False, None])
        for optimizer in optimizers:
            optimizer.step()
            if zeroing is not None:
                optimizer.zero_grad(set_to_none=zeroing)
    assert_same_weights(plain, wrapped, tolerance)
    return wrapped
