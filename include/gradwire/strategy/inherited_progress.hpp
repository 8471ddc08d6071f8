#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "gradwire/core/packet.hpp"
#include "gradwire/core/state.hpp"

namespace gradwire::detail {

/// The steps that members of a swarm had not shared when they left. They join the heir's next average of each
/// tensor, with the weight of their samples. It lies in host memory, by the index of the tensor in the
/// layout.
class InheritedProgress {
 public:
  [[nodiscard]] bool has(std::size_t index) const { return tensors_.contains(index); }

  [[nodiscard]] std::int64_t most_samples() const {
    std::int64_t most = 0;
    for (const auto& [index, progress] : tensors_) most = std::max(most, progress.samples);
    return most;
  }

  template <class T>
  void add(std::size_t index, std::span<const T> delta, std::int64_t samples) {
    Progress& progress = tensors_[index];
    progress.samples += samples;
    progress.delta.resize(delta.size());
    const double share = static_cast<double>(samples) / static_cast<double>(progress.samples);
    for (std::size_t i = 0; i < delta.size(); ++i)
      progress.delta[i] += share * (delta[i] - progress.delta[i]);
  }

  /// Makes `delta`, which is from so many samples, the mean of itself and the tensor's inherited one.
  template <class T>
  void blend_into(std::size_t index, std::span<T> delta, std::int64_t samples) {
    if (samples > 0) add<T>(index, delta, samples);
    std::ranges::transform(tensors_.at(index).delta, delta.begin(),
                           [](double value) { return static_cast<T>(value); });
  }

  /// Moves one tensor's progress, if it has any.
  void give(std::size_t index, InheritedProgress& to) {
    if (auto entry = tensors_.extract(index)) to.tensors_.insert(std::move(entry));
  }

  [[nodiscard]] Packet packed() const {
    Packet packet;
    for (const auto& [index, progress] : tensors_) {
      packet.put(index);
      packet.put(progress.samples);
      packet.put_all(std::vector<float>(progress.delta.begin(), progress.delta.end()));
    }
    return packet;
  }

  void unpack(Packet& packet) {
    while (!packet.exhausted()) {
      const auto index = packet.take<std::size_t>();
      const auto samples = packet.take<std::int64_t>();
      add<float>(index, packet.take_all<std::vector<float>>(), samples);
    }
  }

  /// It belongs to one process, so a checkpoint leaves it out. It is there for an average that is undone.
  GRADWIRE_COLD void visit_state(StateVisitor visit) {
    std::string nothing;
    Packet packet = packed();
    State state = stored_as(Storage::blank, records_state("inherited", nothing));
    state.records = &packet.bytes();
    visit(state);
    tensors_.clear();
    unpack(packet);
  }

 private:
  struct Progress {
    std::vector<double> delta;  ///< The mean over its samples.
    std::int64_t samples = 0;
  };

  std::map<std::size_t, Progress> tensors_;
};

}  // namespace gradwire::detail
