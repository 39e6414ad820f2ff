/* Rank 0 of 3 takes each kind of lock and makes each kind of send. All then wait for a file "go". */
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

int main(void) {
    int rank, *memory;
    char name[32];
    MPI_Comm reversed;
    MPI_Request requests[2];
    MPI_Win win;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_split(MPI_COMM_WORLD, 0, -rank, &reversed);
    MPI_Win_allocate(4, 4, MPI_INFO_NULL, reversed, &memory, &win);
    if (rank == 0) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, win), MPI_Win_unlock(0, win);
        MPI_Win_lock(MPI_LOCK_SHARED, 1, 0, win), MPI_Win_unlock(1, win);
        MPI_Win_lock_all(0, win), MPI_Win_unlock_all(win);
        MPI_Send(&rank, 1, MPI_INT, 0, 5, reversed);
        MPI_Isend(&rank, 1, MPI_INT, 0, 6, reversed, &requests[0]);
        MPI_Send_init(&rank, 1, MPI_INT, 0, 7, reversed, &requests[1]);
        MPI_Start(&requests[1]);
        MPI_Request_free(&requests[0]), MPI_Request_free(&requests[1]);
    }
    for (int tag = 5; tag < 8 && rank == 2; tag++)
        MPI_Recv(memory, 1, MPI_INT, 2, tag, reversed, MPI_STATUS_IGNORE);
    MPI_Win_free(&win);

    snprintf(name, sizeof name, "running-%d", rank);
    FILE *file = fopen(name, "w");
    fprintf(file, "%d", getpid()), fclose(file);
    while (access("go", F_OK)) usleep(20000);
    return MPI_Finalize();
}
