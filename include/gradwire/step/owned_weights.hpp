#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "gradwire/device/stream_copy.hpp"
#include "gradwire/optim/update.hpp"
#include "gradwire/step/pipeline.hpp"
#include "gradwire/step/user_writes.hpp"

namespace gradwire::detail {

/// The weights that this rank updates, with their optimizer state. A rank that shards owns its share of each
/// dense bucket and publishes it; it owns all of a compressed bucket, whose mean every rank has.
template <Real T, Device D>
class OwnedWeights {
 public:
  /// One step's update.
  struct Update {
    FunctionRef<void(const UpdateJob<T>&)> run;
    Layout layout;
    const Verdict* verdict;
    double momentum;  ///< Or 0, if the optimizer has none.
  };

  GRADWIRE_COLD explicit OwnedWeights(Pipeline<T, D>& pipeline)
      : pipeline_(&pipeline),
        sharded_(means().sharded()),
        steps_(pipeline.tensors().size()),
        momentum_products_(steps_.size()) {
    for (const Bucket& bucket : means().buckets()) {
      const std::size_t first = pieces_.size();
      for (const Member& member : bucket.members) {
        const Range owned = member.range.intersect(means().owned(bucket));
        if (owned.empty()) continue;
        Piece& piece = pieces_.emplace_back(
            Piece{member.slot, owned, owned.begin - member.range.begin, state_length_, {}});
        state_length_ += round_up(owned.size(), most_lanes);
        if (has_master(member.slot)) piece.master = device().template allocate<T>(owned.size());
      }
      by_bucket_.push_back({first, pieces_.size()});
    }
    ranges_.reserve(pieces_.size());
    for (const Piece& piece : pieces_) {
      if (!piece.master.empty()) widen(device(), weights_of(piece), piece.master.span());
    }
  }

  /// A state is allocated when the optimizer's settings first need it.
  void provide_states(std::span<const std::string_view> names) {
    for (std::size_t i = states_.size(); i < names.size(); ++i) {
      states_.push_back(state_memory_.emplace_back(zeros<T>(device(), state_length_)).span());
    }
    if (names.size() > state_names_.size()) state_names_ = names;
  }

  /// Updates what this rank owns, and brings the new weights to the model on every rank. The host sends each
  /// stretch while it is in the cache; a GPU updates all in one launch. `MayMeasure` spares other
  /// optimizers the compiling of what layerwise ones need.
  template <bool MayMeasure>
  void advance(const Update& update) {
    if (sharded_ && !means().sharded()) gather_states();
    if (on_host && !update.verdict->applied) return;
    momentum_ = update.layout.needs_momentum_product ? std::optional(update.momentum) : std::nullopt;
    take_writes();
    if constexpr (MayMeasure) {
      if (update.layout.layerwise) measure(update);
    }
    for (std::size_t slot = 0; slot < steps_.size(); ++slot) {
      if (pipeline_->used(slot)) pipeline_->table().note_write(slot);
    }
    pipeline_->write_weights([&] { update_and_publish(update); });
  }

  void count_applied_step() {
    for (std::size_t slot = 0; slot < steps_.size(); ++slot) {
      if (!pipeline_->used(slot)) continue;
      if (momentum_)
        momentum_products_[slot] = next_momentum_product(momentum_products_[slot], *momentum_, steps_[slot]);
      ++steps_[slot];
    }
  }

  /// After the tensors have got rank 0's weights. Master weights that every rank holds become rank 0's too.
  GRADWIRE_COLD void broadcast_masters() {
    take_writes();
    Channel& channel = pipeline_->channel();
    channel.run("broadcast_weights", [&] {
      for (std::size_t i = 0; i < by_bucket_.size(); ++i) {
        if (spread_of(i) == Spread::sliced) continue;
        for (const Piece& piece : pieces_of(i)) {
          if (!piece.master.empty())
            channel.device().broadcast(std::as_writable_bytes(piece.master.span()), 0);
        }
      }
    });
  }

  GRADWIRE_COLD void visit_state(StateVisitor visit, const Layout& layout) {
    for (std::size_t slot = 0; slot < steps_.size(); ++slot) {
      const Tensor& tensor = pipeline_->tensor(slot);
      if (tensor.options.frozen) continue;
      visit({tensor.name, "step", 0, std::span(&steps_[slot], 1), false});
      if (layout.needs_momentum_product)
        visit(stored_as(Storage::zero_if_absent, {tensor.name, "momentum_product", 0,
                                                  std::span(&momentum_products_[slot], 1), false}));
    }
    for (std::size_t bucket = 0; bucket < by_bucket_.size(); ++bucket) {
      const Spread spread = spread_of(bucket);
      for (const Piece& piece : pieces_of(bucket)) {
        const std::string_view tensor = pipeline_->tensor(piece.slot).name;
        if (!piece.master.empty()) visit({tensor, "master", piece.offset, piece.master.span(), true, spread});
        for (std::size_t i = 0; i < states_.size(); ++i)
          visit({tensor, state_names_[i], piece.offset, array_of(piece, i), true, spread});
      }
    }
  }

