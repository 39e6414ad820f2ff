"""Times training steps. Arguments: OUTPUT ROUNDS MODEL CONTENDER..."""

import sys

from ddp.bench.timing import interleave
from peers import groups
from peers.contenders import make_step
from peers.models import MODELS

rounds, model, *contenders = sys.argv[2:]
comm, gloo = groups.start()
steps = {name: make_step(name, model, gloo) for name in contenders}
for step in [*steps.values()] * 3:  # PyTorch DDP lays its buckets out again after the first
    step()
times = interleave(comm, steps, int(rounds), turn_s=0.2)
groups.finish(times=times, parameters=sum(p.numel() for p in MODELS[model][0]().parameters()))
