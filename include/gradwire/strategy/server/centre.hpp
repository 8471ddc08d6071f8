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
#include "gradwire/strategy/server/line.hpp"
#include "gradwire/strategy/server/workbench.hpp"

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

  /// The servers' weights. It leaves the copy, and so the run, as it is.
  void read_exact(std::span<T> to) { move({.ask = Ask::read, .range{0, copy_.size()}}, to); }

  void show_exact() {
    read_exact(bench_->exact());
    bench_->write_weights(bench_->exact());
  }

  /// Replaces the servers' weights with the tensors'. Where 16-bit tensors still hold the rounding of the
  /// weights that `read_precise` gives, or else of the servers', those keep their precision.
  void publish(std::optional<FunctionRef<void(std::span<T>)>> read_precise = {}) {
    const auto is_narrow = [&](const FlatTensor& flat) {
      return !bench_->tensor(flat).weights.template holds<T>();
    };
    const bool narrow = std::ranges::any_of(bench_->charter.layout.tensors, is_narrow);
    if (narrow) read_precise ? (*read_precise)(weights()) : read_exact(weights());
    bench_->read_weights(weights(), narrow);
    move({.ask = Ask::write, .exact = true, .range{0, copy_.size()}}, weights());
  }

  /// Applies a range of the workbench's `values`, as a patch, to the servers' weights and to the copy.
  void patch(Range range) {
    if (range.empty()) return;
    const std::span<T> written = range.of(bench_->values.span());
    apply_patch(bench_->host, written, range.of(weights()));
    move({.ask = Ask::write, .patches = true, .range = range}, written);
  }

  /// Passes on what the user has written to the tensors. Only a worker that has missed no update can do that
  /// in the middle of training.
  void take_writes(bool in_training) {
    patch(bench_->take_writes(in_training && !bench_->charter.in_full_rounds()));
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

  /// Shows the servers' state, one tensor at a time, and takes back what was changed.
  GRADWIRE_COLD void visit_state(StateVisitor visit, const Layout& optimizer) {
    const Charter& charter = bench_->charter;
    std::vector<double> counts(bench_->freights[0].count_of_counts());
    const auto show_counts = [&](const State& /*all*/) {
      const std::size_t tensors = charter.layout.tensors.size();
      visit(loose_state("server_counts", std::span(counts).first(2 + tensors), Spread::sliced));
      if (optimizer.needs_momentum_product)
        visit(stored_as(Storage::zero_if_absent,
                        loose_state("momentum_products", std::span(counts).last(tensors), Spread::sliced)));
    };
    lend(show_counts, counts_array, {}, loose_state("", counts));
    for (const FlatTensor& flat : charter.layout.tensors) {
      const auto show = [&](int array, std::string_view name) {
        lend(visit, array, flat.range,
             {bench_->tensor(flat).name, name, 0, flat.range.of(bench_->values.span()), false,
              Spread::sliced});
      };
      show(weights_array, "centre");
      if (charter.keeps_mean_square()) show(mean_square_array, "staleness");
      for (std::size_t i = 0; i < optimizer.state_names.size(); ++i)
        show(first_state_array + static_cast<int>(i), optimizer.state_names[i]);
    }
  }

  void each_server(FunctionRef<void(const Freight<T>&, Box&)> use) const {
    for (std::size_t server = 0; server < bench_->freights.size(); ++server)
      use(bench_->freights[server], line_->boxes()[server]);
  }

 private:
  void lend(StateVisitor visit, int array, Range range, const State& state) {
    move({.ask = Ask::read, .array = array, .range = range}, state.values);
    write_if_changed(visit, array, range, state);
  }

  void write_if_changed(StateVisitor visit, int array, Range range, const State& state) {
    const std::uint64_t before = hash_bytes(state.values.bytes());
    visit(state);
    if (hash_bytes(state.values.bytes()) != before)
      move({.ask = Ask::write, .array = array, .range = range}, state.values);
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
