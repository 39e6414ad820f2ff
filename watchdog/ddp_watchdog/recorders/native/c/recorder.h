/* What the recorder's files share. It writes the journal with the same names and digests as
 * ddp_watchdog.recorders.mpi, so that calls from C and from Python can be matched. */
#pragma once
#include "call.h"

#include <mpi.h>
#include <pthread.h>
#include <stddef.h>

#include "layout.h"

/* One intercepted function. Each field from `comm` on is a role that a parameter may have. It holds
 * that parameter's position, from 1, or 0 if the function has none. */
struct function {
    int (*handler)(struct call *, const struct function *);
    const char *op;
    bool typed; /* the ranks' types are compared, and not only their bytes */
    bool wide;  /* its counts are MPI_Count */
    bool may_pass_alone; /* a rank may finish it before the others have begun it */
    bool local; /* it needs no other rank */
    bool peeks; /* it leaves the message or the request in place */
    bool shares; /* it takes a shared lock, and has no parameter to say so */
    unsigned char comm, win, file, old_comm, old_win, old_file, copy, new_comm, new_win, new_file;
    /* The other count and type apply if the buffer is MPI_IN_PLACE. */
    unsigned char buffer, count, counts, type, other_count, other_type, operation, root;
    unsigned char dest, send_tag, source, receive_tag, code, lock_type;
    unsigned char request, persistent, requests, peeked, flag, index, done_count, indices;
};

/* These need `call` and `function` in scope. */
#define ARGUMENT(type, role) ((type)call->arguments[function->role - 1])
#define KEY(handle) ((word)(handle))
#define HANDLER(name) int name(struct call *call, const struct function *function)

HANDLER(init); HANDLER(finalize); HANDLER(abort_job); HANDLER(connect_to_other_job);
HANDLER(collective); HANDLER(make_by_members); HANDLER(free_comm); HANDLER(unmatched);
HANDLER(message); HANDLER(probe_once); HANDLER(lock_window);
HANDLER(wait_requests); HANDLER(test_requests); HANDLER(start_requests); HANDLER(drop_request);

/* journal.c */

/* A call as the journal has it. */
struct entry {
    const char *op;
    int kind, channel, peer, tag;
    int64_t seq, history, bytes;
    char arguments[sizeof((struct description *)0)->arguments];
};

/* The calls of one thread. */
struct thread_log {
    int64_t *words;
    struct record *records;
    struct thread_log *next_idle;
};

extern int64_t *journal;
extern char journal_folder[];
extern bool recording;

struct entry unmatched_entry(const char *op, int kind);
struct thread_log *change_thread_log(struct thread_log *);
void begin(const struct entry *, struct call *);
void end(void);
void wait_for_any(bool either);
void fail_poll(const struct entry *const *, int count);
int open_channel(const char *name, int64_t members_key);
void close_channel(int index);
struct channel *channel_at(int index);
int64_t *peer_words(int peer);
int64_t save_members(const int *members, int count);
const char *rank_file(char path[static 4096], const char *extension);
const char *object_path(char path[static 4096], const char *name);
uint64_t digest(const char *text);

/* table.c: from a handle to a value of a fixed size. The caller holds the lock. */

struct table { pthread_mutex_t lock; size_t value_size, capacity, used; struct node **chains; };
#define TABLE_OF(type) {PTHREAD_MUTEX_INITIALIZER, sizeof(type)}

void *table_find(struct table *, word key);
void *table_add(struct table *, word key);
void table_remove(struct table *, word key);

/* groups.c */

/* A communicator, a window or a file: whatever has a sequence of collectives. */
struct group {
    char name[sizeof((struct channel *)0)->name];
    int channel;
    bool ours; /* this recorder opened its channel, and not Python's */
    bool between_groups; /* it is an intercommunicator */
    int size, *peers; /* the ranks of the world that its messages go to; NULL means all */
    int64_t members_key;
    int64_t entered; /* its count, if the journal has no room for its channel */
};

extern int64_t histories[];

void adopt_predefined(void);
struct group *find_group(word handle);
void forget_group(word handle);
void name_after(char *name, const char *op, const struct group *parent, int64_t seq, int first);
void adopt_like(word handle, const char *op, const struct group *parent, int64_t seq);
void adopt_comm(MPI_Comm, const char *op, const struct group *parent, int64_t seq);
int64_t enter(struct group *);
void complete(int channel, int64_t seq);

/* arguments.c */

int64_t describe_collective(struct entry *, const struct call *, const struct function *,
                            const struct group *);
int64_t extend_history(int64_t history, int64_t call_digest);

/* collectives.c */

void count_collective(struct entry *, struct group *, int64_t call_digest, bool may_pass_alone);
void distrust_after(int channel, int64_t seq);

/* mpi4py.c */

extern bool has_seen_mpi4py;

bool is_handed_over(void);
HANDLER(record_for_mpi4py);

/* requests.c and messages.c */

void remember_request(MPI_Request, const struct entry *, bool persistent, bool can_be_polled);
void forget_request(MPI_Request);
void post_message(struct entry *, bool counted);
void post_request(struct entry *, struct call *);

/* bindings.c */

void pass_over_bindings(struct call *);

/* blind_spots.c */

#define REASON_BYTES 512

extern bool has_blind_spot;

bool find_blind_spot(char reason[static REASON_BYTES]);
void look_for_blind_spot(void);
void note_blind_spot(const char *reason);
void admit_blind_spot(void);

/* lifecycle.c and endings.c */

extern bool shared_with_python;

char *run_task(const char *command, const char *argument, const char *other);
void register_early(void);
void at_exit(int status, bool inside_mpi);
void record_stop_signals(void);
void record_fatal_signals(void);
void restore_fatal_signals(void);
void record_failure(const char *extension, const char *kind, const char *message);
bool was_told_to_stop(int status);
bool records_its_end(void);
