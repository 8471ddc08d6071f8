#pragma once

#include <concepts>
#include <type_traits>

namespace gradwire::detail {

template <class Signature>
class FunctionRef;

/// A borrowed callable, for passing a lambda to plain code without allocating.
template <class Result, class... Args>
class FunctionRef<Result(Args...)> {
 public:
  template <std::invocable<Args...> F>
    requires(!std::same_as<std::remove_cvref_t<F>, FunctionRef>)
  FunctionRef(F&& callable)
      : callable_(&callable), call_([](const void* erased, Args... args) -> Result {
          return (*static_cast<std::remove_reference_t<F>*>(const_cast<void*>(erased)))(args...);
        }) {}

  Result operator()(Args... args) const { return call_(callable_, args...); }

 private:
  const void* callable_;
  Result (*call_)(const void*, Args...);
};

}  // namespace gradwire::detail
