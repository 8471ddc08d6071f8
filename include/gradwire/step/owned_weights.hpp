#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "gradwire/core/algorithms.hpp"
#include "gradwire/optim/update.hpp"
#include "gradwire/step/full_weights.hpp"
#include "gradwire/step/matrix_probe.hpp"
#include "gradwire/step/pipeline.hpp"
#include "gradwire/step/publish.hpp"

namespace gradwire::detail {

/// The weights that this rank updates, with their optimizer state. A rank that shards owns its share of each
/// dense bucket and publishes it; it owns all of a compressed bucket, whose mean every rank has.
template <Real T, Device D>
class OwnedWeights {
 public:
  /// One step's update.
  struct Update {
    FunctionRef<void(const D& worker, const UpdateJob<T>&)> run;
    Layout layout;
    const Verdict* verdict;
    MatrixUpdate<T, D> run_matrix;  ///< Only if the layout `takes_matrices`.
    bool has_norms = false;         ///< They are in `norms` already.
  };

  GRADWIRE_COLD OwnedWeights(Pipeline<T, D>& pipeline, const Layout& layout, bool with_masters)
      : pipeline_(&pipeline),
        step_(&pipeline.context()),
        sharded_(step_->sharded()),
        with_masters_(with_masters),
        layout_(layout),
        pieces_(pipeline.tensors().size()),
        ranges_(step_->plan.parts()) {
    for (const Bucket& bucket : step_->plan.buckets()) {
      bucket.for_members(step_->owned(bucket), [&, this](const Member& member, Range owned) {
        Piece& piece = pieces_[member.slot];
        piece.range = owned.within(member.range);
        piece.is_matrix = layout.takes_matrices && is_hidden_matrix(step_->tensor(member.slot));
        if (piece.is_matrix) {
          for (std::size_t i = 0; i < layout.matrix_state_names.size(); ++i)
            piece.matrix_states.push_back(
                state_memory_.emplace_back(zeros<T>(step_->device, owned.size())).span());
        } else {
          piece.state_offset =
              std::exchange(state_length_, state_length_ + round_up(owned.size(), most_lanes));
        }
        piece.spread = sharded_ && !bucket.compressed ? Spread::sliced : Spread::same;
        piece.full = FullWeights<T>(step_->device, weights_of(member.slot), with_masters);
        any_needs_room_ = any_needs_room_ || piece.full.needs_room();
      });
    }
    provide_states(layout);
  }

  /// A state is allocated when the optimizer's settings first need it.
  void provide_states(const Layout& layout) {
    if (layout.takes_matrices != layout_.takes_matrices ||
        layout.matrix_state_names.size() != layout_.matrix_state_names.size()) {
      throw InvalidArgument(text("the optimizer ", layout.name(), " cannot take the place of ",
                                 layout_.name(),
                                 ", since they differ in how they take matrices. Make a new strategy."));
    }
    const std::span<const std::string_view> names = layout.state_names;
    for (std::size_t i = states_.size(); i < names.size(); ++i)
      states_.push_back(state_memory_.emplace_back(zeros<T>(step_->device, state_length_)).span());
    if (names.size() > layout_.state_names.size()) layout_.state_names = names;
  }

  /// Updates what this rank owns, and brings the new weights to the model on every rank. The two flags spare
  /// other optimizers the compiling of what layerwise ones and those for matrices need.
  template <bool MayMeasure, bool MayTakeMatrices>
  void advance(const Update& update) {
    if (sharded_ && !step_->sharded()) gather_states();
    follow_plan();
    if (on_host && !update.verdict->applied) return;
    momentum_ = update.layout.needs_momentum_product ? std::optional(update.layout.momentum) : std::nullopt;
    if constexpr (MayMeasure) {
      if (update.layout.layerwise && !update.has_norms) measure(update);
    }
    pipeline_->write_weights([&, this] {
      for (std::size_t slot = 0; slot < pieces_.size(); ++slot) {
        if (step_->agreement.used(slot)) pipeline_->table().note_write(slot);
      }
      if constexpr (MayTakeMatrices) {
        if (layout_.takes_matrices) update_matrices(update);
      }
      update_and_publish(*step_, state_length_ * sizeof(T),
                         [&, this](Range tiles) { apply(update, tiles, false); });
    });
  }

  /// The squared norms that a layerwise optimizer has measured, in the device's memory.
  std::span<std::byte> norms() {
    follow_plan();
    const std::size_t totals = 2 * pieces_.size();
    if (squares_.empty())
      squares_ = step_->device.template allocate<double>(totals + (on_host ? 2 * ranges_.size() : 0));
    return std::as_writable_bytes(squares_.span().first(totals));
  }

