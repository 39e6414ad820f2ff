"""The byte layout of a journal. Only this package may import it.

In order: a header, a channel for each communicator, a lane for each thread, and the counts of
messages for each peer. A word is a signed 64-bit integer in the host's byte order, and text is
UTF-8 padded with zeros.

A writer takes no lock, so it keeps three rules. Every counter is an aligned word, which a reader
never sees half of. A record begins and ends with its number, which shows one that is half written.
FIRST_OPEN is set only after the record that it names.
"""

import struct
from enum import IntEnum

WORD = 8
MAGIC = int.from_bytes(b"ddpjrnl3", "little")
NONE = -1

# The header's words.
MAGIC_AT, FINALISING, STEP, LATEST_STEP, JOINING, PHASE_MS = range(6)
FORGOT, WAITED_S, CHANNELS_USED, LANES_USED, GPU_WAITS, ONE_THREAD = range(6, 12)
COUNTED_STEP = 12  # by an optimizer's updates; 0 before the first
GPU_BEHIND = 13
LOOKED_AT = 14  # when the rank last checked what its main thread is handling
TEARDOWN = 15
WITHOUT_TIMEOUT, WITH_TIMEOUT = 1, 2  # the values of JOINING
PHASE_NAME = slice(128, 192)
HEADER_BYTES = 192

# A channel is one communicator. The last channel and the last lane take the overflow, unread.
CHANNEL = struct.Struct("<qqqqq32s")
ENTERED, COMPLETED, TRUSTED_UNTIL, GROUP, TIMEOUT_MS = range(5)
CHANNELS = 512

# What stays the same from one call to the next: kind, step, bytes, op, label, arguments.
DESCRIPTION = struct.Struct("<Bqq23s56s48s")
# number, started, ended, seq, history, channel, peer, tag, site, instruction, description, number
RECORD = struct.Struct(f"@qddqqiiiii{DESCRIPTION.size + 4}sq")
ENDED = 2
RING = 64  # a power of two
MOST_WAITS = 16

# A lane's words. Its ring follows them, and then the records of its latest failed test.
FIRST_OPEN, EITHER, POLLS, POLLED, THREAD, ROLE = range(6)
LATEST = 6  # the number of its latest record, where Python and C take turns to write
LANE_HEADER_BYTES = 8 * WORD
LANE_BYTES = LANE_HEADER_BYTES + (RING + MOST_WAITS) * RECORD.size
LANES = 16


class Role(IntEnum):
    """What a thread is to the program, which decides when its calls count as the rank's waits."""

    MAIN = 0
    OTHER = 1  # a thread of the program's own
    HELPER = 2  # ours; its calls are waits only while the program waits for it
    WORKER = 3  # ours; its calls are always waits, since the program may wait for them unseen


LANES_START = HEADER_BYTES + (CHANNELS + 1) * CHANNEL.size
PEERS_START = LANES_START + (LANES + 1) * LANE_BYTES
SENT, RECEIVES_POSTED, RECEIVED = range(3)
PEER_WORDS = 3


def journal_bytes(ranks: int) -> int:
    return PEERS_START + (ranks + 1) * PEER_WORDS * WORD  # the first entry is for ANY
