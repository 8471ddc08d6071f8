#pragma once

#include <algorithm>
#include <cstddef>
#include <deque>
#include <span>
#include <vector>

#include "gradwire/core/convert.hpp"
#include "gradwire/io/catalogue.hpp"

namespace gradwire::detail {

/// Weighted sums of stored rows, such as the mean of the old ranks' residuals. One rank reads each row, and
/// every rank gets all the sums.
class Blends {
 public:
  class Blend {
   public:
    Blend(StoredArrays& arrays, int rank, std::size_t length, DType type)
        : arrays_(&arrays), rank_(rank), length_(length), type_(type) {}

    /// Adds `factor` times each of the `rows`, which are whole and as long as this.
    void add(const StoredState& state, std::span<const std::size_t> rows, double factor) {
      for (const std::size_t row : rows) {
        std::size_t at = 0;
        for (const Extent& extent : state.cover(row, {0, length_}).value_or(std::vector<Extent>())) {
          const Range range{at, at + extent.range.size()};
          at = range.end;
          if (arrays_->reader_of(extent.array) != rank_) continue;
          arrays_->need(extent);
          terms_.push_back({extent, range, factor});
        }
      }
    }

    /// After `Blends::compute`.
    [[nodiscard]] View values() const { return {values_.span(), type_}; }

   private:
    friend class Blends;

    struct Term {
      Extent extent;
      Range range;  ///< In the sum.
      double factor;
    };

    void add_own_terms(Range range, std::span<double> sums) const {
      for (const Term& term : terms_) {
        const Range part = term.range.intersect(range);
        const DType type = (*arrays_)[term.extent.array].type.value();
        const Buffer<std::byte> stored = allocate_on_host<std::byte>(part.size() * size_of(type));
        std::vector<double> values(part.size());
        arrays_->read(term.extent, part.begin - term.range.begin, {stored.span(), type});
        to_doubles({stored.span(), type}, values);
        for (std::size_t i = 0; i < values.size(); ++i)
          sums[part.begin - range.begin + i] += term.factor * values[i];
      }
    }

    StoredArrays* arrays_;
    int rank_;
    std::size_t length_;
    DType type_;
    std::vector<Term> terms_;  ///< Those that this rank reads.
    Buffer<std::byte> values_;
  };

  Blends(JointIo& io, StoredArrays& arrays) : io_(&io), arrays_(&arrays) {}

  /// All ranks start the same sums, in the same order.
  Blend& start(std::size_t length, DType type) {
    return blends_.emplace_back(*arrays_, io_->rank(), length, type);
  }

  /// All ranks call this together. Short sums travel together.
  GRADWIRE_COLD void compute() {
    for (Blend& blend : blends_) {
      io_->attempt(
          [&] { blend.values_ = allocate_on_host<std::byte>(blend.length_ * size_of(blend.type_)); });
      for (std::size_t at = 0; at < blend.length_;) {
        const Range range = Range{at, blend.length_}.chunk(0, batch_length - sums_.size());
        batch_.push_back({&blend, range, sums_.size()});
        sums_.resize(sums_.size() + range.size());
        io_->attempt([&, this] { blend.add_own_terms(range, std::span(sums_).last(range.size())); });
        at = range.end;
        if (sums_.size() == batch_length) reduce();
      }
    }
    if (!batch_.empty()) reduce();
  }

 private:
  static constexpr std::size_t batch_length = 1 << 19;

  struct Part {
    Blend* blend;
    Range range;
    std::size_t at;  ///< In the batch.
  };

  void reduce() {
    io_->share();
    io_->world().all_reduce(sums_);
    for (const Part& part : batch_) {
      from_doubles(std::span(sums_).subspan(part.at, part.range.size()),
                   part.blend->values().subview(part.range.begin, part.range.size()));
    }
    batch_.clear();
    sums_.clear();
  }

  JointIo* io_;
  StoredArrays* arrays_;
  std::deque<Blend> blends_;
  std::vector<Part> batch_;
  std::vector<double> sums_;
};

}  // namespace gradwire::detail
