/* Journals waits and tests, under the name of the call that made each request. */
#include "recorder.h"

#include <stdlib.h>

/* The call that made a request. */
struct pending {
    struct entry entry;
    MPI_Request request;
    uint64_t serial; /* tells it from a later request with its handle; 0 if it is unknown */
    bool persistent, active, can_be_polled;
};

/* The requests of one wait or test, copied before the call, which changes their handles. */
struct batch {
    struct pending *all, few[MOST_WAITS];
    int count, active;
};

static struct table requests = TABLE_OF(struct pending);
static const struct entry unknown = {"wait", KIND_SHARED, NONE, ANY, ANY};

void remember_request(MPI_Request request, const struct entry *entry, bool persistent,
                      bool can_be_polled) {
    static uint64_t serial;
    pthread_mutex_lock(&requests.lock);
    struct pending *pending = table_add(&requests, KEY(request));
    if (pending)
        *pending = (struct pending){*entry, request, ++serial, persistent, !persistent,
                                    can_be_polled};
    pthread_mutex_unlock(&requests.lock);
}

void forget_request(MPI_Request request) {
    pthread_mutex_lock(&requests.lock);
    struct pending *pending = table_find(&requests, KEY(request));
    if (pending && pending->persistent && pending->entry.kind == KIND_COLLECTIVE)
        close_channel(pending->entry.channel);
    table_remove(&requests, KEY(request));
    pthread_mutex_unlock(&requests.lock);
}

/* Tests a request without completing it. An error is left for the real call to report. */
static bool is_finished(MPI_Request request) {
    int flag;
    return PMPI_Request_get_status(request, &flag, MPI_STATUS_IGNORE) != MPI_SUCCESS || flag;
}

static int count_of(const struct call *call, const struct function *function) {
    return function->count ? ARGUMENT(int, count) : 1;
}

/* Copies the call's requests. Returns false if there is nothing to record. Otherwise the caller
 * must `settle` the batch. */
static bool collect(struct batch *batch, const struct call *call, const struct function *function) {
    MPI_Request peeked = function->peeked ? ARGUMENT(MPI_Request, peeked) : MPI_REQUEST_NULL;
    const MPI_Request *given = function->peeked ? &peeked : ARGUMENT(MPI_Request *, requests);
    batch->count = count_of(call, function), batch->active = 0;
    if (!given || batch->count <= 0) return false;
    batch->all = batch->count > MOST_WAITS ? malloc(sizeof *batch->all * batch->count) : batch->few;
    if (!batch->all) return false;
    pthread_mutex_lock(&requests.lock);
    for (int i = 0; i < batch->count; i++) {
        bool null = given[i] == MPI_REQUEST_NULL;
        struct pending *found = null ? NULL : table_find(&requests, KEY(given[i]));
        batch->all[i] = found ? *found : (struct pending){unknown, given[i], .active = !null};
        batch->active += batch->all[i].active;
    }
    pthread_mutex_unlock(&requests.lock);
    if (!batch->active && batch->all != batch->few) free(batch->all);
    return batch->active;
}

/* Counts a request as completed. The caller holds the lock. */
static void finish(const struct pending *done) {
    struct pending *kept = done->serial ? table_find(&requests, KEY(done->request)) : NULL;
    if (kept && kept->serial == done->serial) {
        kept->active = false;
        if (!kept->persistent) table_remove(&requests, KEY(done->request));
    }
    if (done->entry.kind == KIND_COLLECTIVE) complete(done->entry.channel, done->entry.seq);
    if (done->entry.kind == KIND_RECEIVE)
        __atomic_add_fetch(&peer_words(done->entry.peer)[RECEIVED], 1, __ATOMIC_RELAXED);
}

/* Counts the requests that the call completed. Returns the last of them, if there is one. */
static const struct pending *settle(struct batch *batch, const struct call *call,
                                    const struct function *function, int result) {
    const int *indices = NULL;
    const struct pending *last = NULL;
    int count = batch->count;
    if (result != MPI_SUCCESS) {
        /* We cannot tell which are done, and MPI may reuse their handles, so forget them all. */
        for (int i = 0; i < count; i++) forget_request(batch->all[i].request);
        return NULL;
    }
    if (function->flag && !*ARGUMENT(int *, flag)) return NULL;
    if (function->index) indices = ARGUMENT(int *, index), count = 1;
    if (function->indices) indices = ARGUMENT(int *, indices), count = *ARGUMENT(int *, done_count);
    pthread_mutex_lock(&requests.lock);
    for (int i = 0; i < count; i++) {
        int index = indices ? indices[i] : i;
        if (index >= 0 && index < batch->count && batch->all[index].active)
            finish(last = &batch->all[index]);
    }
    pthread_mutex_unlock(&requests.lock);
    return last;
}

