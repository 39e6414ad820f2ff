"""Programs for three ranks that finish, but are slow or wrong: `running_faults.py NAME`.

They use Gloo, or share a GPU with TEST_BACKEND=nccl. A comment names the line of a finding.
"""

import contextlib
import gc
import itertools
import os
import random
import resource
import subprocess
import sys
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

RANK = int(os.environ["RANK"])
ON_GPU = os.environ.get("TEST_BACKEND") == "nccl"
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
WORK_S = 0.05
CYCLES_PER_S = 2e9


def network():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)).to(DEVICE)


def replica(module=None, lr=0.05, **options):
    model = DistributedDataParallel(module or network(), **options)
    return model, torch.optim.SGD(model.parameters(), lr=lr)


def batch():
    return torch.randn(4, 4, device=DEVICE)


def backward(model, inputs=None):
    model.zero_grad()
    (model(batch() if inputs is None else inputs.to(DEVICE)) - 1).square().mean().backward()


def train(model, optimizer, inputs=None):
    backward(model, inputs)
    optimizer.step()  # the update


def work(seconds=WORK_S):
    """Three ranks can do this at once on two cores."""
    if ON_GPU:
        torch.cuda._sleep(int(seconds * CYCLES_PER_S))
    else:
        time.sleep(seconds)  # work


def until_told():
    """Yield the numbers of the steps, until the test has made the file `go`."""
    Path(f"running-{RANK}").write_text(str(os.getpid()))
    for step in itertools.count(1):
        yield step
        if step % 4 == 0:
            dist.broadcast(told := torch.tensor(int(Path("go").exists()), device=DEVICE), 0)
            if told.item():
                return


class Samples(torch.utils.data.Dataset):
    def __init__(self, read_s):
        self.read_s = read_s

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        time.sleep(self.read_s)  # reads
        return torch.randn(4)


def _train_on(loader):
    model, optimizer = replica()
    for _, inputs in zip(until_told(), loader, strict=False):
        inputs = inputs.to(DEVICE, non_blocking=True)
        work()
        train(model, optimizer, inputs)


def slow_input():
    _train_on(DataLoader(Samples(0.2 * (RANK == 1))))


def slow_workers():
    _train_on(DataLoader(Samples(0.2), num_workers=1))


def input_behind_the_gpu():
    """Every host spends half its time on reading, but no GPU ever runs out of work."""
    model, optimizer = replica()
    for _, _ in zip(range(80), DataLoader(Samples(0.05)), strict=False):
        previous = torch.cuda.current_stream().record_event()
        work(0.1)
        train(model, optimizer)
        previous.synchronize()


def slow_gpu():
    model, optimizer = replica()
    for _ in until_told():
        work(WORK_S * (4 if RANK == 2 else 1))
        train(model, optimizer)


def slow_under_fsdp():
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh(DEVICE.type, (3,))
    optimizer = torch.optim.SGD((model := fully_shard(network(), mesh=mesh)).parameters(), lr=0.05)
    for _ in until_told():
        work()
        time.sleep(0.2 * (RANK == 1))  # slow_under_fsdp
        train(model, optimizer)


def slow_behind_a_subgroup():
    """Rank 0 waits only for rank 1, which waits only for rank 2."""
    pairs = [dist.new_group([first, first + 1]) for first in (0, 1)]
    for _ in until_told():
        work()
        time.sleep(0.1 * (RANK == 2))  # slow_behind_a_subgroup
        for first in sorted({RANK - 1, RANK} & {0, 1}, reverse=True):
            dist.all_reduce(batch(), group=pairs[first])


def slow_in_turns():
    model, optimizer = replica()
    for step in until_told():
        work()
        time.sleep(0.06 * (step % 3 == RANK))  # slow_in_turns
        train(model, optimizer)


def collects_garbage():
    model, optimizer = replica()
    gc.set_threshold(700, 10, 10)
    for _ in until_told():
        work()
        if RANK == 0:
            gc.collect()  # collects_garbage
        train(model, optimizer)


def shares_its_core():
    model, optimizer = replica()
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[:1] if RANK == 1 else cores[1:])
    spin = ["timeout", "100", "sh", "-c", "while :; do :; done"]
    neighbours = [subprocess.Popen(spin) for _ in range(3 * (RANK == 1))]
    for _ in until_told():
        time.sleep(0.03)
        until = time.thread_time() + 0.02
        while time.thread_time() < until:
            pass
        train(model, optimizer)
    for neighbour in neighbours:
        neighbour.terminate()


def leaks():
    model, optimizer = replica()
    train(model, optimizer)
    if ON_GPU:
        size = torch.cuda.mem_get_info()[0] // 500
    else:
        size = 1 << 20
        limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (limit + 900 * size, resource.RLIM_INFINITY))
    kept = []
    for _ in until_told():
        time.sleep(WORK_S)
        kept.append(torch.empty(size * (RANK == 2), dtype=torch.uint8, device=DEVICE))
        train(model, optimizer)


def _digest_every_update():
    """These steps are far too short for that by the budget."""
    from ddp_watchdog.recorders.torch_distributed.training import replica

    replica._BUDGET_FOR_EVERY_UPDATE = 1e9


def _epochs(model, optimizer, sampler_type, epochs, on_epoch=lambda sampler, epoch: None):
    samples = torch.randn(72, 4, generator=torch.Generator().manual_seed(0))
    loader = DataLoader(samples, 4, sampler=(sampler := sampler_type(samples)))
    for epoch in range(epochs):
        on_epoch(sampler, epoch)
        for inputs in loader:
            train(model, optimizer, inputs)


