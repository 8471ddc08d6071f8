#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "gradwire/sync/compressed_exchange.hpp"

namespace gradwire::detail {

/// For codecs whose messages vary in size or cannot be cut: every rank gets every message, and adds them in
/// rank order. With a message of m bytes, a rank sends m (N - 1).
template <Real T, Device D>
class SparseExchange final : public CompressedExchange<T, D> {
 public:
  SparseExchange(BasicAnyCodec<D> codec, int ranks)
      : CompressedExchange<T, D>(std::move(codec)), messages_(static_cast<std::size_t>(ranks)) {}

 private:
  void average_into(const Submission<T, D>& job, std::span<float> mean) override {
    Channel& channel = job.channel;
    const std::span<float> values = this->values_of(job, mean);
    this->load(job, {0, values.size()}, values);
    const std::size_t bound = this->codec().max_bytes(values.size());
    const auto outbox = job.device.template scratch<std::byte>(bound);
    const std::span<std::byte> own = this->encode_leaving_rest(job, values, outbox.span(), job.seed);

    channel.meet(Call("message sizes"), std::uint64_t{own.size()});
    const auto inbox = job.device.template scratch<std::byte>(inbox_bytes(channel, bound));
    std::size_t offset = 0;
    for (int rank = 0; rank < channel.size(); ++rank) {
      if (rank == channel.rank()) {
        message(rank) = own;
      } else {
        message(rank) = inbox.span().subspan(offset, channel.note_of<std::uint64_t>(rank));
        offset += round_up(message(rank).size(), cache_line);
      }
    }
    channel.device().all_gather([&](int rank) { return message(rank); });

    job.device.zero(std::as_writable_bytes(mean));
    for (const std::span<std::byte> message : messages_) {
      this->codec().decode_add(job.device, message, 1.0f / static_cast<float>(channel.size()), mean);
    }
  }

  /// Room for the largest messages possible, so that steps do not allocate as sizes vary. On the host, pages
  /// that no message reaches cost nothing. Only past a limit does the room follow the actual sizes.
  static std::size_t inbox_bytes(Channel& channel, std::size_t bound) {
    std::size_t needed = 0;
    for (int rank = 0; rank < channel.size(); ++rank) {
      const auto bytes = channel.note_of<std::uint64_t>(rank);
      if (bytes > bound) {
        throw Mismatch(text("rank ", channel.group().world_rank(rank), " announced a message of ", bytes,
                            " bytes, but this rank's codec writes at most ", bound, "."));
      }
      if (rank != channel.rank()) needed += round_up(bytes, cache_line);
    }
    const std::size_t most = round_up(bound, cache_line) * static_cast<std::size_t>(channel.size() - 1);
    return std::min(most, round_up(needed + 1, std::size_t{256} << 20U));
  }

  std::span<std::byte>& message(int rank) { return messages_[static_cast<std::size_t>(rank)]; }

  std::vector<std::span<std::byte>> messages_;
};

}  // namespace gradwire::detail
