/* What the compiled recorder costs a call.
 *
 * ddp watch -- mpirun -n 2 compiled_cost
 *
 * Watched and plain calls take turns in one job: the plain ones are taken straight from MPI's
 * library, which passes the recorder by.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#define ROUNDS 101
#define REPEATS 2000
#define WORLD MPI_COMM_WORLD
#define CALL(name, ...)                                                                            \
    ({                                                                                             \
        static __typeof__(MPI_##name) *plain;                                                      \
        if (!plain) plain = dlsym(mpi, "PMPI_" #name);                                             \
        (watched ? MPI_##name : plain)(__VA_ARGS__);                                               \
    })

static void *mpi;
static int rank, peer;
static float values[1], others[1];

static void barrier(int watched) { CALL(Barrier, WORLD); }

static void allreduce(int watched) {
    CALL(Allreduce, MPI_IN_PLACE, values, 1, MPI_FLOAT, MPI_SUM, WORLD);
}

static void send_and_receive(int watched) {
    CALL(Send, values, 1, MPI_FLOAT, peer, 0, WORLD);
    CALL(Recv, others, 1, MPI_FLOAT, peer, 0, WORLD, MPI_STATUS_IGNORE);
}

static void exchange(int watched) {
    MPI_Request requests[2];
    CALL(Irecv, others, 1, MPI_FLOAT, peer, 0, WORLD, &requests[0]);
    CALL(Isend, values, 1, MPI_FLOAT, peer, 0, WORLD, &requests[1]);
    CALL(Waitall, 2, requests, MPI_STATUSES_IGNORE);
}

static void probe(int watched) { CALL(Iprobe, peer, 1, WORLD, &(int){0}, MPI_STATUS_IGNORE); }

static double microseconds(void (*work)(int), int watched) {
    barrier(0);
    double started = MPI_Wtime();
    for (int i = 0; i < REPEATS; i++) work(watched);
    return 1e6 * (MPI_Wtime() - started) / REPEATS;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double *times) {
    qsort(times, ROUNDS, sizeof *times, ascending);
    return times[ROUNDS / 2];
}

static void measure(const char *name, void (*work)(int), int calls) {
    double plain[ROUNDS], added[ROUNDS], times[2];
    for (int round = 0; round < ROUNDS; round++) {
        for (int turn = round; turn < round + 2; turn++)
            times[turn % 2] = microseconds(work, turn % 2) / calls;
        plain[round] = times[0], added[round] = times[1] - times[0];
    }
    if (rank == 0)
        printf("C: %-23s %5.2f us plain, %5.2f us added\n", name, median(plain), median(added));
}

int main(void) {
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(WORLD, &rank);
    peer = 1 - rank;
    const char *(*loaded)(void) = dlsym(RTLD_DEFAULT, "ddp_loaded_recorder");
    if (!loaded || !loaded()) {
        fputs("The recorder is not loaded. Run this under `ddp watch`.\n", stderr);
        MPI_Abort(WORLD, 2);
    }
    Dl_info library;
    dladdr(dlsym(RTLD_NEXT, "PMPI_Wtime"), &library);
    mpi = dlopen(library.dli_fname, RTLD_LAZY);
    measure("Barrier", barrier, 1);
    measure("Allreduce, 4 B", allreduce, 1);
    measure("Send, Recv", send_and_receive, 2);
    measure("Isend, Irecv, Waitall", exchange, 3);
    measure("Iprobe, in vain", probe, 1);
    MPI_Finalize();
}
