"""Runs the trainer for each named list of options in runs.json, all in one MPI job."""

import json
from pathlib import Path

from ddp.comm.core.agreement import AgreedError
from ddp.session import start_session
from ddp.train.common.options import parse_options
from ddp.train.run import losses
from ddp.train.run.preparation import prepare
from ddp_watchdog.launch.settings import resolve_settings

session = start_session(resolve_settings())
refusals = {}
for name, arguments in json.loads(Path("runs.json").read_text()).items():
    options = parse_options(arguments, show_help=False)
    session.run_dir = Path(options.run_dir or f"{session.size}-ranks/{name}").absolute()
    session.world.job.data_path = options.data_path or "auto"
    losses.steps_of_lag = lambda _, name=name: int("late" in name)  # as on a GPU
    try:
        prepare(session, options).run()
    except AgreedError as error:
        refusals[name] = str(error)
if session.rank == 0:
    Path(f"refusals-{session.size}.json").write_text(json.dumps(refusals))
