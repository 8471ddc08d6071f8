// gradwire-train: trains an image classifier.

#include "../common/launch.hpp"
#include "host_engine.hpp"
#include "worker_on.hpp"

void train::ImageJob::work_on_host(gradwire::AnyBackend& world) const {
  HostEngine engine;
  WorkerOn<gradwire::Host> worker(*this, world, engine);
  run(worker);
}

int main(int argc, char** argv) {
  train::ImageSettings images;
  return train::run_program(
      "gradwire-train",
      [&](train::Settings& settings) { return train::parse_settings(argc, argv, settings, images); },
      [&](const train::Settings& settings) { return std::make_unique<train::ImageJob>(settings, images); });
}
