"""PowerSGD on three ranks, of which the last passes for another host."""

import copy

import pytest
import torch
from torch import nn

import ddp
from cases import run_cases
from ddp.comm.ops.compiled import compiled_loops
from ddp.session import current_session
from ddp.sync.averaging.thin_products import ThinProducts
from twins import (
    assert_close,
    assert_same_gradients,
    assert_same_on_all_ranks,
    backward_both,
    comm,
    mlp,
    shares,
)

WORLD = current_session().world
WORLD.hosts = [[0, 1], [2]]


def compressed(module, rank=None, **options):
    return ddp.DistributedDataParallel(
        copy.deepcopy(module), compress="powersgd", compress_rank=rank, **options
    )


def averaged(model, gradient):
    """What becomes of this rank's `gradient` of the weight."""
    model.zero_grad()
    (model.module.weight * gradient).sum().backward()
    return model.module.weight.grad.clone()


def everyones(seed, *shape):
    noise = torch.Generator().manual_seed(seed)
    return torch.randn(comm.size, *shape, generator=noise, dtype=torch.float64)


def case_it_equals_the_papers_algorithm_on_the_exact_mean():
    model, error = compressed(nn.Linear(50, 60).double(), 3), 0
    right = torch.randn(3, 50, generator=torch.Generator().manual_seed(0)).double().t()
    right /= right.float().norm(dim=0)
    for step in range(6):
        gradients = everyones(step, 60, 50)
        owed = gradients.mean(0) + error
        left = torch.linalg.qr(owed @ right).Q
        right = owed.t() @ left
        error = owed - left @ right.t()
        result = averaged(model, gradients[comm.rank])
        assert_close(result, left @ right.t(), "weight", 1e-5)
        assert_same_on_all_ranks(result)


def case_what_is_left_out_arrives_later():
    model, gradients = compressed(nn.Linear(30, 30).double(), 4), everyones(0, 30, 30)
    first = averaged(model, gradients[comm.rank])
    assert torch.linalg.matrix_rank(first) == 4
    total = first + sum(averaged(model, 0) for _ in range(150))
    assert_close(total, gradients.mean(0), "weight", 1e-6)


def case_vectors_and_small_or_narrow_matrices_stay_exact():
    torch.manual_seed(0)
    for plain in (mlp(6, 5, 2), mlp(6, 40, 40).bfloat16()):
        dtype, wrapped = plain[0].weight.dtype, compressed(plain, bucket_cap_mb=1e-4)
        backward_both(plain, wrapped, [x.to(dtype) for x in shares()])
        assert_same_gradients(plain, wrapped)


def case_a_gradient_of_low_rank_is_exact_in_any_memory_format():
    torch.manual_seed(0)
    convolution = nn.Conv2d(8, 40, 3).to(memory_format=torch.channels_last)
    transposed = nn.Linear(60, 70)
    transposed.weight = nn.Parameter(torch.randn(60, 70).t())
    for plain, shape in ((convolution, (8, 3, 3)), (transposed, (60,))):
        wrapped = compressed(plain.double(), 9)  # each of 9 samples adds 1 to the rank
        backward_both(plain, wrapped, [x.double() for x in shares(*shape)])
        assert_same_gradients(plain, wrapped, 1e-6)


def case_rounding_does_not_grow_with_the_rows_of_a_gradient_of_lower_rank():
    """Equal entries are the worst case, since each rounding in their sum goes the same way."""
    rows = 8192
    # The bound is derived in wire_bytes.py. Here a sum has 128 blocks of 64 rows.
    tolerance = (128 + 64) * 3 * 2 * 2**-24
    for value in (2.5, 1.7, 0.3):
        model = compressed(nn.Linear(64, rows))
        for _ in range(6):
            assert_close(averaged(model, value), torch.full((rows, 64), value), "weight", tolerance)


def case_one_host_stays_exact():
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(WORLD, "hosts", [[0, 1, 2]])
        wrapped = compressed(plain := mlp(6, 40, 40))
    backward_both(plain, wrapped, shares())
    assert_same_gradients(plain, wrapped)


