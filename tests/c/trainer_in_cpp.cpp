// examples/c_trainer/trainer.c, written against the C++ interface.

#include <gradwire/io.hpp>
#include <gradwire/tcp.hpp>
#include <iostream>

#include "../../examples/c_trainer/model.h"

namespace gw = gradwire;

int main(int argc, char** argv) try {
  static Model net, grad;
  const long steps = argc > 1 ? std::stol(argv[1]) : 600;
  gw::Tcp world;
  gw::Parameters params;
  params.add("weight", {&net.weight[0][0], sizeof net.weight / sizeof(float)},
             {&grad.weight[0][0], sizeof grad.weight / sizeof(float)}, {int{rows}, int{cols}});
  params.add("bias", net.bias, grad.bias);
  gw::DiLoCo diloco(world, params, gw::AdamW{.lr = 0.01f}, {.period = 30});
  gw::Checkpoints checkpoints("checkpoints");
  checkpoints.resume(diloco);
  for (long step = diloco.steps(); step < steps; ++step) {
    backward(&net, &grad, step, world.rank());
    diloco.step({.samples = int{batch}});
    if (step % 100 == 99) checkpoints.start_save(diloco, step + 1);
  }
  diloco.flush();
  checkpoints.wait();
  print_model(&net);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
