#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "gradwire/io/blends.hpp"
#include "gradwire/io/carry_over.hpp"

namespace gradwire::detail {

inline constexpr std::string_view resume_advice =
    "Resume with the model and the optimizer that were saved, or take the weights alone with load_weights.";

/// Where each piece of a rank's state comes from. All ranks make it together, and it throws on all if the
/// checkpoint does not fit the run.
class LoadPlan {
 public:
  using Start = CarryOver::Start;

  struct Source {
    enum class Kind : std::uint8_t { absent, extents, blend, records_of_all };

    Kind kind = Kind::absent;
    Start start = Start::as_it_is;  ///< If it is absent.
    std::vector<Extent> extents{};
    const StoredState* state = nullptr;
  };

  GRADWIRE_COLD LoadPlan(JointIo& io, const Inventory& inventory, StoredArrays& arrays,
                         const Replica& replica, const Manifest& manifest)
      : io_(&io),
        inventory_(&inventory),
        arrays_(&arrays),
        parameters_(replica.parameters),
        tensors_(tensors_by_name(parameters_)),
        catalogue_(inventory, arrays, tensors_),
        ends_(ends_of(manifest)),
        carry_(
            catalogue_, manifest, parameters_, [this](const StoredState& state) { return is_wanted(state); },
            header_of(Inventory::state).find_metadata(version_key) == "1"),
        blends_(io, arrays),
        blended_(catalogue_.states().size()) {
    io.attempt([&, this] {
      match_weights();
      for (const StateInfo& info : manifest.pieces())
        sources_[{info.key, info.range.begin}] = source_for(info);
      note_leftovers();
    });
    Packet own;
    for (const std::string& name : gained_) own.put_all(name);
    for (Packet& packet : io.share(std::move(own))) {
      while (!packet.exhausted()) gained_.insert(packet.take_all());
    }
    io.world().all_reduce(blended_, Op::max);
    io.attempt([this] { start_blends(); });
  }

  [[nodiscard]] const Catalogue& catalogue() const { return catalogue_; }
  [[nodiscard]] const TensorsByName& tensors() const { return tensors_; }
  [[nodiscard]] Blends& blends() { return blends_; }

  /// Returns null for a piece that the manifest did not have.
  [[nodiscard]] const Source* source_of(const StateInfo& info) const {
    const auto found = sources_.find({info.key, info.range.begin});
    return found == sources_.end() ? nullptr : &found->second;
  }

  /// The values of a source that is a blend.
  [[nodiscard]] View blend_of(const StoredState& state) const { return means_.at(state.number)->values(); }
  /// A tensor's weights, where they are more than the model file has.
  [[nodiscard]] std::optional<View> precise_weights(std::string_view tensor) const {
    const auto found = precise_.find(tensor);
    return found == precise_.end() ? std::nullopt : std::optional(found->second->values());
  }
  /// By slot.
  [[nodiscard]] const std::map<std::size_t, Blends::Blend*>& owed() const { return owed_; }

  /// Whether the optimizer, or the `outer` one, has a kind of state of which none was saved.
  [[nodiscard]] bool has_gained_state(bool outer) const {
    return std::ranges::any_of(gained_,
                               [&](const std::string& name) { return name.starts_with("outer_") == outer; });
  }

  /// The keys of the loop's, the model's or the user's state that nobody has asked for.
  [[nodiscard]] const std::vector<std::string>& unused() const { return unused_; }
  /// The keys of the tensors' states that this run does not keep, and those of this rank that start anew.
  [[nodiscard]] const std::set<std::string>& dropped() const { return dropped_; }
  [[nodiscard]] const std::set<std::string>& fresh() const { return fresh_; }
  [[nodiscard]] bool restarts() const { return carry_.restarts(); }

 private:
  enum Blended : std::uint8_t { none, mean, sum };

  [[nodiscard]] const SafetensorsHeader& header_of(std::size_t file) const {
    return inventory_->files()[file].header();
  }
  [[nodiscard]] bool is_wanted(const StoredState& state) const { return ends_[state.number] > 0; }

  [[noreturn]] void refuse(std::size_t file, std::string_view fault) const {
    refuse_model(inventory_->path_of(file), fault, resume_advice);
  }

  /// For each stored state, one more than the end of the last piece that any rank has of it, or 0.
  std::vector<std::uint64_t> ends_of(const Manifest& manifest) {
    std::vector<std::uint64_t> ends(catalogue_.states().size());
    for (const StateInfo& info : manifest.pieces()) {
      if (info.on_every_rank() && info.storage != Storage::records)
        catalogue_.expect_length(info.key, info.range.size());
      if (const StoredState* state = catalogue_.find(info.key))
        ends[state->number] = std::max<std::uint64_t>(ends[state->number], info.range.end + 1);
    }
    io_->world().all_reduce(ends, Op::max);
    return ends;
  }

  void require_type(std::size_t file, std::string_view key, DType stored, DType type) const {
    if (stored != type)
      refuse(file,
             text("has ", in_quotes(key), " as ", name_of(stored), ", and this run as ", name_of(type)));
  }

