#pragma once

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "gradwire/io/load_plan.hpp"

namespace gradwire {
namespace detail {

/// Carries out a `LoadPlan` whose arrays have been verified. All ranks make the same calls.
class Restorer {
 public:
  /// Gathers all that comes from other ranks, and compares the labels. It changes nothing.
  GRADWIRE_COLD Restorer(JointIo& io, const Inventory& inventory, StoredArrays& arrays, LoadPlan& plan,
                         const Replica& replica, const Manifest& manifest)
      : io_(&io), arrays_(&arrays), plan_(&plan), replica_(&replica), manifest_(&manifest) {
    arrays.fetch();
    plan.blends().compute();
    io.attempt([&, this] { match_labels(inventory.path_of(Inventory::state)); });
    share_records();
  }

  GRADWIRE_COLD void restore() const {
    WeightStatus& status = parameters().status();
    status.torn = true;
    status.owed.clear();
    io_->attempt([this] { restore_weights(); });
    io_->share();
    // A strategy treats the restored weights as the user's writes. It must take them over before its own
    // state is restored.
    (*replica_)->settle();
    io_->attempt([this] {
      manifest_->visit([this](const StateInfo& info, const State& state) { restore(info, state); });
    });
    io_->share();
    for (const auto& [slot, blend] : plan_->owed()) {
      const std::span<const float> values = blend->values().as<float>();
      status.owed[slot].values.assign(values.begin(), values.end());
    }
    status.restored_best = false;
    parameters().table().note_rewrite();
    (*replica_)->note_load(plan_->unused());
  }

 private:
  using Kind = LoadPlan::Source::Kind;

  [[nodiscard]] const AnyParameters& parameters() const { return replica_->parameters; }

  [[nodiscard]] std::string bytes_of(const Extent& extent) const {
    const DType type = (*arrays_)[extent.array].type.value();
    std::string bytes(extent.range.size() * size_of(type), '\0');
    arrays_->read(extent, 0, {std::as_writable_bytes(std::span(bytes)), type});
    return bytes;
  }

  /// A checkpoint of format 1 has no labels.
  void match_labels(const Path& file) const {
    for (const StateInfo& info : manifest_->pieces()) {
      const LoadPlan::Source& source = *plan_->source_of(info);
      if (info.storage != Storage::label || source.extents.empty()) continue;
      const std::string stored = text_in(bytes_in(bytes_of(source.extents[0]))),
                        &own = manifest_->label_of(info.key);
      if (stored != own)
        refuse_model(
            file, text("has the ", info.key, " ", in_quotes(stored), ", and this run has ", in_quotes(own)),
            resume_advice);
    }
  }

  void share_records() {
    const auto for_pieces = [this](FunctionRef<void(const std::string&, const Extent&, int)> use) {
      for (const StateInfo& info : manifest_->pieces()) {
        const LoadPlan::Source& source = *plan_->source_of(info);
        if (source.kind != Kind::records_of_all) continue;
        for (const StoredState::Piece& piece : source.state->pieces)
          use(info.key, piece.extent, arrays_->reader_of(piece.extent.array));
      }
    };
    Packet own;
    io_->attempt([&, this] {
      for_pieces([&, this](const std::string& /*key*/, const Extent& extent, int reader) {
        if (reader == io_->rank()) own.put_all(bytes_of(extent));
      });
    });
    std::vector<Packet> packets = io_->share(std::move(own));
    for_pieces([&, this](const std::string& key, const Extent& /*extent*/, int reader) {
      records_[key] += packets[static_cast<std::size_t>(reader)].take_all();
    });
  }

  void restore_weights() const {
    parameters().follow_weights();
    parameters().table().for_stored_forms([this](const Tensor& tensor, StoredForm& form) {
      const Extent extent = arrays_->whole(plan_->catalogue().weights().at(tensor.name));
      take_form((*arrays_)[extent.array], tensor, form);
      if (const std::optional<View> precise = plan_->precise_weights(tensor.name))
        return convert_into(*precise, tensor.weights);
      store_weights(parameters(), tensor, room_.span(),
                    [&, this](std::size_t first, View to) { arrays_->read(extent, first, to); });
    });
  }

  void restore(const StateInfo& info, const State& state) const {
    const LoadPlan::Source* source = plan_->source_of(info);
    if (source == nullptr) return;
    if (state.records != nullptr) {
      const bool of_all = source->kind == Kind::records_of_all;
      *state.records = of_all                    ? records_.at(info.key)
                       : source->extents.empty() ? ""
                                                 : bytes_of(source->extents[0]);
    } else if (source->kind == Kind::blend) {
      convert_into(plan_->blend_of(*source->state).subview(info.range.begin, info.range.size()),
                   state.values);
    } else if (source->kind == Kind::absent) {
      start(source->start, info, state.values);
    } else if (is_among(info.key, {"optimizer", "outer_optimizer"}) && state.values.holds<double>() &&
               state.values.size() == 3) {
      restore_knobs(info.key, source->extents, state.values);
    } else {
      read(source->extents, state.values);
    }
  }

  void read(std::span<const Extent> extents, View values) const {
    std::size_t at = 0;
    for (const Extent& extent : extents) {
      const std::size_t count = extent.range.size();
      store_chunks(parameters(), values.subview(std::exchange(at, at + count), count), room_.span(),
                   [&, this](std::size_t first, View to) { arrays_->read(extent, first, to); });
    }
  }

  /// A run that is resumed with a momentum keeps it, if the saved run never had one.
  void restore_knobs(std::string_view key, std::span<const Extent> extents, View knobs) const {
    double& momentum = knobs.as<double>()[1];
    const double given = momentum;
    read(extents, knobs);
    if (momentum == 0 && plan_->has_gained_state(key.starts_with("outer_"))) momentum = given;
  }

