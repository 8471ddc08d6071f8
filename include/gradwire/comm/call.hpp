#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "gradwire/comm/reduction.hpp"

namespace gradwire::detail {

/// What a rank is about to do, in 32 bytes. Ranks compare their calls before any data moves, so that a
/// difference becomes an error, and not a hang or garbage.
class Call {
 public:
  Call() = default;
  explicit Call(std::string_view name) {
    std::copy_n(name.begin(), std::min(name.size(), name_.size()), name_.begin());
  }

  Call(std::string_view name, DType type, std::size_t count) : Call(name) {
    type_ = static_cast<std::uint8_t>(type);
    count_ = count;
  }

  [[nodiscard]] Call with(Op op) const {
    Call call = *this;
    call.op_ = static_cast<std::uint8_t>(op);
    return call;
  }

  [[nodiscard]] Call from(int root) const {
    Call call = *this;
    call.root_ = root;
    return call;
  }

  [[nodiscard]] Call on_gpu(bool there) const {
    Call call = *this;
    call.on_gpu_ = there;
    return call;
  }

  [[nodiscard]] bool on_gpu() const { return on_gpu_; }

  bool operator==(const Call&) const = default;

  [[nodiscard]] std::string_view name() const {
    return {name_.begin(), std::find(name_.begin(), name_.end(), '\0')};
  }

  GRADWIRE_COLD [[nodiscard]] std::string describe() const {
    std::string words(name());
    if (op_ != none) words += text(" (", name_of(static_cast<Op>(op_)), ")");
    if (type_ != none) words += text(" of ", count_, " ", name_of(static_cast<DType>(type_)));
    if (on_gpu_) words += " on a GPU";
    if (root_ >= 0) words += text(" from rank ", root_);
    return words;
  }

 private:
  static constexpr std::uint8_t none = 0xff;

  std::uint64_t count_ = 0;
  std::int32_t root_ = -1;
  std::uint8_t type_ = none;
  std::uint8_t op_ = none;
  bool on_gpu_ = false;
  std::array<char, 17> name_{};
};

static_assert(sizeof(Call) == 32);

}  // namespace gradwire::detail
