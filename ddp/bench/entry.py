"""Runs `ddp bench` on one rank."""

import json

from ddp.comm.core.agreement import AgreedError, together
from ddp.session import start_session
from ddp_watchdog.launch.settings import Settings


def bench(settings: Settings, device_name: str, rounds: int, most_bytes: int, as_json: bool) -> int:
    session = start_session(settings)
    from ddp.bench import cluster
    from ddp.comm.paths.devices import choose_device

    session.begin_attempt()
    try:
        with together(session.world, "device"):
            device = choose_device(device_name, session.local_rank)
    except AgreedError as error:
        return error.report(session.world)
    record = cluster.measure(session, device, rounds, most_bytes)
    if session.rank == 0:
        print(json.dumps(record, indent=1) if as_json else cluster.as_text(record), flush=True)
    return 0
