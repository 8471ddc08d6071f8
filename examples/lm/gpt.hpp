#pragma once

// A GPT (Radford et al., 2019), whose head is tied to its embedding. Its tensors have the names that Hugging
// Face's transformers gives those of GPT-2.

#include <ATen/CPUGeneratorImpl.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "settings.hpp"

namespace lm {

namespace nn = torch::nn;

/// GPT-2 has a bias, and keeps the matrix as [inputs, outputs]. The plain layout has neither.
class Linear : public nn::Module {
 public:
  Linear(std::int64_t inputs, std::int64_t outputs, bool gpt2)
      : weight_(register_parameter(
            "weight", gpt2 ? torch::empty({inputs, outputs}) : torch::empty({outputs, inputs}))) {
    if (gpt2) bias_ = register_parameter("bias", torch::zeros(outputs));
  }

  [[nodiscard]] torch::Tensor forward(const torch::Tensor& x) const {
    return torch::linear(x, bias_.defined() ? weight_.t() : weight_, bias_);
  }

 private:
  torch::Tensor weight_, bias_;
};

class Block : public nn::Module {
 public:
  explicit Block(const Settings& s) : head_width_(s.head_width()), gelu_(s.is_gpt2() ? "tanh" : "none") {
    const auto linear = [&](nn::Module& parent, const char* name, std::int64_t inputs, std::int64_t outputs) {
      return parent.register_module(
          name, std::make_shared<Linear>(inputs * s.width, outputs * s.width, s.is_gpt2()));
    };
    norm1_ = register_module("ln_1", nn::LayerNorm(nn::LayerNormOptions({s.width})));
    const auto attention = register_module("attn", std::make_shared<nn::Module>());
    qkv_ = linear(*attention, "c_attn", 1, 3);
    out_ = linear(*attention, "c_proj", 1, 1);
    norm2_ = register_module("ln_2", nn::LayerNorm(nn::LayerNormOptions({s.width})));
    const auto perceptron = register_module("mlp", std::make_shared<nn::Module>());
    up_ = linear(*perceptron, "c_fc", 1, 4);
    down_ = linear(*perceptron, "c_proj", 4, 1);
  }

  /// `x` is [batch, time, width].
  torch::Tensor forward(torch::Tensor x) {
    const auto qkv =
        qkv_->forward(norm1_(x)).unflatten(2, {3, -1, head_width_}).permute({2, 0, 3, 1, 4}).unbind();
    const torch::Tensor heads =
        torch::scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], {}, 0, /*is_causal=*/true);
    x = x + out_->forward(heads.transpose(1, 2).flatten(2));
    return x + down_->forward(torch::gelu(up_->forward(norm2_(x)), gelu_));
  }

 private:
  std::int64_t head_width_;
  const char* gelu_;
  nn::LayerNorm norm1_{nullptr}, norm2_{nullptr};
  std::shared_ptr<Linear> qkv_, out_, up_, down_;
};

class Gpt : public nn::Module {
 public:
  /// Ranks with the same seed start alike, which spares the copy of rank 0's weights.
  Gpt(const Settings& s, std::uint64_t seed) {
    const auto body = register_module("transformer", std::make_shared<nn::Module>());
    token_ = body->register_module("wte", nn::Embedding(s.vocabulary, s.width));
    place_ = body->register_module("wpe", nn::Embedding(s.positions, s.width));
    body->register_module("h", blocks_);
    norm_ = body->register_module("ln_f", nn::LayerNorm(nn::LayerNormOptions({s.width})));
    for (std::int64_t layer = 0; layer < s.layers; ++layer) blocks_->push_back(Block(s));
    const torch::NoGradGuard no_grad;
    const auto generator = at::make_generator<at::CPUGeneratorImpl>(seed);
    for (const torch::Tensor& weights : parameters()) {
      if (weights.dim() == 2) weights.normal_(0, 0.02, generator);
    }
    register_module("lm_head", std::make_shared<nn::Module>())->register_parameter("weight", token_->weight);
  }

  /// From tokens of [batch, time] to the logits of each one's successor, in float.
  torch::Tensor forward(const torch::Tensor& tokens) {
    const torch::Tensor x = token_(tokens) + place_->weight.slice(0, 0, tokens.size(1));
    return torch::linear(norm_(blocks_->forward(x)), token_->weight).to(torch::kFloat);
  }

  /// Tokens as the model's input, in rows of that length.
  [[nodiscard]] torch::Tensor rows_of(at::IntArrayRef tokens, std::int64_t length) const {
    return torch::tensor(tokens).view({-1, length}).to(token_->weight.device());
  }

  /// Appends `count` bytes to a text that is not empty, drawn at a temperature of 0.8.
  std::string go_on(const std::string& text, std::int64_t count, std::uint64_t seed) {
    const torch::NoGradGuard no_grad;
    const auto generator = at::make_generator<at::CPUGeneratorImpl>(seed);
    std::vector<std::int64_t> bytes;
    for (const char c : text) bytes.push_back(static_cast<unsigned char>(c));
    for (; count > 0; --count) {
      const std::int64_t length = std::min<std::int64_t>(std::ssize(bytes), place_->weight.size(0));
      const torch::Tensor logits =
          forward(rows_of({&*(bytes.end() - length), static_cast<std::size_t>(length)}, length))[0][-1];
      bytes.push_back((logits.slice(0, 0, 256).cpu() / 0.8)
                          .softmax(0)
                          .multinomial(1, false, generator)
                          .item<std::int64_t>());
    }
    return {bytes.begin(), bytes.end()};
  }

 private:
  nn::Embedding token_{nullptr}, place_{nullptr};
  nn::Sequential blocks_;
  nn::LayerNorm norm_{nullptr};
};

}  // namespace lm
