"""On PYTHONPATH, this has a job's sentinel write all that it sees to the file in TEST_EVIDENCE."""

import os
import sys

if "ddp_watchdog.monitor.sentinel" in sys.orig_argv:
    from replay import record_in

    record_in(os.environ["TEST_EVIDENCE"])
