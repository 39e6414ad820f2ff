"""hvd.elastic: a state that a job commits, and goes back to when `ddp run` restarts it."""

from ddp.horovod.elastic.running import run
from ddp.horovod.elastic.sampler import ElasticSampler
from ddp.horovod.elastic.state import ObjectState, State, TorchState
from ddp.horovod.errors import Unsupported

__all__ = ["ElasticSampler", "ObjectState", "State", "TorchState", "run"]


def __getattr__(name: str) -> object:
    raise Unsupported(f"hvd.elastic.{name}", "docs/horovod.md lists what there is.")
