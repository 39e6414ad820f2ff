/* Hands each call to the function that records its kind. */
#include "recorder.h"

static const struct function functions[] = {
#include "table_rows.h"
};

/* A handle that is freed or made unseen must not keep the meaning that it had before. */
static int pass_unrecorded(struct call *call, const struct function *function) {
    if (function->old_comm) return free_comm(call, function);
    int result = forward(call);
    if (result == MPI_SUCCESS && function->copy) forget_group(KEY(*ARGUMENT(MPI_Comm *, copy)));
    if (result == MPI_SUCCESS && function->new_comm)
        forget_group(KEY(*ARGUMENT(MPI_Comm *, new_comm)));
    return result;
}

static int record(struct call *call) {
    const struct function *function = &functions[call->function];
    /* A profiler's own calls are inner ones, and so unrecorded, on the ranks that run C. */
    if (call->by_profiling_name && call->caller->is_tool && !call->inner && !has_blind_spot)
        note_blind_spot("a profiler takes some of the program's calls before the recorder does. "
                        "Run without the profiler");
    if (function->handler == init && !call->inner) return init(call, function);
    if (!recording) return forward(call);
    if (call->inner || (shared_with_python && call->caller->is_mpi4py))
        return pass_unrecorded(call, function);
    return function->handler(call, function);
}

/* The record says only that the rank is inside MPI and, when it returns, that the job lives. */
HANDLER(unmatched) {
    struct entry entry = unmatched_entry(function->op, function->local ? KIND_LOCAL : KIND_SHARED);
    begin(&entry, call);
    int result = forward(call);
    end(false);
    return result;
}

EXPORTED const struct recorder ddp_recorder = {register_early, record, at_exit};
