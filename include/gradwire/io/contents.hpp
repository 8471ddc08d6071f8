#pragma once

#include <sys/mman.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "gradwire/device/stream_copy.hpp"
#include "gradwire/io/manifest.hpp"
#include "gradwire/io/safetensors_writer.hpp"
#include "gradwire/io/sites.hpp"
#include "gradwire/io/tensor_chunks.hpp"
#include "gradwire/step/soundness.hpp"

namespace gradwire::detail {

/// The files that one rank may write. The first two are common to all ranks, and keepers write them. A
/// `shard` has what no other rank holds and the run cannot do without. The rest is a rank's `own`.
enum class Part : std::uint8_t { model, state, shard, own };
inline constexpr std::array all_parts{Part::model, Part::state, Part::shard, Part::own};

template <class T>
struct ByPart : std::array<T, all_parts.size()> {
  T& operator[](Part part) { return this->at(static_cast<std::size_t>(part)); }
  const T& operator[](Part part) const { return this->at(static_cast<std::size_t>(part)); }
};

/// Makes `room` at least so long. With large pages, its first use costs far fewer faults.
inline void make_room(Buffer<std::byte>& room, std::size_t bytes) {
  if (room.size() >= bytes) return;
  room = {};  // Frees the old memory first.
  void* const memory = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) {
    throw Error(text("there are no ", bytes,
                     " bytes of memory left for a copy of the state. Turn the option ",
                     "copy_in_memory of Checkpoints off."));
  }
#if defined(MADV_HUGEPAGE)
  ::madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  room = {{static_cast<std::byte*>(memory), [bytes](std::byte* pages) { ::munmap(pages, bytes); }}, bytes};
}

/// What one rank puts into a checkpoint. It reads the replica until `copy_to` or `read` has been called.
class Contents {
 public:
  struct Listing {
    std::vector<StoredArray> arrays;
    Metadata metadata;
  };

  GRADWIRE_COLD Contents(const Replica& replica, const UserState& user, const Sites& sites)
      : parameters_(replica.parameters),
        manifest_(replica, user, Manifest::For::save),
        keeps_(sites.keeps()),
        compares_(replica.world.size() > 1 && parameters_.status().checked) {
    list_weights();
    if (keeps_) list_model();
    const TensorsByName tensors = tensors_by_name(parameters_);
    for (const StateInfo& info : manifest_.pieces()) {
      const std::optional<Part> part = parts_.emplace_back(part_for(info, replica.world, sites));
      const auto tensor = tensors.find(info.tensor());
      if (part) list(info, *part, tensor == tensors.end() ? nullptr : tensor->second, replica.world);
    }
  }

  [[nodiscard]] Listing& listing(Part part) { return listings_[part]; }

  /// The room that `copy_to` needs.
  [[nodiscard]] std::size_t bytes() const {
    std::size_t total = 0;
    for (const std::size_t bytes : bytes_) total += round_up(bytes, cache_line);
    return total;
  }

  /// Copies all values into `room`, which grows if it must, and has to outlive the `read`. With that,
  /// `require_agreement` also compares the weights, which keepers then hash from their copy.
  GRADWIRE_COLD void copy_to(Buffer<std::byte>& room) {
    make_room(room, bytes());
    for (std::size_t slot = 0; compares_ && !keeps_ && slot < weights_.size(); ++slot) {
      in_row_major(parameters_, parameters_.tensors()[slot],
                   [&, this](View values) { weights_[slot].hash = checksum_of(parameters_, values); });
    }
    ByPart<std::span<std::byte>> copies{};
    std::size_t at = 0;
    for (const Part part : all_parts)
      copies[part] =
          room.span().subspan(std::exchange(at, at + round_up(bytes_[part], cache_line)), bytes_[part]);
    copies_ = copies;
    visit([&, this](Part part, View values) {
      const std::span<std::byte> from = parameters_.fetch(values, copies[part]).bytes();
      if (from.data() != copies[part].data())
        from.size() < file_chunk_bytes / 8 ? copy_into(from, copies[part].first(from.size()))
                                           : stream_copy(from, copies[part].data());
      copies[part] = copies[part].subspan(from.size());
    });
  }

  /// Part of an operation of `channel`.
  GRADWIRE_COLD void require_agreement(Channel& channel) const {
    manifest_.require_same_on_all_ranks(channel);
    if (!copies_ || !compares_) return;
    Agreement agreement;
    for (const Weights& tensor : weights_) {
      const std::span<const std::byte> copy =
          keeps_ ? tensor.bytes.of((*copies_)[Part::model]) : std::span<std::byte>();
      agreement.add(text("the weights of ", in_quotes(tensor.name)),
                    text("the hash ", keeps_ ? checksum(copy.data(), copy.size()) : tensor.hash));
    }
    agreement.require(channel,
                      "Nothing is saved. Write the same weights on every rank, or call broadcast_weights.");
  }

