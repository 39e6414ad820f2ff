/* Hands each call to the function that records its kind. */
#include "recorder.h"

static const struct function functions[] = {
#include "table_rows.h"
};

/* Makes a call without recording it. Any handle that it frees or makes is forgotten, since MPI
 * reuses handles. */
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
    /* A profiler's own calls count as inner ones, so a rank in C would never record them. */
    if (call->by_profiling_name && call->caller->is_tool && !call->inner && !has_blind_spot)
        note_blind_spot("a profiler takes some of the program's calls before the recorder does. "
                        "Run without the profiler");
    if (call->caller->is_mpi4py && !has_seen_mpi4py) has_seen_mpi4py = true;
    if (function->handler == init && !call->inner) return init(call, function);
    if (!recording) return forward(call);
    if (call->inner) return pass_unrecorded(call, function);
    if (!shared_with_python || !call->caller->is_mpi4py) return function->handler(call, function);
    return is_handed_over() ? record_for_mpi4py(call, function) : pass_unrecorded(call, function);
}

/* Records only that the rank is inside MPI. The call's return counts as progress. */
HANDLER(unmatched) {
    struct entry entry = unmatched_entry(function->op, function->local ? KIND_LOCAL : KIND_SHARED);
    begin(&entry, call);
    int result = forward(call);
    end();
    return result;
}

EXPORTED const struct recorder ddp_recorder = {register_early, record, at_exit};
