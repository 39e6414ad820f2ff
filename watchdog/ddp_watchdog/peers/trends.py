"""How the hosts send their trends to rank 0's host, which judges them and asks for samples."""

from ddp_watchdog.model.trends import HostTrends, SampleRequest
from ddp_watchdog.peers.mailbox import Mailbox

_TRENDS, _SAMPLING, _REQUEST = "trends", "sampling", "request"
_RECORDS_PER_S = 8  # in the whole job, however many hosts it has
_SHORTEST_PERIOD_S = 0.9  # which makes it every other look


def period_s(hosts: int) -> float:
    """Return how often each host writes its record, and the judging host reads them all."""
    return max(hosts / _RECORDS_PER_S, _SHORTEST_PERIOD_S)


def publish(mailbox: Mailbox, name: str, trends: HostTrends) -> None:
    mailbox.write(_TRENDS, name, trends)


def read_others(mailbox: Mailbox) -> dict[str, HostTrends]:
    records = {name: mailbox.read(_TRENDS, name, HostTrends) for name in mailbox.names(_TRENDS)}
    return {name: record for name, record in records.items() if record}


def post_request(mailbox: Mailbox, request: SampleRequest) -> None:
    mailbox.write(_SAMPLING, _REQUEST, request)


def read_request(mailbox: Mailbox) -> SampleRequest | None:
    if _REQUEST not in mailbox.names(_SAMPLING):
        return None
    return mailbox.read(_SAMPLING, _REQUEST, SampleRequest)
