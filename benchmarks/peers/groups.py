"""What every job of the benchmark needs on each rank."""

import json
import os
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import ddp
from ddp.session import current_session
from ddp.sync.allocator import keep_freed_memory


def start() -> tuple[ddp.Communicator, dist.ProcessGroup]:
    """Returns our communicator and a Gloo group. The default group is on our backend."""
    comm = ddp.init()
    ddp.torch_backend.init_process_group()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    keep_freed_memory()  # for the peers as for us
    torch.manual_seed(0)
    return comm, dist.new_group(backend="gloo")


def finish(**results: Any) -> None:
    """Writes to the file that the first argument names."""
    session = current_session()
    dist.destroy_process_group()
    if session.rank == 0:
        facts = {"mpi": session.watchdog.identity.mpi, "threads": torch.get_num_threads()}
        Path(sys.argv[1]).write_text(json.dumps(facts | results))
