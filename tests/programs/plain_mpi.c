/* Plain MPI programs on 3 ranks, which know nothing of the watchdog.
 *
 * Each case gives the right verdict: the cause, the culprits, and the call that is waited in.
 * A line that ends in a "here" comment must be in each culprit's stack.
 */
#define _GNU_SOURCE
#include <mpi.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define CASE(name, verdict) __attribute__((noinline)) void name(void); \
    __attribute__((constructor)) static void offer_##name(void) { offer(#name, name); } \
    void name(void)
#define WORLD MPI_COMM_WORLD
#define LARGE (1 << 18)
#define CHECK(condition) if (!(condition)) MPI_Abort(WORLD, __LINE__)

static struct { const char *name; void (*run)(void); } cases[64];
static int case_count, rank, size, left, right;
static double values[LARGE], others[LARGE];

static void offer(const char *name, void (*run)(void)) {
    cases[case_count].name = name, cases[case_count++].run = run;
}

static void reduce(MPI_Comm comm) {
    MPI_Allreduce(MPI_IN_PLACE, values, 50000, MPI_DOUBLE, MPI_SUM, comm);
}

/* A few healthy steps. It is true on that rank alone. */
static int is_at_fault(int culprit) {
    for (int step = 0; step < 3; step++) reduce(WORLD);
    return rank == culprit;
}

static void compute(double seconds) {
    for (double end = MPI_Wtime() + seconds; MPI_Wtime() < end;) {}
}

/* Computes until the test deletes the file, as in pauses.py. */
static void busy_pause(void) {
    char name[32];
    snprintf(name, sizeof name, "pause-%d", getpid());
    fclose(fopen(name, "w"));
    while (!access(name, F_OK)) compute(0.001);
}

static MPI_Comm bridge(void) {
    MPI_Comm side, inter;
    MPI_Comm_split(WORLD, rank > 0, 0, &side);
    MPI_Intercomm_create(side, 0, WORLD, rank == 0, 7, &inter);
    return inter;
}

static MPI_File shared_file(void) {
    MPI_File file;
    MPI_File_open(WORLD, "field.bin", MPI_MODE_CREATE | MPI_MODE_RDWR, MPI_INFO_NULL, &file);
    return file;
}

static MPI_Win window(void) {
    MPI_Win made;
    double *memory;
    MPI_Win_allocate(64, 8, MPI_INFO_NULL, WORLD, &memory, &made);
    return made;
}

CASE(blocked, "stalled 2 allreduce") {
    if (is_at_fault(2)) pause(); // here
    reduce(WORLD);
}

CASE(late_before_init, "stalled 1 init") {}

CASE(stopped, "stopped 1 allreduce") {
    if (is_at_fault(1)) raise(SIGSTOP); // here
    reduce(WORLD);
}

CASE(waits_for_its_child, "stalled 1 allreduce") {
    if (is_at_fault(1)) fork() ? wait(NULL) : pause(); // here
    reduce(WORLD);
}

CASE(blame_crosses_communicators, "stalled 2 bcast") {
    MPI_Comm pair;
    MPI_Comm_split(WORLD, rank > 0, -rank, &pair);
    if (rank == 2) pause(); // here
    MPI_Bcast(values, 4, MPI_DOUBLE, 0, pair);
    reduce(WORLD);
}

CASE(waitall_spares_the_peer_that_answered, "stalled 2 irecv") {
    MPI_Request requests[2];
    for (int peer = 1; peer < 3 && rank == 0; peer++)
        MPI_Irecv(values + peer, 1, MPI_DOUBLE, peer, 0, WORLD, &requests[peer - 1]);
    if (rank == 0) MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    if (rank == 1) MPI_Send(values, 1, MPI_DOUBLE, 0, 0, WORLD);
    pause(); // here
}

CASE(pollers_are_waiting, "stalled 1 ibarrier") {
    MPI_Request request;
    if (rank == 1) pause(); // here
    MPI_Ibarrier(WORLD, &request);
    for (int done = 0; !done; usleep(5000 * rank)) MPI_Test(&request, &done, MPI_STATUS_IGNORE);
}

