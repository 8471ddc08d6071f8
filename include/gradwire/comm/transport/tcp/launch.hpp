#pragma once

// A world of the processes that a launcher started, found through the environment.

#include <memory>
#include <string>
#include <string_view>

#include "gradwire/comm/channel.hpp"
#include "gradwire/comm/launcher.hpp"
#include "gradwire/comm/transport/tcp/link.hpp"

namespace gradwire::detail {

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

GRADWIRE_COLD inline std::optional<int> port_in(const char* variable) {
  const auto typed = environment(variable);
  if (!typed) return std::nullopt;
  if (const auto port = count_in(variable); port && *port > 0 && *port < 65536) return port;
  throw InvalidArgument(text(variable, " is ", in_quotes(*typed), ". It must be a port from 1 to 65535."));
}

/// torchrun's own store holds MASTER_PORT, so ranks meet beside it. Slurm's steps each get a port of their
/// own, below those that the system hands out.
GRADWIRE_COLD inline int meeting_port() {
  if (const auto port = port_in("GRADWIRE_PORT")) return *port;
  if (const auto taken = port_in("MASTER_PORT")) return *taken == 65535 ? *taken - 1 : *taken + 1;
  return 20000 +
         static_cast<int>(
             derive(0, count_in("SLURM_JOB_ID").value_or(0), count_in("SLURM_STEP_ID").value_or(0)) % 10000);
}

GRADWIRE_COLD inline MeetingPoint meeting_point() {
  const std::optional<Launcher> launcher = find_launcher();
  if (!launcher || launcher->size <= 1) return {};
  const auto setting = [](const char* variable) { return trimmed(environment(variable).value_or("")); };
  MeetingPoint point{std::string(setting("MASTER_ADDR")), meeting_port(), "", launcher->rank, launcher->size};
  if (launcher->name == "srun") {
    point.job = text(setting("SLURM_JOB_ID"), ".", setting("SLURM_STEP_ID"));
    if (point.host.empty()) point.host = first_host(setting("SLURM_STEP_NODELIST"));
  } else {
    point.job = setting("TORCHELASTIC_RUN_ID");
    point.other_hosts = count_in("LOCAL_WORLD_SIZE").value_or(point.size) < point.size;
  }
  if (point.host.empty()) {
    throw InvalidArgument(
        text(launcher->name, " started ", launcher->size,
             " processes, but did not say where they meet. Set MASTER_ADDR to the host of rank 0, "
             "or make the Nccl from an Mpi."));
  }
  return point;
}

GRADWIRE_COLD inline std::unique_ptr<Channel> tcp_world(const MeetingPoint& point,
                                                        const WaitPolicy& wait_policy) {
  return Channel::of_world(std::make_shared<TcpLink>(point, wait_policy), std::make_unique<Route>(),
                           wait_policy);
}

}  // namespace gradwire::detail