 private:
  static constexpr bool on_host = std::same_as<D, Host>;
  static constexpr Range everything{0, SIZE_MAX};

  /// The owned part of one tensor.
  struct Piece {
    std::size_t slot;
    Range in_bucket;
    std::size_t offset;  ///< In the tensor.
    std::size_t state_offset;
    Buffer<T> master;  ///< Of 16-bit weights, which are too coarse to add small updates to.
  };

  [[nodiscard]] const Means<T, D>& means() const { return pipeline_->means(); }
  [[nodiscard]] D& device() const { return pipeline_->device(); }
  [[nodiscard]] bool has_master(std::size_t slot) const {
    return !pipeline_->tensor(slot).weights.template holds<T>();
  }
  [[nodiscard]] std::span<const Piece> pieces_of(std::size_t bucket) const {
    return by_bucket_[bucket].of(std::span(pieces_));
  }
  [[nodiscard]] View weights_of(const Piece& piece) const {
    return pipeline_->tensor(piece.slot).weights.subview(piece.offset, piece.in_bucket.size());
  }
  /// A state, or after the last one the master weights.
  [[nodiscard]] std::span<T> array_of(const Piece& piece, std::size_t number) const {
    return number < states_.size() ? states_[number].subspan(piece.state_offset, piece.in_bucket.size())
                                   : piece.master.span();
  }

  [[nodiscard]] Spread spread_of(std::size_t bucket) const {
    return sharded_ && !means().buckets()[bucket].compressed ? Spread::sliced : Spread::same;
  }

  /// What the user has written to 16-bit weights replaces their master weights.
  void take_writes() const {
    for (const Piece& piece : pieces_) {
      if (!piece.master.empty()) ShownTensor<T>{weights_of(piece), piece.master.span()}.take_writes(device());
    }
  }

  void update_and_publish(const Update& update) {
    if (!on_host) apply(update, pieces_, everything);
    for (std::size_t i = 0; i < by_bucket_.size(); ++i) {
      const Bucket& bucket = means().buckets()[i];
      if (!means().active(i)) continue;
      const auto apply_now = [&](Range range) {
        if (on_host) apply(update, pieces_of(i), range);
      };
      if (!sharded_ || bucket.compressed) {
        apply_now(everything);
      } else if (bucket.members.size() == 1) {
        publish_alone(bucket, apply_now);
      } else {
        apply_now(everything);
        publish_packed(bucket);
      }
    }
  }

  /// `part` is counted from the start of the piece.
  void plan(const Piece& piece, Range part) {
    if (part.empty() || !pipeline_->used(piece.slot)) return;
    ranges_.push_back(
        {part.of(piece.master.empty() ? weights_of(piece).template as<T>() : piece.master.span()),
         part.of(means().of(piece.slot).subspan(piece.offset)), piece.state_offset + part.begin,
         steps_[piece.slot] + 1, pipeline_->tensor(piece.slot).options,
         squares_.empty() ? nullptr : squares_.data() + 2 * piece.slot, momentum_products_[piece.slot]});
  }

  void run_planned(const Update& update, bool measures) {
    update.run({ranges_, std::span(states_).first(update.layout.state_names.size()), update.verdict,
                means().compression().traits.adds_momentum(), measures});
  }

  /// Each rank measures its share of every bucket, whatever it owns, so sharding does not change the bits.
  void measure(const Update& update) {
    if (squares_.empty()) squares_ = device().template allocate<double>(2 * steps_.size());
    device().zero(std::as_writable_bytes(squares_.span()));
    ranges_.clear();
    for (std::size_t i = 0; i < by_bucket_.size(); ++i) {
      const Range share = means().shares(means().buckets()[i])[pipeline_->channel().rank()];
      for (const Piece& piece : pieces_of(i)) {
        const Range part = piece.in_bucket.intersect(share);
        plan(piece, {part.begin - piece.in_bucket.begin, part.end - piece.in_bucket.begin});
      }
    }
    run_planned(update, true);
    pipeline_->channel().device().all_reduce(std::as_writable_bytes(squares_.span()),
                                             reduction_of<double, Op::sum>());
  }