CASE(killed, "crashed 1 -") {
    if (is_at_fault(1)) raise(SIGKILL);
    reduce(WORLD);
}

CASE(segfault, "crashed 2 -") {
    volatile int *volatile nowhere = NULL;
    if (is_at_fault(2)) *nowhere = 1; // here
    reduce(WORLD);
}

CASE(calls_mpi_abort, "crashed 1 -") {
    if (is_at_fault(1)) MPI_Abort(WORLD, 7); // here
    reduce(WORLD);
}

CASE(mpi_gives_up_on_an_argument, "crashed 2 -") {
    if (is_at_fault(2)) MPI_Bcast(values, -1, MPI_DOUBLE, 0, MPI_COMM_SELF); // here
    reduce(WORLD);
}

CASE(finalizes_early, "exited 0 allreduce") {
    if (!is_at_fault(0)) reduce(WORLD);
}

CASE(has_an_extra_batch, "exited 0,2 allreduce") {
    if (is_at_fault(1)) reduce(WORLD);
}

CASE(exits_without_finalize, "exited 2 allreduce") {
    if (is_at_fault(2)) exit(0); // here
    reduce(WORLD);
}

CASE(exits_while_the_others_compute, "exited 2 -") {
    if (is_at_fault(2)) exit(0); // here
    compute(600);
}

CASE(exits_with_an_error, "exited 1 -") {
    if (is_at_fault(1)) exit(3); // here
    compute(600);
}

CASE(the_sender_sent_one_message_fewer, "exited 1 recv") {
    if (rank == 1) MPI_Send(values, 1, MPI_DOUBLE, 0, 0, WORLD);
    for (int i = 0; i < 2 && rank == 0; i++)
        MPI_Recv(values, 1, MPI_DOUBLE, 1, 0, WORLD, MPI_STATUS_IGNORE);
}

CASE(collective_on_rank_zero_only, "mismatch 0 allreduce") {
    if (is_at_fault(0)) MPI_Bcast(values, LARGE, MPI_DOUBLE, 0, WORLD); // here
    reduce(WORLD);
}

CASE(bcast_of_another_type, "mismatch 2 bcast") {
    MPI_Bcast(values, 16, rank == 2 ? MPI_INT : MPI_FLOAT, 0, WORLD); // here
}

CASE(reduce_scatter_with_another_operator, "mismatch 1 reduce_scatter") {
    int counts[] = {2, 2, 2};
    MPI_Op op = rank == 1 ? MPI_MAX : MPI_SUM;
    MPI_Reduce_scatter(values, others, counts, MPI_DOUBLE, op, WORLD); // here
}

CASE(a_mismatch_long_gone_from_the_journal, "mismatch 2 -") {
    MPI_Bcast(values, 16, rank == 2 ? MPI_INT : MPI_FLOAT, 0, WORLD);
    for (int i = 0; i < 500; i++) MPI_Barrier(WORLD);
}

CASE(skips_a_fence, "mismatch 1 win_fence") {
    MPI_Win win = window();
    if (rank != 1) MPI_Win_fence(0, win);
    MPI_Barrier(WORLD); // here
}

CASE(collective_write_on_rank_zero_only, "mismatch 0 -") {
    MPI_File file = shared_file();
    if (rank == 0)
        MPI_File_write_at_all(file, 0, values, LARGE, MPI_DOUBLE, MPI_STATUS_IGNORE); // here
    MPI_Barrier(WORLD);
    MPI_File_close(&file);
}

CASE(everyone_sends_first, "deadlock 0,1,2 send") {
    MPI_Send(values, LARGE, MPI_DOUBLE, right, 0, WORLD); // here
    MPI_Recv(values, LARGE, MPI_DOUBLE, left, 0, WORLD, MPI_STATUS_IGNORE);
}