  void count_applied_step() {
    for (std::size_t slot = 0; slot < pieces_.size(); ++slot) {
      if (step_->agreement.used(slot)) pieces_[slot].count.advance(momentum_);
    }
  }

  /// After the tensors have got rank 0's weights. Master weights of which several ranks hold copies become
  /// those of the first.
  GRADWIRE_COLD void broadcast_masters() {
    for (std::size_t slot = 0; slot < pieces_.size(); ++slot)
      pieces_[slot].full.take_writes(step_->device, weights_of(slot), {0, pieces_[slot].range.size()});
    if (step_->ranks_change) return;  // All members hold all master weights, which were equal.
    const auto broadcast = [this](Channel& channel, Spread spread) {
      const auto master = [&, this](std::size_t slot) {
        return std::as_writable_bytes(pieces_[slot].spread == spread ? pieces_[slot].full.master()
                                                                     : std::span<T>());
      };
      channel.device().broadcast(pieces_.size(), master, 0);
    };
    pipeline_->reducer().run("broadcast_weights", [&, this] {
      broadcast(*step_->world, Spread::same);
      if (step_->per_host()) broadcast(pipeline_->reducer().outer_channel(), Spread::sliced);
    });
  }

  GRADWIRE_COLD void visit_state(StateVisitor visit, const Layout& layout) {
    provide_states(layout);
    for (std::size_t slot = 0; slot < pieces_.size(); ++slot) {
      const Tensor& tensor = step_->tensor(slot);
      UpdateCount& count = pieces_[slot].count;
      if (tensor.options.frozen) continue;
      visit({tensor.name, "step", 0, std::span(&count.steps, 1), false});
      if (layout.needs_momentum_product)
        visit(stored_as(Storage::zero_if_absent,
                        {tensor.name, "momentum_product", 0, std::span(&count.momentum_product, 1), false}));
    }
    for (const Bucket& bucket : step_->plan.buckets()) {
      for (const Member& member : bucket.members) {
        const Piece& piece = pieces_[member.slot];
        const auto show = [&](std::string_view name, std::span<T> values) {
          State state{step_->tensor(member.slot).name, name, piece.range.begin, values, true, piece.spread};
          if (piece.spread == Spread::sliced) state.part = step_->part_of_host(member.slot, piece.spread);
          if (!values.empty()) visit(state);
        };
        show("master", piece.full.master());
        for (std::size_t i = 0; i < piece.matrix_states.size(); ++i)
          show(layout_.matrix_state_names[i], piece.matrix_states[i]);
        for (std::size_t i = 0; i < states_.size() && !piece.is_matrix; ++i)
          show(layout_.state_names[i], array_of(piece, i));
      }
    }
  }

 private:
  static constexpr bool on_host = std::same_as<D, Host>;

  /// What this rank owns of one tensor.
  struct Piece {
    Range range;  ///< In the tensor.
    std::size_t state_offset = 0;
    Spread spread = Spread::sliced;
    FullWeights<T> full;
    UpdateCount count;
    bool is_matrix = false;  ///< A `MatrixOptimizer` takes it whole, and its states are the next member.
    std::vector<std::span<T>> matrix_states;
  };

  /// A swarm's tiles change with its members.
  void follow_plan() {
    if (ranges_.size() == step_->plan.parts()) return;
    ranges_ = std::vector<UpdateRange<T>>(step_->plan.parts());
    squares_ = {};
  }

  [[nodiscard]] View weights_of(std::size_t slot) const {
    return part_of(step_->tensor(slot).weights, pieces_[slot].range);
  }

  /// A state, or after the last one the master weights.
  [[nodiscard]] std::span<T> array_of(const Piece& piece, std::size_t number) const {
    return number < states_.size() ? states_[number].subspan(piece.state_offset, piece.range.size())
                                   : piece.full.master();
  }

  /// One pair of `squares_`, or null unless the optimizer is layerwise.
  [[nodiscard]] double* squares_at(std::size_t pair) const {
    return squares_.empty() ? nullptr : squares_.span().data() + 2 * pair;
  }

  /// `part` is a range of the piece. A weight's draw depends on nothing that sharding or a resume changes.
  void write_back(const D& worker, std::size_t slot, Range part, std::span<T> values) const {
    const Piece& piece = pieces_[slot];
    const std::uint64_t counter = derive(slot, piece.count.steps) + piece.range.begin + part.begin;
    piece.full.close(worker, values, part_of(weights_of(slot), part), static_cast<std::uint32_t>(counter));
  }

