#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "gradwire/io/draft.hpp"
#include "gradwire/io/run_mark.hpp"
#include "gradwire/io/stamps.hpp"

namespace gradwire {
namespace detail {

/// In a swarm, the oldest member that sees a folder writes a checkpoint of itself there, as a run of one
/// rank. That needs nobody else, so no death can spoil it. All members call this together, and it returns
/// whether this one is such a keeper. See `Sites` for `place`.
GRADWIRE_COLD inline bool keeps_for_swarm(AnyBackend& world, FunctionRef<Path()> place) {
  bool keeps = false;
  // One that has gone, or wakes in an earlier election, must not remove this election's probe.
  const auto place_of_probe = [&] { return place() += text(".", world.swarm()->number()); };
  with_joint_io(world, "save", [&](JointIo& io) { keeps = Sites(io, place_of_probe).keeps(); });
  return keeps;
}

/// A save for which all ranks wait, and which leaves rank 0's folder whole.
struct ForegroundSave {
  /// See `Sites` for `place`.
  ForegroundSave(Replica holder, FunctionRef<Path()> place)
      : writer(std::move(holder)), io(writer.world, "save"), sites(io, place) {}

  GRADWIRE_COLD Draft& write(const UserState& user, FunctionRef<CheckpointFolder()> folder,
                             const Tenure& tenure) {
    Contents contents(writer, user, sites);
    draft.emplace(io, sites, folder, true, tenure).write(contents);
    return *draft;
  }

  Replica writer;
  JointIo io;
  Sites sites;
  std::optional<Draft> draft;
};

/// A job that ends between the commits of its sites leaves some with a draft of what the others have
/// committed. This commits those drafts, which the next save would drop. All ranks call it together.
GRADWIRE_COLD inline void finish_commit(const Path& path, JointIo& io, const Sites& sites) {
  if (!sites.are_several()) return;
  const std::set<std::string> committed = sites.from_keepers(io, [&](Packet& own) {
    if (const std::string id = id_in(CheckpointFolder(path).current()); !id.empty()) own.put_all(id);
  });
  sites.on_keepers(io, [&] {
    const CheckpointFolder folder(path);
    const std::string draft = id_in(folder.draft());
    if (draft != id_in(folder.current()) && committed.contains(draft)) folder.commit();
  });
}

GRADWIRE_COLD inline void write_checkpoint(const Path& path, const Replica& replica, const UserState& user,
                                           FunctionRef<Path()> place, const Tenure& tenure = {}) {
  ForegroundSave save(replica.among_fixed_ranks(), place);
  finish_commit(path, save.io, save.sites);
  Draft& draft = save.write(
      user, [&] { return CheckpointFolder(path); }, tenure);
  draft.complete();
  draft.seal();
  save.sites.on_keepers(save.io, [&] { CheckpointFolder(path).commit(); });
  save.io.share();
}

/// The same in a swarm, where a keeper that dies or stalls may leave its folder to another.
GRADWIRE_COLD inline void write_checkpoints_of_swarm(const Path& path, const Replica& replica,
                                                     const UserState& user, FunctionRef<Path()> place) {
  ChangingWorld& swarm = *replica.world.swarm();
  for (std::optional<std::uint32_t> elected_in; elected_in != swarm.number(); replica.world.barrier()) {
    const bool keeps = keeps_for_swarm(replica.world, place);
    const bool takes_over = std::exchange(elected_in, swarm.number()).has_value();
    if (!keeps) continue;
    const Tenure tenure =
        swarm.number() != 0 ? RunMark::beside(place()).tenure(swarm.run_id(), swarm.number()) : Tenure();
    if (takes_over && swarm.number() != 0) tenure.begin();
    tenure.exercise(swarm.channel(), [&] { write_checkpoint(path, replica, user, place, tenure); });
  }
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
    replica.world.swarm() ? detail::write_checkpoints_of_swarm(path, replica, user, place)
                          : detail::write_checkpoint(path, replica, user, place);
  });
}

}  // namespace gradwire
