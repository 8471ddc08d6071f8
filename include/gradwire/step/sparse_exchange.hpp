#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "gradwire/compress/stages.hpp"
#include "gradwire/step/compressed_exchange.hpp"
#include "gradwire/step/owner_sum.hpp"

namespace gradwire::detail {

/// For codecs whose messages vary in size or cannot be cut: every rank gets every message, and adds them in
/// rank order. With a message of m bytes, a rank sends m (N - 1). Where an `OwnerSum` of what the messages
/// say would send less, that runs instead, and gives the same mean up to rounding.
template <Real T, Device D>
class SparseExchange final : public CompressedExchange<T, D> {
 public:
  GRADWIRE_COLD SparseExchange(const BasicAnyCodec<D>& codec, int ranks)
      : stages_(codec), messages_(static_cast<std::size_t>(ranks)), owner_sum_(ranks) {}

 private:
  using Job = Submission<T, D>;

  /// To save so few bytes per peer is not worth more rounds.
  static constexpr std::size_t header_bytes = 64;

  static constexpr std::size_t tile_length = D::chunk_length / 8;

  struct Announcement {
    std::uint64_t bytes;
    std::uint64_t kept;
  };

  void average_into(const Job& job, std::span<float> mean) override {
    const BasicAnyCodec<D>& codec = stages_.at(job.step);
    const std::span<float> input = this->input_of(job, mean);
    // With feedback the gradient is spent once it is loaded, and is cleared for the sum while in the cache.
    const bool apart = input.data() != mean.data();
    for (std::size_t i = 0; i * tile_length < mean.size(); ++i) {
      const Range tile = Range{0, mean.size()}.chunk(i, tile_length);
      this->load(job, tile, input);
      if (apart) job.device.zero(std::as_writable_bytes(tile.of(mean)));
    }
    const std::size_t bound = codec.max_bytes(input.size());
    const auto outbox = job.device.template scratch<std::byte>(bound);
    const std::span<std::byte> own = this->encode_leaving_rest(job, codec, input, outbox.span(), job.seed);
    if (!apart) job.device.zero(std::as_writable_bytes(mean));
    if (job.feedback.velocity.enabled()) mask(job, codec, own);

    job.channel.meet(Call("message sizes"),
                     Announcement{own.size(), codec.kept_in(job.device, own, mean.size())});
    const bool gathers = gathering_sends_less(job.channel, mean.size());
    // A codec whose messages can grow long may change routes, and that step should not allocate.
    const bool may_sum = !gathers || bound * (messages_.size() - 1) > mean.size_bytes();
    const auto room = job.device.template scratch<std::byte>(std::max(
        inbox_bytes(job.channel, bound, mean.size()), may_sum ? owner_sum_.room_bytes(mean.size()) : 0));
    if (gathers) {
      gather(job, codec, own, room.span(), mean);
    } else {
      codec.decode_add(job.device, own, 1, mean);
      owner_sum_.average(job.channel, job.device, mean, room.span());
    }
    job.count_in_norm(job.own_share(), mean);
  }

  /// What has been sent loses its velocity, which would be stale by the time it is sent again.
  static void mask(const Job& job, const BasicAnyCodec<D>& codec, std::span<const std::byte> message) {
    const Carry& velocity = job.feedback.velocity;
    codec.zero_kept(job.device, message, velocity.next());
    job.for_runs({0, job.values.size()}, [&](Range run, bool used) {
      if (!used) velocity.keep(job.device, run);
    });
  }

  /// All ranks decide alike, in integers. They take it that each chose its indices independently.
  static bool gathering_sends_less(Channel& channel, std::size_t length) {
    std::size_t longest = 0;
    std::size_t most_kept = 0;
    std::size_t untouched = length;
    for (int rank = 0; rank < channel.size(); ++rank) {
      const auto note = channel.note_of<Announcement>(rank);
      longest = std::max(longest, note.bytes);
      most_kept = std::max(most_kept, note.kept);
      untouched = untouched * (length - note.kept) / length;
    }
    const std::size_t by_owner =
        OwnerSum<D>::bytes(most_kept, length) + OwnerSum<D>::bytes(length - untouched, length);
    return channel.size() == 1 ||
           longest <= by_owner / static_cast<std::size_t>(channel.size()) + header_bytes;
  }

  void gather(const Job& job, const BasicAnyCodec<D>& codec, std::span<std::byte> own,
              std::span<std::byte> inbox, std::span<float> mean) {
    Channel& channel = job.channel;
    const auto message = [&](int rank) -> auto& { return messages_[static_cast<std::size_t>(rank)]; };
    std::size_t offset = 0;
    for (int rank = 0; rank < channel.size(); ++rank) {
      if (rank == channel.rank()) {
        message(rank) = own;
      } else {
        message(rank) = inbox.subspan(offset, channel.note_of<Announcement>(rank).bytes);
        offset += round_up(message(rank).size(), cache_line);
      }
    }
    channel.device().all_gather(message);
    for (const std::span<std::byte> each : messages_)
      codec.decode_add(job.device, each, 1 / static_cast<float>(channel.size()), mean);
  }

  /// Room for the longest messages that would be gathered, so that steps do not allocate as sizes vary. On
  /// the host, pages that no message reaches cost nothing.
  static std::size_t inbox_bytes(Channel& channel, std::size_t bound, std::size_t length) {
    for (int rank = 0; rank < channel.size(); ++rank) {
      if (const auto bytes = channel.note_of<Announcement>(rank).bytes; bytes > bound) {
        throw Mismatch(text("rank ", channel.group().world_rank(rank), " announced a message of ", bytes,
                            " bytes, but this rank's codec writes at most ", bound, "."));
      }
    }
    const auto ranks = static_cast<std::size_t>(channel.size());
    const std::size_t longest = std::min(bound, 2 * sizeof(float) * length / ranks + header_bytes);
    return round_up(longest, cache_line) * (ranks - 1);
  }

  Stages<D> stages_;
  std::vector<std::span<std::byte>> messages_;
  OwnerSum<D> owner_sum_;
};

}  // namespace gradwire::detail