/* Lists the active requests, or an unknown one if they are too many. Returns the list's length. */
static int list_active(const struct batch *batch, const struct entry **list, bool unfinished_only) {
    int count = 0;
    for (int i = 0; i < batch->count; i++) {
        const struct pending *pending = &batch->all[i];
        if (!pending->active || (unfinished_only && is_finished(pending->request))) continue;
        if (count == MOST_WAITS) return *list = &unknown, 1;
        list[count++] = &pending->entry;
    }
    return count;
}

/* From inside MPI_Waitall nobody can tell which requests are done, and a peer that has answered
 * must not be blamed. So this watches them finish, until one is left. It returns that one's
 * entry, an unknown one if some cannot be watched, or NULL if all are done. */
static const struct entry *watch_all_but_one(const struct batch *batch, struct call *call) {
    const struct pending *waiting[MOST_WAITS];
    for (int i = 0; i < batch->count; i++) {
        const struct pending *pending = &batch->all[i];
        if (pending->active && !pending->can_be_polled && !is_finished(pending->request))
            return &unknown;
    }
    for (int next = 0, count = 0;;) {
        for (; next < batch->count && count < MOST_WAITS; next++)
            if (batch->all[next].active && !is_finished(batch->all[next].request))
                waiting[count++] = &batch->all[next];
        if (count <= 1) return count ? &waiting[0]->entry : NULL;
        for (int i = 0; i < count; i++) begin(&waiting[i]->entry, call);
        int done = 0;
        while (!is_finished(waiting[done]->request)) done = (done + 1) % count;
        end();
        waiting[done] = NULL;
        int before = count;
        count = 0;
        for (int i = 0; i < before; i++)
            if (waiting[i] && !is_finished(waiting[i]->request)) waiting[count++] = waiting[i];
    }
}

HANDLER(wait_requests) {
    struct batch batch;
    const struct entry *list[MOST_WAITS];
    if (!collect(&batch, call, function)) return forward(call);
    bool any = function->index || function->indices;
    int count = list_active(&batch, list, false);
    if (!any && batch.active > 1) {
        const struct entry *last = watch_all_but_one(&batch, call);
        *list = last ? last : list[count - 1], count = 1;
    }
    wait_for_any(any);
    for (int i = 0; i < count; i++) begin(list[i], call);
    int result = forward(call);
    settle(&batch, call, function, result);
    end();
    if (batch.all != batch.few) free(batch.all);
    return result;
}

HANDLER(test_requests) {
    struct batch batch;
    const struct entry *list[MOST_WAITS];
    if (!collect(&batch, call, function)) return forward(call);
    int result = forward(call);
    const struct pending *last = settle(&batch, call, function, result);
    if (last) {
        begin(&last->entry, call);
        end();
    } else if (result == MPI_SUCCESS) {
        /* MPI_Testall completes none until all are done. */
        bool all = batch.active > 1 && !function->index && !function->indices;
        fail_poll(list, list_active(&batch, list, all));
    }
    if (batch.all != batch.few) free(batch.all);
    return result;
}

HANDLER(start_requests) {
    int result = forward(call);
    for (int i = 0; result == MPI_SUCCESS && i < count_of(call, function); i++) {
        /* No other thread may use the request meanwhile, so only the table needs the lock. */
        pthread_mutex_lock(&requests.lock);
        struct pending *pending = table_find(&requests, KEY(ARGUMENT(MPI_Request *, requests)[i]));
        pthread_mutex_unlock(&requests.lock);
        if (!pending || !pending->persistent) continue;
        pending->active = true;
        if (pending->entry.kind == KIND_COLLECTIVE)
            pending->entry.seq = ++channel_at(pending->entry.channel)->entered;
        else
            post_request(&pending->entry, call);
    }
    return result;
}

/* Forgets a request that is cancelled or freed, since its completion is never counted. */
HANDLER(drop_request) {
    MPI_Request *request = ARGUMENT(MPI_Request *, requests);
    if (request && function->peeks) {
        pthread_mutex_lock(&requests.lock);
        struct pending *pending = table_find(&requests, KEY(*request));
        if (pending && pending->persistent) pending->active = false;
        else table_remove(&requests, KEY(*request));
        pthread_mutex_unlock(&requests.lock);
    } else if (request) {
        forget_request(*request);
    }
    return forward(call);
}
