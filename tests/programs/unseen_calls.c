/* A healthy job in which rank 1 makes one barrier past the recorder, and then keeps the others
 * waiting until the test deletes its file, as in pauses.py. A macro chooses what gives it away.
 *
 * With -DLIBRARY it is a profiler with a wrapper for Fortran, or with -DBINDING as well a binding
 * that does not ask the loader for MPI's functions.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

void mpi_barrier_(void);

#if defined(LIBRARY) && !defined(BINDING)
int MPI_Finalize(void) { return PMPI_Finalize(); }

/* It measures by a barrier of its own, before the program's. */
int MPI_Barrier(MPI_Comm comm) { return PMPI_Barrier(comm), PMPI_Barrier(comm); }

void mpi_barrier_(void) {
    for (volatile int i = 0; i < 2; i++) PMPI_Barrier(MPI_COMM_WORLD);
}
#else
static void unseen_barrier(void) {
    Dl_info library;
    dladdr(dlsym(RTLD_DEFAULT, "PMPI_Wtime"), &library);
    int (*barrier)(MPI_Comm) = dlsym(dlopen(library.dli_fname, RTLD_LAZY), "PMPI_Barrier");
    barrier(MPI_COMM_WORLD);
}
#endif

#ifdef BINDING
void pmpi_barrier_(void) { unseen_barrier(); }
void mpi_barrier_(void) { unseen_barrier(); }
#endif

#ifndef LIBRARY
int main(int count, char **arguments) {
    int rank;
    char name[32];
#ifdef SESSION
    MPI_Session session;
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
#endif
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
#if defined(FORTRAN)
    if (rank == 1) mpi_barrier_();
#elif defined(LATER_FUNCTION)
    if (count > 9) MPI_Barrier_init(MPI_COMM_WORLD, MPI_INFO_NULL, &(MPI_Request){0});
    if (rank == 1) unseen_barrier();
#else
    if (rank == 1) unseen_barrier();
#endif
    if (rank != 1) MPI_Barrier(MPI_COMM_WORLD);
    MPI_Bcast(&count, 1, MPI_INT, 0, MPI_COMM_WORLD);
    snprintf(name, sizeof name, "pause-%d", getpid());
    if (rank == 1) fclose(fopen(name, "w"));
    while (!access(name, F_OK)) usleep(20000);
    MPI_Bcast(&count, 1, MPI_INT, 1, MPI_COMM_WORLD);
#ifdef SESSION
    MPI_Session_finalize(&session);
#endif
    return MPI_Finalize();
}
#endif
