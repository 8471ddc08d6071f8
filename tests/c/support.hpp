#pragma once

// For tests that see gradwire through gradwire.h alone. It is C++17, as such a trainer may be.

#include <doctest/doctest.h>
#include <gradwire/gradwire.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <functional>
#include <initializer_list>
#include <string>
#include <vector>

namespace test::c {

using Floats = std::vector<float>;
using Body = std::function<void(gradwire_world*, gradwire_error*)>;

/// Checks that `error` has this code and these words, and clears it.
inline void expect(gradwire_error* error, gradwire_status code, const std::string& words) {
  const std::string message = error->message;
  INFO(message, " should have: ", words);
  CHECK(error->code == code);
  CHECK(message.rfind("gradwire: ") == 0);
  CHECK(message.find(words) != std::string::npos);
  *error = {};
}
inline void refused(gradwire_error* error, const std::string& words) {
  expect(error, GRADWIRE_INVALID_ARGUMENT, words);
}
inline void succeeded(const gradwire_error& error) {
  INFO(std::string(error.message));
  CHECK(error.code == GRADWIRE_OK);
}

inline gradwire_error outcome_on_threads(int ranks, Body body, const gradwire_backend_options& options = {}) {
  gradwire_error error{};
  const auto call = [](gradwire_world* world, void* data, gradwire_error* own) {
    (*static_cast<Body*>(data))(world, own);
  };
  const gradwire_status status = gradwire_run_threads(ranks, call, &body, &options, &error);
  CHECK(status == error.code);
  return error;
}
inline void on_threads(int ranks, const Body& body) { succeeded(outcome_on_threads(ranks, body)); }

inline gradwire_tensor tensor(const char* name, void* weights, void* gradient,
                              std::initializer_list<int64_t> shape, const char* options = nullptr) {
  gradwire_tensor made{name, weights, gradient, {}, GRADWIRE_DEFAULT_TYPE, GRADWIRE_DEFAULT_TYPE, options};
  std::copy(shape.begin(), shape.end(), made.shape);
  return made;
}

inline gradwire_status add(gradwire_parameters* parameters, const gradwire_tensor& added,
                           gradwire_error* error) {
  return gradwire_add(parameters, &added, error);
}

/// One matrix "w" of zeros.
struct Model {
  Model(gradwire_world* world, gradwire_error* error, int64_t rows = 2, int64_t columns = 2)
      : weights(static_cast<size_t>(rows * columns)),
        gradient(weights),
        parameters(gradwire_host_parameters(world, GRADWIRE_F32, error)) {
    add(parameters, tensor("w", weights.data(), gradient.data(), {rows, columns}), error);
  }

  void backward(float value) { std::fill(gradient.begin(), gradient.end(), value); }
  [[nodiscard]] bool is_all(float value) const { return weights == Floats(weights.size(), value); }

  Floats weights, gradient;
  gradwire_parameters* parameters;
};

inline float own_number(const gradwire_world* world) { return static_cast<float>(gradwire_rank(world) + 1); }

class Folder {
 public:
  Folder() { REQUIRE(mkdtemp(path_.data()) != nullptr); }
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  std::string operator/(const std::string& name) const { return path_ + "/" + name; }

 private:
  std::string path_ = std::filesystem::temp_directory_path() / "gradwire-c-XXXXXX";
};

}  // namespace test::c
