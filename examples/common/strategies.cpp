#include "strategies.hpp"

#include "job.hpp"

namespace train {

template gradwire::AnyOptimizer outer_optimizer_of<gradwire::Host>(const StrategySettings&);
template gradwire::AnyStrategy strategy_of(const Settings&, gradwire::AnyBackend&, gradwire::Parameters<>&);

std::string codec_specs() { return std::string(gradwire::codec_specs); }
std::string checked_codec(const std::string& spec) { return gradwire::parse_codec(spec).describe(); }

void serve(const Job& job, gradwire::AnyBackend& world) {
  gradwire::Parameters<> none;
  strategy_of(job.settings(), world, none).serve();
}

}  // namespace train
