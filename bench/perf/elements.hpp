#pragma once

// The collectives for an element type that is chosen at run time.

#include <gradwire/comm/backend.hpp>
#include <span>
#include <string>
#include <string_view>

namespace perf {

struct Call {
  std::string_view collective;
  std::span<std::byte> in, out;  ///< A collective that works in place takes `out`.
  gradwire::Op op;
  int root;
};

struct ElementType {
  std::size_t size;
  double tolerance;  ///< Relative, of a mean.
  void (*run)(gradwire::AnyBackend&, const Call&);
  /// Integers round toward zero, and wrap.
  void (*store)(double value, std::byte* to);
  double (*load)(const std::byte* from);
};

/// By its name in nccl-tests.
const ElementType& element_type(const std::string& name);

}  // namespace perf
