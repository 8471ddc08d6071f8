#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "gradwire/core/algorithms.hpp"
#include "gradwire/optim/update.hpp"
#include "gradwire/step/options.hpp"
#include "gradwire/strategy/server/connection.hpp"
#include "gradwire/strategy/server/host_staging.hpp"

namespace gradwire::detail {

/// A worker's access to the arrays on the servers. It also keeps the worker's copy of the servers' weights.
template <Real T>
class WeightClient {
 public:
  /// The tensors must hold the servers' initial weights.
  GRADWIRE_COLD WeightClient(HostStaging<T>& staging, ServerConnection& connection)
      : staging_(&staging),
        connection_(&connection),
        copy_(allocate_on_host<T>(staging.config.layout.count)) {
    staging.read_weights(weights());
  }

  [[nodiscard]] std::span<T> weights() const { return copy_.span(); }

  /// Brings the copy up to date, and returns whether it has changed.
  bool pull(bool exact) {
    connection_->set_request({.type = RequestType::pull, .exact = exact});
    connection_->call("pull");
    return take_weights();
  }

  /// Updates the copy from the replies that have just come, and returns whether it has changed.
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

  /// Computes the worker's drift from the replies to its last push.
  [[nodiscard]] Drift drift(int worker) const {
    Drift drift{worker, connection_->rpcs()[0].reply.delay, connection_->rpcs()[0].reply.dropped};
    for (const Rpc& rpc : connection_->rpcs()) {
      drift.to_centre = std::hypot(drift.to_centre, std::sqrt(rpc.reply.to_centre));
      drift.to_mean = std::hypot(drift.to_mean, std::sqrt(rpc.reply.to_mean));
    }
    return drift;
  }

  void show_copy() const { staging_->write_weights(weights()); }

  /// Reads the servers' exact weights. The copy stays as it is, so the run does not change.
  void read_exact(std::span<T> to) { transfer({.type = RequestType::read, .range{0, copy_.size()}}, to); }

  void show_exact() {
    read_exact(staging_->exact());
    staging_->write_weights(staging_->exact());
  }

  /// Replaces the servers' weights with the tensors'. A 16-bit weight keeps its full precision if it is still
  /// the rounding of the precise weight, which `read_precise` gives, or else the servers.
  void publish(std::optional<FunctionRef<void(std::span<T>)>> read_precise = {}) {
    const auto is_narrow = [&](const FlatTensor& flat) {
      return !staging_->tensor(flat).weights.template holds<T>();
    };
    const bool narrow = any_of(staging_->config.layout.tensors, is_narrow);
    if (narrow) read_precise ? (*read_precise)(weights()) : read_exact(weights());
    staging_->read_weights(weights(), narrow);
    transfer({.type = RequestType::write, .exact = true, .range{0, copy_.size()}}, weights());
  }

  /// Applies a range of the staged `values`, as a patch, to the servers' weights and to the copy.
  void patch(Range range) {
    if (range.empty()) return;
    const std::span<T> written = range.of(staging_->values.span());
    apply_patch(staging_->host, written, range.of(weights()));
    transfer({.type = RequestType::write, .patches = true, .range = range}, written);
  }

  /// Passes on to the servers what the user has written to the tensors.
  void take_writes(bool in_training) { patch(staging_->take_writes(in_training)); }

  /// Visits this worker's copy of the weights, which under a pull codec is state that the servers know too.
  GRADWIRE_COLD void visit_copy(StateVisitor visit) {
    if (staging_->config.options.pull_codec)
      visit_tensors(visit, copy_array, "pulled", weights(), Spread::own);
  }

  /// Visits the servers' state, and writes back what the visitor has changed. Each array costs one round trip
  /// to read and at most one to write, whatever the number of tensors.
  GRADWIRE_COLD void visit_state(StateVisitor visit, const Layout& optimizer) {
    std::vector<double> counts(staging_->formats[0].counter_count());
    transfer({.type = RequestType::read, .array = counts_array}, counts);
    write_if_changed(counts_array, counts,
                     [&, this] { visit_counts(visit, counts, optimizer.needs_momentum_product); });
    const auto visit_array = [&, this](int array, std::string_view name) {
      transfer({.type = RequestType::read, .array = array, .range{0, copy_.size()}}, staging_->values.span());
      visit_tensors(visit, array, name, staging_->values.span(), Spread::sliced);
    };
    visit_array(weights_array, "centre");
    if (staging_->config.keeps_mean_square()) visit_array(mean_square_array, "staleness");
    for (std::size_t i = 0; i < optimizer.state_names.size(); ++i)
      visit_array(first_state_array + static_cast<int>(i), optimizer.state_names[i]);
  }

  void each_server(FunctionRef<void(const ShardFormat<T>&, Rpc&)> use) const {
    for (std::size_t server = 0; server < staging_->formats.size(); ++server)
      use(staging_->formats[server], connection_->rpcs()[server]);
  }

 private:
  /// They have the names that a `DataParallel` gives them, unless workers have optimizers of their own.
  /// Formats 1 and 2 have them in two arrays.
  void visit_counts(StateVisitor visit, std::span<double> counts, bool with_products) const {
    const std::vector<FlatTensor>& tensors = staging_->config.layout.tensors;
    const std::span<double> products = counts.last(with_products ? tensors.size() : 0);
    visit(stored_as(Storage::blank,
                    loose_state("server_counts", counts.first(2 + tensors.size()), Spread::sliced)));
    if (with_products)
      visit(stored_as(Storage::blank, loose_state("momentum_products", products, Spread::sliced)));
    const auto show = [&](std::string_view tensor, std::string_view name, View values) {
      visit(stored_as(Storage::plain, {tensor, name, 0, values, false, Spread::sliced}));
    };
    const auto show_steps = [&](std::string_view tensor, double& count) {
      auto steps = static_cast<std::int64_t>(count);
      show(tensor, staging_->config.elastic ? "centre_step" : "step", std::span(&steps, 1));
      count = static_cast<double>(steps);
    };
    show_steps("", counts[0]);
    show("", "largest_rate", counts.subspan(1, 1));
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      const std::string& name = staging_->tensor(tensors[i]).name;
      show_steps(name, counts[2 + i]);
      if (with_products) show(name, "momentum_product", products.subspan(i, 1));
    }
  }

  void visit_tensors(StateVisitor visit, int array, std::string_view name, std::span<T> values,
                     Spread spread) {
    write_if_changed(array, values, [&] {
      for (const FlatTensor& flat : staging_->config.layout.tensors)
        visit({staging_->tensor(flat).name, name, 0, flat.range.of(values), false, spread});
    });
  }

  void write_if_changed(int array, View values, FunctionRef<void()> change) {
    const std::uint64_t before = hash_bytes(values.bytes());
    change();
    if (hash_bytes(values.bytes()) != before)
      transfer({.type = RequestType::write, .array = array, .range{0, values.size()}}, values);
  }

  /// Reads or writes `values`, which cover the request's range. Every server holds all of the counts.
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
