"""The byte layout of a journal. Only this package may import it.

In order: a header, a channel for each communicator, a log of calls for each thread, the times of
the latest steps, notes on the training, and the counts of messages for each peer. A word is a
signed 64-bit integer in the host's byte order, and text is UTF-8 padded with zeros.

A writer takes no lock, so it keeps three rules:
- Every counter is an aligned word, so a reader never sees half of one.
- A record begins and ends with its number, so a reader can tell if it is half written.
- FIRST_OPEN is set only after the record that it names has been written.
"""

import struct
from enum import IntEnum

WORD = 8
MAGIC = int.from_bytes(b"ddpjrnl5", "little")
NONE = -1

# The header's words.
MAGIC_AT = 0
FINALISING = 1  # the rank has left the job
STEP = 2  # the current step, or NONE outside the loop
LATEST_STEP = 3
JOINING = 4  # the program waits for the calls of one of our threads
PHASE_MS = 5  # the timeout of the current phase, or NONE
FORGOT = 6  # the channels have run out, so a communicator may be missing
WAITED_S = 7  # a double: the time for which the program has waited for other ranks
CHANNELS_USED = 8
THREAD_LOGS_USED = 9
GPU_WAITS = 10  # how many threads wait for the GPU
ONE_THREAD = 11  # only the main thread can make calls
COUNTED_STEP = 12  # by an optimizer's updates; 0 before the first
GPU_BEHIND = 13  # the GPU has reached none of the calls that were issued to NCCL
LOOKED_AT = 14  # a double: when the rank last checked its main thread for an error
TEARDOWN = 15  # a value of `Teardown`
LIBRARY_FAILURE = 16  # an index of LIBRARY_FAILURES
# `model.training.Account` explains the next nine. The first six are doubles.
WAITED_AT, GPU_WAITED_S, GPU_WAITED_AT, INPUT_S, GC_S, GPU_IDLE_S = range(17, 23)
FAILED_POLLS, GPU_BYTES, GPU_FREE_BYTES = range(23, 26)
NOTES_WRITTEN = 26  # in bytes, since the start
LIBRARY_FAILURES = ("", "connection", "timeout")
WITHOUT_TIMEOUT, WITH_TIMEOUT = 1, 2  # the values of JOINING
PHASE_NAME = slice(216, 280)
HEADER_BYTES = 280

# A channel is one communicator. The last channel and the last thread log take the overflow, and
# nobody reads them.
CHANNEL = struct.Struct("<qqqqq32s")
ENTERED, COMPLETED, TRUSTED_UNTIL, GROUP, TIMEOUT_MS = range(5)
CHANNELS = 512

# What stays the same from one call to the next: kind, step, bytes, op, label, arguments.
DESCRIPTION = struct.Struct("<Bqq23s56s48s")
# number, started, ended, seq, history, channel, peer, tag, site, instruction, description, number
RECORD = struct.Struct(f"@qddqqiiiii{DESCRIPTION.size + 4}sq")
ENDED = 2  # the word of a record that holds its end time
RING = 64  # how many records a thread keeps; a power of two
MOST_WAITS = 16  # how many requests of one wait or test are listed

# The header words of a thread log. Its ring follows, and then the records of its latest failed
# test.
FIRST_OPEN = 0  # the number of the first record that is still open, or 0
EITHER = 1  # any one of the open calls would end the wait
POLLS = 2  # how many tests have failed since the last call ended
POLLED = 3  # how many records the latest failed test has
THREAD = 4  # the kernel's id for the thread
ROLE = 5
LATEST = 6  # the number of its latest record, where Python and C take turns to write
# Not 0 while the compiled recorder is to record the thread's calls of mpi4py. It holds the caller's
# instruction, and above that its site and an index of METHOD_NAMES, which is never 0.
CALLER = 7
CALLER_SITE_SHIFT, CALLER_NAME_SHIFT = 32, 48
# A method that makes several calls gives them its own name. For any other, the name is empty.
METHOD_NAMES = (None, "", "recv", "sendrecv")
THREAD_LOG_HEADER_BYTES = 8 * WORD
THREAD_LOG_BYTES = THREAD_LOG_HEADER_BYTES + (RING + MOST_WAITS) * RECORD.size
THREAD_LOGS = 16


class Role(IntEnum):
    """What a thread is to the program, which decides when its calls count as the rank's waits."""

    MAIN = 0
    OTHER = 1  # a thread of the program's own
    BACKGROUND = 2  # ours; its calls are waits only while the program waits for it
    WORKER = 3  # ours; its calls are always waits, since the program may wait for them unseen


THREAD_LOGS_START = HEADER_BYTES + (CHANNELS + 1) * CHANNEL.size

# A ring with an entry for each step: its number, and then the totals of a `Round` at its end.
STEP_TIMES = struct.Struct("@qddd")
STEPS = 128
STEPS_START = THREAD_LOGS_START + (THREAD_LOGS + 1) * THREAD_LOG_BYTES

# A ring of bytes. Each note is a line of JSON: the name of its type, and then its fields.
NOTES_START = STEPS_START + STEPS * STEP_TIMES.size
NOTES_BYTES = 256 * 1024

PEERS_START = NOTES_START + NOTES_BYTES
SENT, RECEIVES_POSTED, RECEIVED = range(3)
PEER_WORDS = 3


def journal_bytes(ranks: int) -> int:
    return PEERS_START + (ranks + 1) * PEER_WORDS * WORD  # the first entry is for ANY
