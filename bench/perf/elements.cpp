#include "elements.hpp"

#include <cstring>
#include <map>

namespace perf {
namespace {

namespace gw = gradwire;

/// Each rank sends to the next. Even ranks send first, so that no circle of them waits.
template <class T>
void pass_on(gw::AnyBackend& world, std::span<T> in, std::span<T> out) {
  const int next = (world.rank() + 1) % world.size();
  if (world.rank() % 2 == 0) world.send(in, next);
  world.recv(out, (world.rank() + world.size() - 1) % world.size());
  if (world.rank() % 2 == 1) world.send(in, next);
}

template <class T>
void run(gw::AnyBackend& world, const Call& call) {
  const std::span<T> in = gw::detail::elements_in<T>(call.in);
  const std::span<T> out = gw::detail::elements_in<T>(call.out);
  if (call.collective == "all_reduce") return world.all_reduce(out, call.op);
  if (call.collective == "all_gather") return world.all_gather(in, out);
  if (call.collective == "reduce_scatter") return world.reduce_scatter(in, out, call.op);
  if (call.collective == "all_to_all") return world.all_to_all(in, out);
  if (call.collective == "broadcast") return world.broadcast(out, call.root);
  pass_on(world, in, out);
}

template <class T>
ElementType describe(double tolerance = 0) {
  using Through =
      std::conditional_t<std::is_integral_v<T>, std::int64_t, std::conditional_t<gw::Real<T>, T, float>>;
  const auto store = [](double value, std::byte* to) {
    const auto element = static_cast<T>(static_cast<Through>(value));
    std::memcpy(to, &element, sizeof element);
  };
  const auto load = [](const std::byte* from) {
    return static_cast<double>(static_cast<Through>(*reinterpret_cast<const T*>(from)));
  };
  return {sizeof(T), tolerance, &run<T>, store, load};
}

}  // namespace

const ElementType& element_type(const std::string& name) {
  static const std::map<std::string, ElementType> types{
      {"int8", describe<std::int8_t>()},   {"uint8", describe<std::uint8_t>()},
      {"int32", describe<std::int32_t>()}, {"uint32", describe<std::uint32_t>()},
      {"int64", describe<std::int64_t>()}, {"uint64", describe<std::uint64_t>()},
      {"half", describe<gw::Half>(1e-3)},  {"bfloat16", describe<gw::BFloat16>(1e-2)},
      {"float", describe<float>(1e-5)},    {"double", describe<double>(1e-13)}};
  return types.at(name);
}

}  // namespace perf
