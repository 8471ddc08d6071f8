/* Fits y = 2 x - 3, with each rank on its own share of the points: mpiexec -n 2 c_trainer [CODEC] */

#include <stdio.h>

#include "parallel.h"

enum { points = 101, steps = 400 };

/* Returns the number of points that it used. */
static int backward(const float* weights, float* gradient, int first, int stride) {
  int used = 0;
  gradient[0] = gradient[1] = 0;
  for (int i = first; i < points; i += stride, ++used) {
    const float x = (float)i / 50 - 1, error = weights[0] * x + weights[1] - (2 * x - 3);
    gradient[0] += error * x;
    gradient[1] += error;
  }
  for (int i = 0; i < 2 && used > 0; ++i) gradient[i] /= (float)used;
  return used;
}

int main(int argc, char** argv) {
  float weights[2] = {0}, gradient[2] = {0};
  struct Parallel* parallel = NULL;
  enum ParallelStatus status = parallel_start(&parallel, weights, gradient, 2, argc > 1 ? argv[1] : "none");

  for (int step = 0; step < steps && status <= parallel_skipped; ++step) {
    const int samples = backward(weights, gradient, parallel_rank(parallel), parallel_size(parallel));
    status = parallel_average(parallel, samples);
    for (int i = 0; i < 2 && status == parallel_ok; ++i) weights[i] -= 0.1f * gradient[i];
  }

  if (status > parallel_skipped) {
    fprintf(stderr, "%s\n", parallel_error(parallel));
  } else if (status == parallel_skipped) {
    fprintf(stderr, "training has diverged.\n");
  } else if (parallel_rank(parallel) == 0) {
    printf("weights = %.3f %.3f\n", weights[0], weights[1]);
  }
  parallel_end(parallel);
  return status != parallel_ok;
}
