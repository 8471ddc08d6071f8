/* single.c trains in one process. trainer.c is the same with DiLoCo over TCP, and with checkpoints. */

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

  for (long step = 0; step < steps; ++step) {
    backward(&net, &grad, step, 0);
    descend(&net, &grad, 0.1f);
  }

  print_model(&net);
  return 0;
}
