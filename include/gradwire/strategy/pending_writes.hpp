#pragma once

#include <span>
#include <vector>

#include "gradwire/comm/packets.hpp"
#include "gradwire/core/copy.hpp"
#include "gradwire/core/state.hpp"
#include "gradwire/step/replica_check.hpp"
#include "gradwire/step/user_writes.hpp"
#include "gradwire/strategy/flat_layout.hpp"

namespace gradwire::detail {

/// What the user has written to one rank's own weights since that rank last shared them. If all ranks have
/// written the same values to a tensor, those go into the common weights unchanged. Otherwise they count as
/// each rank's own progress.
template <Real T, Device D>
class PendingWrites {
 public:
  PendingWrites(const Parameters<T, D>& parameters, std::size_t count)
      : parameters_(parameters), count_(count) {}

  [[nodiscard]] bool any() const { return any_ != 0; }
  void clear() { any_ = 0; }

  /// Returns the patch, which is laid out like the flat weights, and allocated at the first write.
  std::span<T> patch() {
    if (patch_.empty()) patch_ = parameters_.device().template allocate<T>(count_);
    if (std::exchange(any_, std::uint8_t{1}) == 0) clear_patch(parameters_.device(), patch_.span());
    return patch_.span();
  }

  /// Puts the writes on which all ranks agree into `common`, and tells `on_agreed` the index of each such
  /// tensor. All ranks call this together, if any has writes.
  GRADWIRE_COLD void apply_agreed(Channel& channel, const FlatLayout& layout, std::span<T> common,
                                  FunctionRef<void(std::size_t)> on_agreed) {
    compare(channel, layout, any(), [&, this](std::size_t index) {
      const Range range = layout.tensors[index].range;
      apply_patch(parameters_.device(), range.of(patch()), range.of(common));
      on_agreed(index);
    });
    patch();  // A checkpoint has a patch of every rank, or of none.
  }

  /// The same call of a rank that had no writes, and so has none to apply. It may run beside the other
  /// members.
  GRADWIRE_COLD void compare_none(Channel& channel, const FlatLayout& layout) {
    compare(channel, layout, false, [](std::size_t /*index*/) {});
  }

  /// `show` visits the patch, and is told how checkpoints are to store it.
  GRADWIRE_COLD void visit_state(StateVisitor visit, FunctionRef<void(std::span<T>, Storage)> show) {
    const bool had_memory = !patch_.empty();
    std::uint8_t any = any_;
    show(patch(), any != 0 ? Storage::plain : Storage::blank);
    visit(stored_as(Storage::zero_if_absent, loose_state("has_writes", std::span(&any, 1), Spread::own)));
    any_ = any;
    if (!had_memory && any_ == 0) patch_ = {};
  }

 private:
  /// Is 0 just if nothing was written to that range.
  [[nodiscard]] std::uint64_t hash_of(Range range) {
    const std::span<T> part = range.of(patch());
    const double written =
        parameters_.device().template sum<T>(CountPatched<T>{unwritten_value<T>()}, read_only(part));
    return written > 0 ? checksum_of(parameters_, part) | 1U : 0;
  }

  GRADWIRE_COLD void compare(Channel& channel, const FlatLayout& layout, bool has_writes,
                             FunctionRef<void(std::size_t)> on_agreed) {
    // A hash is the same on all ranks just if its maximum is the complement of its complement's maximum.
    std::vector<std::uint64_t> hashes;
    Channel* among = nullptr;
    run_jointly(channel, "a comparison of writes", [&, this](Channel& ranks) {
      among = &ranks;
      hashes.clear();
      for (const FlatTensor& tensor : layout.tensors) {
        hashes.push_back(has_writes ? hash_of(tensor.range) : 0);
        hashes.push_back(~hashes.back());
      }
      ranks.host().all_reduce(array_bytes(hashes), reduction_of<std::uint64_t, Op::max>());
    });
    for (std::size_t i = 0; i < layout.tensors.size(); ++i) {
      const FlatTensor& tensor = layout.tensors[i];
      if (hashes[2 * i] == ~hashes[2 * i + 1]) {
        if (hashes[2 * i] != 0) on_agreed(i);
      } else if (!std::exchange(warned_, true)) {
        among->warn_once(text("ranks have written different values to tensor ",
                              in_quotes(parameters_[{tensor.slot}].name),
                              ". Those count as each rank's own progress, and are averaged."));
      }
    }
  }

  Parameters<T, D> parameters_;
  std::size_t count_;
  Buffer<T> patch_;
  std::uint8_t any_ = 0;
  bool warned_ = false;
};

}  // namespace gradwire::detail
