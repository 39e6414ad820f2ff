/* The argument check and the allreduce, in memory that all ranks can read. See shared_exchange.py.
 *
 * No function waits for long. One that finds a rank late returns false, and Python, which can sleep
 * and handle signals, calls it again. Values are combined in the same order as in small_sums.py and
 * paths/staging.py, so that the results have the same bits.
 */
#include "layout.h"
#include "loops.h"

#include <sched.h>
#include <stdbool.h>
#include <string.h>
#include <time.h>

/* A reader that sees this store also sees all that came before it. */
#define PUBLISH(place, value) __atomic_store_n(&(place), value, __ATOMIC_RELEASE)
#define NOT_GIVEN (-(1L << 62)) /* a step or a line that agrees with every other */
#define SPIN_S 200e-6
#define SPINS_BEFORE_YIELDING 400
#define PIECE_BYTES 8192 /* it stays in the nearest cache while it is summed and copied */

/* The words of a header, as in core/argument_check.py. All but the last are pairs, x and -x. */
enum { HEADER_DIGEST = 0, HEADER_STEP = 2, HEADER_LINES = 4, HEADER_WANTS_LIBRARY = 6 };
/* As TYPES and OPS in small_sums.py. */
enum { FLOAT32, FLOAT64, INT32, INT64 };
enum { SUM, MEAN, PROD, LEAST, GREATEST };

/* What one rank posts for one call. */
struct slot {
    int64_t call_number; /* written last, to say that the rest is there */
    int64_t digest, step, lines, wants_library;
    char few_values[24]; /* in the same cache line as the above */
    char values[];       /* used instead for values that do not fit there */
};

/* One rank's view of a group's exchange. SharedHeaderExchange fills it in. */
struct exchange {
    int64_t rank, ranks, slot_bytes, checks_steps, channel_index;
    char *slots; /* two rows, each with a slot for every rank */
    int64_t *header;
    int64_t *journal;
    int64_t *other_loaders_step; /* see core/steps.py */
    struct channel *channel;
    /* The state of the call under way. */
    int64_t call_number, done_bytes, block_is_reduced;
    const struct plan *plan;
    char *data;
    struct record *record;
};

/* One allreduce that may be repeated. AllreducePlan fills it in. */
struct plan {
    struct exchange *exchange;
    int64_t *thread_log;
    char **outboxes; /* by rank, or NULL if the values fit in a slot */
    int64_t chunk_bytes, type, op, digest;
    struct description description;
};

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* Waits until another rank's counter reaches `count`. Returns false after about `limit_s`. */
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

/* Sets each value of `total` to `result`, an expression of its value a and the other's value b. */
#define EACH(type, result) \
    for (int64_t i = 0; i < bytes / (int64_t)sizeof(type); i++) { \
        type a = ((type *)total)[i], b = ((const type *)other)[i]; \
        ((type *)total)[i] = result; \
    } \
    break
/* A mean divides as it adds the last rank's values. a != a lets a NaN win, as in NumPy. */
#define COMBINE(type) \
    switch (plan->op == MEAN && !is_last ? SUM : plan->op) { \
    case SUM: EACH(type, a + b); \
    case MEAN: EACH(type, (a + b) / ranks); \
    case PROD: EACH(type, a * b); \
    case LEAST: EACH(type, a < b || a != a ? a : b); \
    case GREATEST: EACH(type, a > b || a != a ? a : b); \
    } \
    break

/* Combines one more rank's values into `total`. */
VECTORISED static void combine(const struct plan *plan, char *restrict total,
                               const char *restrict other, int64_t bytes, bool is_last) {
    int ranks = plan->exchange->ranks;
    switch (plan->type) {
    case FLOAT32: COMBINE(float);
    case FLOAT64: COMBINE(double);
    case INT32: COMBINE(int32_t);
    case INT64: COMBINE(int64_t);
    }
}

/* A rank posts its next call only after it has read all slots of this one, so two rows suffice. */
static int64_t current_row(const struct exchange *exchange) {
    return exchange->call_number % 2;
}

static struct slot *slot_of(const struct exchange *exchange, int64_t rank) {
    int64_t index = current_row(exchange) * exchange->ranks + rank;
    return (struct slot *)(exchange->slots + index * exchange->slot_bytes);
}

static char *values_of(const struct exchange *exchange, int64_t rank) {
    struct slot *slot = slot_of(exchange, rank);
    bool few = exchange->plan->description.bytes <= (int64_t)sizeof slot->few_values;
    return few ? slot->few_values : slot->values;
}

/* A rank's count of the barriers that it has reached, which follows its outbox. */
static int64_t *arrivals_of(const struct plan *plan, int64_t rank) {
    return (int64_t *)(plan->outboxes[rank] + plan->chunk_bytes);
}