def silent_errors():
    """Each model has a fault of its own."""
    _digest_every_update()
    spoilt = replica()
    for step in range(1, 13):
        train(*spoilt, batch() / (0 if (RANK, step) == (1, 7) else 1))
    model, optimizer = replica(nn.Sequential(network(), nn.Linear(2, 5000).to(DEVICE)))
    for step in range(1, 21):
        train(model, optimizer)
        if (RANK, step) == (2, 15):
            model.module[1].weight.data.view(torch.int32)[77, 1] ^= 1
    model, optimizer = replica(lr=0.05 if RANK else 0.1)
    for _ in range(5):
        train(model, optimizer)
    _epochs(*replica(), torch.utils.data.SequentialSampler, 1)
    _epochs(*replica(), DistributedSampler, 2)
    train(*spoilt)  # on a GPU, the weights are read at the first update after the NaN is known


def silent_errors_in_a_long_job():
    silent_errors()
    for _ in until_told():
        work()


def large_gradients():
    model, optimizer = replica(nn.Sequential(nn.Linear(4, 500), nn.Linear(500, 500)), lr=0.001)
    for _ in until_told():
        work()
        train(model, optimizer)


def bypasses_the_wrapper():
    _digest_every_update()
    model, optimizer = replica()
    for _ in range(10):
        train(model.module, optimizer)


def clips_on_one_rank():
    _digest_every_update()
    model, optimizer = replica()
    for _ in range(10):
        backward(model)
        nn.utils.clip_grad_norm_(model.parameters(), 0.01 if RANK == 1 else 1000)
        optimizer.step()


def host_runs_ahead():
    """It fails if a digest, or anything else of ours, makes the host wait for the GPU."""
    _digest_every_update()
    model, optimizer = replica()
    inputs = batch()
    for step in range(8):
        work(2.0 * (step == 5))
        train(model, optimizer, inputs)
    assert not torch.cuda.current_stream().query()


def look_alikes():
    """Healthy ways to train in which replicas differ, share their input or see a NaN."""
    warnings.simplefilter("ignore")
    _digest_every_update()
    for name, case in list(globals().items()):
        if name.startswith("_healthy_"):
            case()


def _healthy_validation_on_the_same_data():
    model, optimizer = replica()
    samples = torch.randn(72, 4, generator=torch.Generator().manual_seed(0))
    shuffled = DataLoader(samples, 8, sampler=DistributedSampler(samples))

    def validate(sampler, epoch):
        sampler.set_epoch(epoch)
        for inputs in (*DataLoader(samples, 8), *shuffled):
            with torch.no_grad():
                model(inputs.to(DEVICE))

    _epochs(model, optimizer, DistributedSampler, 3, validate)


def _healthy_two_models_in_one_order():
    for _ in range(2):
        _epochs(*replica(), DistributedSampler, 1)


def _healthy_loss_scaling_with_accumulation():
    model, optimizer = replica()
    scaler = torch.amp.GradScaler(DEVICE.type, init_scale=2.0**127)
    for _ in range(16):
        for context in (model.no_sync, contextlib.nullcontext):
            with context():
                scaler.scale((model(batch()) - 30).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert 1 < scaler.get_scale() < 2.0**126


def _healthy_zero():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model, _ = replica()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.05)
    for _ in range(6):
        train(model, optimizer)


def _healthy_local_sgd_by_a_hook():
    from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local

    model, optimizer = replica()
    state = local.PostLocalSGDState(None, dist.new_subgroups(1)[0], start_localSGD_iter=2)
    model.register_comm_hook(state, local.post_localSGD_hook)
    for _ in range(8):
        train(model, optimizer)


def _healthy_local_sgd_by_hand():
    for context in (DistributedDataParallel.no_sync, contextlib.nullcontext):
        model, optimizer = replica()
        for step in range(1, 11):
            with context(model):
                train(model.module if context is contextlib.nullcontext else model, optimizer)
            for parameter in model.parameters() if step == 5 else ():
                dist.all_reduce(parameter.data.div_(3))


def _healthy_own_weights_and_a_shared_input():
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
        module := network(), ["0.weight"]
    )
    _epochs(*replica(module), torch.utils.data.SequentialSampler, 1)


def _healthy_a_rank_outside_the_replicas_shares_their_input():
    group = dist.new_group([0, 1])
    model, optimizer = replica(process_group=group) if RANK < 2 else (network(), None)
    generator = torch.Generator().manual_seed(RANK % 2)
    for _ in range(10):
        inputs = torch.randn(4, 4, generator=generator)
        train(model, optimizer or torch.optim.SGD(model.parameters(), lr=0.05), inputs)


def _healthy_compiled():
    model, optimizer = replica()
    compiled = torch.compile(model, backend="eager")
    for _ in range(5):
        train(compiled, optimizer)


def _healthy_one_fixed_input():
    model, optimizer = replica()
    for _ in range(10):
        train(model, optimizer, torch.ones(4, 4))


def _healthy_uneven_inputs():
    model, optimizer = replica()
    for _ in range(3):
        with model.join():
            for _ in range(2 + RANK):
                train(model, optimizer)


def healthy_jitter_and_a_checkpoint():
    model, optimizer = replica()
    for step in range(200):
        work(WORK_S * random.uniform(0.85, 1.15))
        train(model, optimizer)
        time.sleep(3 * ((RANK, step) == (0, 80)))


if __name__ == "__main__":
    torch.set_num_threads(1)
    if ON_GPU:  # ranks that seem to be on different hosts may share a GPU
        os.environ["NCCL_HOSTID"] = f"host-{RANK}"
        torch.cuda.set_device(DEVICE)
    dist.init_process_group("nccl" if ON_GPU else "gloo")
    torch.manual_seed(RANK)
    globals()[sys.argv[1]]()
    dist.barrier()
    dist.destroy_process_group()
