/* single.c trains in one process. trainer.c is the same with DiLoCo over TCP, and with checkpoints. */

#include <gradwire/gradwire.h>
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

static int fail(const char* message) {
  fprintf(stderr, "%s\n", message);
  return 1;
}

int main(int argc, char** argv) {
  static struct Model net, grad;
  char* rest = "";
  const long steps = argc > 1 ? strtol(argv[1], &rest, 10) : 600;
  if (argc > 2 || *rest != '\0' || steps < 1) return fail("Give it a number of steps, or nothing.");

  gradwire_error error = {0};
  gradwire_world* world = gradwire_tcp(NULL, &error);
  gradwire_parameters* params = gradwire_host_parameters(world, GRADWIRE_F32, &error);
  gradwire_add(params, &(gradwire_tensor){"weight", net.weight, grad.weight, .shape = {rows, cols}}, &error);
  gradwire_add(params, &(gradwire_tensor){"bias", net.bias, grad.bias, .shape = {rows}}, &error);
  gradwire_strategy* diloco = gradwire_diloco(world, params, "adamw:lr=0.01", "period=30", &error);
  gradwire_checkpoints* checkpoints = gradwire_checkpoints_in(diloco, "checkpoints", NULL, &error);
  gradwire_resume(checkpoints, NULL, &error);
  for (long step = gradwire_steps(diloco); step < steps && !error.code; ++step) {
    backward(&net, &grad, step, gradwire_rank(world));
    gradwire_step(diloco, batch, NULL, NULL, &error);
    if (step % 100 == 99) gradwire_start_save(checkpoints, step + 1, &error);
  }
  gradwire_flush(diloco, NULL, &error);
  if (gradwire_close(world, &error)) return fail(error.message);

  print_model(&net);
  return 0;
}
