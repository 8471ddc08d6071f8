#pragma once

#include <filesystem>

#include "gradwire/io/draft.hpp"

namespace gradwire {
namespace detail {

/// In a swarm, the oldest member that sees a folder writes a checkpoint of itself there, as a run of one
/// rank. That needs nobody else, so no death can spoil it. All members call this together, and it returns
/// whether this one is such a keeper. See `Sites` for `place`.
GRADWIRE_COLD inline bool keeps_for_swarm(AnyBackend& world, FunctionRef<Path()> place) {
  bool keeps = false;
  with_joint_io(world, "save", [&](JointIo& io) { keeps = Sites(io, place).keeps(); });
  return keeps;
}

GRADWIRE_COLD inline void write_checkpoint(const Path& path, const Replica& replica, const UserState& user,
                                           FunctionRef<Path()> place) {
  JointIo io(replica.world, "save");
  const Sites sites(io, place);
  Contents contents(replica, user, sites);
  Draft draft(
      io, sites, [&] { return CheckpointFolder(path); }, true);
  draft.write(contents);
  draft.complete();
  draft.seal();
  if (sites.keeps()) io.attempt([&] { io.block_on(0, [&] { CheckpointFolder(path).commit(); }); });
  io.share();
}

}  // namespace detail

/// Saves a sync, a strategy or a `Trainer` in a folder, between steps. All ranks call this together, and each
/// writes its own part if it can. When it returns, rank 0's folder is whole and synced. The new checkpoint
/// takes the old one's place only then.
GRADWIRE_COLD inline void save(const std::filesystem::path& path, const detail::Replica& replica,
                               const UserState& user = {}) {
  const auto place = [&] {
    const detail::CheckpointFolder folder(path);
    folder.require_replaceable();
    return folder.path();
  };
  replica.parameters.status().for_saves(&detail::PendingSaves::finish);
  replica.while_settled([&] {
    replica.require_common_weights("save");
    if (!replica.world.swarm()) return detail::write_checkpoint(path, replica, user, place);
    // A keeper that dies may leave its folder to another.
    for (std::uint32_t found_in = UINT32_MAX; found_in != replica.world.swarm()->number();
         replica.world.barrier()) {
      const bool keeps = detail::keeps_for_swarm(replica.world, place);
      found_in = replica.world.swarm()->number();
      if (keeps) detail::write_checkpoint(path, replica.among_fixed_ranks(), user, place);
    }
  });
}

}  // namespace gradwire
