#pragma once

// Turns exceptions into the codes and messages of the C interface.

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <exception>
#include <new>
#include <span>
#include <string_view>
#include <type_traits>

#include "gradwire/core/error.hpp"
#include "gradwire/core/function_ref.hpp"
#include "gradwire/gradwire.h"

namespace gradwire::detail::c {

class MissingPart : public Error {
 public:
  MissingPart(std::string_view wanted, std::string_view macro)
      : Error(text(wanted, " needs a part that was not compiled in. Define ", macro,
                   " beside GRADWIRE_IMPLEMENTATION, or name the part in your build system.")) {}
};

[[nodiscard]] inline bool has_failed(const gradwire_error* error) {
  return error != nullptr && error->code != GRADWIRE_OK;
}

/// It allocates nothing. A message that is too long is cut, and ends with dots.
inline gradwire_status report(gradwire_error* error, gradwire_status code,
                              std::string_view message) noexcept {
  if (error == nullptr) return code;
  if (message.starts_with(Error::prefix)) message.remove_prefix(Error::prefix.size());
  const std::string_view dots = "...";
  const std::size_t room = sizeof error->message - Error::prefix.size() - 1;
  std::size_t length = message.size() <= room ? message.size() : room - dots.size();
  const auto continues_character = [](char byte) {
    return (static_cast<unsigned char>(byte) & 0xc0) == 0x80;
  };
  while (length > 0 && length < message.size() && continues_character(message[length])) --length;
  char* end = error->message;
  for (const std::string_view part :
       {Error::prefix, std::string_view(message.data(), length), length < message.size() ? dots : ""})
    end = std::ranges::copy(part, end).out;
  *end = '\0';
  return error->code = code;
}

/// Runs `work` unless `error` is set already, and lets no exception out.
inline gradwire_status guarded(gradwire_error* error, FunctionRef<void()> work) noexcept try {
  if (has_failed(error)) return error->code;
  work();
  return GRADWIRE_OK;
} catch (const InvalidArgument& cause) {
  return report(error, GRADWIRE_INVALID_ARGUMENT, cause.what());
} catch (const Mismatch& cause) {
  return report(error, GRADWIRE_MISMATCH, cause.what());
} catch (const Timeout& cause) {
  return report(error, GRADWIRE_TIMEOUT, cause.what());
} catch (const PeerFailure& cause) {
  return report(error, GRADWIRE_PEER_FAILURE, cause.what());
} catch (const DamagedFile& cause) {
  return report(error, GRADWIRE_DAMAGED_FILE, cause.what());
} catch (const MissingPart& cause) {
  return report(error, GRADWIRE_MISSING_PART, cause.what());
} catch (const std::bad_alloc&) {
  return report(error, GRADWIRE_OUT_OF_MEMORY, "the host is out of memory.");
} catch (const std::exception& cause) {
  return report(error, GRADWIRE_FAILURE, cause.what());
} catch (...) {
  return report(error, GRADWIRE_FAILURE, "a callback threw an exception that is no std::exception.");
}

/// One call of the C interface. It knows its name, for the messages about its arguments.
class Entry {
 public:
  Entry(const char* name, gradwire_error* error) : name_(name), error_(error) {}

  gradwire_status run(FunctionRef<void()> work) const noexcept {  // NOLINT(modernize-use-nodiscard)
    return guarded(error_, work);
  }

  /// Returns the handle that `work` makes, or null.
  template <class Handle>
  [[nodiscard]] Handle* make(FunctionRef<Handle*()> work) const noexcept {
    Handle* made = nullptr;
    run([&] { made = work(); });
    return made;
  }

  [[noreturn]] void refuse(std::string_view reason) const { throw InvalidArgument(text(name_, " ", reason)); }
  [[noreturn]] void lacks(std::string_view macro) const { throw MissingPart(name_, macro); }

  template <class T>
  [[nodiscard]] T& required(T* pointer, std::string_view what) const {
    if (pointer == nullptr) refuse(text("got a null pointer for ", what, "."));
    return *pointer;
  }
  [[nodiscard]] std::string_view string(const char* typed, std::string_view what) const {
    return &required(typed, what);
  }

  /// Throws unless `value` is one of the enumerators from `first` to `last`.
  void require_among(int value, int first, int last, std::string_view type) const {
    if (value < first || value > last) refuse(text("got ", value, ", which is no ", type, "."));
  }

  [[nodiscard]] const char* name() const { return name_; }

 private:
  const char* name_;
  gradwire_error* error_;
};

/// For the calls that have no `error`: what `read` says of a handle, or `otherwise`.
template <class Handle, class Value, std::invocable<Handle&> Read>
Value read_or(Handle* handle, Value otherwise, const Read& read) noexcept {
  if (handle != nullptr) guarded(nullptr, [&] { otherwise = static_cast<Value>(read(*handle)); });
  return otherwise;
}

inline std::string_view or_empty(const char* typed) { return typed != nullptr ? typed : ""; }

template <class Options>
Options or_defaults(const Options* options) {
  return options != nullptr ? *options : Options{};
}

}  // namespace gradwire::detail::c
