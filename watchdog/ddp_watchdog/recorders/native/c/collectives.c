/* Journals collectives, and the calls that make communicators, windows and files. */
#include "recorder.h"

#include <string.h>

/* Returns the communicator, window or file on which the call is collective. */
static word subject(const struct call *call, const struct function *function) {
    if (function->comm) return KEY(ARGUMENT(MPI_Comm, comm));
    if (function->win) return KEY(ARGUMENT(MPI_Win, win));
    if (function->file) return KEY(ARGUMENT(MPI_File, file));
    if (function->old_win) return ARGUMENT(word, old_win) ? KEY(*ARGUMENT(MPI_Win *, old_win)) : 0;
    return ARGUMENT(word, old_file) ? KEY(*ARGUMENT(MPI_File *, old_file)) : 0;
}

/* Returns the handle that the call made for the same members, or 0. `kind` is set to the word that
 * begins its name. */
static word copy_made(const struct call *call, const struct function *function, const char **kind) {
    *kind = function->new_win ? "win" : function->new_file ? "file" : function->op;
    if (function->new_win) return KEY(*ARGUMENT(MPI_Win *, new_win));
    if (function->new_file) return KEY(*ARGUMENT(MPI_File *, new_file));
    return function->copy ? KEY(*ARGUMENT(MPI_Comm *, copy)) : 0;
}

static int on_unknown_group(struct call *call, const struct function *function) {
    int result = unmatched(call, function);
    const char *kind;
    if (result != MPI_SUCCESS) return result;
    forget_group(function->new_comm ? KEY(*ARGUMENT(MPI_Comm *, new_comm))
                                    : copy_made(call, function, &kind));
    if (function->request) forget_request(*ARGUMENT(MPI_Request *, request));
    if (function->persistent) forget_request(*ARGUMENT(MPI_Request *, persistent));
    return result;
}

/* Gives a persistent collective its own channel, since ranks may start them in any order. */
static void remember_persistent(MPI_Request request, const struct group *parent,
                                struct entry entry) {
    char name[sizeof parent->name];
    name_after(name, "request", parent, entry.seq, NONE);
    entry.channel = open_channel(name, parent->members_key);
    entry.history = 0;
    remember_request(request, &entry, true, true);
}

/* Gives the entry its channel, its number and the channel's history. */
void count_collective(struct entry *entry, struct group *group, int64_t call_digest,
                      bool may_pass_alone) {
    entry->channel = group->channel, entry->seq = enter(group);
    if (may_pass_alone && journal[FINALISING]) distrust_after(entry->channel, WHILE_EXITING);
    entry->history = extend_history(histories[entry->channel], call_digest);
    histories[entry->channel] = entry->history;
}

/* Marks the numbers after `seq` as unreliable, since other ranks may have counted differently. */
void distrust_after(int index, int64_t seq) {
    struct channel *channel = channel_at(index);
    if (seq < channel->trusted_until) channel->trusted_until = seq;
}

HANDLER(collective) {
    word handle = subject(call, function);
    struct group *group = find_group(handle), closing;
    if (!group) return on_unknown_group(call, function);

    struct entry entry = unmatched_entry(function->op, KIND_COLLECTIVE);
    int64_t call_digest = describe_collective(&entry, call, function, group);
    count_collective(&entry, group, call_digest, function->may_pass_alone);
    if (function->old_win || function->old_file) {
        closing = *group, group = &closing;
        forget_group(handle); /* first, since another thread may get the handle at once */
    }
    begin(&entry, call);
    int result = forward(call);
    if (!function->request) complete(entry.channel, entry.seq);
    end();

    if (result != MPI_SUCCESS) {
        /* A failed call may leave the ranks' counts out of step. The exception is opening a missing
         * file, which fails on all ranks alike. */
        if (!function->new_file) distrust_after(entry.channel, entry.seq);
        return result;
    }
    const char *kind;
    if ((handle = copy_made(call, function, &kind))) adopt_like(handle, kind, group, entry.seq);
    if (function->new_comm)
        adopt_comm(*ARGUMENT(MPI_Comm *, new_comm), function->op, group, entry.seq);
    /* A file's request may advance only inside a real wait or test. */
    if (function->request)
        remember_request(*ARGUMENT(MPI_Request *, request), &entry, false, !function->file);
    if (function->persistent)
        remember_persistent(*ARGUMENT(MPI_Request *, persistent), group, entry);
    return result;
}

/* For a call that only the new communicator's members make. Its parent does not count it. */
HANDLER(make_by_members) {
    int result = unmatched(call, function);
    const char *kind = function->op + strlen("create_");
    if (result == MPI_SUCCESS) adopt_comm(*ARGUMENT(MPI_Comm *, new_comm), kind, NULL, 0);
    return result;
}

HANDLER(free_comm) {
    MPI_Comm *comm = ARGUMENT(MPI_Comm *, old_comm);
    if (comm && *comm != MPI_COMM_WORLD && *comm != MPI_COMM_SELF) forget_group(KEY(*comm));
    return forward(call);
}
