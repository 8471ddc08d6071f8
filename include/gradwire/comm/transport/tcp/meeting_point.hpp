// Where the ranks of a job meet over TCP, from the user's settings and the launcher's environment.

#pragma once

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <optional>
#include <string>
#include <string_view>

#include "gradwire/comm/launcher.hpp"
#include "gradwire/comm/transport/tcp/hello.hpp"

namespace gradwire::detail {

/// A number that processes share if they run on one kernel, under one name and on one network. Laptops may
/// well have the same name.
GRADWIRE_COLD inline std::uint64_t this_machine() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  struct stat network {};
  stat("/proc/self/ns/net", &network);
  const std::string all =
      text(name.data(), " ", network.st_ino, " ", process_file("sys/kernel/random", "boot_id"));
  return hash_bytes(std::as_bytes(std::span(all)));
}

struct MeetingPoint {
  static constexpr int most_ranks = 4096;

  std::string host{};
  int port = 0;
  std::optional<int> rank = 0;  ///< Unset, it is left to the order of arrival.
  int size = 1;
  std::string token{};        ///< Tells this job from all others.
  std::string label{};        ///< Tells it from some, but is easy to guess.
  bool loopback_only = true;  ///< No rank listens to other hosts.
  StreamMaker make_stream = PlainStream::make;
  std::uint64_t machine = this_machine();
  bool listens = true;  ///< If not, a rank other than 0 only dials out.
};

/// The first name of a list in Slurm's form, such as "gpu[03-05,9]-ib,login".
inline std::string first_host(std::string_view list) {
  std::string name;
  for (std::size_t at = 0; at < list.size() && list[at] != ','; ++at) {
    if (list[at] != '[') {
      name += list[at];
      continue;
    }
    name += list.substr(at + 1, list.find_first_of(",-]", at) - at - 1);
    at = std::min(list.find(']', at), list.size());
  }
  return name;
}

inline std::string setting_in(const char* variable) {
  return std::string(trimmed(environment(variable).value_or("")));
}

GRADWIRE_COLD inline int port_from(std::string_view typed, std::string_view source) {
  int port = 0;
  const auto [end, error] = std::from_chars(typed.data(), typed.data() + typed.size(), port);
  if (error == std::errc() && end == typed.data() + typed.size() && port > 0 && port < 65536) return port;
  throw InvalidArgument(text(source, " is ", in_quotes(typed), ". It must be a port from 1 to 65535."));
}

/// Reads "host", "host:port", "[::1]:port" or a bare IPv6 address. Without a port, `point` keeps its own.
GRADWIRE_COLD inline void read_address(std::string_view typed, MeetingPoint& point) {
  std::string_view host = typed;
  const std::size_t colon = typed.rfind(':');
  if (colon != std::string_view::npos && (typed.find(':') == colon || typed[colon - 1] == ']')) {
    host = typed.substr(0, colon);
    point.port = port_from(typed.substr(colon + 1), text("the port of the address ", in_quotes(typed)));
  }
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  if (host.empty() || host.find_first_of("[]/ \t") != std::string_view::npos)
    throw InvalidArgument(
        text("the address is ", in_quotes(typed), ". Write it as host:port, or as [::1]:port for IPv6."));
  point.host = host;
}

/// Debian gives a host's own name the address 127.0.1.1, so that one does not mean to keep other hosts out.
GRADWIRE_COLD inline bool names_loopback(std::string host) {
  for (char& c : host) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  const bool is_number = host.find_first_not_of("0123456789.") == std::string::npos;
  return host == "localhost" || host == "::1" ||
         (is_number && host.starts_with("127.") && host != "127.0.1.1");
}

/// What a launcher says beyond ranks.
struct LaunchedJob {
  std::string_view launcher;
  std::string id{};  ///< Empty unless no other job has it.
  std::string first_host{};
  std::optional<bool> on_one_host{};

  GRADWIRE_COLD static LaunchedJob of(const Launcher& launcher) {
    LaunchedJob job{launcher.name};
    const char* local_size = "LOCAL_WORLD_SIZE";
    if (launcher.name == "torchrun") {
      if (setting_in("TORCHELASTIC_RUN_ID") != "none") job.id = setting_in("TORCHELASTIC_RUN_ID");
    } else if (launcher.name == "srun") {
      if (environment("SLURM_JOB_ID"))
        job.id = text(setting_in("SLURM_JOB_ID"), ".", setting_in("SLURM_STEP_ID"));
      job.first_host = detail::first_host(setting_in("SLURM_STEP_NODELIST"));
      if (const auto nodes = count_in("SLURM_STEP_NUM_NODES")) job.on_one_host = *nodes == 1;
      return job;
    } else if (launcher.name.ends_with("mpiexec")) {
      local_size = launcher.name.starts_with("MPICH") ? "MPI_LOCALNRANKS" : "OMPI_COMM_WORLD_LOCAL_SIZE";
    }
    if (const auto here = count_in(local_size)) job.on_one_host = *here >= launcher.size;
    if (launcher.name.ends_with("mpiexec") && job.on_one_host == true) job.id = launcher_process(launcher);
    return job;
  }

