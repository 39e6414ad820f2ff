"""Starts the trainer. It imports torch only once the watchdog runs and the options are valid."""

import contextlib
import gc
import sys
from collections.abc import Iterator

from ddp.checkpoint import signals
from ddp.comm.core.agreement import AgreedError, together
from ddp.session import start_session
from ddp.train.common.options import Options, parse_options
from ddp.train.output.run_folder import require_free
from ddp_launch.arguments import settings_from
from ddp_launch.refusals import refuse
from ddp_watchdog.launch.launcher import detect_launch
from ddp_watchdog.launch.settings import Settings
from ddp_watchdog.model.errors import UsageError


def main() -> int:
    options = Options()
    settings = Settings()
    bad_option = None
    try:
        options = parse_options(sys.argv[1:], show_help=detect_launch().rank == 0)
        settings = settings_from(options)
        # Checked this early so that a restart after a failed start cannot resume another job's run.
        require_free(settings.run_dir.absolute(), options.resumes)
    except UsageError as error:
        settings = Settings(choice=settings.choice)
        bad_option = error  # MPI is started even so, to let the ranks agree on who says it
    try:
        session = start_session(settings)
    except UsageError as error:
        return refuse(error)
    try:
        with together(session.world, "options"):
            if bad_option:
                raise bad_option
        signals.listen(sigterm=False)  # nothing can be saved yet, so SIGTERM may end the rank
        with _without_collecting():
            import torch._dynamo  # noqa: F401  (every optimizer imports it)

            from ddp.train.run.preparation import prepare

        prepare(session, options).run()
    except AgreedError as error:
        return error.report(session.world)
    return 0


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """Pause the garbage collector, which would scan torch's many new objects again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


if __name__ == "__main__":
    sys.exit(main())