  /// Gives `append` the bytes of each file in chunks, in the order of its listing. It throws if the model has
  /// diverged.
  GRADWIRE_COLD void read(FunctionRef<void(Part, std::span<const std::byte>)> append) const {
    if (!copies_) {
      if (const Tensor* diverged = keeps_ ? first_diverged(parameters_) : nullptr)
        refuse_diverged(diverged->name);
      const Buffer<std::byte> room = allocate_on_host<std::byte>(file_chunk_bytes);
      return visit([&, this](Part part, View values) {
        fetch_chunks(parameters_, values, room.span(), [&](View chunk) { append(part, chunk.bytes()); });
      });
    }
    for (const Weights& tensor : weights_) {
      if (keeps_ && tensor.trains && has_diverged({tensor.bytes.of((*copies_)[Part::model]), tensor.type}))
        refuse_diverged(tensor.name);
    }
    for (const Part part : all_parts) {
      for_each_chunk(bytes_[part], 1, [&, this](std::size_t first, std::size_t count) {
        append(part, (*copies_)[part].subspan(first, count));
      });
    }
  }

 private:
  /// One parameter.
  struct Weights {
    std::string name;
    DType type;
    bool trains;
    Range bytes;  ///< Among the model's.
    std::uint64_t hash = 0;
  };

  /// Where a host's ranks share the optimizer's state, other sites have it already, so it needs no shard.
  [[nodiscard]] std::optional<Part> part_for(const StateInfo& info, const AnyBackend& world,
                                             const Sites& sites) const {
    if (world.size() == 1 || info.spread == Spread::same)
      return keeps_ ? std::optional(Part::state) : std::nullopt;
    if (info.part.is_copy && (is_per_rank(info.spread) || sites.keeper_of(world.rank()) == 0))
      return std::nullopt;
    return is_per_rank(info.spread) || info.part.hosts > 1 ? Part::own : Part::shard;
  }

  void list_weights() {
    std::size_t at = 0;
    for (const Tensor& tensor : parameters_.tensors()) {
      const std::size_t bytes = tensor.weights.bytes().size();
      weights_.push_back({tensor.name, tensor.weights.type(), !tensor.options.frozen, {at, at + bytes}});
      at += bytes * (1 + tensor.stored.aliases.size());
    }
  }

  void list_model() {
    for_model_arrays(parameters_, [this](const Tensor& tensor, StoredArray array) {
      bytes_[Part::model] += tensor.weights.bytes().size();
      if (!tensor.strides.empty()) listings_[Part::state].metadata[strides_key(tensor)] = strides_of(tensor);
      listings_[Part::model].arrays.push_back(std::move(array));
    });
  }

  /// State that has one element for each weight of its `tensor` gets that tensor's shape.
  void list(const StateInfo& info, Part part, const Tensor* tensor, const AnyBackend& world) {
    Listing& listing = listings_[part];
    bytes_[part] += info.range.size() * size_of(info.type);
    const bool goes_on = info.spread == Spread::sliced && !listing.arrays.empty() &&
                         listing.arrays.back().name == info.key && info.range.begin == listed_to_;
    listed_to_ = info.range.end;
    if (goes_on) {
      listing.arrays.back().shape = {listing.arrays.back().size() + info.range.size()};
      return;
    }
    std::vector<std::int64_t> extents{static_cast<std::int64_t>(info.range.size())};
    if (tensor != nullptr && tensor->weights.size() == info.range.size()) extents = tensor->shape.extents();
    if (part == Part::state && is_per_rank(info.spread)) extents.insert(extents.begin(), 1);
    listing.arrays.push_back({info.key, info.type, extents});
    const Place place = info.place_on(world);
    const Place usual = part == Part::own ? Place::of_rank(world.rank(), world.size()) : Place();
    if (place != usual) listing.metadata[Place::key_for(info.key)] = place.spelled();
  }

  /// Calls `use` on the values of each array, which may be on the device.
  void visit(FunctionRef<void(Part, View)> use) const {
    if (keeps_) {
      for_model_arrays(parameters_, [&, this](const Tensor& tensor, const StoredArray& /*array*/) {
        in_row_major(parameters_, tensor, [&](View values) { use(Part::model, values); });
      });
    }
    std::size_t number = 0;
    manifest_.visit([&, this](const StateInfo& info, const State& state) {
      if (number == parts_.size() || info.range.size() != manifest_.pieces()[number].range.size() ||
          info.type != manifest_.pieces()[number].type)
        SafetensorsWriter::refuse_length();
      if (const std::optional<Part> part = parts_[number++]) use(*part, state.values);
    });
    if (number != parts_.size()) SafetensorsWriter::refuse_length();
    require_whole(parameters_);
  }

  [[noreturn]] static void refuse_diverged(std::string_view tensor) {
    throw Error(text("tensor ", in_quotes(tensor),
                     " is not finite, so nothing is saved, and earlier checkpoints stay. To look at such "
                     "weights, use save_weights."));
  }

  AnyParameters parameters_;
  Manifest manifest_;
  bool keeps_, compares_;
  std::vector<std::optional<Part>> parts_;  ///< Of each piece of the manifest that this rank writes.
  ByPart<Listing> listings_{};
  ByPart<std::size_t> bytes_{};
  std::size_t listed_to_ = 0;     ///< The end of the last piece, in its row.
  std::vector<Weights> weights_;  ///< By slot.
  std::optional<ByPart<std::span<std::byte>>> copies_;
};

}  // namespace gradwire::detail