  /// A library's products cannot be made to depend on a verdict that is still on the GPU, so this waits for
  /// it.
  void update_matrices(const Update& update) {
    const Verdict verdict = step_->votes.wait(*step_->channel);
    if (!verdict.applied) return;
    for (std::size_t index = 0; index < step_->plan.buckets().size(); ++index) {
      const Bucket& bucket = step_->bucket(index);
      for (const Member& member : bucket.members) {
        const Piece& piece = pieces_[member.slot];
        if (!piece.is_matrix || !step_->agreement.used(member.slot)) continue;
        const Tensor& tensor = step_->tensor(member.slot);
        const auto gradient = step_->device.template scratch<T>(piece.range.size());
        step_->copy_mean(bucket, member, static_cast<T>(verdict.clip), gradient.span());
        const auto room = step_->device.template scratch<T>(piece.full.needs_room() ? piece.range.size() : 0);
        const std::span<T> weights =
            piece.full.open(step_->device, weights_of(member.slot), piece.range, room.span());
        update.run_matrix(step_->device, {matrix_of(tensor), weights, gradient.span(), piece.matrix_states,
                                          piece.count.steps + 1, tensor.options, step_->codec.adds_momentum(),
                                          step_->lags[member.slot]});
        write_back(step_->device, member.slot, piece.range, weights);
      }
    }
  }

  /// Calls `use(slot, part, run)` for the tensors of a tile that are used, other than whole matrices. `part`
  /// is a range of the piece, and `run` the same range in the tile.
  void for_parts(const D& worker, const Tile& tile, FunctionRef<void(std::size_t, Range, Range)> use) const {
    const std::span<const Member> members = step_->bucket(tile.bucket).members_in(tile.range);
    step_->plan.side_by_side(worker, {0, members.size()}, [&, this](std::size_t i) {
      const Member& member = members[i];
      const Range run = member.range.intersect(tile.range);
      if (step_->agreement.used(member.slot) && !pieces_[member.slot].is_matrix)
        use(member.slot, run.within(member.range).within(pieces_[member.slot].range), run.within(tile.range));
    });
  }

  /// While the host expands a mean, it fetches the weights and the first states that the update will need.
  void read_ahead([[maybe_unused]] D& worker, [[maybe_unused]] std::size_t slot,
                  [[maybe_unused]] Range part) const {
    if constexpr (on_host) {
      const Piece& piece = pieces_[slot];
      auto& arrays = worker.read_ahead().arrays;
      arrays = {
          part_of(piece.full.master().empty() ? weights_of(slot) : View(piece.full.master()), part).bytes()};
      for (std::size_t i = 0; i + 1 < arrays.size() && i < states_.size(); ++i)
        arrays[i + 1] = std::as_bytes(part.of(array_of(piece, i)));
    }
  }

  /// The temporary memory that a tile needs, for its mean and then for its weights.
  [[nodiscard]] std::size_t room_for_mean(std::size_t tile) const {
    return step_->means[tile].ready() ? 0 : step_->tile(tile).range.size();
  }
  [[nodiscard]] std::size_t room_for(std::size_t tile) const {
    const Range range = step_->tile(tile).range;
    if (range.intersect(step_->owned(step_->bucket(step_->tile(tile).bucket))).empty()) return 0;
    return round_up(room_for_mean(tile), most_lanes) +
           (any_needs_room_ ? round_up(range.size(), most_lanes) : 0);
  }

  /// The host takes a tile at a time, which stays in the cache from the expansion of its mean to the rounding
  /// of its weights. A GPU takes as many in one launch as make do with 128 MiB of temporary memory.
  void apply(const Update& update, Range tiles, bool measures) {
    constexpr std::size_t most_room = (128 << 20) / sizeof(T);
    step_->plan.in_parallel(step_->device, tiles, [&, this](D& worker, Range own) {
      for (Range batch{own.begin, own.begin}; batch.end < own.end;) {
        batch = {batch.end, batch.end + 1};
        std::size_t length = room_for(batch.begin);
        while (!on_host && batch.end < own.end && length + room_for(batch.end) <= most_room)
          length += room_for(batch.end++);
        const auto room = worker.template scratch<T>(length);
        apply_batch(worker, update, batch, measures, room.span());
      }
    });
  }

