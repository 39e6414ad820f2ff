/* Writes the journal, by the rules in ddp_watchdog/journal/layout.py. */
#include "recorder.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define PUBLISH(place, value) __atomic_store_n(&(place), value, __ATOMIC_RELEASE)

int64_t *journal;
char journal_folder[2048];
bool recording;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct thread_log thread_logs[THREAD_LOGS + 1], *idle_thread_logs;
static __thread struct thread_log *own_thread_log;
static pthread_key_t thread_log_key;
static int closed_channels[CHANNELS], oldest_closed, closed_count, sites;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* FNV-1a, folded to 40 bits. */
uint64_t digest(const char *text) {
    uint64_t hash = 0xCBF29CE484222325u;
    for (; *text; text++) hash = (hash ^ (unsigned char)*text) * 0x100000001B3u;
    return (hash ^ hash >> 24) & 0xFFFFFFFFFFu;
}

/* Claims a thread log or a channel. Python claims here too, so that no lock is shared. */
EXPORTED int64_t ddp_claim(int64_t counter, int64_t limit) {
    int64_t index = __atomic_load_n(&journal[counter], __ATOMIC_RELAXED);
    while (index < limit && !__atomic_compare_exchange_n(&journal[counter], &index, index + 1,
                                                         false, __ATOMIC_RELAXED,
                                                         __ATOMIC_RELAXED)) {}
    return index;
}

static void give_back(void *given) {
    struct thread_log *thread_log = given;
    own_thread_log = NULL;
    if (thread_log == &thread_logs[THREAD_LOGS]) return;
    pthread_mutex_lock(&lock);
    thread_log->next_idle = idle_thread_logs;
    idle_thread_logs = thread_log;
    pthread_mutex_unlock(&lock);
}

static void make_thread_log_key(void) { pthread_key_create(&thread_log_key, give_back); }

static struct thread_log *take_thread_log(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_thread_log_key);
    pthread_mutex_lock(&lock);
    struct thread_log *thread_log = idle_thread_logs;
    if (thread_log) {
        idle_thread_logs = thread_log->next_idle;
    } else {
        int64_t index = ddp_claim(THREAD_LOGS_USED, THREAD_LOGS);
        char *start = (char *)journal + THREAD_LOGS_START + index * THREAD_LOG_BYTES;
        thread_log = &thread_logs[index];
        thread_log->words = (int64_t *)start;
        thread_log->records = (struct record *)(start + THREAD_LOG_HEADER_BYTES);
    }
    pthread_mutex_unlock(&lock);
    long thread = syscall(SYS_gettid);
    thread_log->words[THREAD] = thread;
    thread_log->words[POLLS] = 0;
    thread_log->words[ROLE] = thread == getpid() ? ROLE_MAIN : ROLE_OTHER;
    pthread_setspecific(thread_log_key, thread_log);
    return own_thread_log = thread_log;
}

static struct thread_log *this_thread_log(void) {
    return own_thread_log ? own_thread_log : take_thread_log();
}

/* Has this thread write to that log from now on, and returns the one that it wrote to before. */
struct thread_log *change_thread_log(struct thread_log *thread_log) {
    struct thread_log *before = own_thread_log;
    own_thread_log = thread_log;
    return before;
}

const char *rank_file(char path[static 4096], const char *extension) {
    snprintf(path, 4096, "%s/%d.%s", journal_folder, (int)getpid(), extension);
    return path;
}

/* Returns the path of a loaded object, with the characters that JSON would escape replaced. */
const char *object_path(char path[static 4096], const char *name) {
    if (*name == '/' || !realpath(*name ? name : "/proc/self/exe", path))
        snprintf(path, 4096, "%s", name);
    for (char *c = path; *c; c++)
        if (*c == '"' || *c == '\\' || (unsigned char)*c < ' ') *c = '?';
    return path;
}

