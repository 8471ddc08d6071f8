/* Prints the sum of rank + 1 over all processes: mpi_job start | adopt | fail
 * With "fail", rank 1 closes its world with an error, and the others must hear of that. */

#include <gradwire/gradwire.h>
#include <mpi.h>
#include <stdio.h>
#include <string.h>

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  const bool adopts = strcmp(argv[1], "adopt") == 0;
  MPI_Comm comm = MPI_COMM_WORLD;
  if (adopts) MPI_Init(&argc, &argv);

  gradwire_error error = {0};
  gradwire_world* world = gradwire_mpi(adopts ? &comm : NULL, NULL, &error);
  int32_t sum = gradwire_rank(world) + 1;
  if (sum == 2 && strcmp(argv[1], "fail") == 0) gradwire_barrier(NULL, &error);
  gradwire_all_reduce(world, &sum, 1, GRADWIRE_I32, GRADWIRE_SUM, &error);
  if (gradwire_close(world, &error)) {
    fprintf(stderr, "%s\n", error.message);
    return 1;
  }

  if (adopts) MPI_Finalize();
  int finalized = 0;
  MPI_Finalized(&finalized);
  printf("%d\n", finalized ? sum : -1);
  return 0;
}
