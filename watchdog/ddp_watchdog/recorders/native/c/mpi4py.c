/* Records the calls of mpi4py, in the log that Python keeps for the thread. Python adds only what
 * cannot be seen from here: see ddp_watchdog/recorders/mpi/handing_over.py. */
#include "recorder.h"

bool has_seen_mpi4py;

/* A collective of pickled objects, as Python describes it. */
struct pickled {
    int64_t digest, may_pass_alone;
    struct description description;
};

static __thread struct {
    struct thread_log log;
    struct entry pickled; /* the collective of pickled objects that the thread is in */
} thread;

/* Takes the address of the calling thread's log. */
EXPORTED void ddp_share_thread_log(char *start) {
    thread.log.words = (int64_t *)start;
    thread.log.records = (struct record *)(start + THREAD_LOG_HEADER_BYTES);
}

/* Whether Python has asked us to record this thread's call. */
bool is_handed_over(void) { return thread.log.words && thread.log.words[CALLER]; }

/* A call inside another is counted, but the outer one is what the thread waits in. So its record
 * goes to a log that nobody reads. */
static struct thread_log *log_for_call(void) {
    static int64_t words[THREAD_LOG_HEADER_BYTES / WORD] = {[ROLE] = ROLE_OTHER};
    static struct record records[RING + MOST_WAITS];
    static struct thread_log unread = {words, records};
    return thread.log.words[FIRST_OPEN] ? &unread : &thread.log;
}

HANDLER(record_for_mpi4py) {
    static const char *const names[] = {METHOD_NAMES};
    call->python_caller = thread.log.words[CALLER];
    const char *name = names[call->python_caller >> CALLER_NAME_SHIFT];
    struct function named = *function;
    if (*name) named.op = name;
    struct thread_log *own = change_thread_log(log_for_call());
    int result = function->handler(call, &named);
    change_thread_log(own);
    return result;
}

/* Opens one record for all the calls by which mpi4py makes a collective of pickled objects.
 * `forms` describes it for an ordinary communicator, and then for an intercommunicator.
 * If this returns true, the caller must call `ddp_end_pickled`. */
EXPORTED bool ddp_begin_pickled(word comm, const struct pickled forms[2]) {
    if (!recording || !is_handed_over()) return false;
    struct group *group = find_group(comm);
    const struct pickled *pickled = &forms[group && group->between_groups];
    struct entry entry =
        unmatched_entry(pickled->description.op, group ? KIND_COLLECTIVE : KIND_SHARED);
    if (group) {
        memcpy(entry.arguments, pickled->description.arguments, sizeof entry.arguments);
        count_collective(&entry, group, pickled->digest, pickled->may_pass_alone);
    }
    struct call call = {.python_caller = thread.log.words[CALLER]};
    thread.log.words[CALLER] = 0; /* so the calls that it is made of are passed on */
    if (thread.log.words[FIRST_OPEN]) {
        if (group) complete(entry.channel, entry.seq);
        return false;
    }
    thread.pickled = entry;
    struct thread_log *own = change_thread_log(&thread.log);
    begin(&entry, &call);
    change_thread_log(own);
    return true;
}

/* Notes that the collective has raised, which may leave the ranks' counts out of step. Its own
 * number stays trusted only if the error is MPI's, which shows that it got there. */
EXPORTED void ddp_fail_pickled(bool in_mpi) {
    const struct entry *entry = &thread.pickled;
    if (entry->channel != NONE) distrust_after(entry->channel, entry->seq - !in_mpi);
}

EXPORTED void ddp_end_pickled(void) {
    const struct entry *entry = &thread.pickled;
    if (entry->channel != NONE) complete(entry->channel, entry->seq);
    struct thread_log *own = change_thread_log(&thread.log);
    end();
    change_thread_log(own);
}
