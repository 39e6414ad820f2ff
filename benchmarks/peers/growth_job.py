"""Times steps of two models, and of both at ten times the size. Arguments: OUTPUT ROUNDS"""

import sys

from ddp.bench.timing import interleave
from peers import groups, names
from peers.contenders import make_step

comm, gloo = groups.start()
steps = {
    f"{model}: {name}": make_step(name, model, gloo)
    for model in ("mlp", "mlp x10", "tiny tensors", "tiny tensors x10")
    for name in names.GROWING
}
groups.finish(times=interleave(comm, steps, int(sys.argv[2]), turn_s=0.2))