  void apply_batch(D& worker, const Update& update, Range tiles, bool measures, std::span<T> room) {
    const auto for_tiles = [&, this](FunctionRef<void(std::size_t, const Tile&)> use) {
      step_->plan.side_by_side(worker, tiles, [&, this](std::size_t number) {
        const Tile& tile = step_->tile(number);
        if (!tile.range.intersect(step_->owned(step_->bucket(tile.bucket))).empty()) use(number, tile);
      });
    };
    const std::size_t first = step_->tile(tiles.begin).first_part;
    std::size_t end = first;
    for_tiles([&, this](std::size_t number, const Tile& tile) {
      const std::span<T> own_room = room.first(room_for(number));
      const std::span<T> for_weights = own_room.subspan(round_up(room_for_mean(number), most_lanes));
      room = room.subspan(own_room.size());
      std::span<T> mean;
      for_parts(worker, tile, [&, this](std::size_t slot, Range part, Range run) {
        const Piece& piece = pieces_[slot];
        if (mean.empty()) {
          read_ahead(worker, slot, part);
          mean = step_->mean_of(worker, number, own_room);
        }
        const std::span<T> weights = piece.full.open(worker, weights_of(slot), part,
                                                     for_weights.empty() ? for_weights : run.of(for_weights));
        double* const squares = squares_at(measures && on_host ? pieces_.size() + end : slot);
        ranges_[end++] = {weights,
                          run.of(mean),
                          piece.state_offset + part.begin,
                          piece.count.steps + 1,
                          step_->tensor(slot).options,
                          squares,
                          piece.count.momentum_product,
                          step_->lags[slot]};
      });
    });
    if (end == first) return;
    update.run(worker, {Range{first, end}.of(std::span(ranges_)),
                        std::span(states_).first(update.layout.state_names.size()), update.verdict,
                        step_->codec.adds_momentum(), measures});
    std::size_t next = first;
    for_tiles([&, this](std::size_t number, const Tile& tile) {
      step_->release_mean(worker, number);
      for_parts(worker, tile, [&, this](std::size_t slot, Range part, Range /*run*/) {
        if (!measures) write_back(worker, slot, part, ranges_[next++].weights);
      });
    });
  }

  /// Each rank measures its share of every bucket, whatever it owns, so sharding does not change the bits. On
  /// the host each part is measured on its own, and the parts are then added in order.
  void measure(const Update& update) {
    const std::size_t totals = 2 * pieces_.size();
    const std::span<std::byte> sums = norms();
    step_->device.zero(std::as_writable_bytes(squares_.span()));
    for (const Bucket& bucket : step_->plan.buckets()) {
      const Range tiles = step_->plan.tiles_in(bucket, bucket.shares[step_->rank()]);
      apply(update, tiles, true);
      for (std::size_t number = tiles.begin; on_host && number < tiles.end; ++number) {
        std::size_t at = totals + 2 * step_->tile(number).first_part;
        for_parts(step_->device, step_->tile(number), [&](std::size_t slot, Range /*part*/, Range /*run*/) {
          squares_[2 * slot] += squares_[at++];
          squares_[2 * slot + 1] += squares_[at++];
        });
      }
    }
    step_->channel->device().all_reduce(sums, reduction_of<double, Op::sum>());
    // GPUs add in no fixed order, and hosts must not drift apart.
    if (!on_host && step_->per_host()) pipeline_->reducer().outer_channel().device().broadcast(sums, 0);
  }

  /// Sharding has ended, and from now on this rank owns everything.
  GRADWIRE_COLD void gather_states() {
    OwnedWeights whole(*pipeline_, layout_, with_masters_);
    for (std::size_t slot = 0; slot < pieces_.size(); ++slot) whole.pieces_[slot].count = pieces_[slot].count;
    for (const Bucket& bucket : step_->plan.buckets()) {
      const auto has_master = [&](const Member& member) {
        return !whole.pieces_[member.slot].full.master().empty();
      };
      const Buffer<T> packed = zeros<T>(step_->device, bucket.count);
      for (std::size_t array = 0; array < states_.size() + (any_of(bucket.members, has_master) ? 1 : 0);
           ++array) {
        for (const Member& member : bucket.members) {
          const Piece& piece = pieces_[member.slot];
          convert<T>(step_->device, array_of(piece, array),
                     member.range.window(piece.range).of(packed.span()));
        }
        if (!bucket.compressed)
          step_->channel->device().all_gather(std::as_writable_bytes(packed.span()),
                                              bucket.shares.times(sizeof(T)));
        repack<T>(step_->device, Way::unpack, bucket, {0, bucket.count}, packed.span(),
                  [&](std::size_t slot) { return View(whole.array_of(whole.pieces_[slot], array)); });
      }
    }
    *this = std::move(whole);
  }

  Pipeline<T, D>* pipeline_;
  StepContext<T, D>* step_;
  bool sharded_, with_masters_;
  bool any_needs_room_ = false;  ///< See `FullWeights`.
  Layout layout_;                ///< With all states that the optimizer has needed so far.
  std::vector<Piece> pieces_;    ///< By slot.
  std::optional<double>
      momentum_;  ///< Of the last update, if the optimizer needs the product of its momenta.
  std::size_t state_length_ = 0;
  std::vector<Buffer<T>> state_memory_;
  std::vector<std::span<T>> states_;
  std::vector<UpdateRange<T>> ranges_;  ///< One for each part of the plan, so that threads share none.
  Buffer<double> squares_;  ///< For a layerwise optimizer: two for each tensor, and then for each part.
};

}  // namespace gradwire::detail
