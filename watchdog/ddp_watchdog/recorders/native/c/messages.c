/* Journals point-to-point calls and window locks, and counts the messages for each peer. */
#include "recorder.h"

/* Fills in the entry. Returns false if there is nobody to wait for: the peer is MPI_PROC_NULL, or
 * is not a rank at all. */
static bool describe(struct entry *entry, const struct call *call, const struct function *function,
                     const struct group *group, int kind) {
    bool sends = kind == KIND_SEND;
    if (!(sends ? function->dest : function->source)) return false;
    int peer = sends ? ARGUMENT(int, dest) : ARGUMENT(int, source);
    int tag = sends ? ARGUMENT(int, send_tag) : ARGUMENT(int, receive_tag);
    *entry = unmatched_entry(function->op, kind);
    entry->channel = group->channel, entry->tag = tag < 0 ? ANY : tag;
    if (peer < 0 || peer >= group->size) return !sends && peer == MPI_ANY_SOURCE;
    entry->peer = group->peers ? group->peers[peer] : peer;
    return true;
}

/* Numbers the message among those for its peer. A probe is not `counted`. */
void post_message(struct entry *entry, bool counted) {
    int64_t *count = &peer_words(entry->peer)[entry->kind == KIND_SEND ? SENT : RECEIVES_POSTED];
    entry->seq = counted ? __atomic_add_fetch(count, 1, __ATOMIC_RELAXED) : *count + 1;
}

/* Counts a non-blocking message. A receive gets its record when it is waited for. A send gets one
 * now, since it may never be waited for, and may be the one that a receiver has missed. */
void post_request(struct entry *entry, struct call *call) {
    post_message(entry, true);
    if (entry->kind != KIND_SEND) return;
    begin(entry, call);
    end();
}

static int make_request(struct call *call, const struct function *function, struct entry *entries,
                        int count) {
    int result = forward(call);
    if (result != MPI_SUCCESS) return result;
    bool persistent = function->persistent;
    MPI_Request request = persistent ? *ARGUMENT(MPI_Request *, persistent)
                                     : *ARGUMENT(MPI_Request *, request);
    for (int i = 0; i < count && !persistent; i++) post_request(&entries[i], call);
    if (count == 1)
        remember_request(request, entries, persistent, true);
    else
        forget_request(request);
    return result;
}

HANDLER(message) {
    const struct group *group = find_group(KEY(ARGUMENT(MPI_Comm, comm)));
    struct entry entries[2];
    int count = group && describe(entries, call, function, group, KIND_SEND);
    bool receives = group && describe(&entries[count], call, function, group, KIND_RECEIVE);
    count += receives;
    if (function->request || function->persistent)
        return make_request(call, function, entries, count);
    if (!count) return group ? forward(call) : unmatched(call, function);

    for (int i = 0; i < count; i++) {
        post_message(&entries[i], !function->peeks);
        begin(&entries[i], call);
    }
    int result = forward(call);
    end();
    if (receives && !function->peeks && result == MPI_SUCCESS)
        __atomic_add_fetch(&peer_words(entries[count - 1].peer)[RECEIVED], 1, __ATOMIC_RELAXED);
    return result;
}

HANDLER(probe_once) {
    int result = forward(call);
    if (result != MPI_SUCCESS) return result;
    const struct group *group = find_group(KEY(ARGUMENT(MPI_Comm, comm)));
    struct entry entry = unmatched_entry(function->op, KIND_SHARED);
    bool found = *ARGUMENT(int *, flag);
    /* Merely seeing a message again is no progress. */
    if (found && function->peeks) return result;
    if (group && !describe(&entry, call, function, group, KIND_RECEIVE)) return result;
    if (group) post_message(&entry, found);
    if (found) {
        begin(&entry, call);
        end();
        if (group) __atomic_add_fetch(&peer_words(entry.peer)[RECEIVED], 1, __ATOMIC_RELAXED);
    } else {
        fail_poll(&(const struct entry *){&entry}, 1);
    }
    return result;
}

/* The diagnosis finds who holds a lock by these records. */
HANDLER(lock_window) {
    const struct group *group = find_group(KEY(ARGUMENT(MPI_Win, win)));
    int target = function->dest ? ARGUMENT(int, dest) : 0;
    if (!group || target < 0 || target >= group->size) return unmatched(call, function);
    struct entry entry = unmatched_entry(function->op, KIND_SHARED);
    entry.channel = group->channel;
    if (function->dest) entry.peer = group->peers ? group->peers[target] : target;
    if (function->lock_type || function->shares) {
        bool shared = function->shares || ARGUMENT(int, lock_type) == MPI_LOCK_SHARED;
        strcpy(entry.arguments, shared ? "shared" : "exclusive");
    }
    begin(&entry, call);
    int result = forward(call);
    end();
    return result;
}
