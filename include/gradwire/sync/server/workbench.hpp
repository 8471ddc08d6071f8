#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "gradwire/sync/replica.hpp"
#include "gradwire/sync/server/parcel.hpp"

namespace gradwire::detail {

/// Moves a model's tensors, wherever they lie, to and from flat arrays on the host. Simulated workers share
/// one.
template <Real T>
class Workbench {
 public:
  GRADWIRE_COLD Workbench(const Charter& agreed, AnyParameters tensors)
      : charter(agreed),
        parameters(std::move(tensors)),
        host(agreed.isa),
        values(allocate_on_host<T>(agreed.layout.count)),
        used(agreed.layout.tensors.size(), 1),
        room_(parameters.room_for_one()) {
    for (int server = 0; server < agreed.servers(); ++server) freights.emplace_back(agreed, server);
  }

  [[nodiscard]] const Tensor& tensor(const FlatTensor& flat) const { return parameters.tensors()[flat.slot]; }

  void read_weights(std::span<T> to) const {
    parameters.follow_weights();
    for (const FlatTensor& flat : charter.layout.tensors)
      widen(host, parameters.fetch(tensor(flat).weights, room_.span()), flat.range.of(to));
  }

  void write_weights(std::span<T> from) const {
    parameters.follow_weights();
    for (const FlatTensor& flat : charter.layout.tensors)
      parameters.store(tensor(flat).weights, room_.span(),
                       [&](View to) { narrow(host, flat.range.of(from), to); });
  }

  /// Into `values` and `used`.
  void read_gradient(T factor) {
    for (std::size_t i = 0; i < used.size(); ++i) {
      const FlatTensor& flat = charter.layout.tensors[i];
      const std::span<T> to = flat.range.of(values.span());
      used[i] = tensor(flat).gradient.empty() ? 0 : 1;
      if (used[i] == 0) {
        Host::zero(std::as_writable_bytes(to));
      } else {
        visit_tensor<T>(parameters.fetch(tensor(flat).gradient, room_.span()),
                        [&](auto from) { convert<T>(host, from, to, factor); });
      }
    }
  }

  const Charter& charter;
  AnyParameters parameters;
  Host host;
  std::vector<Freight<T>> freights;  ///< By server.
  Buffer<T> values;
  std::vector<std::uint8_t> used;  ///< By tensor of the layout.

 private:
  Buffer<std::byte> room_;
};

}  // namespace gradwire::detail
