#pragma once

// Lets `UserState` take an optimizer of LibTorch.

#include <torch/optim/optimizer.h>
#include <torch/serialize/archive.h>

#include <concepts>
#include <cstddef>
#include <optional>
#include <string>
#include <typeinfo>

#include "gradwire/optim/name.hpp"

namespace gradwire::detail {

/// The optimizer is stored as LibTorch's own archive, since only that knows the state of each kind. Behind a
/// `GradientSync` it is the same on all ranks.
template <std::derived_from<torch::optim::Optimizer> O>
struct ForeignState<O> {
  GRADWIRE_COLD static void visit(O& optimizer, StateVisitor visit) {
    std::size_t tensors = 0;
    std::optional<at::Device> device;
    for (const torch::optim::OptimizerParamGroup& group : optimizer.param_groups()) {
      tensors += group.params().size();
      if (!group.params().empty()) device = group.params().front().device();
    }
    // An archive that does not fit would be refused only after the weights have been loaded.
    visit_optimizer_name(text(tensors, " tensors under ", c10::demangle(typeid(optimizer).name())), visit);

    std::string saved;
    torch::serialize::OutputArchive out;
    optimizer.save(out);
    out.save_to([&](const void* bytes, std::size_t count) {
      saved.append(static_cast<const char*>(bytes), count);
      return count;
    });
    const std::size_t hash = std::hash<std::string>()(saved);
    State state = records_state("archive", saved, Spread::same);
    state.optional = false;
    visit(state);
    if (std::hash<std::string>()(saved) == hash) return;
    torch::serialize::InputArchive in;
    in.load_from(saved.data(), saved.size(), device);
    optimizer.state().clear();
    optimizer.load(in);
  }
};

}  // namespace gradwire::detail