CASE(both_sides_of_a_bridge_receive_first, "deadlock 0,1 recv") {
    MPI_Comm inter = bridge();
    if (rank < 2) MPI_Recv(values, 1, MPI_DOUBLE, 0, 0, inter, MPI_STATUS_IGNORE); // here
    MPI_Barrier(inter);
}

CASE(a_persistent_send_is_never_started, "deadlock 0,1 -") {
    MPI_Request request;
    if (rank == 0) MPI_Send_init(values, 1, MPI_DOUBLE, 1, 0, WORLD, &request);
    else MPI_Recv_init(values, 1, MPI_DOUBLE, rank == 1 ? 0 : MPI_PROC_NULL, 0, WORLD, &request);
    for (int step = 0; step < 3; step++) {
        if (rank || step < 2) MPI_Start(&request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        MPI_Barrier(WORLD);
    }
}

CASE(rank_zero_evaluates_for_long, "healthy") {
    if (is_at_fault(0)) busy_pause();
    reduce(WORLD);
}

static void finalize(void) { MPI_Finalize(); }

CASE(finalizes_in_an_exit_handler_after_a_child_has_exited, "healthy") {
    if (is_at_fault(1)) fork() ? (void)wait(NULL) : exit(9);
    CHECK(system("true") == 0);
    reduce(WORLD);
    atexit(finalize);
    exit(0);
}

static void *use_a_copy(void *copy) {
    MPI_Barrier(*(MPI_Comm *)copy);
    MPI_Comm_free(copy);
    return NULL;
}

CASE(many_communicators_and_threads, "healthy") {
    for (int i = 0; i < 600; i++) {
        MPI_Comm copy;
        pthread_t thread;
        MPI_Comm_dup(WORLD, &copy);
        pthread_create(&thread, NULL, use_a_copy, &copy);
        pthread_join(thread, NULL);
    }
}

static void spell_equal_calls_differently(void) {
    MPI_Datatype pair;
    MPI_Type_contiguous(2, MPI_DOUBLE, &pair);
    MPI_Type_commit(&pair);
    MPI_Bcast(values, (int[]){2, 4, 32}[rank], (MPI_Datatype[]){pair, MPI_DOUBLE, MPI_BYTE}[rank], 0,
              WORLD);
    MPI_Bcast(values, 0, rank ? MPI_INT : MPI_DOUBLE, 1, WORLD);
    values[0] = others[0] = rank + 1;
    MPI_Gather(rank ? (void *)values : MPI_IN_PLACE, rank ? 1 : 0, rank ? MPI_DOUBLE : MPI_INT,
               others, rank ? 0 : 1, MPI_DOUBLE, 0, WORLD);
    CHECK(rank || others[0] + others[1] + others[2] == 6);
    MPI_Scatter(values, rank ? 0 : 1, pair, rank ? (void *)others : MPI_IN_PLACE, rank ? 2 : 0,
                MPI_DOUBLE, 0, WORLD);
    struct { double value; int rank; } best = {-rank, rank};
    MPI_Allreduce(MPI_IN_PLACE, &best, 1, MPI_DOUBLE_INT, MPI_MINLOC, WORLD);
    CHECK(best.rank == 2);
    MPI_Type_free(&pair);
    (rank ? MPI_Barrier : PMPI_Barrier)(WORLD);
}

static void complete_requests_in_every_way(void) {
    enum { HALF = 20, ALL = 2 * HALF };
    for (int way = 0; way < 6; way++) {
        MPI_Request requests[ALL];
        int sent[HALF], got[HALF], indices[ALL], flag, count;
        for (int i = 0; i < HALF; i++) {
            sent[i] = 100 * rank + i;
            MPI_Irecv(&got[i], 1, MPI_INT, left, i, WORLD, &requests[i]);
            MPI_Isend(&sent[i], 1, MPI_INT, right, i, WORLD, &requests[HALF + i]);
        }
        for (int done = 0; done < ALL; done += count) {
            if (way == 0) MPI_Waitall(count = ALL, requests, MPI_STATUSES_IGNORE);
            if (way == 1) count = !MPI_Waitany(ALL, requests, indices, MPI_STATUS_IGNORE);
            if (way == 2) MPI_Waitsome(ALL, requests, &count, indices, MPI_STATUSES_IGNORE);
            if (way == 3) MPI_Testall(ALL, requests, &flag, MPI_STATUSES_IGNORE), count = ALL * flag;
            if (way == 4) MPI_Testany(ALL, requests, indices, &count, MPI_STATUS_IGNORE);
            if (way == 5) MPI_Testsome(ALL, requests, &count, indices, MPI_STATUSES_IGNORE);
        }
        for (int i = 0; i < HALF; i++) CHECK(got[i] == 100 * left + i);
    }
    int got = -1;
    MPI_Sendrecv(&rank, 1, MPI_INT, right, 1, &got, 1, MPI_INT, left, 1, WORLD, MPI_STATUS_IGNORE);
    CHECK(got == left);
}

static void start_persistent_collectives_in_any_order(void) {
#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
    MPI_Request requests[2];
    int total = 1, odd = rank == 1;
    MPI_Allreduce_init(MPI_IN_PLACE, &total, 1, MPI_INT, MPI_SUM, WORLD, MPI_INFO_NULL, requests + odd);
    MPI_Bcast_init(values, 8, MPI_DOUBLE, 0, WORLD, MPI_INFO_NULL, requests + !odd);
    for (int step = 0; step < 3; step++) {
        MPI_Startall(2, requests);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    }
    CHECK(total == 27);
    MPI_Request_free(&requests[0]), MPI_Request_free(&requests[1]);
#endif
}

static void use_windows_files_and_bridges(void) {
    MPI_Win win = window();
    MPI_Win_fence(0, win);
    MPI_Put(values, 1, MPI_DOUBLE, right, 0, 1, MPI_DOUBLE, win);
    MPI_Win_fence(0, win);
    MPI_Win_free(&win);

    MPI_File file = shared_file();
    if (rank == 1) MPI_File_write_all(file, values, 0, MPI_DOUBLE, MPI_STATUS_IGNORE);
    else MPI_File_write_at_all(file, 8 * rank, values, 1, MPI_DOUBLE, MPI_STATUS_IGNORE);
    if (rank == 0) MPI_File_write_at(file, 64, values, 1, MPI_DOUBLE, MPI_STATUS_IGNORE);
    MPI_File_close(&file);

    MPI_Comm inter = bridge(), merged;
    int number = rank ? 0 : 42;
    MPI_Bcast(&number, 1, MPI_INT, rank ? 0 : MPI_ROOT, inter);
    MPI_Intercomm_merge(inter, rank > 0, &merged);
    MPI_Allreduce(MPI_IN_PLACE, &number, 1, MPI_INT, MPI_SUM, merged);
    CHECK(number == 126);
}

CASE(every_kind_of_call, "healthy") {
    spell_equal_calls_differently();
    complete_requests_in_every_way();
    start_persistent_collectives_in_any_order();
    use_windows_files_and_bridges();
}

/* Runs until it is ended from outside, or until there is a file "block". */
CASE(steady, "-") {
    char name[32];
    reduce(WORLD);
    snprintf(name, sizeof name, "running-%d", rank);
    FILE *file = fopen(name, "w");
    fprintf(file, "%d", getpid()), fclose(file);
    for (;; usleep(20000)) {
        if (rank == 1 && !access("block", F_OK)) pause();
        reduce(WORLD);
    }
}

int main(int count, char **arguments) {
    int level;
    const char *launched_as = getenv("OMPI_COMM_WORLD_RANK") ?: getenv("PMI_RANK");
    if (!strcmp(arguments[1], "late_before_init") && !strcmp(launched_as, "1")) pause();
    MPI_Init_thread(&count, &arguments, MPI_THREAD_SERIALIZED, &level);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    left = (rank + size - 1) % size, right = (rank + 1) % size;
    for (int i = 0; i < case_count; i++)
        if (!strcmp(arguments[1], cases[i].name)) cases[i].run();
    MPI_Finalize();
    return 0;
}
