/* The compiled twin of unwatched.py. */
#include <mpi.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static void load_batch(void) {
  while (access("go", F_OK)) usleep(200000); /* stall */
}

int main(int argc, char **argv) {
  int rank, go = 0;
  char name[32];
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Barrier(MPI_COMM_WORLD);
  snprintf(name, sizeof name, "running-%d", rank);
  FILE *file = fopen(name, "w");
  fprintf(file, "%d", getpid());
  fclose(file);

  if (!strcmp(argv[1], "stall") && rank == 1) load_batch();
  if (!strcmp(argv[1], "mismatch") && rank == 0) MPI_Barrier(MPI_COMM_WORLD); /* mismatch */
  for (long step = 0; !go; step++) {
    go = step % 100 == 0 && !access("go", F_OK);
    MPI_Allreduce(MPI_IN_PLACE, &go, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
  }
  return MPI_Finalize();
}
