#pragma once

#include <exception>
#include <stdexcept>
#include <string>
#include <string_view>

#include "gradwire/core/text.hpp"

namespace gradwire {

/// The base of every error that gradwire throws.
class Error : public std::runtime_error {
 public:
  static constexpr std::string_view prefix = "gradwire: ";
  GRADWIRE_COLD explicit Error(std::string_view message)
      : std::runtime_error(detail::text(prefix, message)) {}
};

/// A bad argument or setting. It is found before anything is sent or changed, so the call can be repeated.
class InvalidArgument : public Error {
 public:
  using Error::Error;
};

/// Ranks made different calls, or hold different parameters or settings.
class Mismatch : public Error {
 public:
  using Error::Error;
};

/// A rank did not answer before the deadline.
class Timeout : public Error {
 public:
  using Error::Error;
};

/// Another rank failed or ended. The message quotes its cause.
class PeerFailure : public Error {
 public:
  using Error::Error;
};

/// A file is cut short, altered or not of the kind that was asked for.
class DamagedFile : public Error {
 public:
  using Error::Error;
};

namespace detail {

/// What `error` says, for quoting to other ranks.
GRADWIRE_COLD inline std::string cause_of(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& known) {
    std::string_view cause = known.what();
    if (cause.starts_with(Error::prefix)) cause.remove_prefix(Error::prefix.size());
    return std::string(cause);
  } catch (...) {
    return "an exception that is no std::exception";
  }
}

}  // namespace detail
}  // namespace gradwire
