#pragma once

// A GPT over bytes (Radford et al., 2019), with no biases in its linear layers and a head that is tied to its
// embedding.

#include <ATen/CPUGeneratorImpl.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>

#include <algorithm>
#include <cstdint>
#include <string>

#include "settings.hpp"

namespace lm {

namespace nn = torch::nn;

class Block : public nn::Module {
 public:
  explicit Block(std::int64_t width)
      : norm1_(register_module("norm1", nn::LayerNorm(nn::LayerNormOptions({width})))),
        qkv_(linear("qkv", width, 3 * width)),
        out_(linear("out", width, width)),
        norm2_(register_module("norm2", nn::LayerNorm(nn::LayerNormOptions({width})))),
        up_(linear("up", width, 4 * width)),
        down_(linear("down", 4 * width, width)) {}

  /// `x` is [batch, time, width].
  torch::Tensor forward(torch::Tensor x) {
    const auto qkv = qkv_(norm1_(x)).unflatten(2, {3, -1, head_width}).permute({2, 0, 3, 1, 4}).unbind();
    const torch::Tensor heads =
        torch::scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], {}, 0, /*is_causal=*/true);
    x = x + out_(heads.transpose(1, 2).flatten(2));
    return x + down_(torch::gelu(up_(norm2_(x))));
  }

 private:
  nn::Linear linear(const std::string& name, std::int64_t inputs, std::int64_t outputs) {
    return register_module(name, nn::Linear(nn::LinearOptions(inputs, outputs).bias(false)));
  }

  nn::LayerNorm norm1_;
  nn::Linear qkv_, out_;
  nn::LayerNorm norm2_;
  nn::Linear up_, down_;
};

class Gpt : public nn::Module {
 public:
  /// Ranks with the same seed start alike, which spares the copy of rank 0's weights.
  Gpt(const Settings& size, std::uint64_t seed)
      : token_(register_module("token", nn::Embedding(256, size.width))),
        place_(register_module("place", nn::Embedding(size.context, size.width))),
        blocks_(register_module("blocks", nn::Sequential())),
        norm_(register_module("norm", nn::LayerNorm(nn::LayerNormOptions({size.width})))) {
    for (std::int64_t layer = 0; layer < size.layers; ++layer) blocks_->push_back(Block(size.width));
    const torch::NoGradGuard no_grad;
    const auto generator = at::make_generator<at::CPUGeneratorImpl>(seed);
    for (const torch::Tensor& weights : parameters()) {
      if (weights.dim() == 2) weights.normal_(0, 0.02, generator);
    }
  }

  /// From bytes of [batch, time] to the logits of each one's successor, in float.
  torch::Tensor forward(const torch::Tensor& bytes) {
    const torch::Tensor x = token_(bytes) + place_->weight.slice(0, 0, bytes.size(1));
    return torch::linear(norm_(blocks_->forward(x)), token_->weight).to(torch::kFloat);
  }

  /// Any bytes as the model's input, in rows of that length.
  template <class Bytes>
  [[nodiscard]] torch::Tensor rows_of(Bytes bytes, std::int64_t length) const {
    return torch::from_blob(bytes.data(), {std::ssize(bytes) / length, length}, torch::kByte)
        .to(token_->weight.device(), torch::kLong);
  }

  /// Appends `count` bytes to a text that is not empty, drawn at a temperature of 0.8.
  std::string go_on(std::string text, std::int64_t count, std::uint64_t seed) {
    const torch::NoGradGuard no_grad;
    const auto generator = at::make_generator<at::CPUGeneratorImpl>(seed);
    for (; count > 0; --count) {
      const std::int64_t length = std::min<std::int64_t>(std::ssize(text), place_->weight.size(0));
      const torch::Tensor logits =
          forward(rows_of(std::string(text.end() - length, text.end()), length))[0][-1];
      text += static_cast<char>(
          (logits.cpu() / 0.8).softmax(0).multinomial(1, false, generator).item<std::int64_t>());
    }
    return text;
  }

 private:
  nn::Embedding token_, place_;
  nn::Sequential blocks_;
  nn::LayerNorm norm_;
};

}  // namespace lm
