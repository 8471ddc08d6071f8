#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "gradwire/optim/update.hpp"
#include "gradwire/step/options.hpp"
#include "gradwire/strategy/server/connection.hpp"
#include "gradwire/strategy/server/host_staging.hpp"

namespace gradwire::detail {

/// The servers' arrays as one worker reaches them, and its copy of their weights.
template <Real T>
class WeightClient {
 public:
  /// The tensors hold the servers' first weights.
  GRADWIRE_COLD WeightClient(HostStaging<T>& staging, ServerConnection& connection)
      : staging_(&staging),
        connection_(&connection),
        copy_(allocate_on_host<T>(staging.config.layout.count)) {
    staging.read_weights(weights());
  }

  [[nodiscard]] std::span<T> weights() const { return copy_.span(); }

  /// Returns whether the copy has changed.
  bool pull(bool exact) {
    connection_->set_request({.type = RequestType::pull, .exact = exact});
    connection_->call("pull");
    return take_weights();
  }

  /// The same, from the replies that have just come.
  bool take_weights() {
    bool changed = false;
    each_server([&](const ShardFormat<T>& format, Rpc& rpc) {
      const std::span<T> part = format.range.of(weights());
      if (rpc.reply.weights == WeightsPayload::exact)
        Host::copy(rpc.payload(part.size_bytes()), std::as_writable_bytes(part));
      if (rpc.reply.weights == WeightsPayload::change)
        format.pull.decode_add(staging_->host, rpc.payload(rpc.reply.bytes), never, 1, part);
      changed = changed || rpc.reply.weights != WeightsPayload::none;
    });
    return changed;
  }

  /// From the replies to a push.
  [[nodiscard]] Drift drift(int worker) const {
    Drift drift{worker, connection_->rpcs()[0].reply.delay, connection_->rpcs()[0].reply.dropped};
    for (const Rpc& rpc : connection_->rpcs()) {
      drift.to_centre = std::hypot(drift.to_centre, std::sqrt(rpc.reply.to_centre));
      drift.to_mean = std::hypot(drift.to_mean, std::sqrt(rpc.reply.to_mean));
    }
    return drift;
  }

  void show_copy() const { staging_->write_weights(weights()); }

  /// The servers' weights. It leaves the copy, and so the run, as it is.
  void read_exact(std::span<T> to) { transfer({.type = RequestType::read, .range{0, copy_.size()}}, to); }

  void show_exact() {
    read_exact(staging_->exact());
    staging_->write_weights(staging_->exact());
  }

  /// Replaces the servers' weights with the tensors'. Where 16-bit tensors still hold the rounding of the
  /// weights that `read_precise` gives, or else of the servers', those keep their precision.
  void publish(std::optional<FunctionRef<void(std::span<T>)>> read_precise = {}) {
    const auto is_narrow = [&](const FlatTensor& flat) {
      return !staging_->tensor(flat).weights.template holds<T>();
    };
    const bool narrow = std::ranges::any_of(staging_->config.layout.tensors, is_narrow);
    if (narrow) read_precise ? (*read_precise)(weights()) : read_exact(weights());
    staging_->read_weights(weights(), narrow);
    transfer({.type = RequestType::write, .exact = true, .range{0, copy_.size()}}, weights());
  }

  /// Applies a range of the workbench's `values`, as a patch, to the servers' weights and to the copy.
  void patch(Range range) {
    if (range.empty()) return;
    const std::span<T> written = range.of(staging_->values.span());
    apply_patch(staging_->host, written, range.of(weights()));
    transfer({.type = RequestType::write, .patches = true, .range = range}, written);
  }

  /// Passes on what the user has written to the tensors. Only a worker that has missed no update can do that
  /// in the middle of training.
  void take_writes(bool in_training) {
    patch(staging_->take_writes(in_training && !staging_->config.in_full_rounds()));
  }

  /// Under a pull codec, the copy is state that the servers must know too.
  GRADWIRE_COLD void visit_copy(StateVisitor visit) {
    if (!staging_->config.options.pull_codec) return;
    for (const FlatTensor& flat : staging_->config.layout.tensors) {
      write_if_changed(
          visit, copy_array, flat.range,
          {staging_->tensor(flat).name, "pulled", 0, flat.range.of(weights()), false, Spread::own});
    }
  }

  /// Shows the servers' state, one tensor at a time, and takes back what was changed.
  GRADWIRE_COLD void visit_state(StateVisitor visit, const Layout& optimizer) {
    const ServerConfig& config = staging_->config;
    std::vector<double> counts(staging_->formats[0].counter_count());
    const auto show_counts = [&](const State& /*all*/) {
      const std::size_t tensors = config.layout.tensors.size();
      visit(loose_state("server_counts", std::span(counts).first(2 + tensors), Spread::sliced));
      if (optimizer.needs_momentum_product)
        visit(stored_as(Storage::zero_if_absent,
                        loose_state("momentum_products", std::span(counts).last(tensors), Spread::sliced)));
    };
    lend(show_counts, counts_array, {}, loose_state("", counts));
    for (const FlatTensor& flat : config.layout.tensors) {
      const auto show = [&](int array, std::string_view name) {
        lend(visit, array, flat.range,
             {staging_->tensor(flat).name, name, 0, flat.range.of(staging_->values.span()), false,
              Spread::sliced});
      };
      show(weights_array, "centre");
      if (config.keeps_mean_square()) show(mean_square_array, "staleness");
      for (std::size_t i = 0; i < optimizer.state_names.size(); ++i)
        show(first_state_array + static_cast<int>(i), optimizer.state_names[i]);
    }
  }

  void each_server(FunctionRef<void(const ShardFormat<T>&, Rpc&)> use) const {
    for (std::size_t server = 0; server < staging_->formats.size(); ++server)
      use(staging_->formats[server], connection_->rpcs()[server]);
  }

 private:
  void lend(StateVisitor visit, int array, Range range, const State& state) {
    transfer({.type = RequestType::read, .array = array, .range = range}, state.values);
    write_if_changed(visit, array, range, state);
  }

  void write_if_changed(StateVisitor visit, int array, Range range, const State& state) {
    const std::uint64_t before = hash_bytes(state.values.bytes());
    visit(state);
    if (hash_bytes(state.values.bytes()) != before)
      transfer({.type = RequestType::write, .array = array, .range = range}, state.values);
  }

  /// `values` are those of the request's range. Every server has all of the counts.
  void transfer(const Request& request, View values) {
    const RequestType type = request.type;
    const Range range = request.range;
    const auto part_of = [&](const ShardFormat<T>& format) {
      const Range part = range.intersect(format.range);
      if (request.array == counts_array) return values.bytes();
      return part.empty() ? std::span<std::byte>()
                          : values.subview(part.begin - range.begin, part.size()).bytes();
    };
    connection_->set_request(request);
    each_server([&](const ShardFormat<T>& format, Rpc& rpc) {
      if (type != RequestType::write) return;
      rpc.request.bytes = part_of(format).size();
      Host::copy(part_of(format), rpc.room.span());
    });
    connection_->call(type == RequestType::write ? "a write to the servers" : "a read from the servers");
    each_server([&](const ShardFormat<T>& format, Rpc& rpc) {
      if (type == RequestType::read) Host::copy(rpc.payload(part_of(format).size()), part_of(format));
    });
  }

  HostStaging<T>* staging_;
  ServerConnection* connection_;
  Buffer<T> copy_;
};

}  // namespace gradwire::detail
