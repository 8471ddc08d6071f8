#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>

#include "gradwire/compress/any_codec.hpp"
#include "gradwire/compress/dense.hpp"
#include "gradwire/compress/feedback.hpp"
#include "gradwire/strategy/server/config.hpp"
#include "gradwire/strategy/server/protocol.hpp"

namespace gradwire::detail {

/// Maps one shard's values to a message and back. The first `lossy()` values go through the codec, in chunks
/// that are each prefixed by their length. The rest are sent as they are.
template <Real T>
class Coder {
 public:
  /// The destination and the settings of one `encode`.
  struct Target {
    std::span<std::byte> room;
    std::uint64_t seed = 0;
    std::int64_t step = never;           ///< The step that a codec's warm-up sees.
    const Feedback* feedback = nullptr;  ///< It gets what the message does not carry.
  };

  GRADWIRE_COLD Coder(const AnyCodec& codec, const ServerConfig& config, Range shard)
      : codec_(codec),
        shard_(shard),
        lossy_(codec.traits().identity ? 0 : shard.intersect({0, config.layout.compressible}).size()),
        chunk_length_(std::max<std::size_t>(bucket_bytes_on<Host>(config.sync) / sizeof(T), 1)) {}

  [[nodiscard]] std::size_t lossy() const { return lossy_; }

  GRADWIRE_COLD [[nodiscard]] std::size_t max_bytes() const {
    std::size_t bytes = (shard_.size() - lossy_) * sizeof(T);
    for (std::size_t i = 0; i < chunks(); ++i) {
      bytes += framed(codec_.at_step(0).max_bytes(chunk(i).size()));
    }
    return bytes;
  }

  /// Encodes the finite values `lossy` and the values `plain` that follow them. Returns the bytes used.
  std::size_t encode(Host& host, std::span<float> lossy, std::span<const T> plain,
                     const Target& target) const {
    const AnyCodec codec = codec_.at_step(target.step);
    std::size_t at = 0;
    for (std::size_t i = 0; i < chunks(); ++i) {
      const std::span<float> values = chunk(i).of(lossy);
      const std::span<std::byte> room = target.room.subspan(at + sizeof(Length));
      const Length length = codec.encode(host, values, room, derive(target.seed, i));
      std::memcpy(&target.room[at], &length, sizeof length);
      Host::zero(room.subspan(length, framed(length) - sizeof length - length));
      at += framed(length);
      if (target.feedback)
        target.feedback->subtract(host, codec, room.first(length), shard_.window(chunk(i)));
    }
    Host::copy(std::as_bytes(plain), target.room.subspan(at));
    return at + plain.size_bytes();
  }

  /// Encodes all `values` and leaves them unchanged. Returns nothing if the codec would see an inf or a NaN.
  std::optional<std::size_t> encode(Host& host, std::span<T> values, const Target& target) const {
    const auto lossy = host.scratch<float>(lossy_);
    double faults = 0;
    weigh(host, values.first(lossy_), 1, {}, lossy.span(), &faults);
    if (faults > 0) return std::nullopt;
    return encode(host, lossy.span(), values.subspan(lossy_), target);
  }

  /// Adds `factor` times a message's values to `sums`. Returns how many of the lossy ones it carries.
  std::size_t decode_add(Host& host, std::span<const std::byte> message, std::int64_t step, T factor,
                         std::span<T> sums) const {
    const AnyCodec codec = codec_.at_step(step);
    std::size_t kept = 0;
    for (std::size_t i = 0; i < chunks(); ++i) {
      Length length = never;
      if (message.size() >= sizeof length) std::memcpy(&length, message.data(), sizeof length);
      if (length > message.size() || framed(length) > message.size()) refuse_message(message, shard_.size());
      add_chunk(host, codec, message.subspan(sizeof length, length), factor, chunk(i).of(sums));
      kept += codec.kept_in(host, message.subspan(sizeof length, length), chunk(i).size());
      message = message.subspan(framed(length));
    }
    if (message.size() != (shard_.size() - lossy_) * sizeof(T)) refuse_message(message, shard_.size());
    host.for_each<T>(AddScaled<T>{factor}, elements_in<const T>(message), sums.subspan(lossy_));
    return kept;
  }

 private:
  using Length = std::uint64_t;

  static std::size_t framed(std::size_t bytes) { return sizeof(Length) + round_up(bytes, sizeof(Length)); }
  [[nodiscard]] std::size_t chunks() const { return ceil_div(lossy_, chunk_length_); }
  [[nodiscard]] Range chunk(std::size_t index) const { return Range{0, lossy_}.chunk(index, chunk_length_); }

  static void add_chunk(Host& host, const AnyCodec& codec, std::span<const std::byte> message, T factor,
                        std::span<T> sums) {
    if constexpr (std::same_as<T, float>) {
      codec.decode_add(host, message, factor, sums);
    } else {
      const auto values = host.scratch<float>(sums.size());
      Host::zero(std::as_writable_bytes(values.span()));
      codec.decode_add(host, message, 1, values.span());
      host.for_each<T>(AddScaled<T>{factor}, read_only(values.span()), sums);
    }
  }

  AnyCodec codec_;
  Range shard_;
  std::size_t lossy_;
  std::size_t chunk_length_;
};

}  // namespace gradwire::detail
