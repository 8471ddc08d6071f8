#pragma once

// Decides which array of a file goes to which tensor of a model.

#include <fnmatch.h>

#include <algorithm>
#include <cstddef>
#include <functional>
#include <map>
#include <numeric>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "gradwire/io/tensor_chunks.hpp"
#include "gradwire/io/weight_files.hpp"

namespace gradwire {

/// Patterns are those of the shell, as in "*.attn.bias". They are tried on the file's names and on the
/// model's.
struct LoadOptions {
  /// If false, a tensor that only the file or only the model has is left out.
  bool strict = true;
  /// These tensors are left out, in the file and in the model.
  std::vector<std::string> ignore{};
  /// Turns the name that a tensor has in the file into the one that it has in the model.
  std::function<std::string(const std::string&)> rename{};
  /// The file has these matrices transposed.
  std::vector<std::string> transpose{};
  /// The file may have these smaller, as when the model's vocabulary is longer. The rest stays as it is.
  std::vector<std::string> pad{};
};

/// The names of the tensors that `load_weights` has left out.
struct LoadReport {
  std::vector<std::string> missing;     ///< Of the model.
  std::vector<std::string> unexpected;  ///< Of the file.
};

namespace detail {

/// Levenshtein's, between the ends of two names.
inline std::size_t edit_distance(std::string_view a, std::string_view b) {
  constexpr std::size_t most = 100;
  a.remove_prefix(a.size() - std::min(a.size(), most));
  b.remove_prefix(b.size() - std::min(b.size(), most));
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 1; i < row.size(); ++i)
      diagonal = std::exchange(
          row[i], std::min({row[i] + 1, row[i - 1] + 1, diagonal + (letter == b[i - 1] ? 0 : 1)}));
  }
  return row.back();
}

/// A sentence with the three `names` that are nearest to `name`, or nothing. One that differs by a prefix is
/// nearest.
inline std::string nearest_to(std::string_view name, std::span<const std::string> names,
                              std::string_view whose) {
  std::vector<std::pair<std::size_t, std::string_view>> ranked;
  for (const std::string_view other : names)
    ranked.emplace_back(other.ends_with(name) || name.ends_with(other) ? 0 : edit_distance(name, other),
                        other);
  std::ranges::sort(ranked);
  std::string list;
  for (std::size_t i = 0; i < std::min<std::size_t>(ranked.size(), 3); ++i)
    list += text(i == 0 ? "" : ", ", in_quotes(ranked[i].second));
  return list.empty() ? "" : text("The nearest that are left in the ", whose, ": ", list, ". ");
}

class WeightMatch {
 public:
  /// One tensor's arrays. Tied weights may have several, which must be equal.
  struct Pair {
    const Tensor* tensor;
    std::vector<WeightFiles::Array> arrays;
    bool transposes = false, pads = false;
  };

  GRADWIRE_COLD WeightMatch(const WeightFiles& files, const AnyParameters& parameters,
                            const LoadOptions& options)
      : files_(&files), options_(&options) {
    for (const auto& [stored, array] : files.arrays()) {
      const std::string name = options.rename ? options.rename(array.stored->name) : array.stored->name;
      if (matches(options.ignore, array.stored->name, name)) {
        report_.unexpected.emplace_back(stored);
        ignored_.insert(name);
      } else if (const auto [other, is_new] = by_name_.emplace(name, array); !is_new) {
        refuse(text("has ", in_quotes(other->second.stored->name), " and ", in_quotes(stored),
                    ", which both become ", in_quotes(name)),
               "Rename them apart, or ignore one.");
      }
    }
    parameters.for_each([this](const Tensor& tensor) { pair(tensor); });
    for (const auto& [name, array] : by_name_) {
      if (!taken_.contains(array.stored) && !is_copy_of_a_pair(array)) extra_.push_back(name);
    }
    require_enough();
    for (const std::string& name : extra_) report_.unexpected.push_back(by_name_.at(name).stored->name);
  }

  [[nodiscard]] const std::vector<Pair>& pairs() const { return pairs_; }
  [[nodiscard]] const LoadReport& report() const { return report_; }

 private:
  [[noreturn]] void refuse(std::string_view fault, std::string_view advice) const {
    refuse_model(files_->path(), fault, advice);
  }

  bool matches(std::span<const std::string> patterns, const std::string& name, const std::string& other) {
    bool any = false;
    for (const std::string& pattern : patterns) {
      if (::fnmatch(pattern.c_str(), name.c_str(), 0) != 0 &&
          ::fnmatch(pattern.c_str(), other.c_str(), 0) != 0)
        continue;
      used_patterns_.insert(&pattern);
      any = true;
    }
    return any;
  }

