#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "gradwire/core/checks.hpp"
#include "gradwire/train/sampler.hpp"

namespace gradwire {

/// Says for each row of a batch which stretch of which sequence it reads.
struct SequenceBatch {
  struct Row {
    std::size_t sequence = 0;
    std::size_t begin = 0;
    /// Is short at the end of a sequence, and 0 once no sequence is left for this row.
    std::size_t length = 0;
  };

  std::vector<Row> rows;
  bool warm_up = false;

  /// Counts the rows that are not empty.
  [[nodiscard]] std::size_t size() const {
    return static_cast<std::size_t>(
        std::ranges::count_if(rows, [](const Row& row) { return row.length > 0; }));
  }

  /// Counts the time steps of all rows. A `Trainer` takes the loss and the gradients to be means over those.
  [[nodiscard]] std::size_t count() const {
    std::size_t steps = 0;
    for (const Row& row : rows) steps += row.length;
    return steps;
  }

  /// Returns the rows in which a sequence starts.
  [[nodiscard]] std::vector<std::size_t> resets() const {
    std::vector<std::size_t> starting;
    for (std::size_t i = 0; i < rows.size(); ++i) {
      if (rows[i].length > 0 && rows[i].begin == 0) starting.push_back(i);
    }
    return starting;
  }
};

struct SequenceOptions {
  Count stretch = 1;  ///< The time steps in one batch.
  int rank = 0;
  int ranks = 1;
  Seed seed = 0;
  bool shuffle = true;
  /// This many first batches of each pass only warm up the recurrent state.
  Count warm_up_batches = 0;
};

/// A `BatchStream` for stateful recurrent models. It splits sequences of any lengths among the ranks. Each
/// sequence stays in one row from batch to batch, until it ends and another takes its place.
class SequenceStream {
 public:
  SequenceStream(std::vector<std::size_t> lengths, const SequenceOptions& options)
      : lengths_(std::move(lengths)),
        options_(options),
        sampler_({lengths_.size(), 1, options.rank, options.ranks, options.seed, options.shuffle}) {
    detail::require_at_least("a SequenceStream's stretch", options.stretch, 1);
    detail::require_at_least("a SequenceStream's warm_up_batches", options.warm_up_batches, 0);
  }

  void restart(std::int64_t pass) {
    sampler_.start_epoch(pass);
    rows_.clear();
    consumed_ = batches_ = 0;
  }

  /// If `rows` is lower than before, the rows beyond it finish their sequences and get no more.
  std::optional<SequenceBatch> next(std::size_t rows) {
    rows_.resize(std::max(rows, rows_.size()));
    for (std::size_t i = 0; i < rows_.size(); ++i) {
      SequenceBatch::Row& row = rows_[i];
      row = row.length == 0 ? row : stretch_of(row.sequence, row.begin + row.length);
      while (row.length == 0 && i < rows && !sampler_.batch(consumed_).empty())
        row = stretch_of(sampler_.batch(consumed_++)[0], 0);
    }
    SequenceBatch batch{rows_, batches_++ < options_.warm_up_batches};
    if (batch.size() == 0) return std::nullopt;
    return batch;
  }

 private:
  [[nodiscard]] SequenceBatch::Row stretch_of(std::size_t sequence, std::size_t begin) const {
    return {sequence, begin,
            std::min(static_cast<std::size_t>(options_.stretch), lengths_[sequence] - begin)};
  }

  std::vector<std::size_t> lengths_;
  SequenceOptions options_;
  Sampler sampler_;
  std::vector<SequenceBatch::Row> rows_;
  std::int64_t consumed_ = 0;
  std::int64_t batches_ = 0;
};

}  // namespace gradwire