/* The part of a large tensor that is in the outboxes. This rank reduces bytes `low` to `high`. */
struct chunk {
    char *data, *outbox;
    int64_t bytes, low, high;
};

static struct chunk current_chunk(const struct exchange *exchange) {
    const struct plan *plan = exchange->plan;
    int64_t bytes = MIN(plan->chunk_bytes, plan->description.bytes - exchange->done_bytes);
    /* An equal share for each rank, rounded up to whole cache lines. */
    int64_t block_bytes = ((bytes + exchange->ranks - 1) / exchange->ranks + 63) / 64 * 64;
    return (struct chunk){
        .data = exchange->data + exchange->done_bytes,
        .outbox = plan->outboxes[exchange->rank],
        .bytes = bytes,
        .low = MIN(exchange->rank * block_bytes, bytes),
        .high = MIN((exchange->rank + 1) * block_bytes, bytes),
    };
}

/* Copies all of the chunk except this rank's own block. */
static void copy_others_blocks(char *target, const char *source, struct chunk chunk) {
    memcpy(target, source, chunk.low);
    memcpy(target + chunk.high, source + chunk.high, chunk.bytes - chunk.high);
}

/* Reduces this rank's block from the other ranks' outboxes, and puts the result back in them. */
static void reduce_own_block(const struct exchange *exchange, struct chunk chunk) {
    const struct plan *plan = exchange->plan;
    int64_t me = exchange->rank, ranks = exchange->ranks;
    int64_t last_other = me == ranks - 1 ? ranks - 2 : ranks - 1;
    for (int64_t start = chunk.low; start < chunk.high; start += PIECE_BYTES) {
        int64_t bytes = MIN(PIECE_BYTES, chunk.high - start);
        char *total = chunk.data + start;
        for (int64_t rank = 0; rank < ranks; rank++)
            if (rank != me)
                combine(plan, total, plan->outboxes[rank] + start, bytes, rank == last_other);
        for (int64_t rank = 0; rank < ranks; rank++)
            if (rank != me) memcpy(plan->outboxes[rank] + start, total, bytes);
    }
}

/* Posts this rank's header. With a plan it also posts the values, or their first chunk.
 * Returns the index of the row that its slot is in. */
EXPORTED bool ddp_post(struct exchange *exchange, const struct plan *plan, char *data) {
    exchange->call_number++;
    exchange->plan = plan;
    exchange->data = data;
    exchange->done_bytes = 0;
    exchange->block_is_reduced = false;
    struct slot *slot = slot_of(exchange, exchange->rank);
    if (plan && plan->outboxes) {
        struct chunk chunk = current_chunk(exchange);
        copy_others_blocks(chunk.outbox, chunk.data, chunk);
    } else if (plan) {
        memcpy(values_of(exchange, exchange->rank), data, plan->description.bytes);
    }
    const int64_t *header = exchange->header;
    slot->digest = header[HEADER_DIGEST];
    slot->step = header[HEADER_STEP];
    slot->lines = header[HEADER_LINES];
    slot->wants_library = header[HEADER_WANTS_LIBRARY];
    PUBLISH(slot->call_number, exchange->call_number);
    return current_row(exchange);
}

/* Sets a pair of the header to x and -x. */
static void set_pair(int64_t *pair, int64_t value, bool is_given) {
    pair[0] = is_given ? value : NOT_GIVEN;
    pair[1] = is_given ? -value : NOT_GIVEN;
}

/* Takes another rank's value into the maxima of x and -x. */
static void merge_into_pair(int64_t *pair, int64_t value) {
    if (value == NOT_GIVEN) return;
    pair[0] = MAX(pair[0], value);
    pair[1] = MAX(pair[1], -value);
}

static bool ranks_differ(const int64_t *pair) {
    return pair[0] > -pair[1];
}

/* Returns whether all ranks have posted. If so, the header has become the maxima of theirs. */
EXPORTED bool ddp_all_posted(struct exchange *exchange, double limit_s) {
    int64_t *header = exchange->header;
    for (int64_t rank = 0; rank < exchange->ranks; rank++) {
        const struct slot *slot = slot_of(exchange, rank);
        if (!reaches(&slot->call_number, exchange->call_number, limit_s)) return false;
        merge_into_pair(header + HEADER_DIGEST, slot->digest);
        merge_into_pair(header + HEADER_STEP, slot->step);
        merge_into_pair(header + HEADER_LINES, slot->lines);
        header[HEADER_WANTS_LIBRARY] |= slot->wants_library;
    }
    return true;
}

static void reduce_from_slots(const struct exchange *exchange) {
    const struct plan *plan = exchange->plan;
    int64_t bytes = plan->description.bytes, last = exchange->ranks - 1;
    if (exchange->rank != 0) memcpy(exchange->data, values_of(exchange, 0), bytes);
    for (int64_t rank = 1; rank <= last; rank++)
        combine(plan, exchange->data, values_of(exchange, rank), bytes, rank == last);
}