  void start(LoadPlan::Start how, const StateInfo& info, View values) const {
    if (how == LoadPlan::Start::zeros)
      store_chunks(parameters(), values, room_.span(),
                   [](std::size_t /*first*/, View to) { Host::zero(to.bytes()); });
    if (how != LoadPlan::Start::weights) return;
    const View weights =
        plan_->precise_weights(info.tensor()).value_or(plan_->tensors().at(info.tensor())->weights);
    convert_into(weights.subview(info.range.begin, info.range.size()), values);
  }

  /// Both are floats of any type, on any device.
  void convert_into(View from, View to) const {
    const Buffer<std::byte> fetched = allocate_on_host<std::byte>(file_chunk_bytes);
    std::vector<double> wide;
    for_each_chunk(to.size(), sizeof(double), [&, this](std::size_t first, std::size_t count) {
      wide.resize(count);
      to_doubles(parameters().fetch(from.subview(first, count), fetched.span()), wide);
      parameters().store(to.subview(first, count), room_.span(),
                         [&](View chunk) { from_doubles(wide, chunk); });
    });
  }

  JointIo* io_;
  StoredArrays* arrays_;
  LoadPlan* plan_;
  const Replica* replica_;
  const Manifest* manifest_;
  std::map<std::string, std::string> records_;
  Buffer<std::byte> room_ = allocate_on_host<std::byte>(file_chunk_bytes);
};

/// Such as `"a", "b" and 7 more`.
inline std::string some_of(const std::set<std::string>& keys) {
  constexpr std::size_t most = 3;
  std::string list;
  std::size_t count = 0;
  for (auto key = keys.begin(); key != keys.end() && count < most; ++key)
    list += text(count++ == 0 ? "" : ", ", in_quotes(*key));
  return keys.size() > most ? text(list, " and ", keys.size() - most, " more") : list;
}

/// Says how the resumed run differs from the saved one.
GRADWIRE_COLD inline void tell_of_changes(const Channel& channel, const Path& path,
                                          const Inventory& inventory, const LoadPlan& plan) {
  const std::string name = quoted_path(path);
  for (const std::string& complaint : inventory.complaints())
    channel.warn(text(complaint, " Another host's copy takes its place."));
  if (inventory.leader() != 0)
    channel.warn(text("rank 0 has no sound ", name, ", so it is loaded from the host of rank ",
                      inventory.leader(), "."));
  if (!inventory.lost().empty()) {
    channel.warn(text("no host of this job has what ", list_of_ranks(inventory.lost()),
                      " had of their own in ", name,
                      ". Their residuals are lost, and the run goes on with the other ranks' state."));
  }
  if (plan.restarts())
    channel.warn(text(name,
                      " was saved by another strategy or with other tensors frozen, so the strategy starts "
                      "anew from its weights."));
  if (!plan.fresh().empty())
    channel.warn(text(name, " has no ", some_of(plan.fresh()), ", which start at zero."));
  if (!plan.dropped().empty())
    channel.warn(text("this run does not keep ", some_of(plan.dropped()), " of ", name, "."));
}

/// `leader` is the rank whose folder decides which checkpoint has that path, if it has one.
GRADWIRE_COLD inline void load_settled(JointIo& io, const Path& path, const Replica& replica,
                                       const UserState& user, int leader) {
  Damage damage;
  for (bool is_first = true;;) {
    const Manifest manifest(replica, user, Manifest::For::load);
    io.run([&] { manifest.require_same_on_all_ranks(replica.world.channel()); });
    const Inventory inventory(io, path, leader, damage);
    StoredArrays arrays(io, inventory);
    LoadPlan plan(io, inventory, arrays, replica, manifest);
    if (!arrays.verify(damage)) continue;
    Restorer(io, inventory, arrays, plan, replica, manifest).restore();

    // With its restored settings the optimizer may need more states, as when the run had turned momentum on.
    if (std::exchange(is_first, false) && !plan.dropped().empty()) {
      const auto was_dropped = [&](const StateInfo& info) { return plan.dropped().contains(info.key); };
      if (io.share_any(
              std::ranges::any_of(Manifest(replica, user, Manifest::For::load).pieces(), was_dropped)))
        continue;
    }
    if (io.rank() == 0) tell_of_changes(replica.world.channel(), path, inventory, plan);
    return;
  }
}

GRADWIRE_COLD inline void load_from(int leader, const Path& path, const Replica& replica,
                                    const UserState& user) {
  if (replica.world.is_newcomer()) return;
  replica.parameters.status().for_saves(&PendingSaves::finish);
  // A `Trainer` stays settled until its next step, so that its tensors hold the model that was saved.
  if (replica->is_trainer()) replica->settle();
  replica.while_settled([&] {
    with_joint_io(replica.world, "load", [&](JointIo& io) {
      load_settled(io, path, replica, user, std::min(leader, io.size() - 1));
    });
  });
}

}  // namespace detail

/// Restores a checkpoint, on any number of ranks and hosts. All call this together. Each reads what it finds
/// at its own `path`, and gets the rest from other ranks. They check every byte first, so after a
/// `DamagedFile`, or an `InvalidArgument` for a checkpoint of another model, nothing has changed. A
/// newcomer to a `Swarm` loads nothing, since it has the state of the run that is under way.
GRADWIRE_COLD inline void load(const std::filesystem::path& path, const detail::Replica& replica,
                               const UserState& user = {}) {
  detail::load_from(0, path, replica, user);
}

}  // namespace gradwire
