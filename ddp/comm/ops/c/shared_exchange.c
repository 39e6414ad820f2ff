/* The argument check and the allreduce in cards and outboxes that all ranks can read. See board.py.
 *
 * No function waits for long. One that finds a rank late says so, and Python, which can sleep and
 * handle signals, calls it again. Sums are made in the order of small_sums.py and staging.py.
 */
#include "layout.h"
#include "loops.h"

#include <sched.h>
#include <stdbool.h>
#include <string.h>
#include <time.h>

#define PUBLISH(place, value) __atomic_store_n(&(place), value, __ATOMIC_RELEASE)
#define UNSAID (-(1L << 62)) /* a step or a line that agrees with every other */
#define SPIN_S 200e-6
#define SPINS_BEFORE_YIELDING 400
#define PIECE_BYTES 8192 /* summed and handed out while it is in the nearest cache */

enum { DIGEST, SAID_STEP = 2, LINES = 4, VOTE = 6 }; /* places in the answers */
enum { FLOAT32, FLOAT64, INT32, INT64 };
enum { SUM, MEAN, PROD, LEAST, GREATEST };

/* One rank's answer to one argument check, and its values. */
struct card {
    int64_t number, digest, step, lines, vote;
    char few_values[24], values[]; /* the same cache line, or the start of the next */
};

struct board {
    int64_t rank, ranks, card_bytes, checks_steps, channel_index;
    char *cards; /* two rows, used in turn */
    int64_t *answers, *journal, *other_loaders_step; /* see steps.py */
    struct channel *channel;
    /* The call under way. */
    int64_t number, done_bytes, block_is_reduced;
    const struct plan *plan;
    char *data;
    struct record *record;
};

struct plan {
    struct board *board;
    int64_t *lane;
    char **outboxes; /* or none, if the values fit on a card */
    int64_t chunk_bytes, type, op, digest;
    struct description description;
};

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static bool reaches(const int64_t *counter, int64_t count, double limit_s) {
    double deadline = 0;
    for (int spins = 0; __atomic_load_n(counter, __ATOMIC_ACQUIRE) < count; spins++) {
        if (spins < SPINS_BEFORE_YIELDING) continue;
        if (!deadline) deadline = now() + limit_s;
        if (now() >= deadline) return false;
        sched_yield();
    }
    return true;
}

#define EACH(type, result) \
    for (int64_t i = 0; i < bytes / (int64_t)sizeof(type); i++) { \
        type a = ((type *)total)[i], b = ((const type *)other)[i]; \
        ((type *)total)[i] = result; \
    } \
    break
#define COMBINE(type) \
    switch (plan->op == MEAN && !is_last ? SUM : plan->op) { \
    case SUM: EACH(type, a + b); \
    case MEAN: EACH(type, (a + b) / ranks); \
    case PROD: EACH(type, a * b); \
    case LEAST: EACH(type, a < b || a != a ? a : b); \
    case GREATEST: EACH(type, a > b || a != a ? a : b); \
    } \
    break

VECTORISED static void combine(const struct plan *plan, char *restrict total,
                               const char *restrict other, int64_t bytes, bool is_last) {
    int ranks = plan->board->ranks;
    switch (plan->type) {
    case FLOAT32: COMBINE(float);
    case FLOAT64: COMBINE(double);
    case INT32: COMBINE(int32_t);
    case INT64: COMBINE(int64_t);
    }
}

/* A rank posts its next card only after it has read all of these, so two are enough. */
static struct card *card_of(const struct board *board, int64_t rank) {
    return (struct card *)(board->cards + (board->number % 2 * board->ranks + rank) * board->card_bytes);
}

static char *values_of(const struct board *board, int64_t rank) {
    struct card *card = card_of(board, rank);
    bool few = board->plan->description.bytes <= (int64_t)sizeof card->few_values;
    return few ? card->few_values : card->values;
}

static int64_t *arrivals_of(const struct plan *plan, int64_t rank) {
    return (int64_t *)(plan->outboxes[rank] + plan->chunk_bytes);
}

/* The next chunk of the tensor, of which this rank reduces the block from `low` to `high`. */
struct chunk {
    char *data, *outbox;
    int64_t bytes, low, high;
};

static struct chunk next_chunk(const struct board *board) {
    const struct plan *plan = board->plan;
    int64_t bytes = MIN(plan->chunk_bytes, plan->description.bytes - board->done_bytes);
    int64_t each = ((bytes + board->ranks - 1) / board->ranks + 63) / 64 * 64;
    return (struct chunk){board->data + board->done_bytes, plan->outboxes[board->rank], bytes,
                          MIN(board->rank * each, bytes), MIN((board->rank + 1) * each, bytes)};
}

static void copy_others_blocks(char *target, const char *source, struct chunk chunk) {
    memcpy(target, source, chunk.low);
    memcpy(target + chunk.high, source + chunk.high, chunk.bytes - chunk.high);
}

static void reduce_own_block(const struct board *board, struct chunk chunk) {
    const struct plan *plan = board->plan;
    int64_t last = board->ranks - 1 - (board->rank == board->ranks - 1);
    for (int64_t start = chunk.low; start < chunk.high; start += PIECE_BYTES) {
        int64_t bytes = MIN(PIECE_BYTES, chunk.high - start);
        for (int64_t rank = 0; rank < board->ranks; rank++)
            if (rank != board->rank)
                combine(plan, chunk.data + start, plan->outboxes[rank] + start, bytes, rank == last);
        for (int64_t rank = 0; rank < board->ranks; rank++)
            if (rank != board->rank) memcpy(plan->outboxes[rank] + start, chunk.data + start, bytes);
    }
}

