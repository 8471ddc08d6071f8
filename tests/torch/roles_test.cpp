#include "torch/support.hpp"

TEST_CASE(
    "embeddings and heads are recognized by their module, their name or their place, unless options say "
    "otherwise") {
  torch::nn::Module net;
  net.register_parameter("pos_emb", torch::zeros({4, 8}));
  net.register_module("words", torch::nn::Embedding(16, 8));
  net.register_module("up", torch::nn::Linear(8, 16));
  net.register_module("classifier", torch::nn::Linear(16, 2));
  net.register_module("patch_embed", torch::nn::Linear(8, 8));
  net.register_module("out", torch::nn::Linear(8, 16));
  const auto params = gw::parameters(net, [](const std::string& name, const at::Tensor& /*tensor*/) {
    return gw::TensorOptions{.role = name == "patch_embed.weight" ? gw::Role::hidden : gw::Role::unspecified};
  });
  std::vector<gw::Role> roles;
  for (const gw::Tensor& tensor : params.tensors()) {
    if (tensor.shape.extents().size() == 2) roles.push_back(tensor.options.role);
  }
  using enum gw::Role;
  CHECK((roles == std::vector{embedding, embedding, unspecified, head, hidden, head}));
}
