#pragma once

#include <concepts>
#include <span>

#include "gradwire/compress/any_codec.hpp"
#include "gradwire/step/exchange.hpp"

namespace gradwire::detail {

/// What exchanges through a codec share. They work in float, whatever `T` is.
///
/// A rank encodes its gradient times N times its weight, so that with equal batches the codec and the
/// residual see the plain gradient. Decoded values enter the mean times 1 / N.
template <Real T, Device D>
class CompressedExchange : public Exchange<T, D> {
 public:
  using Job = Submission<T, D>;

  void average(const Job& job) final {
    if constexpr (std::same_as<T, float>) {
      average_into(job, job.values);
    } else {
      const auto mean = job.device.template scratch<float>(job.values.size());
      average_into(job, mean.span());
      convert<T>(job.device, mean.span(), job.values);
    }
    job.for_runs({0, job.values.size()}, [&](Range run, bool used) {
      if (job.feedback.residual.enabled() && !used) job.feedback.residual.keep(job.device, run);
    });
  }

 protected:
  virtual void average_into(const Job& job, std::span<float> mean) = 0;

  /// Where a bucket's values wait for the codec. With feedback, what is not sent stays there as the residual.
  static std::span<float> input_of(const Job& job, std::span<float> mean) {
    return job.feedback.residual.enabled() ? job.feedback.residual.next() : mean;
  }

  /// Fills a range of `input`. A tensor that will not be updated holds its residual back.
  static void load(const Job& job, Range range, std::span<float> input) {
    const auto factor = static_cast<float>(job.own_weight() * job.channel.size());
    job.for_runs(range, [&](Range run, bool used) {
      const bool carries = job.feedback.residual.enabled() && used;
      weigh(job.device, run.of(job.values), factor,
            carries ? run.of(job.feedback.residual.current()) : std::span<float>(), run.of(input),
            &job.findings->faults);
    });
  }

  /// Encodes `input` and, with feedback, leaves in it what the message does not carry.
  static std::span<std::byte> encode_leaving_rest(const Job& job, const BasicAnyCodec<D>& codec,
                                                  std::span<float> input, std::span<std::byte> room,
                                                  std::uint64_t seed) {
    const std::span<std::byte> message = room.first(codec.encode(job.device, input, room, seed));
    if (job.feedback.residual.enabled()) codec.decode_add(job.device, message, -1, input);
    return message;
  }
};

}  // namespace gradwire::detail
