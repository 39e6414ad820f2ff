"""Where things lie in a journal: a header, communicators, a lane for each thread, then peers.

Counters are aligned words, so a reader never sees half of one. A record begins and ends with its
number, so a reader can tell one that is being written.
"""

import struct

WORD = 8
MAGIC = int.from_bytes(b"ddpjrnl3", "little")
NONE = -1

# The header's words.
(
    MAGIC_AT,
    FINALISING,
    STEP,
    LATEST_STEP,
    JOINING,
    PHASE_MS,
    FORGOT,
    WAITED_S,
    CHANNELS_USED,
    LANES_USED,
    GPU_WAITS,
) = range(11)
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
# A helper's calls are waits only while the program joins it. A worker's always are, since the
# program may wait for them unseen, but hold up the main thread only then.
MAIN_THREAD, OTHER_THREAD, HELPER_THREAD, WORKER_THREAD = range(4)
LANE_HEADER_BYTES = 8 * WORD
LANE_BYTES = LANE_HEADER_BYTES + (RING + MOST_WAITS) * RECORD.size
LANES = 16

LANES_START = HEADER_BYTES + (CHANNELS + 1) * CHANNEL.size
PEERS_START = LANES_START + (LANES + 1) * LANE_BYTES
SENT, RECEIVES_POSTED, RECEIVED = range(3)
PEER_WORDS = 3


def journal_bytes(ranks: int) -> int:
    return PEERS_START + (ranks + 1) * PEER_WORDS * WORD  # the first entry is for ANY
