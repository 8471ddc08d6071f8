#pragma once

#include <torch/nn/module.h>
#include <torch/nn/modules/embedding.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <string_view>

#include "gradwire/core/tensor_table.hpp"

namespace gradwire::detail {

/// Recognizes a module's embeddings and heads: by the type of their module, by their usual names, and a head
/// also by being the model's last layer, with a row for each row of an embedding.
class TorchRoles {
 public:
  GRADWIRE_COLD explicit TorchRoles(const torch::nn::Module& root) {
    const auto note_embeddings = [&, this](const torch::nn::Module& module) {
      if (module.as<torch::nn::Embedding>() == nullptr && module.as<torch::nn::EmbeddingBag>() == nullptr)
        return;
      for (const at::Tensor& tensor : module.parameters(false)) note(tensor, Role::embedding);
    };
    note_embeddings(root);
    for (const auto& module : root.modules(false)) note_embeddings(*module);
    at::Tensor last;
    for (const auto& item : root.named_parameters()) {
      if (item.value().dim() < 2) continue;
      note(item.value(), role_by_name(item.key()));
      last = std::ranges::count(item.key(), '.') <= 1 ? item.value() : at::Tensor();
    }
    if (last.defined() && vocabularies_.contains(last.size(0))) note(last, Role::head);
  }

  [[nodiscard]] Role of(const at::Tensor& tensor) const {
    const auto found = roles_.find(tensor.unsafeGetTensorImpl());
    return found == roles_.end() ? Role::unspecified : found->second;
  }

 private:
  /// By the last part of the name that is not "weight".
  static Role role_by_name(std::string_view name) {
    if (name.ends_with(".weight")) name.remove_suffix(std::string_view(".weight").size());
    name = name.substr(name.rfind('.') + 1);
    if (std::ranges::count(
            std::array<std::string_view, 5>{"head", "lm_head", "classifier", "unembed", "unembedding"},
            name) > 0)
      return Role::head;
    const bool embeds = name == "wte" || name == "wpe" || name.ends_with("_emb") ||
                        name.find("embed") != std::string_view::npos;
    return embeds ? Role::embedding : Role::unspecified;
  }

  /// A tensor that is tied keeps its first role.
  void note(const at::Tensor& tensor, Role role) {
    if (role != Role::unspecified) roles_.emplace(tensor.unsafeGetTensorImpl(), role);
    if (role == Role::embedding) vocabularies_.insert(tensor.size(0));
  }

  std::map<const at::TensorImpl*, Role> roles_;
  std::set<std::int64_t> vocabularies_;
};

}  // namespace gradwire::detail
