"""Updates that begin within backward, on three ranks, of which the last passes for another host."""

import copy

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ddp
from cases import run_cases
from ddp.session import current_session
from ddp.sync.host_sharded import HostShardedOptimizer
from twins import assert_same_on_all_ranks, comm, mlp, on_both_paths, shares, square_loss

WORLD = current_session().world
WORLD.hosts = [[0, 1], [2]]
STEPS = 7  # the replicas are compared in the second and the fourth


def trained(module, batches, loss, share, early):
    """The model, and for each step the names of the weights that had changed before `step`."""
    model = ddp.DistributedDataParallel(copy.deepcopy(module), bucket_cap_mb=1e-5)
    optimizer = HostShardedOptimizer(model, torch.optim.AdamW, share, lr=0.1)
    changed = []

    def update(parameters):
        if early:
            optimizer.update_early(parameters)

    for batch in batches:
        before = copy.deepcopy(model.module.state_dict())
        optimizer.zero_grad()
        value = loss(model, batch[comm.rank], comm.rank)
        with model._own_reducer.beside_last_bucket(update):
            model.sync_gradients() if value is None else value.backward()
        comm.barrier()
        now = model.module.state_dict()
        mine = [name for name in now if not torch.equal(now[name], before[name])]
        changed.append(set().union(*WORLD.exchange(mine, "changed")))
        optimizer.step()
    return model, changed


def updated_early(module, loss=square_loss):
    """Also checks that the weights end as they otherwise would, bit for bit."""
    batches = [shares() for _ in range(STEPS)]
    late, changed = trained(module, batches, loss, share=False, early=False)
    assert not any(changed)
    for share in (False, True):
        model, changed = trained(module, batches, loss, share, early=True)
        for actual, expected in zip(model.parameters(), late.parameters(), strict=True):
            assert torch.equal(actual, expected)
            assert_same_on_all_ranks(actual)
    assert not changed[1] and not changed[3]
    return changed[-1]


def case_all_but_the_last_bucket_is_updated_early():
    module = mlp(6, 40, 40, 3)
    late = set(module.state_dict()) - updated_early(module)
    assert late in ({"0.weight"}, {"0.bias"})


def case_a_rank_without_samples_takes_part():
    def loss(model, x, rank):
        return None if rank == 1 else square_loss(model, x, rank)

    assert "2.weight" in updated_early(mlp(6, 40, 40, 3), loss)


class Uneven(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.twice, self.once = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 6)
        self.unused, self.head = nn.Linear(6, 6), nn.Linear(6, 6)
        self.table = nn.Embedding(4, 6, sparse=True)

    def forward(self, x):
        x = self.first(x) + self.table(torch.tensor(comm.rank))
        x = self.once(x) if comm.rank == 2 else x
        return self.head(x)


class Reentrant(Uneven):
    def forward(self, x):
        x = self.first(x)
        for _ in range(1 + (comm.rank == 2)):
            x = checkpoint(self.twice, x, use_reentrant=True)
        return x


def case_sparse_and_unused_gradients_wait():
    early = updated_early(Uneven())
    assert {"head.weight", "once.weight"} <= early
    assert not early & {"table.weight", "unused.weight"}


def case_a_gradient_that_one_rank_adds_to_after_its_bucket_left_waits():
    assert "twice.weight" not in updated_early(Reentrant())


run_cases(globals(), on_both_paths())
