#include "parallel.h"

#include <gradwire/gradwire.hpp>
#include <gradwire/mpi.hpp>
#include <new>
#include <optional>
#include <string>

namespace gw = gradwire;

struct Parallel {
  std::optional<gw::Mpi> world;
  std::optional<gw::GradientSync<gw::Mpi, gw::AnyCodec>> sync;
  std::string error;

  /// No exception may pass into C.
  template <std::invocable Work>
  ParallelStatus guarded(const Work& work) noexcept try {
    return work();
  } catch (const std::exception& cause) {
    error = cause.what();
    return dynamic_cast<const gw::InvalidArgument*>(&cause) != nullptr ? parallel_bad_argument
                                                                       : parallel_failed;
  }
};

ParallelStatus parallel_start(Parallel** parallel, float* weights, float* gradient, size_t count,
                              const char* codec) {
  Parallel* self = *parallel = new (std::nothrow) Parallel;
  if (self == nullptr) return parallel_failed;
  return self->guarded([&] {
    gw::Parameters params;
    params.add("weights", std::span(weights, count), std::span(gradient, count));
    const gw::AnyCodec parsed = gw::parse_codec(codec);
    self->sync.emplace(self->world.emplace(), params, parsed);
    return parallel_ok;
  });
}

int parallel_rank(const Parallel* parallel) { return parallel->world->rank(); }
int parallel_size(const Parallel* parallel) { return parallel->world->size(); }

ParallelStatus parallel_average(Parallel* parallel, int samples) {
  return parallel->guarded([&] {
    return parallel->sync.value().average({.samples = samples}).applied ? parallel_ok : parallel_skipped;
  });
}

const char* parallel_error(const Parallel* parallel) {
  return parallel != nullptr ? parallel->error.c_str() : "out of memory";
}
void parallel_end(Parallel* parallel) { delete parallel; }
