/* A C program outside the checkout. It uses each part, and prints those that are missing. */

#include <gradwire/gradwire.h>
#include <stdio.h>

static gradwire_error error;

static void note(const char* part) {
  if (error.code != GRADWIRE_MISSING_PART) return;
  printf("no %s, ", part);
  error.code = GRADWIRE_OK;
}

static void train(gradwire_world* world, void* weights, gradwire_error* own) {
  float gradient[4] = {1, 1, 1, 1};
  gradwire_parameters* params = gradwire_host_parameters(world, GRADWIRE_F32, own);
  gradwire_add(params, &(gradwire_tensor){"w", weights, gradient, .shape = {2, 2}}, own);
  gradwire_save_weights(params, "from_c.safetensors", NULL, &error);
  note("io");
  gradwire_step(gradwire_data_parallel(world, params, "none", "muon:lr=0", NULL, &error), 1, NULL, NULL,
                &error);
  note("muon");
  gradient[0] = gradient[1] = gradient[2] = gradient[3] = 3;
  gradwire_step(gradwire_data_parallel(world, params, "fp16", "sgd:lr=2", NULL, own), 1, NULL, NULL, own);
}

int main(void) {
  gradwire_close(gradwire_tcp(NULL, &error), &error);
  note("tcp");
  gradwire_close(gradwire_mpi(NULL, NULL, &error), &error);
  note("mpi");
  float weights[4] = {0};
  gradwire_run_threads(1, train, weights, NULL, &error);
  printf("%g%s\n", weights[0], error.code ? error.message : "");
  return error.code != GRADWIRE_OK;
}
