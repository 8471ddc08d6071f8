#pragma once

#include <filesystem>

#include "gradwire/io/draft.hpp"

namespace gradwire {

/// Saves a sync, a strategy or a `Trainer` in a folder, between steps. All ranks call this together, and each
/// writes its own part if it can. When it returns, rank 0's folder is whole and synced. The new checkpoint
/// takes the old one's place only then.
GRADWIRE_COLD inline void save(const std::filesystem::path& path, const detail::Replica& replica,
                               const UserState& user = {}) {
  replica.parameters.status().for_saves(&detail::PendingSaves::finish);
  replica.while_settled([&] {
    replica.require_common_weights("save");
    detail::JointIo io(replica.world, "save");
    const detail::Sites sites(io, [&] {
      const detail::CheckpointFolder folder(path);
      folder.require_replaceable();
      return folder.path();
    });
    detail::Contents contents(replica, user, sites);
    detail::Draft draft(
        io, sites, [&] { return detail::CheckpointFolder(path); }, true);
    draft.write(contents);
    draft.complete();
    draft.seal();
    if (sites.keeps()) io.attempt([&] { io.block_on(0, [&] { detail::CheckpointFolder(path).commit(); }); });
    io.share();
  });
}

}  // namespace gradwire