  void match_weights() {
    std::set<std::string_view> aliases;
    parameters_.for_each([&, this](const Tensor& tensor) {
      const auto found = catalogue_.weights().find(tensor.name);
      if (found == catalogue_.weights().end())
        refuse(Inventory::model, text("has no tensor ", in_quotes(tensor.name)));
      const StoredArray& array = (*arrays_)[found->second];
      if (!fits(array, tensor)) refuse(Inventory::model, misfit(array, tensor));
      require_type(Inventory::model, tensor.name, array.type.value(), tensor.weights.type());
      if (header_of(Inventory::state).find_metadata(strides_key(tensor)).value_or("") != strides_of(tensor))
        refuse(Inventory::state,
               text("has the state of ", in_quotes(tensor.name), " in another memory format than the model"));
      arrays_->need_everywhere(found->second);
      aliases.insert(tensor.stored.aliases.begin(), tensor.stored.aliases.end());
    });
    for (const auto& entry : catalogue_.weights()) {
      if (!tensors_.contains(entry.first) && !aliases.contains(entry.first))
        refuse(Inventory::model, text("has a tensor ", in_quotes(entry.first), " that the model lacks"));
    }
  }

  Source source_for(const StateInfo& info) {
    const StoredState* state = carry_.source_of(info.key);
    const bool is_records = info.storage == Storage::records;
    const bool is_slice = state != nullptr && !info.on_every_rank() && state == catalogue_.find(info.key);
    const std::size_t length = is_slice ? ends_[state->number] - 1 : info.range.end;
    // `PowerSgd` of another rank finds its own.
    if (state != nullptr && state->length != length && info.name().ends_with("basis")) state = nullptr;
    if (state == nullptr) return absent(info);
    require_type(Inventory::state, info.key, state->type, info.type);
    if (is_records && info.spread != Spread::same) return records_of_all(*state);
    if (state->length != length && !is_records) {
      refuse(Inventory::state, text("has ", in_quotes(info.key), " with ", state->length,
                                    " elements, and this run has ", length));
    }
    if (state->is_common && state->rows == 1 && info.spread == Spread::same) {
      arrays_->need_everywhere(state->pieces[0].extent.array);
      return {Source::Kind::extents, {}, {state->pieces[0].extent}};
    }
    return rows_for(info, *state);
  }

  Source absent(const StateInfo& info) {
    const Start start = carry_.start_of(info);
    if (start == Start::nothing) refuse(Inventory::state, text("has no state ", in_quotes(info.key)));
    if (start == Start::zeros && !info.optional && !info.tensor().empty() && is_of_optimizer(info.name()))
      fresh_.insert(info.key);
    return {Source::Kind::absent, start};
  }

  Source records_of_all(const StoredState& state) {
    for (const StoredState::Piece& piece : state.pieces) {
      if (arrays_->reader_of(piece.extent.array) == io_->rank()) arrays_->need(piece.extent);
    }
    return {Source::Kind::records_of_all, {}, {}, &state};
  }

  /// See `Spread`. A rank whose row is lost starts without a residual, and else like another rank.
  Source rows_for(const StateInfo& info, const StoredState& state) {
    const Place place = info.place_on(io_->world());
    const bool has_own_row = is_per_rank(info.spread) && state.rows == place.rows && !carry_.restarts();
    const bool sums = info.spread == Spread::summed && is_floating(state.type);
    const bool same_for_all = !has_own_row && info.spread != Spread::own;
    if (sums && !has_own_row && place.row > 0) return {Source::Kind::absent, Start::zeros};
    if (same_for_all && state.rows > 1 && is_floating(state.type) &&
        (is_per_rank(info.spread) || !info.tensor().empty())) {
      blended_[state.number] = sums ? sum : mean;
      return {Source::Kind::blend, {}, {}, &state};
    }
    auto extents = state.cover(same_for_all ? 0 : place.row % state.rows, info.range, arrays_);
    if (!extents && state.rows > 1 && (sums || is_nothing_if_lost(info.name())))
      return {Source::Kind::absent, Start::zeros};
    for (std::size_t row = 0; !extents && row < state.rows; ++row)
      extents = state.cover(row, info.range, arrays_);
    if (!extents) refuse_lost(info.key);
    for (const Extent& extent : *extents) arrays_->need(extent);
    return {Source::Kind::extents, {}, std::move(*extents)};
  }

  static bool is_nothing_if_lost(std::string_view name) {
    return is_unsent(name) || name.ends_with("velocity");
  }

  [[noreturn]] void refuse_lost(std::string_view key) const {
    throw DamagedFile(text(quoted_path(inventory_->path_of(Inventory::state).parent_path()),
                           " is not whole: no host of this job has all of its ", in_quotes(key), "."));
  }

