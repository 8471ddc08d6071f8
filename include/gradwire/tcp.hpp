#pragma once

// The door to TCP: include this, and link with OpenSSL (-lssl -lcrypto).

#include <optional>
#include <string>
#include <string_view>

#include "gradwire/comm/backend.hpp"
#include "gradwire/comm/transport/tcp/link.hpp"
#include "gradwire/comm/transport/tcp/secured_streams.hpp"

namespace gradwire {

/// What is unset comes from the launcher, or from the variables that are named here.
struct TcpOptions {
  std::string address{};  ///< Of rank 0, as "host:port" or "[::1]:port". MASTER_ADDR and MASTER_PORT.
  /// RANK. With none, the first process on the host of `address` is rank 0, and the others count up as they
  /// come.
  std::optional<int> rank{};
  std::optional<int> ranks{};  ///< WORLD_SIZE.
  /// GRADWIRE_SECRET: at least 16 bytes, the same on all ranks. Only a job on loopback can do without.
  std::string secret{};
  /// GRADWIRE_ENCRYPT, or else true. False is for a network on which nobody can read or forge packets.
  std::optional<bool> encrypt{};
};

namespace detail {

GRADWIRE_COLD inline bool encrypts(const TcpOptions& options) {
  if (options.encrypt) return *options.encrypt;
  const std::string typed = setting_in("GRADWIRE_ENCRYPT");
  if (typed.empty() || typed == "1" || typed == "0") return typed != "0";
  throw InvalidArgument(
      text("GRADWIRE_ENCRYPT is ", in_quotes(typed), ". It must be 1, or 0 for plain TCP."));
}

GRADWIRE_COLD inline MeetingPoint secured_meeting_point(const TcpOptions& options) {
  constexpr std::size_t least_bytes = 16;
  MeetingPoint point = meeting_point({options.address, options.rank, options.ranks});
  const std::string_view secret =
      trimmed(options.secret.empty() ? environment("GRADWIRE_SECRET").value_or("") : options.secret);
  const bool encrypt = encrypts(options);
  if (point.size == 1 || (secret.empty() && point.loopback_only)) return point;
  if (secret.size() < least_bytes) {
    throw InvalidArgument(text(secret.empty() ? "ranks beyond loopback need a secret"
                                              : "the secret is too short. It needs to be one",
                               " of at least ", least_bytes,
                               " bytes. Make one with: openssl rand -hex 16\n"
                               "Then give it to every rank in the variable GRADWIRE_SECRET."));
  }
  point.make_stream = secured_streams(secret, encrypt);
  return point;
}

}  // namespace detail

/// Ranks that are processes on any machines, with no MPI. Those of one host share memory, and hosts talk over
/// TLS. All ranks construct it together, and it outlives all that uses it.
class Tcp : public AnyBackend {
 public:
  /// The processes of torchrun, srun, mpiexec, or RANK and WORLD_SIZE. Without a launcher, it is one rank.
  explicit Tcp(const BackendOptions& options = {}) : Tcp(TcpOptions(), options) {}

  explicit Tcp(const TcpOptions& where, const BackendOptions& options = {})
      : AnyBackend(detail::tcp_world(detail::secured_meeting_point(where), detail::WaitPolicy(options))) {}
};

}  // namespace gradwire
