"""Entry point. torch is imported only once the watchdog runs and the options are known good."""

import contextlib
import gc
import sys
from collections.abc import Iterator

from ddp.checkpoint import signals
from ddp.comm.core.agreement import AgreedError, together
from ddp.session import start_session
from ddp.train.options import Options, parse_options
from ddp.train.output.run_folder import require_free
from ddp_launch.arguments import settings_from
from ddp_launch.launcher import detect_launch, refuse
from ddp_launch.settings import Settings
from ddp_watchdog.model.errors import UsageError


def main() -> int:
    options, settings, complaint = Options(), Settings(), None
    try:
        options = parse_options(sys.argv[1:], show_help=detect_launch().rank == 0)
        settings = settings_from(options)
        # Now, or a restart after a failed start would resume a run that is not this job's.
        require_free(settings.run_dir.absolute(), options.resumes)
    except UsageError as error:
        settings = Settings(choice=settings.choice)
        complaint = error  # MPI is started even so, to let the ranks agree on who says it
    try:
        session = start_session(settings)
    except UsageError as error:
        return refuse(error)
    try:
        with together(session.world, "options"):
            if complaint:
                raise complaint
        signals.listen(sigterm=False)  # there is nothing to save yet, so that one may just end us
        with _without_collecting():
            import torch._dynamo  # noqa: F401  (every optimizer imports it)

            from ddp.train.preparation import prepare

        prepare(session, options).run()
    except AgreedError as error:
        return error.report(session.world)
    return 0


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """torch's import makes many lasting objects, which the collector would scan again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


if __name__ == "__main__":
    sys.exit(main())
