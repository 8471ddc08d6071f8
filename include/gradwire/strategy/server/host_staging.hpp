#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "gradwire/core/algorithms.hpp"
#include "gradwire/step/user_writes.hpp"
#include "gradwire/strategy/replica.hpp"
#include "gradwire/strategy/server/shard_format.hpp"

namespace gradwire::detail {

/// Moves a model's tensors, wherever they lie, to and from flat arrays on the host. Simulated workers share
/// one `HostStaging`.
template <Real T>
class HostStaging {
 public:
  GRADWIRE_COLD HostStaging(const ServerConfig& agreed, AnyParameters tensors)
      : config(agreed),
        parameters(std::move(tensors)),
        host(agreed.isa),
        values(allocate_on_host<T>(agreed.layout.count)),
        used(agreed.layout.tensors.size(), 1),
        room_(parameters.room_for_one()) {
    for (int server = 0; server < agreed.servers(); ++server) formats.emplace_back(agreed, server);
  }

  [[nodiscard]] const Tensor& tensor(const FlatTensor& flat) const { return parameters.tensors()[flat.slot]; }

  /// Reads the tensors' weights into `to`, against which later writes are detected. With `keeps_precision`, a
  /// value in `to` stays if its tensor still holds the rounding of it.
  void read_weights(std::span<T> to, bool keeps_precision = false) {
    parameters.follow_weights();
    shown_ = to;
    for (const FlatTensor& flat : config.layout.tensors) {
      parameters.status().replaced[flat.slot] = 0;
      ShownTensor<T>{parameters.fetch(tensor(flat).weights, room_.span()), flat.range.of(to),
                     !keeps_precision}
          .take_writes(host);
    }
  }

  /// Writes `from` to the tensors. It must stay unchanged until the next call, since the user's writes are
  /// detected against it.
  void write_weights(std::span<T> from) {
    parameters.follow_weights();
    shown_ = from;
    for (const FlatTensor& flat : config.layout.tensors) {
      parameters.store(tensor(flat).weights, room_.span(),
                       [&](View to) { narrow(host, flat.range.of(from), to); });
      parameters.table().note_write(flat.slot);
    }
  }

  /// Leaves what the user has written to the tensors in `values`, as a patch, and returns the patch's range.
  /// While `in_training`, a worker that may have missed updates refuses any write but the loading of a
  /// tensor before it `has_begun`. Servers recognize such a load if another worker has made it already.
  Range take_writes(bool in_training) {
    const bool may_refuse = in_training && !config.in_full_rounds();
    parameters.follow_weights();
    Range all;
    for (const FlatTensor& flat : config.layout.tensors) {
      const ShownTensor<T> shown{parameters.fetch(tensor(flat).weights, room_.span()), flat.range.of(shown_),
                                 parameters.status().replaced[flat.slot] != 0};
      double writes = 0;
      shown.count_writes(host, &writes);
      if (writes == 0 && !shown.replaced) continue;
      if (may_refuse && (has_begun || !shown.replaced) && is_finite(sum_of_squares<T>(host, shown.shown)))
        refuse_write(tensor(flat));
      const Range more{all.empty() ? flat.range.begin : all.end, flat.range.end};
      all = {all.empty() ? more.begin : all.begin, more.end};
      clear_patch(host, more.of(values.span()));
      shown.copy_writes(host, flat.range.of(values.span()));
    }
    fill_with(parameters.status().replaced, std::uint8_t{0});
    apply_patch(host, all.of(values.span()), all.of(shown_));
    return all;
  }

  /// Returns memory for the servers' exact weights, which is allocated at the first call.
  std::span<T> exact() {
    if (exact_.empty()) exact_ = allocate_on_host<T>(values.size());
    return exact_.span();
  }

  /// Reads the gradients, times `factor`, into `values`, and notes in `used` which tensors have one.
  void read_gradient(T factor) {
    for (std::size_t i = 0; i < used.size(); ++i) {
      const FlatTensor& flat = config.layout.tensors[i];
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

  const ServerConfig& config;
  AnyParameters parameters;
  Host host;
  std::vector<ShardFormat<T>> formats;  ///< One for each server.
  Buffer<T> values;
  std::vector<std::uint8_t> used;  ///< Holds 1 for each tensor of the layout that has a gradient.
  bool has_begun = false;          ///< Whether the worker has made a step or a pull.

 private:
  GRADWIRE_COLD [[noreturn]] void refuse_write(const Tensor& written) const {
    config.refuse(
        text("cannot take over what was written to tensor ", in_quotes(written.name),
             ", since that would undo the updates which this worker has missed. Write or load between "
             "settle and unsettle, or replace all weights with broadcast_weights or publish."));
  }

  Buffer<std::byte> room_;
  Buffer<T> exact_;
  std::span<T> shown_;  ///< The weights that the tensors were last given.
};

}  // namespace gradwire::detail
