#pragma once

// The door to `Tcp` and `Swarm`: include this, and link with OpenSSL (-lssl -lcrypto).

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "gradwire/comm/backend.hpp"
#include "gradwire/comm/transport/tcp/link.hpp"
#include "gradwire/comm/transport/tcp/secured_streams.hpp"
#include "gradwire/core/checks.hpp"
#include "gradwire/core/user_state.hpp"
#include "gradwire/swarm/world.hpp"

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

struct SwarmOptions {
  /// Where this process takes calls, as "host:port". The host 0.0.0.0 is every interface, and port 0 is any.
  std::string listen = "0.0.0.0:0";
  /// Addresses of members, of which one must answer. Only a process with none founds a run.
  std::vector<std::string> join{};
  /// With fewer members, steps wait. The highest that a member asks for counts.
  int min_ranks = 1;
  /// As for `Tcp`. Only a process that listens on loopback can do without a secret.
  std::string secret{};
  std::optional<bool> encrypt{};
  /// A member from which nothing has come for so long is taken for dead. One that computes still sends
  /// heartbeats.
  Seconds silence{5};
};

namespace detail {

GRADWIRE_COLD inline bool encrypts(std::optional<bool> wish) {
  if (wish) return *wish;
  const std::string typed = setting_in("GRADWIRE_ENCRYPT");
  if (typed.empty() || typed == "1" || typed == "0") return typed != "0";
  throw InvalidArgument(
      text("GRADWIRE_ENCRYPT is ", in_quotes(typed), ". It must be 1, or 0 for plain TCP."));
}

GRADWIRE_COLD inline StreamMaker streams_with(std::string_view given_secret, bool encrypt,
                                              bool loopback_only) {
  constexpr std::size_t least_bytes = 16;
  const std::string_view secret =
      trimmed(given_secret.empty() ? environment("GRADWIRE_SECRET").value_or("") : given_secret);
  if (secret.empty() && loopback_only) return PlainStream::make;
  if (secret.size() < least_bytes) {
    throw InvalidArgument(text(secret.empty() ? "ranks beyond loopback need a secret"
                                              : "the secret is too short. It needs to be one",
                               " of at least ", least_bytes,
                               " bytes. Make one with: openssl rand -hex 16\n"
                               "Then give it to every rank in the variable GRADWIRE_SECRET."));
  }
  return secured_streams(secret, encrypt);
}

GRADWIRE_COLD inline MeetingPoint secured_meeting_point(const TcpOptions& options) {
  MeetingPoint point = meeting_point({options.address, options.rank, options.ranks});
  const bool encrypt = encrypts(options.encrypt);
  if (point.size > 1) point.make_stream = streams_with(options.secret, encrypt, point.loopback_only);
  return point;
}

GRADWIRE_COLD inline SwarmSettings swarm_settings(const SwarmOptions& options) {
  constexpr int usual_port = 29500;
  require_at_least("a Swarm's min_ranks", options.min_ranks, 1);
  if (!is_finite(options.silence.count()) || options.silence < Seconds(0.1))
    throw InvalidArgument(
        text("a Swarm's silence is ", options.silence.count(), " s. It must be finite and at least 0.1."));
  const auto name_in = [](std::string_view typed) {
    MeetingPoint point{.port = usual_port};
    read_address(typed, point);
    return SwarmSettings::Name{point.host, point.port};
  };
  const std::string_view typed = trimmed(options.listen);
  const bool any_port =
      typed.ends_with(":0") && (typed.find(':') == typed.size() - 2 || typed.ends_with("]:0"));
  const SwarmSettings::Name own = name_in(any_port ? typed.substr(0, typed.size() - 2) : typed);
  const Resolution found = resolve(own.host, any_port ? 0 : own.port);
  if (found.addresses.empty())
    throw InvalidArgument(text("a Swarm cannot listen at ", in_quotes(typed), ": ", found.obstacle, "."));
  SwarmSettings settings{.listen = found.addresses[0],
                         .min_ranks = options.min_ranks,
                         .silence = options.silence,
                         .token = setting_in("GRADWIRE_TOKEN")};
  const bool loopback_only = names_loopback(own.host);
  // A host's own name may resolve to loopback, and 0.0.0.0 would leave IPv6 out.
  if (!loopback_only && (settings.listen.is_loopback() || settings.listen.ip == Address::v4({}).ip))
    settings.listen = Address().with_port(settings.listen.port);
  for (const std::string& member : options.join) settings.join.push_back(name_in(trimmed(member)));
  settings.make_stream = streams_with(options.secret, encrypts(options.encrypt), loopback_only);
  return settings;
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

/// Processes that come and go while the run goes on. `rank` and `size` change only inside collective calls,
/// and rank 0 is the oldest member. It has one `GradientSync`, `DataParallel`, `LocalSgd` or `DiLoCo` at a
/// time.
///
/// The constructor waits for `min_ranks` founders. A process that comes later is a world of one until it
/// makes its sync or strategy, which gets the run's weights and state. Its end is an orderly leave.
class Swarm final : public AnyBackend {
 public:
  explicit Swarm(const SwarmOptions& where, const BackendOptions& options = {})
      : AnyBackend(std::make_shared<detail::SwarmWorld>(detail::swarm_settings(where),
                                                        detail::WaitPolicy(options))) {}

  /// Has members send `state` to newcomers, such as an optimizer of the program's. Every process calls it
  /// once before its first step, and a newcomer then has the members' values. What `state` borrows must
  /// outlive the last step.
  void carry(const UserState& state) {
    swarm()->carry("state of the program's", {}, [state](StateVisitor visit) { state.visit_state(visit); });
  }
};

}  // namespace gradwire