def case_an_overflow_or_zeros_leave_no_trace():
    gradient = torch.zeros(40, 40)
    gradient[5:, 5:] = 1
    for odd in (torch.inf, 0.0):
        model = compressed(nn.Linear(40, 40))
        result = averaged(model, odd if comm.rank == 1 else 0.0)
        assert result.isfinite().all() == (not odd)
        assert_close(averaged(model, gradient), gradient, "weight")


def case_an_unused_matrix_keeps_what_it_is_owed():
    model, gradients = compressed(nn.Linear(30, 30).double(), 4), everyones(0, 30, 30)
    total = averaged(model, gradients[comm.rank])
    for _ in range(150):
        model.zero_grad()
        model.module.bias.sum().backward()
        assert model.module.weight.grad is None
        total += averaged(model, 0)
    assert_close(total, gradients.mean(0), "weight", 1e-6)


def case_replicas_stay_equal_with_unlike_threads_and_under_autocast():
    torch.set_num_threads(1 + comm.rank)  # with three, torch makes the products
    for rows, columns, rank in ((10, 256, 2), (517, 1031, 4), (33, 65, 1)):
        model = compressed(nn.Linear(columns, rows), rank)
        with torch.autocast("cpu", torch.bfloat16):
            for step in range(3):
                gradient = everyones(step, rows, columns)[comm.rank].float()
                assert_same_on_all_ranks(averaged(model, gradient))
    torch.set_num_threads(1)


def case_the_compiled_products_equal_torchs():
    loops = compiled_loops(WORLD.journal)
    assert loops
    for rank, rows, columns in ((1, 5, 3), (4, 33, 70), (6, 64, 1031), (9, 7, 32)):
        results = []
        for products in (ThinProducts(loops), ThinProducts(None)):
            torch.manual_seed(0)
            total, matrix, product = torch.randn(3, rows, columns)
            lefts, rights = torch.randn(2, rank, rows), torch.randn(3, rank, columns)
            products.add_and_project(total, matrix, (lefts[0], rights[0]), rights[1], lefts[1])
            products.combine_rows(matrix, lefts[0], rights[2])
            products.multiply_out(product, lefts[0], rights[0])
            results.append((total, lefts, rights, product))
        # The longest sum has 1,031 terms, and reaches about 100: sqrt(1031) * 100 * 2**-24 is 2e-4.
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)
        assert torch.equal(results[0][-1], results[1][-1])  # hosts may differ in having a compiler


def case_a_resumed_run_is_bit_identical():
    def train(folder, steps, wrap_first=True):
        torch.manual_seed(0)
        module = nn.Linear(40, 40)
        model = wrap_first and ddp.DistributedDataParallel(module, compress="powersgd")
        optimizer = torch.optim.AdamW(module.parameters())
        state = {"model": model or module, "optimizer": optimizer}
        with ddp.Checkpoints(state, every_steps=3, folder=folder) as checkpoints:
            model = model or ddp.DistributedDataParallel(module, compress="powersgd")
            for step in range(checkpoints.steps, steps):
                averaged(model, everyones(step, 40, 40)[comm.rank].float())
                optimizer.step()
                checkpoints.step()
        return module.weight

    whole = train("whole", 6)
    for wrap_first in (True, False):
        train(f"parts-{wrap_first}", 3)
        assert torch.equal(train(f"parts-{wrap_first}", 6, wrap_first), whole)


def case_bad_arguments_are_refused():
    for options, words in (
        ({"compress": "powersgd", "compress_rank": 0}, "whole number from 1"),
        ({"compress": "powersgd", "compress_rank": 1.5}, "whole number from 1"),
        ({"compress_rank": 2}, "is for PowerSGD"),
        ({"compress": "topk"}, "powersgd"),
        ({"compress": "powersgd", "compress_rank": 1 + comm.rank // 2}, "compression to rank 2"),
    ):
        with pytest.raises(ddp.DdpError, match=words):
            ddp.DistributedDataParallel(nn.Linear(2, 2), **options)


run_cases(globals())
