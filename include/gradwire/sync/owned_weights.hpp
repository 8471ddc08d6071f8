#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "gradwire/optim/update.hpp"
#include "gradwire/sync/pipeline.hpp"

namespace gradwire::detail {

/// The weights that this rank updates, with their optimizer state. A rank owns its share of each dense
/// bucket and publishes it; it owns all of a compressed bucket, whose mean every rank has.
template <Real T, Device D>
class OwnedWeights {
 public:
  GRADWIRE_COLD explicit OwnedWeights(const Pipeline<T, D>& pipeline) : steps_(pipeline.tensors().size()) {
    for (std::size_t bucket = 0; bucket < pipeline.buckets().size(); ++bucket) {
      for (const Member& member : pipeline.buckets()[bucket].members) {
        const Range owned = member.range.intersect(pipeline.mean(bucket).owned);
        if (owned.empty()) continue;
        Piece& piece = pieces_.emplace_back(
            Piece{bucket, member.slot, owned, owned.begin - member.range.begin, state_length_, {}});
        state_length_ += round_up(owned.size(), most_lanes);
        if (!weights_of(pipeline, piece).template holds<T>())
          piece.master = pipeline.device().template allocate<T>(owned.size());
      }
    }
    ranges_.reserve(pieces_.size());
    refresh_masters(pipeline);
  }

  /// A state is allocated when the optimizer's settings first need it.
  void provide_states(const D& device, std::span<const std::string_view> names) {
    for (std::size_t i = states_.size(); i < names.size(); ++i) {
      states_.push_back(state_memory_.emplace_back(zeros<T>(device, state_length_)).span());
    }
    if (names.size() > state_names_.size()) state_names_ = names;
  }

  /// Lists this step's work.
  UpdateJob<T> next_job(const Pipeline<T, D>& pipeline, std::size_t state_count, const Verdict* verdict) {
    ranges_.clear();
    for (const Piece& piece : pieces_) {
      if (!pipeline.used(piece.slot)) continue;
      ranges_.push_back(
          {piece.master.empty() ? weights_of(pipeline, piece).template as<T>() : piece.master.span(),
           piece.in_bucket.of(pipeline.mean(piece.bucket).values), piece.state_offset, steps_[piece.slot] + 1,
           pipeline.tensor(piece.slot).options});
    }
    return {ranges_, std::span(states_).first(state_count), verdict};
  }

  void count_applied_step(const Pipeline<T, D>& pipeline) {
    for (std::size_t slot = 0; slot < steps_.size(); ++slot) steps_[slot] += pipeline.used(slot) ? 1 : 0;
  }

  /// Brings the updated weights to the model on every rank. After no update, it changes nothing.
  void publish(const Pipeline<T, D>& pipeline) const {
    for (const Piece& piece : pieces_) {
      if (!piece.master.empty() && pipeline.used(piece.slot))
        narrow(pipeline.device(), piece.master.span(), weights_of(pipeline, piece));
    }
    if (pipeline.channel().size() == 1) return;
    for (std::size_t i = 0; i < pipeline.buckets().size(); ++i) {
      const Bucket& bucket = pipeline.buckets()[i];
      if (bucket.compressed || pipeline.mean(i).values.empty()) continue;
      if (bucket.members.size() == 1) {
        gather_shares(pipeline.channel(), pipeline.tensor(bucket.members[0].slot).weights,
                      pipeline.shares(bucket));
      } else {
        publish_packed(pipeline, bucket, pipeline.mean(i));
      }
    }
  }

  GRADWIRE_COLD void refresh_masters(const Pipeline<T, D>& pipeline) {
    for (const Piece& piece : pieces_) {
      if (!piece.master.empty()) widen(pipeline.device(), weights_of(pipeline, piece), piece.master.span());
    }
  }

  void visit_state(const Pipeline<T, D>& pipeline, StateVisitor visit) {
    for (std::size_t slot = 0; slot < steps_.size(); ++slot)
      visit({pipeline.tensor(slot).name, "step", 0, std::span(&steps_[slot], 1), false});
    for (const Piece& piece : pieces_) {
      const std::string_view tensor = pipeline.tensor(piece.slot).name;
      if (!piece.master.empty()) visit({tensor, "master", piece.offset, piece.master.span()});
      for (std::size_t i = 0; i < states_.size(); ++i) {
        visit({tensor, state_names_[i], piece.offset,
               states_[i].subspan(piece.state_offset, piece.in_bucket.size())});
      }
    }
  }

 private:
  /// The owned part of one tensor.
  struct Piece {
    std::size_t bucket;
    std::size_t slot;
    Range in_bucket;
    std::size_t offset;  ///< In the tensor.
    std::size_t state_offset;
    Buffer<T> master;  ///< Of 16-bit weights, which are too coarse to add small updates to.
  };

  static View weights_of(const Pipeline<T, D>& pipeline, const Piece& piece) {
    return pipeline.tensor(piece.slot).weights.subview(piece.offset, piece.in_bucket.size());
  }

  /// Small tensors go in one message, through the memory that their spent gradients had.
  static void publish_packed(const Pipeline<T, D>& pipeline, const Bucket& bucket,
                             const typename Pipeline<T, D>::Mean& mean) {
    for (const Member& member : bucket.members) {
      const Range owned = member.range.intersect(mean.owned);
      if (owned.empty()) continue;
      const View weights = pipeline.tensor(member.slot).weights;
      widen(pipeline.device(), weights.subview(owned.begin - member.range.begin, owned.size()),
            owned.of(mean.values));
    }
    gather_shares(pipeline.channel(), mean.values, pipeline.shares(bucket));
    for (const Member& member : bucket.members) {
      if (pipeline.used(member.slot))
        narrow(pipeline.device(), member.range.of(mean.values), pipeline.tensor(member.slot).weights);
    }
  }

  std::vector<Piece> pieces_;
  std::vector<std::int64_t> steps_;  ///< Per tensor, since one without a gradient sits a step out.
  std::size_t state_length_ = 0;
  std::span<const std::string_view> state_names_;
  std::vector<Buffer<T>> state_memory_;
  std::vector<std::span<T>> states_;
  std::vector<UpdateRange<T>> ranges_;
};

}  // namespace gradwire::detail
