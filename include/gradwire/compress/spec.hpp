#pragma once

#include <cmath>
#include <limits>
#include <optional>
#include <string>
#include <string_view>

#include "gradwire/compress/any_codec.hpp"
#include "gradwire/compress/dgc.hpp"
#include "gradwire/compress/float16.hpp"
#include "gradwire/compress/power_sgd.hpp"
#include "gradwire/compress/quantize.hpp"
#include "gradwire/compress/sign.hpp"
#include "gradwire/compress/sparse.hpp"
#include "gradwire/compress/two_bit.hpp"

namespace gradwire {

/// The forms that `parse_codec` takes, for help texts.
inline constexpr std::string_view codec_specs =
    "none, fp16, bf16, quantize:8, quantize:4, quantize:2, two-bit, sign, powersgd:RANK, topk:RATIO, "
    "owner-topk:RATIO, tile-topk:RATIO, threshold:TAU, dgc:RATIO[:MOMENTUM], or a chain such as "
    "topk:0.01+fp16";

namespace detail {

/// The first stage of a spec, and what follows its plus sign.
struct SpecStage {
  std::string name;
  std::optional<double> number;
  std::optional<std::string_view> rest;
  std::optional<float> momentum{};  ///< The second number, which only "dgc" takes.
};

inline std::string lower_trimmed(std::string_view typed) {
  std::string lower(trimmed(typed));
  for (char& c : lower) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return lower;
}

inline std::optional<SpecStage> first_stage(std::string_view spec) {
  std::size_t plus = spec.find('+');
  // The plus of an exponent, as in 1e+3, joins nothing.
  while (plus != std::string_view::npos && spec.find_first_of("0123456789", plus) == plus + 1) {
    plus = spec.find('+', plus + 1);
  }
  std::string_view head = spec.substr(0, plus);
  const std::size_t colon = head.find(':');
  SpecStage stage{lower_trimmed(head.substr(0, colon)), std::nullopt, std::nullopt};
  if (plus != std::string_view::npos) stage.rest = spec.substr(plus + 1);
  if (const std::size_t last = head.rfind(':'); last != colon && stage.name == "dgc") {
    const std::optional<double> momentum = parse_number(head.substr(last + 1));
    if (!momentum || abs(*momentum) > double{std::numeric_limits<float>::max()}) return std::nullopt;
    stage.momentum = static_cast<float>(*momentum);
    head = head.substr(0, last);
  }
  if (colon != std::string_view::npos) {
    stage.number = parse_number(head.substr(colon + 1));
    if (!stage.number || abs(*stage.number) > double{std::numeric_limits<float>::max()}) return std::nullopt;
  }
  return stage;
}

template <Device D>
std::optional<BasicAnyCodec<D>> value_codec(const SpecStage& stage) {
  if (stage.name == "quantize") {
    if (stage.number == 8) return Quantize<8>{};
    if (stage.number == 4) return Quantize<4>{};
    if (stage.number == 2) return Quantize<2>{};
  } else if (stage.name == "powersgd") {
    const double rank = stage.number.value_or(0.5);
    if (rank == std::floor(rank) && abs(rank) < 1e9) return PowerSgd{.rank = static_cast<int>(rank)};
  } else if (!stage.number) {
    if (stage.name == "none") return Dense{};
    if (stage.name == "fp16") return Fp16{};
    if (stage.name == "bf16") return Bf16{};
    if (stage.name == "two-bit") return TwoBit{};
    if (stage.name == "sign") return Sign{};
  }
  return std::nullopt;
}

inline constexpr int longest_chain = 8;

template <Device D>
std::optional<BasicAnyCodec<D>> parse_stages(std::string_view spec, int stages_left) {
  const std::optional<SpecStage> stage = first_stage(spec);
  if (!stage || stages_left == 0) return std::nullopt;
  if (auto codec = value_codec<D>(*stage)) return stage->rest ? std::nullopt : codec;
  const auto next = parse_stages<D>(stage->rest.value_or("none"), stages_left - 1);
  if (!stage->number || !next) return std::nullopt;
  if (stage->name == "topk") return TopK{.ratio = *stage->number} | *next;
  if (stage->name == "owner-topk") return TopK{.ratio = *stage->number, .by_owner = true} | *next;
  if (stage->name == "tile-topk") return TileTopK{.ratio = *stage->number} | *next;
  if (stage->name == "dgc") return Dgc{.ratio = *stage->number, .momentum = stage->momentum} | *next;
  if (stage->name == "threshold") return Threshold{.tau = static_cast<float>(*stage->number)} | *next;
  return std::nullopt;
}

}  // namespace detail

/// The codec that a spec such as "topk:0.01+fp16" names. Letter case and spaces do not matter.
template <Device D = Host>
BasicAnyCodec<D> parse_codec(std::string_view spec) {
  if (auto codec = detail::parse_stages<D>(spec, detail::longest_chain)) return *codec;
  throw InvalidArgument(
      detail::text("unknown codec spec ", detail::in_quotes(spec), ". Use ", codec_specs, "."));
}

}  // namespace gradwire
