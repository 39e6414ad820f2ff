"""Follows a host's ranks from the removal of their journals' folder until they have exited.

What is left for them is Python's shutdown, MPI_Finalize and the destructors of their libraries.
"""

import math

from ddp_watchdog.model.conclusion import Conclusion
from ddp_watchdog.model.host_evidence import JobEvidence
from ddp_watchdog.monitor.hang_policy import HangPolicy
from ddp_watchdog.peers.mailbox import Mailbox
from ddp_watchdog.sources.collector import HostCollector

_TICK_S = 0.5


def watch_until_exit(collector: HostCollector, mailbox: Mailbox | None) -> Conclusion | None:
    """Return a conclusion only if it ends the job."""
    policy = HangPolicy(lambda request: JobEvidence([collector.evidence(request)]), lambda *_: None)
    collector.silence.restart()
    while collector.look():
        living = [rank for rank in collector.job.ranks.values() if rank.alive]
        if not living or not all(rank.finalising for rank in living):
            break
        # Ranks may rightly wait for those of other hosts. The last host to finish removes the
        # mailbox, but a compiled program can work on for hours after that.
        alone = collector.source.settings.route.hosts == 1
        exiting = all(rank.teardown for rank in living)
        if not (alone or (exiting and mailbox and not mailbox.names(""))):
            collector.silence.restart()
        elif conclusion := policy.decide(JobEvidence([collector.evidence()]), math.inf):
            return conclusion
        collector.source.wait_for_a_death(_TICK_S)
    return None