/* Each chunk takes two rounds: reduce our block, and then fetch the others' results. A barrier
 * comes before each round, and the argument check has served as the first. Returns false if a rank
 * is late for one. The next call then goes on from there. */
static bool reduce_through_outboxes(struct exchange *exchange) {
    const struct plan *plan = exchange->plan;
    int64_t *arrivals = arrivals_of(plan, exchange->rank);
    while (true) {
        for (int64_t rank = 0; rank < exchange->ranks; rank++)
            if (!reaches(arrivals_of(plan, rank), *arrivals, SPIN_S)) return false;
        struct chunk chunk = current_chunk(exchange);
        if (!exchange->block_is_reduced) {
            reduce_own_block(exchange, chunk);
        } else {
            copy_others_blocks(chunk.data, chunk.outbox, chunk);
            exchange->done_bytes += chunk.bytes;
            if (exchange->done_bytes == plan->description.bytes) return true;
            chunk = current_chunk(exchange);
            copy_others_blocks(chunk.outbox, chunk.data, chunk);
        }
        exchange->block_is_reduced = !exchange->block_is_reduced;
        PUBLISH(*arrivals, *arrivals + 1);
    }
}

/* Reduces the values in place, after the argument check has passed. Returns whether it is done. */
EXPORTED bool ddp_reduce(struct exchange *exchange) {
    if (exchange->plan->outboxes) return reduce_through_outboxes(exchange);
    reduce_from_slots(exchange);
    return true;
}

/* Journals the start of the call, by the rules in ddp_watchdog/journal/layout.py. */
static struct record *begin_record(const struct plan *plan, int64_t step) {
    struct channel *channel = plan->exchange->channel;
    int64_t number = ++plan->thread_log[LATEST];
    struct record *record =
        (struct record *)((char *)plan->thread_log + THREAD_LOG_HEADER_BYTES) + number % RING;
    PUBLISH(channel->entered, channel->entered + 1);
    PUBLISH(record->again, number);
    __atomic_thread_fence(__ATOMIC_RELEASE);
    record->started = now();
    record->ended = 0;
    record->seq = channel->entered;
    record->channel = plan->exchange->channel_index;
    record->history = record->site = record->instruction = 0;
    record->peer = record->tag = ANY;
    memcpy(record->description, &plan->description, sizeof plan->description);
    ((struct description *)record->description)->step = step;
    PUBLISH(record->number, number);
    PUBLISH(plan->thread_log[FIRST_OPEN], number);
    return record;
}

static void end_record(const struct exchange *exchange) {
    const struct plan *plan = exchange->plan;
    struct record *record = exchange->record;
    PUBLISH(exchange->channel->completed, record->seq);
    record->ended = now();
    if (plan->thread_log[ROLE] == ROLE_MAIN) {
        ((double *)exchange->journal)[WAITED_AT] = record->ended;
        ((double *)exchange->journal)[WAITED_S] += record->ended - record->started;
    }
    PUBLISH(plan->thread_log[FIRST_OPEN], 0);
    plan->thread_log[POLLS] = 0;
}

/* Journals a call and posts it. Returns the index of the row that its slot is in. */
EXPORTED bool ddp_begin(const struct plan *plan, char *data, int64_t lines) {
    struct exchange *exchange = plan->exchange;
    int64_t step = exchange->checks_steps ? exchange->journal[STEP] : NONE;
    exchange->record = begin_record(plan, step);
    if (exchange->checks_steps && *exchange->other_loaders_step != NONE)
        step = *exchange->other_loaders_step;
    int64_t *header = exchange->header;
    set_pair(header + HEADER_DIGEST, plan->digest, true);
    set_pair(header + HEADER_STEP, step, step != NONE);
    set_pair(header + HEADER_LINES, lines, lines != 0);
    header[HEADER_WANTS_LIBRARY] = false;
    return ddp_post(exchange, plan, data);
}

/* Checks the arguments, reduces, and journals the end of the call. Returns false, and leaves the
 * call open for Python, if a rank is late, disagrees, or wants NCCL or Gloo. */
EXPORTED bool ddp_finish(struct exchange *exchange) {
    const int64_t *header = exchange->header;
    if (!ddp_all_posted(exchange, SPIN_S) || header[HEADER_WANTS_LIBRARY]) return false;
    if (ranks_differ(header + HEADER_DIGEST) || ranks_differ(header + HEADER_STEP) ||
        ranks_differ(header + HEADER_LINES))
        return false;
    if (!ddp_reduce(exchange)) return false;
    end_record(exchange);
    return true;
}

bool ddp_allreduce(const struct plan *plan, char *data, int64_t lines) {
    ddp_begin(plan, data, lines);
    return ddp_finish(plan->exchange);
}