  /// Updates each piece at `window`, counted from its start.
  void apply(const Update& update, std::span<const Piece> pieces, Range window) {
    const auto part_of = [&](const Piece& piece) {
      return pipeline_->used(piece.slot) ? Range{0, piece.in_bucket.size()}.intersect(window) : Range{};
    };
    ranges_.clear();
    for (const Piece& piece : pieces) plan(piece, part_of(piece));
    run_planned(update, false);
    for (const Piece& piece : pieces) {
      const Range part = piece.master.empty() ? Range{} : part_of(piece);
      if (!part.empty())
        narrow(device(), part.of(piece.master.span()), weights_of(piece).subview(part.begin, part.size()));
    }
  }

  /// One window travels while the next is updated.
  void publish_alone(const Bucket& bucket, FunctionRef<void(Range)> update_window) {
    const View weights = pipeline_->tensor(bucket.members[0].slot).weights;
    const Partition shares = means().shares(bucket);
    if (!on_host) return gather_shares(pipeline_->channel(), weights, shares);
    Collectives& collectives = pipeline_->channel().host();
    Group& group = collectives.group();
    const std::size_t length = group.memory().chunk_bytes(group.reach()) / sizeof(T);
    Ticket travelling = 0;
    group.wire().bypass_cache(state_length_ * sizeof(T) >= beyond_cache_bytes / 2);
    for (std::size_t at = 0; at < shares.longest(); at += length) {
      const Range window{at, at + length};
      update_window(window);
      const Ticket started = collectives.start_all_gather([&](int rank) {
        const Range part = shares[rank].window(window);
        return weights.subview(part.begin, part.size()).bytes();
      });
      collectives.finish(std::exchange(travelling, std::max(travelling, started)));
    }
    collectives.finish(travelling);
    group.wire().bypass_cache(false);
  }

  /// Small tensors go in one message.
  void publish_packed(const Bucket& bucket) {
    const auto packed = device().template scratch<T>(bucket.count);
    const auto weights = [&](std::size_t slot) { return pipeline_->tensor(slot).weights; };
    const Range owned = means().owned(bucket);
    repack(device(), Way::pack, bucket, owned, packed.span(), weights);
    gather_shares(pipeline_->channel(), packed.span(), means().shares(bucket));
    for (const Range others : {Range{0, owned.begin}, Range{owned.end, bucket.count}}) {
      repack(device(), Way::unpack, bucket, others, packed.span(),
             [&](std::size_t slot) { return pipeline_->used(slot) ? weights(slot) : View(); });
    }
  }

  /// Sharding has ended, and from now on this rank owns everything.
  GRADWIRE_COLD void gather_states() {
    OwnedWeights whole(*pipeline_);
    whole.provide_states(state_names_);
    whole.steps_ = steps_;
    whole.momentum_products_ = momentum_products_;
    for (std::size_t i = 0; i < by_bucket_.size(); ++i) {
      const Bucket& bucket = means().buckets()[i];
      const bool masters =
          std::ranges::any_of(bucket.members, [&](const Member& member) { return has_master(member.slot); });
      const Buffer<T> packed = zeros<T>(device(), bucket.count);
      for (std::size_t array = 0; array < states_.size() + (masters ? 1 : 0); ++array) {
        for (const Piece& piece : pieces_of(i))
          convert<T>(device(), array_of(piece, array), piece.in_bucket.of(packed.span()));
        if (!bucket.compressed) gather_shares(pipeline_->channel(), packed.span(), means().shares(bucket));
        for (const Piece& piece : whole.pieces_of(i)) {
          const std::span<T> to = whole.array_of(piece, array);
          convert<T>(device(), packed.span().subspan(piece.in_bucket.begin, to.size()), to);
        }
      }
    }
    *this = std::move(whole);
  }

  Pipeline<T, D>* pipeline_;
  bool sharded_;
  std::vector<Piece> pieces_;
  std::vector<Range> by_bucket_;           ///< Of `pieces_`.
  std::vector<std::int64_t> steps_;        ///< Per tensor, since one without a gradient sits a step out.
  std::vector<double> momentum_products_;  ///< Per tensor; see `Step`.
  std::optional<double> momentum_;         ///< Of the last update, if the optimizer needs those products.
  std::size_t state_length_ = 0;
  std::span<const std::string_view> state_names_;
  std::vector<Buffer<T>> state_memory_;
  std::vector<std::span<T>> states_;
  std::vector<UpdateRange<T>> ranges_;
  Buffer<double> squares_;  ///< Two for each tensor, if the optimizer is layerwise.
};

}  // namespace gradwire::detail
