"""`ddp predict` under a launcher: each rank takes a part, and rank 0 writes them all."""

from typing import Any

from ddp.comm.agreement import AgreedError, together
from ddp.session import phase, start_session
from ddp_launch.settings import resolve_settings


def predict_on_ranks(arguments: dict[str, Any]) -> int:
    session = start_session(resolve_settings())
    from ddp.train.predict.alone import Request, predict_part, write_parts

    session.begin_attempt()
    request, world = Request(**arguments), session.world
    try:
        with phase("predict"), together(world, "predict"):
            part = predict_part(request, session.rank, session.size, session.local_rank)
        parts = world.gather_objects(part, "predictions")
        with together(world, "write predictions"):
            if session.rank == 0:
                print(write_parts(request, parts), flush=True)
    except AgreedError as error:
        return error.report(world)
    return 0