/* Gives this rank's answers, and with a plan its values too. Returns the row of cards. */
EXPORTED bool ddp_post(struct board *board, const struct plan *plan, char *data) {
    board->number++, board->plan = plan, board->data = data;
    board->done_bytes = board->block_is_reduced = 0;
    struct card *card = card_of(board, board->rank);
    if (plan && plan->outboxes) {
        struct chunk chunk = next_chunk(board);
        copy_others_blocks(chunk.outbox, chunk.data, chunk);
    } else if (plan) {
        memcpy(values_of(board, board->rank), data, plan->description.bytes);
    }
    const int64_t *answers = board->answers;
    card->digest = answers[DIGEST], card->step = answers[SAID_STEP];
    card->lines = answers[LINES], card->vote = answers[VOTE];
    PUBLISH(card->number, board->number);
    return board->number % 2;
}

static void widen(int64_t *range, int64_t value) {
    if (value != UNSAID) range[0] = MAX(range[0], value), range[1] = MAX(range[1], -value);
}

/* Whether all have posted. If so, the answers have become the maxima over the ranks. */
EXPORTED bool ddp_all_posted(struct board *board, double limit_s) {
    for (int64_t rank = 0; rank < board->ranks; rank++) {
        const struct card *card = card_of(board, rank);
        if (!reaches(&card->number, board->number, limit_s)) return false;
        widen(board->answers + DIGEST, card->digest), widen(board->answers + SAID_STEP, card->step);
        widen(board->answers + LINES, card->lines), board->answers[VOTE] |= card->vote;
    }
    return true;
}

/* Once the ranks agree. Returns whether the tensor has its result. */
EXPORTED bool ddp_reduce(struct board *board) {
    const struct plan *plan = board->plan;
    int64_t bytes = plan->description.bytes;
    if (!plan->outboxes) {
        if (board->rank) memcpy(board->data, values_of(board, 0), bytes);
        for (int64_t rank = 1; rank < board->ranks; rank++)
            combine(plan, board->data, values_of(board, rank), bytes, rank == board->ranks - 1);
        return true;
    }
    /* The argument check has stood in for the meeting before the first chunk. */
    for (int64_t *arrivals = arrivals_of(plan, board->rank);; PUBLISH(*arrivals, *arrivals + 1)) {
        for (int64_t rank = 0; rank < board->ranks; rank++)
            if (!reaches(arrivals_of(plan, rank), *arrivals, SPIN_S)) return false;
        struct chunk chunk = next_chunk(board);
        if ((board->block_is_reduced = !board->block_is_reduced)) {
            reduce_own_block(board, chunk);
            continue;
        }
        copy_others_blocks(chunk.data, chunk.outbox, chunk);
        if ((board->done_bytes += chunk.bytes) == bytes) return true;
        chunk = next_chunk(board);
        copy_others_blocks(chunk.outbox, chunk.data, chunk);
    }
}

/* By the rules in ddp_watchdog/journal/layout.py. */
static struct record *begin_record(const struct plan *plan, int64_t step) {
    struct channel *channel = plan->board->channel;
    int64_t number = ++plan->lane[LATEST];
    struct record *record = (struct record *)((char *)plan->lane + LANE_HEADER_BYTES) + number % RING;
    PUBLISH(channel->entered, channel->entered + 1);
    PUBLISH(record->again, number);
    __atomic_thread_fence(__ATOMIC_RELEASE);
    record->started = now(), record->ended = 0;
    record->seq = channel->entered, record->channel = plan->board->channel_index;
    record->history = record->site = record->instruction = 0, record->peer = record->tag = ANY;
    memcpy(record->description, &plan->description, sizeof plan->description);
    ((struct description *)record->description)->step = step;
    PUBLISH(record->number, number);
    PUBLISH(plan->lane[FIRST_OPEN], number);
    return record;
}

static void say(int64_t *range, int64_t value, bool known) {
    range[0] = known ? value : UNSAID, range[1] = known ? -value : UNSAID;
}

/* Journals a call and posts it. Returns the row of cards that it is in. */
EXPORTED bool ddp_begin(const struct plan *plan, char *data, int64_t lines) {
    struct board *board = plan->board;
    int64_t *answers = board->answers, step = board->checks_steps ? board->journal[STEP] : NONE;
    board->record = begin_record(plan, step);
    if (board->checks_steps && *board->other_loaders_step != NONE) step = *board->other_loaders_step;
    say(answers + DIGEST, plan->digest, true), say(answers + SAID_STEP, step, step != NONE);
    say(answers + LINES, lines, lines), answers[VOTE] = false;
    return ddp_post(board, plan, data);
}

/* Returns false, and leaves the call open, if a rank is late or has another answer. */
EXPORTED bool ddp_finish(struct board *board) {
    const struct plan *plan = board->plan;
    struct record *record = board->record;
    const int64_t *answers = board->answers;
    if (!ddp_all_posted(board, SPIN_S) || answers[VOTE]) return false;
    for (int place = DIGEST; place < VOTE; place += 2)
        if (answers[place] > -answers[place + 1]) return false;
    if (!ddp_reduce(board)) return false;
    PUBLISH(board->channel->completed, record->seq);
    record->ended = now();
    if (plan->lane[ROLE] < ROLE_HELPER)
        ((double *)board->journal)[WAITED_S] += record->ended - record->started;
    PUBLISH(plan->lane[FIRST_OPEN], 0);
    plan->lane[POLLS] = 0;
    return true;
}

EXPORTED bool ddp_allreduce(const struct plan *plan, char *data, int64_t lines) {
    ddp_begin(plan, data, lines);
    return ddp_finish(plan->board);
}
