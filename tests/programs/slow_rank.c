/* Rank 1 of a ring is slow, until there is a file "go". */
#include <mpi.h>
#include <unistd.h>

int main(int count, char **arguments) {
    int rank, size, told = 0, value = 0;
    MPI_Init(&count, &arguments);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    while (!told) {
        usleep(20000);
        told = !access("go", F_OK);
        MPI_Allreduce(MPI_IN_PLACE, &told, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
        if (rank == 1) usleep(80000);
        MPI_Sendrecv_replace(&value, 1, MPI_INT, (rank + 1) % size, 0, (rank + size - 1) % size, 0,
                             MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
    MPI_Finalize();
    return 0;
}
