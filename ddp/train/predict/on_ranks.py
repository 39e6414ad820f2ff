"""`ddp predict` under a launcher: each rank takes a part, and rank 0 writes them all."""

import itertools
from typing import Any

from ddp.comm.core.agreement import AgreedError, together
from ddp.session import phase, start_session
from ddp_watchdog.launch.settings import resolve_settings

_BATCHES_A_ROUND = 32  # of each rank, after which rank 0 writes them


def predict_on_ranks(arguments: dict[str, Any]) -> int:
    session = start_session(resolve_settings())
    from ddp.train.predict.out_file import OutFile
    from ddp.train.predict.part import Part, Request

    session.begin_attempt()
    request = Request(**arguments)
    world = session.world
    try:
        with phase("predict"):
            with together(world, "read samples"):
                part = Part(request, session.rank, session.size, session.local_rank)
                out = OutFile(request.out) if session.rank == 0 else None
            batches = part.predict()
            more = True
            while more:
                with together(world, "predict"):
                    mine = list(itertools.islice(batches, _BATCHES_A_ROUND))
                everyones = world.gather_objects(mine, "predictions")
                with together(world, "write predictions"):
                    if out:
                        in_turn = itertools.chain(*itertools.zip_longest(*everyones))
                        out.add(filter(None, in_turn))
                more = any(world.exchange(len(mine) == _BATCHES_A_ROUND, "more samples"))
        tallies = world.gather_objects(part.tally, "metrics")
        with together(world, "finish predictions"):
            if out:
                part.tally.take_in(tallies[1:])
                print(out.finish(part), flush=True)
    except AgreedError as error:
        return error.report(world)
    return 0
