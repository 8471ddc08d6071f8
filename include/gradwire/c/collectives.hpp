#pragma once

// The collectives of the C interface.

#include <cstddef>
#include <string_view>

#include "gradwire/c/handles.hpp"
#include "gradwire/c/memory.hpp"

namespace gradwire::detail::c {

/// A call of a collective, with the arguments that all of them have.
class Collective : public Entry {
 public:
  Collective(const char* name, gradwire_world* world, std::size_t count, gradwire_type type,
             gradwire_error* error)
      : Entry(name, error), world_(world), count_(count), type_(type) {}

  [[nodiscard]] AnyBackend& world() const { return required(world_, "the world").backend; }

  [[nodiscard]] View one_part(const void* first, std::string_view what) const {
    return view_from(*this, what, first, count_, dtype_from(*this, type_));
  }
  [[nodiscard]] View all_parts(const void* first, std::string_view what) const {
    return view_from(*this, what, first, count_, dtype_from(*this, type_), world().size());
  }

  [[nodiscard]] Op op_from(gradwire_op op) const {
    static_assert(GRADWIRE_MEAN == static_cast<int>(Op::mean) && GRADWIRE_MAX == static_cast<int>(Op::max));
    require_among(op, GRADWIRE_SUM, GRADWIRE_MAX, "gradwire_op");
    return static_cast<Op>(op);
  }

 private:
  gradwire_world* world_;
  std::size_t count_;
  gradwire_type type_;
};

// NOLINTBEGIN(misc-definitions-in-headers): only the file with GRADWIRE_IMPLEMENTATION includes this
extern "C" {

gradwire_status gradwire_barrier(gradwire_world* world, gradwire_error* error) {
  const Entry call(__func__, error);
  return call.run([&] { call.required(world, "the world").backend.barrier(); });
}

gradwire_status gradwire_wait(gradwire_world* world, gradwire_error* error) {
  const Entry call(__func__, error);
  return call.run([&] { call.required(world, "the world").backend.wait(); });
}

gradwire_status gradwire_all_reduce(gradwire_world* world, void* data, size_t count, gradwire_type type,
                                    gradwire_op op, gradwire_error* error) {
  const Collective call(__func__, world, count, type, error);
  return call.run([&] {
    with_elements([&](auto values) { call.world().all_reduce(values, call.op_from(op)); },
                  call.one_part(data, "the data"));
  });
}

gradwire_status gradwire_broadcast(gradwire_world* world, void* data, size_t count, gradwire_type type,
                                   int root, gradwire_error* error) {
  const Collective call(__func__, world, count, type, error);
  return call.run([&] {
    with_elements([&](auto values) { call.world().broadcast(values, root); },
                  call.one_part(data, "the data"));
  });
}

gradwire_status gradwire_all_gather(gradwire_world* world, const void* in, void* out, size_t count,
                                    gradwire_type type, gradwire_error* error) {
  const Collective call(__func__, world, count, type, error);
  return call.run([&] {
    with_elements([&](auto from, auto to) { call.world().all_gather(from, to); },
                  call.one_part(in, "the input"), call.all_parts(out, "the output"));
  });
}

gradwire_status gradwire_reduce_scatter(gradwire_world* world, const void* in, void* out, size_t count,
                                        gradwire_type type, gradwire_op op, gradwire_error* error) {
  const Collective call(__func__, world, count, type, error);
  return call.run([&] {
    with_elements([&](auto from, auto to) { call.world().reduce_scatter(from, to, call.op_from(op)); },
                  call.all_parts(in, "the input"), call.one_part(out, "the output"));
  });
}

gradwire_status gradwire_all_to_all(gradwire_world* world, const void* in, void* out, size_t count,
                                    gradwire_type type, gradwire_error* error) {
  const Collective call(__func__, world, count, type, error);
  return call.run([&] {
    with_elements([&](auto from, auto to) { call.world().all_to_all(from, to); },
                  call.all_parts(in, "the input"), call.all_parts(out, "the output"));
  });
}

gradwire_status gradwire_send(gradwire_world* world, const void* data, size_t count, gradwire_type type,
                              int to, gradwire_error* error) {
  const Collective call(__func__, world, count, type, error);
  return call.run([&] {
    with_elements([&](auto values) { call.world().send(values, to); }, call.one_part(data, "the data"));
  });
}

gradwire_status gradwire_recv(gradwire_world* world, void* data, size_t count, gradwire_type type, int from,
                              gradwire_error* error) {
  const Collective call(__func__, world, count, type, error);
  return call.run([&] {
    with_elements([&](auto values) { call.world().recv(values, from); }, call.one_part(data, "the data"));
  });
}

gradwire_status gradwire_recv_any(gradwire_world* world, void* data, size_t count, gradwire_type type,
                                  int* from, gradwire_error* error) {
  const Collective call(__func__, world, count, type, error);
  return call.run([&] {
    int& sender = call.required(from, "the sender");
    with_elements([&](auto values) { sender = call.world().recv_any(values); },
                  call.one_part(data, "the data"));
  });
}

}  // extern "C"
// NOLINTEND(misc-definitions-in-headers)

}  // namespace gradwire::detail::c