  void note_leftovers() {
    std::set<std::string_view> stored_names;
    for (const auto& [key, state] : catalogue_.states()) {
      if (!belongs_to_strategy(key)) {
        if (!is_wanted(state)) unused_.emplace_back(key);
      } else if (!tensor_in(key).empty() && is_of_optimizer(name_in(key))) {
        stored_names.insert(name_in(key));
        if (!is_wanted(state)) dropped_.emplace(key);
      }
    }
    for (const std::string& key : fresh_) {
      if (!stored_names.contains(name_in(key))) gained_.emplace(name_in(key));
    }
    // Format 1 does not name its optimizer, so only the states can tell that it was another.
    if (catalogue_.find("optimizer_name") != nullptr) return;
    for (const std::string& name : gained_) {
      if (name != "momentum" && !name.starts_with("outer_"))
        refuse(Inventory::state, text("has no state ", in_quotes(name)));
    }
    for (const std::string& key : dropped_) {
      const auto tensor = tensors_.find(tensor_in(key));
      const bool trains = tensor != tensors_.end() && !tensor->second->options.frozen;
      if (trains && name_in(key) != "momentum" && !key.starts_with("outer_"))
        refuse(Inventory::state, text("has state ", in_quotes(key), " that this run does not keep"));
    }
  }

  /// Adds the mean of a state's rows, or with `adds_up` their sum.
  void add(Blends::Blend& blend, std::string_view key, const StoredState& state, double factor,
           bool adds_up = false) const {
    const std::vector<std::size_t> rows = state.whole_rows();
    const bool lost_are_zero = is_nothing_if_lost(name_in(key));
    if (rows.empty() && !lost_are_zero) refuse_lost(key);
    blend.add(state, rows,
              adds_up ? factor : factor / static_cast<double>(lost_are_zero ? state.rows : rows.size()));
  }

  void add_of_tensor(Blends::Blend& blend, const Tensor& tensor, const StoredState& state,
                     double factor) const {
    const std::string& key = catalogue_.first_array(state).name;
    if (state.length != tensor.weights.size() || !is_floating(state.type))
      refuse(Inventory::state, text("has ", in_quotes(key), " in another form than its tensor"));
    add(blend, key, state, factor);
  }

  void start_blends() {
    std::map<std::string_view, std::vector<const StoredState*>> unsent;
    for (const auto& [key, state] : catalogue_.states()) {
      if (belongs_to_strategy(key) && carry_.is_owed(key, is_wanted(state)))
        unsent[tensor_in(key)].push_back(&state);
      if (blended_[state.number] == none) continue;
      add(*(means_[state.number] = &blends_.start(state.length, state.type)), key, state, 1,
          blended_[state.number] == sum);
    }
    for (std::size_t slot = 0; slot < parameters_.tensors().size(); ++slot) {
      const Tensor& tensor = parameters_.tensors()[slot];
      for (const auto& [state, factor] : carry_.weights_of(tensor)) {
        Blends::Blend*& blend = precise_[tensor.name];
        if (blend == nullptr) blend = &blends_.start(tensor.weights.size(), state->type);
        add_of_tensor(*blend, tensor, *state, factor);
      }
      const auto owed = unsent.find(tensor.name);
      if (owed != unsent.end() && !tensor.options.frozen) start_owed(slot, owed->second);
    }
  }

  /// The residuals of a `Simulator`'s workers count as rows of one.
  void start_owed(std::size_t slot, std::span<const StoredState* const> states) {
    const Tensor& tensor = parameters_.tensors()[slot];
    if (!carry_.can_deliver()) {
      refuse_model(inventory_->path_of(Inventory::state),
                   text("has a residual of ", in_quotes(tensor.name), " that a Simulator cannot deliver"),
                   "Resume with the workers and the codec that were saved.");
    }
    const auto is_of_worker = [this](const StoredState* state) {
      return catalogue_.first_array(*state).name.starts_with("residual of");
    };
    const auto workers = static_cast<double>(std::ranges::count_if(states, is_of_worker));
    owed_[slot] = &blends_.start(tensor.weights.size(), DType::f32);
    for (const StoredState* state : states)
      add_of_tensor(*owed_[slot], tensor, *state, is_of_worker(state) ? 1 / workers : 1);
  }

  JointIo* io_;
  const Inventory* inventory_;
  StoredArrays* arrays_;
  AnyParameters parameters_;
  TensorsByName tensors_;
  Catalogue catalogue_;
  std::vector<std::uint64_t> ends_;
  CarryOver carry_;
  Blends blends_;
  std::vector<std::uint8_t> blended_;  ///< For each stored state, the `Blended` that any rank needs of it.
  std::map<std::pair<std::string_view, std::size_t>, Source> sources_;  ///< By key and offset.
  std::map<std::size_t, Blends::Blend*> means_, owed_;
  std::map<std::string_view, Blends::Blend*> precise_;
  std::vector<std::string> unused_;
  std::set<std::string> dropped_, fresh_;
  std::set<std::string> gained_;  ///< The names of the optimizer's states that any rank has, and none had.
};

}  // namespace gradwire::detail
