"""Times a step of the MLP under Horovod, our Horovod layer and our wrapper, in one job."""

from types import ModuleType

import torch

import ddp
import ddp.horovod
from ddp.bench.timing import Spread, interleave
from ddp.bench.workload import adamw, mlp, stepper

comm = ddp.init()

import horovod.torch  # noqa: E402  (once MPI runs, so that it shares ours)


def through(hvd: ModuleType) -> object:
    hvd.init()
    torch.manual_seed(0)
    model = mlp()
    optimizer = hvd.DistributedOptimizer(adamw(model), model.named_parameters())
    return stepper(model, optimizer, comm.rank)


wrapped = ddp.DistributedDataParallel(mlp())
steps = {
    "Horovod": through(horovod.torch),
    "our Horovod layer": through(ddp.horovod),
    "our wrapper": stepper(wrapped, adamw(wrapped), comm.rank),
}
horovod.torch.shutdown()
times: dict[str, list[float]] = {name: [] for name in steps}
for name in [*steps] * 15:
    # Its thread polls every millisecond, which would take a core's time from the others too.
    if name == "Horovod":
        horovod.torch.init()
    times[name] += interleave(comm, {name: steps[name]}, rounds=1, turn_s=0.3)[name]
    if name == "Horovod":
        horovod.torch.shutdown()
for name, own in times.items() if comm.rank == 0 else ():
    ratio = "{:.2f} ({:.2f}-{:.2f})".format(*Spread.of_ratios(times["Horovod"], own))
    print(f"{name}: {Spread.of(own).median * 1e3:.0f} ms, {ratio} times Horovod's speed")
