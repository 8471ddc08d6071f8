#include "host_engine.hpp"
#include "worker_on.hpp"

std::string train::checked_codec(const std::string& spec) { return gradwire::parse_codec(spec).describe(); }

void train::run_on_host(const Job& job, gradwire::AnyBackend& world) {
  HostEngine engine;
  WorkerOn<gradwire::Host> worker(job, world, engine);
  job.run(worker);
}

void train::serve(const Job& job, gradwire::AnyBackend& world) {
  gradwire::Parameters<> none;
  strategy_of(job.settings(), world, none).serve();
}
