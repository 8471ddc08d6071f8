#pragma once

// A checkpoint's state by key, however its files divide it.

#include <algorithm>
#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "gradwire/io/stored_arrays.hpp"
#include "gradwire/io/tensor_chunks.hpp"

namespace gradwire::detail {

/// One state. It has a row for each rank or host that had its own, and otherwise one.
struct StoredState {
  struct Piece {
    std::size_t row, offset;
    Extent extent;
  };

  DType type = DType::u8;
  std::size_t rows = 1, length = 0;
  std::vector<Piece> pieces{};
  std::size_t number = 0;  ///< Its place in the catalogue.
  bool is_common = false;  ///< It is one array of the state file.

  /// The extents that make up a `range` of a row, or nothing if some of it is lost. Where hosts hold copies,
  /// it takes those that `arrays` has at hand, if that is given.
  [[nodiscard]] std::optional<std::vector<Extent>> cover(std::size_t row, Range range,
                                                         const StoredArrays* arrays = nullptr) const {
    std::vector<Extent> extents;
    while (!range.empty()) {
      const Piece* best = nullptr;
      for (const Piece& piece : pieces) {
        const bool holds = piece.row == row && piece.offset <= range.begin &&
                           range.begin < piece.offset + piece.extent.range.size();
        if (holds && (best == nullptr || (arrays != nullptr && arrays->is_local(piece.extent.array))))
          best = &piece;
      }
      if (best == nullptr) return std::nullopt;
      const Range part = best->extent.range.window({range.begin - best->offset, range.end - best->offset});
      extents.push_back({best->extent.array, part});
      range.begin += part.size();
    }
    return extents;
  }

  /// The rows of which nothing is lost.
  [[nodiscard]] std::vector<std::size_t> whole_rows() const {
    std::vector<std::size_t> found;
    for (std::size_t row = 0; row < rows; ++row) {
      if (cover(row, {0, length})) found.push_back(row);
    }
    return found;
  }

  /// Takes a common array as so many rows, one after the other.
  void cut_into(std::size_t count) {
    const std::size_t array = pieces[0].extent.array;
    length = rows * length / count;
    rows = count;
    pieces.clear();
    for (std::size_t row = 0; row < rows; ++row)
      pieces.push_back({row, 0, {array, {row * length, (row + 1) * length}}});
  }
};

/// The keys of the loop, the model and the user begin with a word of their own.
inline bool belongs_to_strategy(std::string_view key) {
  return !key.starts_with("user/") && !key.starts_with("trainer/") && !key.starts_with("model/");
}

/// The two parts of a key that `belongs_to_strategy`.
inline std::string_view name_in(std::string_view key) { return key.substr(0, key.find('/')); }
inline std::string_view tensor_in(std::string_view key) {
  return key.substr(std::min(key.size(), name_in(key).size() + 1));
}

class Catalogue {
 public:
  using States = std::map<std::string_view, StoredState>;

  GRADWIRE_COLD Catalogue(const Inventory& inventory, const StoredArrays& arrays,
                          const TensorsByName& tensors)
      : arrays_(&arrays), ranks_(static_cast<std::size_t>(inventory.ranks())) {
    for (std::size_t array = 0; array < arrays.size(); ++array) {
      if (!arrays[array].type)
        refuse_tensor(inventory.path_of(arrays.file_of(array)), arrays[array].name, "has an unknown type");
      if (arrays.file_of(array) == Inventory::model) {
        weights_.emplace_hint(weights_.end(), arrays[array].name, array);
      } else {
        add(inventory, array);
      }
    }
    std::size_t number = 0;
    for (auto& [key, state] : states_) {
      state.number = number++;
      const auto tensor = tensors.find(tensor_in(key));
      const bool is_like_tensor =
          tensor != tensors.end() && first_array(state).shape == tensor->second->shape;
      if (state.is_common && !is_like_tensor) cut_rows(state);
    }
  }

  [[nodiscard]] const States& states() const { return states_; }
  /// The numbers of the model file's arrays, by name.
  [[nodiscard]] const std::map<std::string_view, std::size_t>& weights() const { return weights_; }

  [[nodiscard]] const StoredState* find(std::string_view key) const {
    const auto found = states_.find(key);
    return found == states_.end() ? nullptr : &found->second;
  }

  /// A common array with rows may happen to have its tensor's shape. The run's own `length` for it tells.
  void expect_length(std::string_view key, std::size_t length) {
    const auto found = states_.find(key);
    if (found != states_.end() && found->second.is_common && found->second.rows == 1 &&
        found->second.length != length)
      cut_rows(found->second);
  }

  [[nodiscard]] const StoredArray& first_array(const StoredState& state) const {
    return (*arrays_)[state.pieces[0].extent.array];
  }

 private:
  void add(const Inventory& inventory, std::size_t array) {
    const std::size_t file = arrays_->file_of(array);
    const Inventory::Entry& entry = inventory.files()[file];
    const StoredArray& stored = (*arrays_)[array];
    std::optional<Place> place = Place();
    if (const std::optional<int> rank = rank_in(entry.name, own_prefix))
      place = Place::of_rank(*rank, inventory.ranks());
    if (const auto spelled = entry.header().find_metadata(Place::key_for(stored.name)))
      place = Place::parse(*spelled);
    StoredState& state = states_[stored.name];
    if (state.pieces.empty() && place)
      state = {stored.type.value(), place->rows, 0, {}, 0, file == Inventory::state};
    if (!place || place->rows != state.rows || state.rows > ranks_ || stored.type != state.type ||
        (state.is_common && (!state.pieces.empty() || *place != Place())))
      refuse_tensor(inventory.path_of(file), stored.name, "does not fit the other parts of the checkpoint");
    state.length = std::max(state.length, place->offset + stored.size());
    state.pieces.push_back({place->row, place->offset, arrays_->whole(array)});
  }

  /// In the state file, what each rank or host had of its own has their number as a first extent.
  void cut_rows(StoredState& state) const {
    const std::vector<std::int64_t>& extents = first_array(state).shape.extents();
    const auto rows = static_cast<std::size_t>(extents.size() > 1 ? extents[0] : 0);
    if (rows > 1 && ranks_ % rows == 0) state.cut_into(rows);
  }

  const StoredArrays* arrays_;
  std::size_t ranks_;
  std::map<std::string_view, std::size_t> weights_;
  States states_;
};

}  // namespace gradwire::detail
