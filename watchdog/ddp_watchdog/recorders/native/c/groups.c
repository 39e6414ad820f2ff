/* What is known about the rank's communicators, windows and files. */
#include "recorder.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* For each channel, a digest of its collectives so far. */
int64_t histories[CHANNELS + 1];

static struct table groups = TABLE_OF(struct group), times_made = TABLE_OF(int64_t);
static int world_size;

struct group *find_group(word handle) {
    pthread_mutex_lock(&groups.lock);
    struct group *group = table_find(&groups, handle);
    pthread_mutex_unlock(&groups.lock);
    return group;
}

void forget_group(word handle) {
    pthread_mutex_lock(&groups.lock);
    struct group *group = table_find(&groups, handle);
    if (group) {
        if (group->ours) close_channel(group->channel);
        free(group->peers);
        table_remove(&groups, handle);
    }
    pthread_mutex_unlock(&groups.lock);
}

/* Keeps a copy of the group and of its peers. */
static void keep(word handle, struct group group) {
    forget_group(handle);
    int *peers = group.peers;
    if (peers && !(group.peers = malloc(group.size * sizeof *peers))) return;
    if (peers) memcpy(group.peers, peers, group.size * sizeof *peers);
    if (group.ours) group.channel = open_channel(group.name, group.members_key);
    else if (has_blind_spot) channel_at(group.channel)->trusted_until = 0;
    group.entered = 0;
    pthread_mutex_lock(&groups.lock);
    struct group *place = table_add(&groups, handle);
    if (place) *place = group;
    pthread_mutex_unlock(&groups.lock);
}

void adopt_predefined(void) {
    int rank;
    PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
    PMPI_Comm_size(MPI_COMM_WORLD, &world_size);
    if (shared_with_python) return; /* Python's recorder has opened their channels */
    keep(KEY(MPI_COMM_WORLD), (struct group){"world", .ours = true, .size = world_size});
    struct group self = {.ours = true, .size = 1, .peers = &rank};
    self.members_key = save_members(&rank, 1);
    snprintf(self.name, sizeof self.name, "self-%d", rank);
    keep(KEY(MPI_COMM_SELF), self);
}

static void name_by(char *name, const char *op, const char *origin) {
    snprintf(name, sizeof((struct group *)0)->name, "%.20s-%010lx", op, digest(origin));
}

/* Names something that was made by collective number `seq` on `parent`. All members compute the
 * same name. `first` is the lowest member, which tells apart the results of one split. */
void name_after(char *name, const char *op, const struct group *parent, int64_t seq, int first) {
    char origin[96];
    snprintf(origin, sizeof origin, "%s %ld %d", parent->name, seq, first);
    name_by(name, op, origin);
}

/* Counts the communicators that were made of the same members, here or in Python. */
EXPORTED int64_t ddp_count_made(uint64_t members_digest) {
    pthread_mutex_lock(&times_made.lock);
    int64_t *count = table_find(&times_made, members_digest);
    if (!count && (count = table_add(&times_made, members_digest))) *count = 0;
    int64_t made = count ? ++*count : 0;
    pthread_mutex_unlock(&times_made.lock);
    return made;
}

static bool name_by_members(char *name, const char *op, const int *members, int count) {
    char *text = malloc(12 * (size_t)count + 1), *at = text, origin[64];
    if (!text) return false;
    for (int i = 0; i < count; i++) at += sprintf(at, "%d ", members[i]);
    uint64_t members_digest = digest(text);
    free(text);
    snprintf(origin, sizeof origin, "%lu %ld", members_digest, ddp_count_made(members_digest));
    name_by(name, op, origin);
    return true;
}

/* Starts to track a new communicator, window or file that has its parent's members. */
void adopt_like(word handle, const char *op, const struct group *parent, int64_t seq) {
    struct group group = *parent;
    group.ours = true;
    name_after(group.name, op, parent, seq, NONE);
    keep(handle, group);
}

/* Writes the members' world ranks, and returns their number. A member of another job gets
 * MPI_UNDEFINED. `ranks` must have room for twice that number. */
static int world_ranks(MPI_Comm comm, bool remote, int *ranks) {
    MPI_Group group, world;
    int size;
    (remote ? PMPI_Comm_remote_group : PMPI_Comm_group)(comm, &group);
    PMPI_Comm_group(MPI_COMM_WORLD, &world);
    PMPI_Group_size(group, &size);
    for (int i = 0; i < size; i++) ranks[size + i] = i;
    PMPI_Group_translate_ranks(group, size, ranks + size, world, ranks);
    PMPI_Group_free(&group);
    PMPI_Group_free(&world);
    return size;
}

static int ascending(const void *a, const void *b) { return *(const int *)a - *(const int *)b; }

/* Starts to track a new communicator. It has no parent if only its members made the call. */
void adopt_comm(MPI_Comm comm, const char *op, const struct group *parent, int64_t seq) {
    int local, remote = 0, inter;
    if (comm == MPI_COMM_NULL) return;
    forget_group(KEY(comm));
    PMPI_Comm_test_inter(comm, &inter);
    PMPI_Comm_size(comm, &local);
    if (inter) PMPI_Comm_remote_size(comm, &remote);
    int count = local + remote, *ranks = malloc(2 * sizeof *ranks * count);
    if (!ranks) return;
    world_ranks(comm, false, ranks);
    if (inter) world_ranks(comm, true, ranks + local);
    int *members = memcpy(ranks + count, ranks, sizeof *ranks * count);
    qsort(members, count, sizeof *members, ascending);
    struct group group = {.ours = true, .between_groups = inter, .size = inter ? remote : local};
    group.peers = inter ? ranks + local : ranks;
    if (members[0] >= 0) {
        if (parent) name_after(group.name, op, parent, seq, members[0]);
        if (parent || name_by_members(group.name, op, members, count)) {
            group.members_key = count == world_size ? 0 : save_members(members, count);
            keep(KEY(comm), group);
        }
    }
    free(ranks);
}

/* Counts a new collective, and returns its number. */
int64_t enter(struct group *group) {
    return group->channel < CHANNELS ? ++channel_at(group->channel)->entered : ++group->entered;
}

void complete(int index, int64_t seq) {
    struct channel *channel = channel_at(index);
    if (seq > channel->completed) channel->completed = seq; /* requests finish in any order */
}

/* Python's recorder calls these, so that each recorder knows what the other has made. */

EXPORTED int64_t *ddp_histories(void) { return histories; }

EXPORTED const struct group *ddp_find_group(word handle) { return find_group(handle); }

EXPORTED void ddp_forget_group(word handle) { forget_group(handle); }

EXPORTED void ddp_keep_group(word handle, const struct group *given) {
    struct group group = *given;
    group.members_key = group.channel < CHANNELS ? channel_at(group.channel)->group : NONE;
    keep(handle, group);
}
