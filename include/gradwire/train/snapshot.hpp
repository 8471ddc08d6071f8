// Scoring a run must not change its training. These classes save and restore the state that scoring touches.

#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "gradwire/strategy/replica.hpp"

namespace gradwire::detail {

/// A copy of some state in host memory.
class Snapshot {
 public:
  using Visit = std::function<void(StateVisitor)>;

  /// `parameters` gives access to the device's memory.
  GRADWIRE_COLD Snapshot(AnyParameters parameters, Visit visit_state)
      : parameters_(std::move(parameters)), visit_state_(std::move(visit_state)) {
    visit_state_([&](const State& state) {
      if (state.records != nullptr) return void(records_[key_of(state)] = *state.records);
      if (state.storage == Storage::blank) return;
      std::vector<std::byte>& copy = pieces_[key_of(state)];
      copy.resize(state.values.bytes().size());
      parameters_.download(state.values, copy);
    });
  }

  GRADWIRE_COLD void restore() const {
    visit_state_([&](const State& state) {
      if (state.records != nullptr) return void(*state.records = records_.at(key_of(state)));
      const auto found = pieces_.find(key_of(state));
      if (found != pieces_.end() && found->second.size() == state.values.bytes().size())
        parameters_.upload(found->second, state.values);
    });
  }

 private:
  static std::string key_of(const State& state) {
    return text(state.offset, "/", state.name, "/", state.tensor);
  }

  AnyParameters parameters_;
  Visit visit_state_;
  std::map<std::string, std::vector<std::byte>> pieces_;
  std::map<std::string, std::string> records_;
};

/// Keeps a rank's own buffers while the tensors hold the mean of all ranks' buffers for an evaluation.
class OwnBuffers {
 public:
  explicit OwnBuffers(AnyParameters parameters) : parameters_(std::move(parameters)) {}

  /// Saves the buffers, before an evaluation changes them.
  GRADWIRE_COLD void set_aside() {
    restore();
    each([&](const Tensor& buffer, std::span<std::byte> own, std::uint64_t& /*hash*/) {
      parameters_.download(buffer.weights, own);
    });
  }

  /// Notes what an evaluation has left in the buffers, so that `restore` can detect later writes.
  GRADWIRE_COLD void note_contents() {
    each([&, this](const Tensor& buffer, std::span<std::byte> /*own*/, std::uint64_t& hash) {
      hash = hash_of(buffer);
    });
    lent_ = !hashes_.empty();
  }

  /// Puts the saved buffers back. A buffer that has been written since the evaluation stays as it is.
  void restore() {
    if (!std::exchange(lent_, false)) return;
    each([&, this](const Tensor& buffer, std::span<std::byte> own, std::uint64_t& hash) {
      if (std::exchange(hash, 0) == hash_of(buffer)) parameters_.upload(own, buffer.weights);
    });
  }

  GRADWIRE_COLD void visit_state(StateVisitor visit) {
    each([&](const Tensor& buffer, std::span<std::byte> own, std::uint64_t& /*hash*/) {
      if (!lent_) Host::zero(own);
      visit(stored_as(
          lent_ ? Storage::plain : Storage::blank,
          {buffer.name, "own_buffer", 0, View(own, buffer.weights.type()), false, Spread::averaged}));
    });
    if (hashes_.empty()) return;
    visit(stored_as(Storage::zero_if_absent, loose_state("lent_buffers", hashes_, Spread::own)));
    lent_ = hashes_[0] != 0;
  }

 private:
  /// The hash is never 0, which marks a buffer that is not set aside.
  [[nodiscard]] std::uint64_t hash_of(const Tensor& buffer) const {
    return checksum_of(parameters_, buffer.weights) | 1U;
  }

  void each(FunctionRef<void(const Tensor&, std::span<std::byte>, std::uint64_t&)> use) {
    std::size_t i = 0;
    for (const Tensor& buffer : parameters_.buffers()) {
      if (buffer.options.frozen) continue;
      if (i == copies_.size()) {
        copies_.push_back(allocate_on_host<std::byte>(buffer.weights.bytes().size()));
        hashes_.push_back(0);
      }
      use(buffer, copies_[i].span(), hashes_[i]);
      ++i;
    }
  }

  AnyParameters parameters_;
  std::vector<Buffer<std::byte>> copies_;
  std::vector<std::uint64_t> hashes_;  ///< The hashes of the buffers after the evaluation, or zeros.
  bool lent_ = false;
};

}  // namespace gradwire::detail