/* Numbers a calling library in the file of sites. Python counts up from 1, and we down from -1. */
static int add_site(struct caller *caller) {
    char path[4096];
    pthread_mutex_lock(&lock);
    if (!caller->site) {
        int file = open(rank_file(path, "sites"), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
        dprintf(file, "[%d, \"%s\"]\n", --sites, object_path(path, caller->path));
        close(file);
        caller->site = sites;
    }
    pthread_mutex_unlock(&lock);
    if (recording) look_for_blind_spot(); /* the caller may be a library that was loaded just now */
    return caller->site;
}

struct entry unmatched_entry(const char *op, int kind) {
    return (struct entry){.op = op, .kind = kind, .channel = NONE, .peer = ANY, .tag = ANY};
}

/* The reader goes from the first word to the last, so the last is written first. */
static void write_record(struct record *record, int64_t number, const struct entry *entry,
                         double started, int site, int instruction) {
    struct description *description = (struct description *)record->description;
    PUBLISH(record->again, number);
    __atomic_thread_fence(__ATOMIC_RELEASE);
    record->started = started, record->ended = 0;
    record->seq = entry->seq, record->history = entry->history;
    record->channel = entry->channel, record->peer = entry->peer, record->tag = entry->tag;
    record->site = site, record->instruction = instruction;
    description->kind = entry->kind, description->step = NONE, description->bytes = entry->bytes;
    strncpy(description->op, entry->op, sizeof description->op);
    memset(description->label, 0, sizeof description->label);
    memcpy(description->arguments, entry->arguments, sizeof description->arguments);
    PUBLISH(record->number, number);
}

/* Opens a record. If several are begun before one `end`, the thread waits for them all. */
void begin(const struct entry *entry, struct call *call) {
    struct thread_log *thread_log = this_thread_log();
    int site = (uint16_t)(call->python_caller >> CALLER_SITE_SHIFT);
    int instruction = (int32_t)call->python_caller;
    if (!call->python_caller) {
        if (call->caller->is_binding) pass_over_bindings(call);
        struct caller *caller = call->caller;
        site = caller->site ? caller->site : add_site(caller);
        /* The byte before the return address belongs to the call, and so to its line. */
        instruction = call->return_address - 1 - caller->bias;
    }
    int64_t number = ++thread_log->words[LATEST];
    write_record(&thread_log->records[number % RING], number, entry, now(), site, instruction);
    if (!thread_log->words[FIRST_OPEN]) PUBLISH(thread_log->words[FIRST_OPEN], number);
}

/* Closes the open records. The main thread's time in them counts as the rank's waiting. */
void end(void) {
    struct thread_log *thread_log = this_thread_log();
    struct record *record = &thread_log->records[thread_log->words[LATEST] % RING];
    record->ended = now();
    if (thread_log->words[ROLE] == ROLE_MAIN && thread_log->words[FIRST_OPEN]) {
        ((double *)journal)[WAITED_AT] = record->ended;
        ((double *)journal)[WAITED_S] += record->ended - record->started;
    }
    PUBLISH(thread_log->words[FIRST_OPEN], 0);
    thread_log->words[POLLS] = thread_log->words[EITHER] = 0;
}

/* Says whether any one of the calls begun next would end the wait, as in MPI_Waitany. */
void wait_for_any(bool either) { this_thread_log()->words[EITHER] = either; }

/* Records a test that found nothing. It stays out of the ring, and does not count as progress. */
void fail_poll(const struct entry *const *entries, int count) {
    struct thread_log *thread_log = this_thread_log();
    for (int i = 0; i < count; i++)
        write_record(&thread_log->records[RING + i], 1, entries[i], 0, 0, 0);
    thread_log->words[POLLED] = count;
    if (thread_log->words[ROLE] == ROLE_MAIN) journal[FAILED_POLLS]++;
    PUBLISH(thread_log->words[POLLS], thread_log->words[POLLS] + 1);
}

struct channel *channel_at(int index) {
    return (struct channel *)((char *)journal + HEADER_BYTES) + index;
}

int open_channel(const char *name, int64_t members_key) {
    int index = ddp_claim(CHANNELS_USED, CHANNELS);
    if (index == CHANNELS) {
        journal[FORGOT] = true;
        pthread_mutex_lock(&lock);
        if (closed_count) {
            index = closed_channels[oldest_closed];
            oldest_closed = (oldest_closed + 1) % CHANNELS, closed_count--;
        }
        pthread_mutex_unlock(&lock);
    }
    struct channel channel = {.trusted_until = has_blind_spot ? 0 : NO_LIMIT, .group = members_key};
    snprintf(channel.name, sizeof channel.name, "%s", name);
    *channel_at(index) = channel;
    histories[index] = 1;
    return index;
}

/* Frees a channel for reuse, as late as possible: other ranks may still be in its last call. */
void close_channel(int index) {
    pthread_mutex_lock(&lock);
    if (index < CHANNELS) closed_channels[(oldest_closed + closed_count++) % CHANNELS] = index;
    pthread_mutex_unlock(&lock);
}

int64_t *peer_words(int peer) { return journal + PEERS_START / WORD + (peer + 1) * PEER_WORDS; }

/* Stores a communicator's sorted members, once for the host, and returns their key. */
int64_t save_members(const int *members, int count) {
    char path[4096], aside[4096];
    uint64_t key = 1;
    for (int i = 0; i < count; i++) key = (key ^ key >> 29 ^ members[i]) * 0x9E3779B97F4A7C15u;
    key = key >> 2 | 1;
    snprintf(path, sizeof path, "%s/%lu.group", journal_folder, key);
    if (!access(path, R_OK)) return key;
    snprintf(aside, sizeof aside, "%s/.group-%ld", journal_folder, syscall(SYS_gettid));
    FILE *file = fopen(aside, "we");
    if (!file) return NONE;
    for (int i = 0; i < count; i++) fprintf(file, "%c%d", i ? ',' : '[', members[i]);
    fputc(']', file);
    return fclose(file) || rename(aside, path) ? NONE : (int64_t)key;
}
