"""A 4-stage pipeline with 8 microbatches, by torch.distributed.pipelining on our backend.

    mpirun -n 4 python examples/pipeline.py
    DDP_HANG_TIMEOUT=5 mpirun -n 4 python examples/pipeline.py --stick 2    # a drill

Every rank also trains the whole model alone, and checks its stage against that.
"""

import argparse
import copy
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import ddp

WIDTH, MICROBATCH, STEPS = 32, 4, 20

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--microbatches", type=int, default=8)
parser.add_argument("--stick", type=int, metavar="STAGE", help="that stage stops in step 3")
options = parser.parse_args()

ddp.torch_backend.init_process_group()
rank, stages = dist.get_rank(), dist.get_world_size()
if options.microbatches < stages:
    complaint = f"{options.microbatches} microbatches cannot fill {stages} stages."
    sys.exit(2 if rank else f"{complaint} Give --microbatches {stages} or more.")

torch.manual_seed(0)
whole = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(stages)))
mine = copy.deepcopy(whole[rank])
stage = PipelineStage(mine, rank, stages, torch.device("cpu"))
schedule = Schedule1F1B(stage, options.microbatches, nn.functional.mse_loss)
optimizer = torch.optim.SGD([*mine.parameters(), *whole.parameters()], lr=1.0)

for step in range(1, STEPS + 1):
    inputs = torch.randn(options.microbatches * MICROBATCH, WIDTH)
    targets, losses = inputs.sin() / 2, []
    if (rank, step) == (options.stick, 3):
        mine.register_forward_hook(lambda *_: time.sleep(3600))
    optimizer.zero_grad()
    schedule.step(*[inputs] * stage.is_first, target=targets, losses=losses)
    nn.functional.mse_loss(whole(inputs), targets).backward()
    optimizer.step()
    if stage.is_last and step % 5 == 0:
        print(f"step {step}  loss {torch.stack(losses).mean():.4f}", flush=True)

torch.testing.assert_close(mine.state_dict(), whole[rank].state_dict())
dist.barrier()
if stage.is_last:
    print("Every stage has the weights that one process got.")
dist.destroy_process_group()
