#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <span>
#include <string>
#include <utility>

#include "gradwire/compress/codec.hpp"
#include "gradwire/compress/optional_calls.hpp"

namespace gradwire {

/// A codec chosen at run time, at one indirect call per message. Making one checks the codec's settings.
template <Device D>
class BasicAnyCodec {
  using Message = std::span<const std::byte>;
  using Room = std::span<std::byte>;
  using Values = std::span<float>;
  using Indices = std::span<std::uint32_t>;

 public:
  template <class C>
    requires(!std::same_as<C, BasicAnyCodec> && Codec<C, D>)
  BasicAnyCodec(C codec) : held_(hold(detail::as_codec(std::move(codec)))) {}

  [[nodiscard]] std::string describe() const { return traits().description; }

  [[nodiscard]] std::size_t max_bytes(std::size_t count) const { return held_->max_bytes(step_, count); }

  std::size_t encode(D& device, std::span<const float> values, Room message, std::uint64_t seed) const {
    return detail::checked_length(traits(), values.size(),
                                  held_->encode(step_, device, values, message, seed),
                                  max_bytes(values.size()));
  }

  void decode_add(D& device, Message message, float factor, Values sums) const {
    held_->decode_add(step_, device, message, factor, sums);
  }

  void decode(D& device, Message message, Values values) const {
    held_->decode(step_, device, message, values);
  }

  [[nodiscard]] BasicAnyCodec at_step(std::int64_t step) const {
    BasicAnyCodec later = *this;
    later.step_ = step;
    return later;
  }

  // For gradwire's own use.

  using Builtin = BasicAnyCodec;

  [[nodiscard]] const detail::CodecTraits& traits() const { return held_->traits; }

  bool encode_weighed(D& device, std::span<const float> values, float factor, Room room,
                      std::uint64_t seed) const {
    return held_->encode_weighed(step_, device, values, factor, room, seed);
  }

  // The members of a `Chain`. Any other codec counts as keeping all values.
  [[nodiscard]] std::size_t most_kept(std::size_t length) const { return held_->most_kept(step_, length); }
  [[nodiscard]] std::size_t kept_in(D& device, Message message, std::size_t length) const {
    return held_->kept_in(step_, device, message, length);
  }
  std::size_t encode_lazy(D& device, const detail::LazyValues<D>& lazy, Room message,
                          std::uint64_t seed) const {
    return held_->encode_lazy(step_, device, lazy, message, seed);
  }
  std::size_t unpack(D& device, Message message, std::size_t length, Indices indices, Values kept) const {
    return held_->unpack(step_, device, message, length, indices, kept);
  }

  // The members of a `MatrixCodec`, if it holds one.
  [[nodiscard]] std::size_t factor_length(MatrixShape shape, std::size_t round) const {
    return held_->factor_length(shape, round);
  }
  void find_factor(D& device, MatrixShape shape, std::size_t round, Values matrix, Factors factors) const {
    held_->find_factor(device, shape, round, matrix, factors);
  }
  void expand(D& device, MatrixShape shape, Factors factors, std::size_t first_row, Values rows) const {
    held_->expand(device, shape, factors, first_row, rows);
  }

 private:
  using Step = std::int64_t;

  struct Interface {
    explicit Interface(detail::CodecTraits known) : traits(std::move(known)) {}
    virtual ~Interface() = default;
    [[nodiscard]] virtual std::size_t max_bytes(Step, std::size_t) const = 0;
    virtual std::size_t encode(Step, D&, std::span<const float>, Room, std::uint64_t) const = 0;
    virtual void decode_add(Step, D&, Message, float, Values) const = 0;
    virtual void decode(Step, D&, Message, Values) const = 0;
    virtual bool encode_weighed(Step, D&, std::span<const float>, float, Room, std::uint64_t) const = 0;
    [[nodiscard]] virtual std::size_t most_kept(Step, std::size_t) const = 0;
    virtual std::size_t kept_in(Step, D&, Message, std::size_t) const = 0;
    virtual std::size_t encode_lazy(Step, D&, const detail::LazyValues<D>&, Room, std::uint64_t) const = 0;
    virtual std::size_t unpack(Step, D&, Message, std::size_t, Indices, Values) const = 0;
    [[nodiscard]] virtual std::size_t factor_length(MatrixShape, std::size_t) const = 0;
    virtual void find_factor(D&, MatrixShape, std::size_t, Values, Factors) const = 0;
    virtual void expand(D&, MatrixShape, Factors, std::size_t, Values) const = 0;