  void pair(const Tensor& tensor) {
    Pair found{&tensor, {}};
    std::vector<std::string> names{tensor.name};
    names.insert(names.end(), tensor.stored.aliases.begin(), tensor.stored.aliases.end());
    for (const std::string& name : names) {
      if (const auto array = by_name_.find(name); array != by_name_.end())
        found.arrays.push_back(array->second);
    }
    const bool ignored =
        ignored_.contains(tensor.name) || matches(options_->ignore, tensor.name, tensor.name);
    if (const auto* tied = found.arrays.empty() && !ignored ? files_->find_tied(tensor.name) : nullptr)
      found.arrays.push_back(*tied);
    if (found.arrays.empty()) {
      report_.missing.push_back(tensor.name);
      if (!ignored) lacking_.push_back(tensor.name);
      return;
    }
    const StoredArray& first = *found.arrays[0].stored;
    for (const WeightFiles::Array& array : found.arrays) {
      taken_.insert(array.stored);
      if (are_equal(array, found.arrays[0])) continue;
      refuse(text("has other values in ", in_quotes(array.stored->name), " than in ", in_quotes(first.name),
                  ", which the model ties"),
             "Ignore one of them, or untie them.");
    }
    found.transposes = matches(options_->transpose, first.name, tensor.name);
    found.pads = matches(options_->pad, first.name, tensor.name);
    require_fit(first, found);
    pairs_.push_back(std::move(found));
  }

  void require_fit(const StoredArray& array, const Pair& pair) const {
    const Tensor& tensor = *pair.tensor;
    std::vector<std::int64_t> extents = array.shape.extents();
    const bool is_matrix = extents.size() == 2;
    if (pair.transposes && !is_matrix)
      refuse(text("has tensor ", in_quotes(array.name), " as ", describe(array.shape)),
             "Only a matrix can be transposed.");
    if (pair.transposes) std::ranges::reverse(extents);
    const std::vector<std::int64_t>& own = tensor.shape.extents();
    const bool is_smaller = std::ranges::equal(extents, own, std::less_equal());
    if (fits({array.name, array.type, extents}, tensor) || (pair.pads && is_smaller)) return;
    const bool is_turned =
        is_matrix && std::ranges::equal(extents.rbegin(), extents.rend(), own.begin(), own.end());
    refuse(misfit(array, tensor), is_turned && pair.transposes ? "Leave it out of transpose."
                                  : is_turned ? "If it is transposed, name it in the option transpose."
                                  : is_smaller
                                      ? "To load it into a part of the model's, name it in the option pad."
                                      : "If the model's is to start anew, name it in the option ignore.");
  }

  static bool are_equal(const WeightFiles::Array& a, const WeightFiles::Array& b) {
    if (a.stored == b.stored) return true;
    if (a.stored->shape != b.stored->shape || a.stored->type_name != b.stored->type_name ||
        a.stored->bytes.size() != b.stored->bytes.size())
      return false;
    std::vector<std::byte> one, other;
    for (std::size_t at = 0; at < a.stored->bytes.size() && one == other; at += one.size()) {
      one.resize(std::min(a.stored->bytes.size() - at, at == 0 ? 256 : file_chunk_bytes));
      other.resize(one.size());
      a.file->read(*a.stored, at, one);
      b.file->read(*b.stored, at, other);
    }
    return one == other;
  }

  /// A model may tie two matrices without naming both. A file has few such, so the search soon gives up.
  [[nodiscard]] bool is_copy_of_a_pair(const WeightFiles::Array& array) const {
    return extra_.size() < 8 && array.stored->shape.extents().size() == 2 &&
           std::ranges::any_of(pairs_, [&](const Pair& pair) { return are_equal(array, pair.arrays[0]); });
  }

  void require_enough() const {
    const auto more = [](const std::vector<std::string>& names) {
      return names.size() > 1 ? text(", and ", names.size() - 1, " more") : "";
    };
    if (!lacking_.empty() && (options_->strict || pairs_.empty())) {
      refuse(pairs_.empty() ? text("has none of the model's tensors, such as ", in_quotes(lacking_[0]))
                            : text("has no tensor ", in_quotes(lacking_[0]), more(lacking_)),
             text(nearest_to(lacking_[0], extra_, "file"),
                  extra_.empty() ? "If it is to start anew, name it in the option ignore."
                                 : "The option rename can map the names."));
    }
    if (!extra_.empty() && options_->strict) {
      refuse(text("has a tensor ", in_quotes(extra_[0]), " that the model lacks", more(extra_)),
             text(nearest_to(extra_[0], report_.missing, "model"),
                  "If the model does without it, name it in the option ignore."));
    }
    // A matrix that is square would otherwise load wrongly without a word.
    for (const std::string& pattern : options_->transpose) {
      if (!used_patterns_.contains(&pattern))
        refuse(text("has no tensor for the pattern ", in_quotes(pattern), " of transpose"),
               "Correct it, or leave it out.");
    }
  }

  const WeightFiles* files_;
  const LoadOptions* options_;
  std::map<std::string, WeightFiles::Array> by_name_;  ///< The file's arrays, by the model's names.
  std::set<std::string> ignored_;
  std::set<const StoredArray*> taken_;
  std::set<const std::string*> used_patterns_;
  std::vector<Pair> pairs_;
  std::vector<std::string> lacking_,
      extra_;  ///< What only the model has, or only the file, and is not ignored.
  LoadReport report_;
};

}  // namespace detail
}  // namespace gradwire
