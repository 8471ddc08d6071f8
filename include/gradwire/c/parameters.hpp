#pragma once

// The calls of the C interface that describe a model's tensors.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>

#include "gradwire/c/handles.hpp"
#include "gradwire/c/memory.hpp"
#include "gradwire/c/options.hpp"

namespace gradwire::detail::c {

template <Device D>
gradwire_parameters* new_parameters(const Entry& call, gradwire_world& world, gradwire_type type,
                                    const D& device) {
  const DType sums = dtype_from(call, type, DType::f32);
  if (sums == DType::f32)
    return world.adopt(std::make_unique<gradwire_parameters>(Parameters<float, D>(device)));
  if (sums != DType::f64) {
    call.refuse(text("cannot sum in ", name_of(sums),
                     ". Give it GRADWIRE_F32, which also takes 16-bit tensors, or GRADWIRE_F64."));
  }
#ifdef GRADWIRE_WITH_DOUBLE
  return world.adopt(std::make_unique<gradwire_parameters>(Parameters<double, D>(device)));
#else
  throw MissingPart("a model of GRADWIRE_F64", "GRADWIRE_WITH_DOUBLE");
#endif
}

/// All of a tensor but its gradient.
inline Tensor tensor_from(const Entry& call, const gradwire_tensor& given, DType usual_type) {
  const std::string name(call.string(given.name, "the tensor's name")), tensor = "tensor " + in_quotes(name);
  std::span<const std::int64_t> extents = given.shape;
  while (!extents.empty() && extents.back() == 0) extents = extents.first(extents.size() - 1);
  if (extents.empty()) call.refuse(text("got no shape for ", tensor, ". A vector of n values has {n}."));
  const Shape shape(extents);
  const std::size_t count = element_count(shape).value_or(0);
  if (count == 0) {
    call.refuse(text("got the shape ", describe(shape), " for ", tensor,
                     ". Its extents must be above 0, and their product must fit in memory."));
  }
  TensorOptions options;
  read_options(tensor, or_empty(given.options), options);
  const DType type = dtype_from(call, given.type, usual_type);
  return {name, shape, view_from(call, "the weights of " + tensor, given.weights, count, type), {}, options};
}

inline View gradient_from(const Entry& call, const void* first, std::size_t count, DType type) {
  return first != nullptr ? view_from(call, "the gradient", first, count, type) : View();
}

// NOLINTBEGIN(misc-definitions-in-headers): only the file with GRADWIRE_IMPLEMENTATION includes this
extern "C" {

gradwire_parameters* gradwire_host_parameters(gradwire_world* world, gradwire_type type,
                                              gradwire_error* error) {
  const Entry call(__func__, error);
  return call.make<gradwire_parameters>(
      [&] { return new_parameters(call, call.required(world, "the world"), type, Host()); });
}

gradwire_parameters* gradwire_gpu_parameters([[maybe_unused]] gradwire_world* world,
                                             [[maybe_unused]] gradwire_type type,
                                             [[maybe_unused]] void* stream, gradwire_error* error) {
  const Entry call(__func__, error);
  return call.make<gradwire_parameters>([&]() -> gradwire_parameters* {
#ifdef GRADWIRE_WITH_CUDA
    gradwire_world& owner = call.required(world, "the world");
    if (!owner.gpu) return new_parameters(call, owner, type, Cuda(static_cast<cudaStream_t>(stream)));
    if (owner.gpu->stream() != stream) call.refuse("got another stream than its world was made with.");
    return new_parameters(call, owner, type, *owner.gpu);
#else
    call.lacks("GRADWIRE_WITH_CUDA");
#endif
  });
}

gradwire_status gradwire_add(gradwire_parameters* parameters, const gradwire_tensor* tensor,
                             gradwire_error* error) {
  const Entry call(__func__, error);
  return call.run([&] {
    gradwire_parameters& model = call.required(parameters, "the parameters");
    Tensor added = tensor_from(call, call.required(tensor, "the tensor"), model.type);
    const DType gradient_type = dtype_from(call, tensor->gradient_type, added.weights.type());
    for (const DType type : {added.weights.type(), gradient_type}) {
      if (type == model.type || (model.type == DType::f32 && (type == DType::f16 || type == DType::bf16)))
        continue;
      call.refuse(text("got ", name_of(type), " for tensor ", in_quotes(added.name), ", which parameters of ",
                       name_of(model.type), " cannot train."));
    }
    added.gradient = gradient_from(call, tensor->gradient, added.weights.size(), gradient_type);
    model.gradient_types.resize(model.erased.tensors().size() + 1);
    model.gradient_types.back() = gradient_type;
    model.erased.table().add(std::move(added));
  });
}

gradwire_status gradwire_add_buffer(gradwire_parameters* parameters, const gradwire_tensor* tensor,
                                    gradwire_error* error) {
  const Entry call(__func__, error);
  return call.run([&] {
    gradwire_parameters& model = call.required(parameters, "the parameters");
    const Tensor added = tensor_from(call, call.required(tensor, "the tensor"), model.type);
    if (tensor->gradient != nullptr)
      call.refuse(text("got a gradient for ", in_quotes(added.name), ". To train it, call gradwire_add."));
    std::visit([&](auto& typed) { typed.add_buffer(added.name, added.weights, added.shape, added.options); },
               model.typed);
  });
}

gradwire_status gradwire_add_alias(gradwire_parameters* parameters, size_t slot, const char* name,
                                   gradwire_error* error) {
  const Entry call(__func__, error);
  return call.run([&] {
    TensorTable& table = call.required(parameters, "the parameters").erased.table();
    table.add_alias({slot}, std::string(call.string(name, "the name")));
  });
}

gradwire_status gradwire_rebind(gradwire_parameters* parameters, size_t slot, void* weights, void* gradient,
                                gradwire_error* error) {
  const Entry call(__func__, error);
  return call.run([&] {
    TensorTable& table = call.required(parameters, "the parameters").erased.table();
    const View old = table.at({slot}).weights;
    table.rebind({slot}, view_from(call, "the weights", weights, old.size(), old.type()),
                 gradient_from(call, gradient, old.size(), parameters->gradient_types[slot]));
  });
}

gradwire_status gradwire_weights_hash(const gradwire_parameters* parameters, uint64_t* hash,
                                      gradwire_error* error) {
  const Entry call(__func__, error);
  return call.run([&] {
    std::uint64_t& result = call.required(hash, "the hash");
    result = std::visit([](const auto& typed) { return weights_hash(typed); },
                        call.required(parameters, "the parameters").typed);
  });
}

}  // extern "C"
// NOLINTEND(misc-definitions-in-headers)

}  // namespace gradwire::detail::c