    detail::CodecTraits traits;
  };

  template <Codec<D> C>
  struct Holder final : Interface {
    explicit Holder(C given) : Interface(detail::traits_of(given)), codec(std::move(given)) {}

    [[nodiscard]] decltype(auto) at(Step step) const { return detail::codec_at(codec, step); }

    [[nodiscard]] std::size_t max_bytes(Step step, std::size_t count) const override {
      return at(step).max_bytes(count);
    }
    std::size_t encode(Step step, D& device, std::span<const float> values, Room room,
                       std::uint64_t seed) const override {
      return at(step).encode(device, values, room, seed);
    }
    void decode_add(Step step, D& device, Message message, float factor, Values sums) const override {
      at(step).decode_add(device, message, factor, sums);
    }
    void decode(Step step, D& device, Message message, Values values) const override {
      detail::decode(device, at(step), message, values);
    }
    bool encode_weighed(Step step, D& device, std::span<const float> values, float factor, Room room,
                        std::uint64_t seed) const override {
      return detail::encode_weighed(device, at(step), values, factor, room, seed);
    }

    [[nodiscard]] std::size_t most_kept(Step step, std::size_t length) const override {
      return detail::most_kept(at(step), length);
    }
    std::size_t kept_in(Step step, D& device, Message message, std::size_t length) const override {
      return detail::kept_in(device, at(step), message, length);
    }
    std::size_t encode_lazy(Step step, D& device, const detail::LazyValues<D>& lazy, Room room,
                            std::uint64_t seed) const override {
      return detail::encode_lazy(device, at(step), lazy, room, seed);
    }
    std::size_t unpack(Step step, D& device, Message message, std::size_t length, Indices indices,
                       Values kept) const override {
      return detail::unpack(device, at(step), message, length, indices, kept);
    }

    [[nodiscard]] std::size_t factor_length([[maybe_unused]] MatrixShape shape,
                                            [[maybe_unused]] std::size_t round) const override {
      std::size_t length = 0;
      if constexpr (detail::HasRounds<C>) length = codec.factor_length(shape, round);
      return length;
    }
    void find_factor([[maybe_unused]] D& device, [[maybe_unused]] MatrixShape shape,
                     [[maybe_unused]] std::size_t round, [[maybe_unused]] Values matrix,
                     [[maybe_unused]] Factors factors) const override {
      if constexpr (detail::HasRounds<C>) codec.find_factor(device, shape, round, matrix, factors);
    }
    void expand([[maybe_unused]] D& device, [[maybe_unused]] MatrixShape shape,
                [[maybe_unused]] Factors factors, [[maybe_unused]] std::size_t first_row,
                [[maybe_unused]] Values rows) const override {
      if constexpr (detail::HasRounds<C>) codec.expand(device, shape, factors, first_row, rows);
    }

    C codec;
  };

  template <Codec<D> C>
  GRADWIRE_COLD static std::shared_ptr<const Interface> hold(C codec) {
    return std::make_shared<const Holder<C>>(std::move(codec));
  }

  std::shared_ptr<const Interface> held_;
  Step step_ = std::numeric_limits<Step>::max();  ///< Past any warm-up.
};

using AnyCodec = BasicAnyCodec<Host>;

}  // namespace gradwire
