#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>

#include "gradwire/compress/codec.hpp"

namespace gradwire {

/// A codec chosen at run time, at one indirect call per message. Making one checks the codec's settings.
template <Device D>
class BasicAnyCodec {
 public:
  template <class C>
    requires(!std::same_as<C, BasicAnyCodec> && Codec<C, D>)
  BasicAnyCodec(C codec) : held_(hold(std::move(codec))) {}

  [[nodiscard]] std::string describe() const { return traits().description; }
  [[nodiscard]] std::size_t max_bytes(std::size_t count) const { return held_->max_bytes(count); }

  std::size_t encode(D& device, std::span<const float> values, std::span<std::byte> message,
                     std::uint64_t seed) const {
    const std::size_t used = held_->encode(device, values, message, seed);
    const std::size_t bound = max_bytes(values.size());
    if (used > bound || (traits().block > 0 && used != bound)) {
      throw Error(detail::text(describe(), " encoded ", values.size(), " values in ", used,
                               " bytes, but its max_bytes says ", bound, "."));
    }
    return used;
  }

  void decode_add(D& device, std::span<const std::byte> message, float factor, std::span<float> sums) const {
    held_->decode_add(device, message, factor, sums);
  }

  // For gradwire's own use.

  [[nodiscard]] const detail::CodecTraits& traits() const { return held_->traits; }

  /// See `Chain`; any other codec counts as keeping all values.
  [[nodiscard]] std::size_t kept_in(D& device, std::span<const std::byte> message, std::size_t count) const {
    return held_->kept_in(device, message, count);
  }
  void zero_kept(D& device, std::span<const std::byte> message, std::span<float> values) const {
    held_->zero_kept(device, message, values);
  }
  [[nodiscard]] BasicAnyCodec at_stage(int stage) const { return held_->at_stage(stage, *this); }

 private:
  struct Interface {
    explicit Interface(detail::CodecTraits known) : traits(std::move(known)) {}
    virtual ~Interface() = default;
    [[nodiscard]] virtual std::size_t max_bytes(std::size_t) const = 0;
    virtual std::size_t encode(D&, std::span<const float>, std::span<std::byte>, std::uint64_t) const = 0;
    virtual void decode_add(D&, std::span<const std::byte>, float, std::span<float>) const = 0;
    virtual std::size_t kept_in(D&, std::span<const std::byte>, std::size_t) const = 0;
    virtual void zero_kept(D&, std::span<const std::byte>, std::span<float>) const = 0;
    [[nodiscard]] virtual BasicAnyCodec at_stage(int, const BasicAnyCodec& self) const = 0;

    detail::CodecTraits traits;
  };

  template <Codec<D> C>
  struct Holder final : Interface {
    explicit Holder(C given) : Interface(detail::traits_of(given)), codec(std::move(given)) {}
    [[nodiscard]] std::size_t max_bytes(std::size_t count) const override { return codec.max_bytes(count); }
    std::size_t encode(D& device, std::span<const float> values, std::span<std::byte> message,
                       std::uint64_t seed) const override {
      return codec.encode(device, values, message, seed);
    }
    void decode_add(D& device, std::span<const std::byte> message, float factor,
                    std::span<float> sums) const override {
      codec.decode_add(device, message, factor, sums);
    }
    std::size_t kept_in(D& device, std::span<const std::byte> message, std::size_t count) const override {
      if constexpr (detail::CountsKept<C, D>) count = codec.kept_in(device, message, count);
      return count;
    }
    void zero_kept(D& device, std::span<const std::byte> message, std::span<float> values) const override {
      if constexpr (detail::WarmsUp<C>) codec.zero_kept(device, message, values);
    }
    [[nodiscard]] BasicAnyCodec at_stage(int stage, const BasicAnyCodec& self) const override {
      if constexpr (detail::WarmsUp<C>) {
        return codec.at_stage(stage);
      } else {
        return self;
      }
    }

    C codec;
  };

  template <Codec<D> C>
  GRADWIRE_COLD static std::shared_ptr<const Interface> hold(C codec) {
    if constexpr (detail::LoneSelector<C>) {
      return hold(codec.as_chain());
    } else {
      return std::make_shared<const Holder<C>>(std::move(codec));
    }
  }

  std::shared_ptr<const Interface> held_;
};

using AnyCodec = BasicAnyCodec<Host>;

}  // namespace gradwire
