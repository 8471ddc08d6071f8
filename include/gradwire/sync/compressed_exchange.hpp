#pragma once

#include <concepts>
#include <span>
#include <utility>

#include "gradwire/compress/any_codec.hpp"
#include "gradwire/sync/exchange.hpp"

namespace gradwire::detail {

/// What exchanges through a codec share. They work in float, whatever `T` is.
///
/// A rank encodes its gradient times N times its weight, so that with equal batches the codec and the
/// residual see the plain gradient. Decoded values enter the mean times 1 / N.
template <Real T, Device D>
class CompressedExchange : public Exchange<T, D> {
 public:
  explicit CompressedExchange(BasicAnyCodec<D> codec) : codec_(std::move(codec)) {}

  void average(const Submission<T, D>& job) final {
    if constexpr (std::same_as<T, float>) {
      average_into(job, job.mean);
    } else {
      const auto mean = job.device.template scratch<float>(job.mean.size());
      average_into(job, mean.span());
      convert<T>(job.device, mean.span(), job.mean);
    }
    for (const Member& member : job.bucket.members) {
      if (job.feedback.enabled() && !job.round.used(member.slot)) job.feedback.keep(job.device, member.range);
    }
  }

 protected:
  virtual void average_into(const Submission<T, D>& job, std::span<float> mean) = 0;

  [[nodiscard]] const BasicAnyCodec<D>& codec() const { return codec_; }

  /// Where a bucket's values wait for the codec. With feedback, what is not sent stays there as the residual.
  static std::span<float> values_of(const Submission<T, D>& job, std::span<float> mean) {
    return job.feedback.enabled() ? job.feedback.next() : mean;
  }

  /// Fills a range of `values`. A tensor that will not be updated holds its residual back.
  static void load(const Submission<T, D>& job, Range range, std::span<float> values) {
    const auto rank = static_cast<std::size_t>(job.channel.rank());
    const auto factor = static_cast<float>(job.round.weights()[rank] * job.channel.size());
    for (const Member& member : job.bucket.members) {
      const Range part = member.range.intersect(range);
      if (part.empty()) continue;
      View gradient = job.round.gradient(member.slot);
      if (!gradient.empty()) gradient = gradient.subview(part.begin - member.range.begin, part.size());
      const bool carries = job.feedback.enabled() && job.round.used(member.slot);
      const std::span<const float> residual = carries ? part.of(job.feedback.current()) : std::span<float>();
      weigh<T>(job.device, gradient, factor, residual, part.of(values), job.faults);
    }
  }

  /// Encodes `values` and, with feedback, leaves in them what the message does not carry.
  // NOLINTNEXTLINE(modernize-use-nodiscard): a message of fixed size fills its room
  std::span<std::byte> encode_leaving_rest(const Submission<T, D>& job, std::span<float> values,
                                           std::span<std::byte> room, std::uint64_t seed) const {
    const std::span<std::byte> message = room.first(codec_.encode(job.device, values, room, seed));
    if (job.feedback.enabled()) codec_.decode_add(job.device, message, -1, values);
    return message;
  }

 private:
  BasicAnyCodec<D> codec_;
};

}  // namespace gradwire::detail
