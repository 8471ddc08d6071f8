#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "gradwire/sync/options.hpp"
#include "gradwire/sync/server/line.hpp"
#include "gradwire/sync/server/workbench.hpp"

namespace gradwire::detail {

/// The servers' arrays as one worker reaches them, and its copy of their weights.
template <Real T>
class Centre {
 public:
  /// The tensors hold the servers' first weights.
  GRADWIRE_COLD Centre(Workbench<T>& bench, Line& line)
      : bench_(&bench), line_(&line), copy_(allocate_on_host<T>(bench.charter.layout.count)) {
    bench.read_weights(weights());
  }

  [[nodiscard]] std::span<T> weights() const { return copy_.span(); }

  /// Returns whether the copy has changed.
  bool pull(bool exact) {
    line_->address({.ask = Ask::pull, .exact = exact});
    line_->call("pull");
    return take_weights();
  }

  /// The same, from the replies that have just come.
  bool take_weights() {
    bool changed = false;
    each_server([&](const Freight<T>& freight, Box& box) {
      const std::span<T> part = freight.range.of(weights());
      if (box.reply.weights == Weights::exact)
        Host::copy(box.payload(part.size_bytes()), std::as_writable_bytes(part));
      if (box.reply.weights == Weights::change)
        freight.pull.decode_add(bench_->host, box.payload(box.reply.bytes), never, 1, part);
      changed = changed || box.reply.weights != Weights::none;
    });
    return changed;
  }

  /// From the replies to a push.
  [[nodiscard]] Drift drift(int worker) const {
    Drift drift{worker, line_->boxes()[0].reply.delay, line_->boxes()[0].reply.dropped};
    for (const Box& box : line_->boxes()) {
      drift.to_centre = std::hypot(drift.to_centre, std::sqrt(box.reply.to_centre));
      drift.to_mean = std::hypot(drift.to_mean, std::sqrt(box.reply.to_mean));
    }
    return drift;
  }

  void show_copy() const { bench_->write_weights(weights()); }

  /// Gives the tensors the servers' weights, and leaves the copy, and so the run, as it is.
  void show_exact() {
    move({.ask = Ask::read, .range{0, copy_.size()}}, bench_->values.span());
    bench_->write_weights(bench_->values.span());
  }

  /// Replaces the servers' weights with the tensors'.
  void publish() {
    bench_->read_weights(weights());
    move({.ask = Ask::write, .exact = true, .range{0, copy_.size()}}, weights());
  }

  /// Under a pull codec, the copy is state that the servers must know too.
  GRADWIRE_COLD void visit_copy(StateVisitor visit) {
    if (!bench_->charter.options.pull_codec) return;
    for (const FlatTensor& flat : bench_->charter.layout.tensors) {
      write_if_changed(
          visit, copy_array, flat.range,
          {bench_->tensor(flat).name, "pulled", 0, flat.range.of(weights()), false, Spread::own});
    }
  }

  /// Shows the servers' state, one tensor at a time, and takes back what was changed. Returns whether any
  /// was.
  GRADWIRE_COLD bool visit_state(StateVisitor visit, std::span<const std::string_view> state_names) {
    const Charter& charter = bench_->charter;
    std::vector<double> counts(bench_->freights[0].count_of_counts());
    bool changed = lend(visit, counts_array, {}, loose_state("server_counts", counts, Spread::sliced));
    for (const FlatTensor& flat : charter.layout.tensors) {
      const auto show = [&](int array, std::string_view name) {
        changed |= lend(visit, array, flat.range,
                        {bench_->tensor(flat).name, name, 0, flat.range.of(bench_->values.span()), false,
                         Spread::sliced});
      };
      show(weights_array, "centre");
      if (charter.keeps_mean_square()) show(mean_square_array, "staleness");
      for (std::size_t i = 0; i < state_names.size(); ++i)
        show(first_state_array + static_cast<int>(i), state_names[i]);
    }
    return changed;
  }

  void each_server(FunctionRef<void(const Freight<T>&, Box&)> use) const {
    for (std::size_t server = 0; server < bench_->freights.size(); ++server)
      use(bench_->freights[server], line_->boxes()[server]);
  }

 private:
  bool lend(StateVisitor visit, int array, Range range, const State& state) {
    move({.ask = Ask::read, .array = array, .range = range}, state.values);
    return write_if_changed(visit, array, range, state);
  }

  bool write_if_changed(StateVisitor visit, int array, Range range, const State& state) {
    const std::uint64_t before = hash_bytes(state.values.bytes());
    visit(state);
    if (hash_bytes(state.values.bytes()) == before) return false;
    move({.ask = Ask::write, .array = array, .range = range}, state.values);
    return true;
  }

  /// `values` are those of the request's range. Every server has all of the counts.
  void move(const Request& request, View values) {
    const Ask ask = request.ask;
    const Range range = request.range;
    const auto part_of = [&](const Freight<T>& freight) {
      const Range part = range.intersect(freight.range);
      if (request.array == counts_array) return values.bytes();
      return part.empty() ? std::span<std::byte>()
                          : values.subview(part.begin - range.begin, part.size()).bytes();
    };
    line_->address(request);
    each_server([&](const Freight<T>& freight, Box& box) {
      if (ask != Ask::write) return;
      box.request.bytes = part_of(freight).size();
      Host::copy(part_of(freight), box.room.span());
    });
    line_->call(ask == Ask::write ? "a write to the servers" : "a read from the servers");
    each_server([&](const Freight<T>& freight, Box& box) {
      if (ask == Ask::read) Host::copy(box.payload(part_of(freight).size()), part_of(freight));
    });
  }

  Workbench<T>* bench_;
  Line* line_;
  Buffer<T> copy_;
};

}  // namespace gradwire::detail