  /// A job that is told no port takes one that follows from its id, below those that the system hands out.
  GRADWIRE_COLD [[nodiscard]] int port() const {
    if (environment("GRADWIRE_PORT")) return port_from(setting_in("GRADWIRE_PORT"), "GRADWIRE_PORT");
    if (!environment("MASTER_PORT"))
      return id.empty() ? 29500 : 20000 + static_cast<int>(Greeting::hash_of(id, 0) % 9000);
    const int given = port_from(setting_in("MASTER_PORT"), "MASTER_PORT");
    // torchrun's own store holds MASTER_PORT, and the stores of a host's other jobs hold the ports next to
    // it.
    const int distance = launcher == "torchrun" ? 1111 : static_cast<int>(launcher == "srun");
    return given + distance < 65536 ? given + distance : given - distance;
  }
};

/// What the user has said. All that is unset comes from the environment.
struct MeetingWish {
  std::string_view address{};
  std::optional<int> rank{}, size{};
};

/// The launcher, unless the user's own settings make it needless.
GRADWIRE_COLD inline std::optional<Launcher> launcher_for(MeetingWish& wish) {
  if (wish.rank && wish.size) return std::nullopt;
  const std::vector<LauncherKind> present = launchers_present();
  const bool plain = present.size() == 1 && present[0].name == LauncherKind::plain;
  if ((plain || present.empty()) && wish.size && !environment("WORLD_SIZE")) {
    wish.rank = count_in("RANK");
    return std::nullopt;
  }
  if (plain && !environment("RANK") && count_in("WORLD_SIZE")) {
    if (!wish.size) wish.size = count_in("WORLD_SIZE");
    return std::nullopt;
  }
  const std::optional<Launcher> launcher = find_launcher();
  if (launcher && launcher->size > 1 && wish.size.value_or(launcher->size) != launcher->size) {
    throw InvalidArgument(text(launcher->name, " started ", launcher->size,
                               " processes, but the settings say ", *wish.size,
                               " ranks. Leave the number out, or give each process its rank too."));
  }
  return launcher && wish.size.value_or(launcher->size) == launcher->size ? launcher : std::nullopt;
}

/// Its token is empty unless there is one that no other job has.
GRADWIRE_COLD inline MeetingPoint meeting_point(MeetingWish wish = {}) {
  const std::optional<Launcher> launcher = launcher_for(wish);
  const std::string_view address = trimmed(wish.address);
  if (!launcher && !wish.size && (wish.rank || !address.empty()))
    throw InvalidArgument("a job over TCP needs its number of ranks. Give it, or set WORLD_SIZE.");
  MeetingPoint point{.rank = launcher && !wish.rank ? launcher->rank : wish.rank,
                     .size = wish.size.value_or(launcher ? launcher->size : 1)};
  if (point.size < 1 || point.size > MeetingPoint::most_ranks)
    throw InvalidArgument(
        text("a job over TCP has 1 to ", MeetingPoint::most_ranks, " ranks, not ", point.size, "."));
  if (point.rank && (*point.rank < 0 || *point.rank >= point.size))
    throw InvalidArgument(
        text("this is rank ", *point.rank, ", but ranks go from 0 to ", point.size - 1, "."));
  if (point.size == 1) return {};

  const LaunchedJob job = launcher ? LaunchedJob::of(*launcher) : LaunchedJob();
  point.port = job.port();
  point.token = environment("GRADWIRE_TOKEN") ? setting_in("GRADWIRE_TOKEN") : job.id;
  if (job.launcher == "torchrun") point.label = setting_in("MASTER_PORT");
  if (!address.empty()) {
    read_address(address, point);
  } else if (job.on_one_host == true) {
    point.host = "127.0.0.1";
  } else if (environment("MASTER_ADDR") || !job.first_host.empty()) {
    read_address(environment("MASTER_ADDR") ? setting_in("MASTER_ADDR") : job.first_host, point);
  } else {
    throw InvalidArgument(text("nothing says where the ", point.size,
                               " ranks meet. Give the address of rank 0's host, or set MASTER_ADDR to it."));
  }
  point.loopback_only = names_loopback(point.host) && job.on_one_host != false;
  return point;
}

/// For what ranks agree on beside NCCL, whose own traffic is in the clear too.
GRADWIRE_COLD inline MeetingPoint meeting_point_with_token() {
  MeetingPoint point = meeting_point();
  if (point.loopback_only || !point.token.empty()) return point;
  throw InvalidArgument(
      "ranks on several hosts need a token that no other job has. Give torchrun an --rdzv-id, or set "
      "GRADWIRE_TOKEN on every rank, as to the output of: openssl rand -hex 16");
}

}  // namespace gradwire::detail
