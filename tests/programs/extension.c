/* A library that calls MPI for a Python program, as h5py's and PETSc's do. */
#include <mpi.h>
#include <stddef.h>
#include <stdint.h>

#define COMM(handle) ((MPI_Comm)(intptr_t)(handle))

int start(void) {
    int rank;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    return rank;
}

intptr_t world(void) { return (intptr_t)MPI_COMM_WORLD; }

intptr_t sum(intptr_t comm) {
    int values[2000] = {1};
    MPI_Allreduce(MPI_IN_PLACE, values, 2000, MPI_INT, MPI_SUM, COMM(comm));
    return values[0];
}

intptr_t barrier(intptr_t comm) { return MPI_Barrier(COMM(comm)); }

intptr_t split(intptr_t comm, intptr_t colour) {
    MPI_Comm made;
    MPI_Comm_split(COMM(comm), colour, 0, &made);
    return (intptr_t)made;
}

/* with_extension.py has the same calls in Python. */
intptr_t exchange(intptr_t handle) {
    MPI_Comm comm = COMM(handle), copy, grouped;
    MPI_Group group;
    MPI_Win win;
    MPI_File file;
    double values[6] = {0}, others[6] = {0};
    int counts[] = {2, 2, 2};
    MPI_Bcast(values, 6, MPI_DOUBLE, 1, comm);
    MPI_Reduce(values, others, 6, MPI_DOUBLE, MPI_MAX, 0, comm);
    MPI_Allgather(values, 2, MPI_DOUBLE, others, 2, MPI_DOUBLE, comm);
    MPI_Reduce_scatter(values, others, counts, MPI_DOUBLE, MPI_SUM, comm);
    MPI_Reduce_scatter_block(values, others, 2, MPI_DOUBLE, MPI_SUM, comm);
    MPI_Comm_dup(comm, &copy);
    MPI_Comm_group(copy, &group);
    MPI_Comm_create_group(copy, group, 0, &grouped);
    MPI_Win_allocate(8, 1, MPI_INFO_NULL, grouped, &(void *){NULL}, &win);
    MPI_Win_fence(0, win);
    MPI_Win_free(&win);
    MPI_File_open(grouped, "field.bin", MPI_MODE_CREATE | MPI_MODE_RDWR, MPI_INFO_NULL, &file);
    MPI_File_write_at_all(file, 0, values, 6, MPI_DOUBLE, MPI_STATUS_IGNORE);
    MPI_File_close(&file);
    MPI_Comm_free(&copy);
    return (intptr_t)grouped;
}
