// The mean of a step as bytes, from which a newcomer repeats that step's update.

#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <span>
#include <vector>

#include "gradwire/core/algorithms.hpp"
#include "gradwire/core/copy.hpp"
#include "gradwire/core/packet.hpp"
#include "gradwire/step/exchange.hpp"

namespace gradwire::detail {

/// A tile of the recording rank. The ranks' tiles differ, and their buckets do not.
struct RecordedTile {
  enum class Form : std::uint64_t { plain, sparse, coded };

  Range range;
  Form form;
};

/// A tile stays in its block codec's code, or else takes the shorter of two exact forms.
template <Real T, Device D>
GRADWIRE_COLD void record_tile(StepContext<T, D>& step, std::size_t number, Packet& record) {
  const Range range = step.tile(number).range;
  if (const TileMean<T>& mean = step.means[number]; !mean.plain && !mean.sparse && step.codec.rounds == 0) {
    record.put(RecordedTile{range, RecordedTile::Form::coded});
    return step.device.download(mean.values.bytes(), record.put_room(mean.values.bytes().size()));
  }
  std::vector<T> values(range.size()), kept;
  const auto room = step.device.template scratch<T>(range.size());
  step.device.download(std::as_bytes(step.mean_of(step.device, number, room.span())), array_bytes(values));
  step.release_mean(step.device, number);
  std::vector<std::uint32_t> indices;
  for (std::uint32_t i = 0; i < values.size() && indices.size() < values.size() / 2; ++i) {
    if (std::bit_cast<std::array<std::byte, sizeof(T)>>(values[i]) == std::array<std::byte, sizeof(T)>{})
      continue;
    indices.push_back(i);
    kept.push_back(values[i]);
  }
  const bool sparse = indices.size() < values.size() / 2;
  record.put(RecordedTile{range, sparse ? RecordedTile::Form::sparse : RecordedTile::Form::plain});
  record.put_all(sparse ? kept : values);
  if (sparse) record.put_all(indices);
}

/// After a step that was applied.
template <Real T, Device D>
GRADWIRE_COLD void record_mean(StepContext<T, D>& step, Packet& record) {
  record.put(step.votes.wait(*step.channel));
  record.put_all(step.lags);
  for (std::size_t slot = 0; slot < step.lags.size(); ++slot) record.put(step.agreement.used(slot));
  for (const Bucket& bucket : step.plan.buckets()) {
    const auto is_used = [&](const Member& member) { return step.agreement.used(member.slot); };
    for (std::size_t number = bucket.tiles.begin; number < bucket.tiles.end; ++number) {
      if (any_of(bucket.members_in(step.tile(number).range), is_used)) record_tile(step, number, record);
    }
    record.put(RecordedTile{});
  }
}

template <Real T, Device D>
GRADWIRE_COLD void replay_tile(StepContext<T, D>& step, RecordedTile::Form form, Packet& record,
                               std::span<T> mean) {
  if (form == RecordedTile::Form::coded) {
    const std::span<const std::byte> bytes = record.take_bytes();
    const auto code = step.device.template scratch<std::byte>(bytes.size());
    const auto floats = step.device.template scratch<float>(mean.size());
    step.device.upload(bytes, code.span());
    step.codec_exchange->expand_code(step.device, code.span(), floats.span());
    return convert<T>(step.device, floats.span(), mean);
  }
  auto values = record.take_all<std::vector<T>>();
  if (form == RecordedTile::Form::sparse) {
    const std::vector<T> kept = std::exchange(values, std::vector<T>(mean.size()));
    const auto indices = record.take_all<std::vector<std::uint32_t>>();
    for (std::size_t i = 0; i < indices.size(); ++i) values.at(indices[i]) = kept.at(i);
  }
  values.resize(mean.size());
  step.device.upload(array_bytes(values), std::as_writable_bytes(mean));
}

/// Leaves `step` as the exchange of the recorded step would have.
template <Real T, Device D>
GRADWIRE_COLD void replay_mean(StepContext<T, D>& step, Packet& record) {
  step.votes.adopt(step.device, record.take<Verdict>());
  record.take_all(step.lags);
  for (std::size_t slot = 0; slot < step.lags.size(); ++slot)
    step.agreement.set_used(slot, record.take<bool>());
  for (const Bucket& bucket : step.plan.buckets()) {
    const auto mean = step.device.template scratch<T>(bucket.count);
    for (auto tile = record.take<RecordedTile>(); !tile.range.empty(); tile = record.take<RecordedTile>())
      replay_tile(step, tile.form, record, tile.range.intersect({0, bucket.count}).of(mean.span()));
    for (std::size_t number = bucket.tiles.begin; number < bucket.tiles.end; ++number)
      step.means.stash(step.device, number, step.tile(number).range.of(mean.span()), true,
                       step.means.gradient_memory(step.tile(number)));
  }
}

}  // namespace gradwire::detail
