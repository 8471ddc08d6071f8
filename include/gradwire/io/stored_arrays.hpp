#pragma once

#include <array>
#include <cstddef>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "gradwire/io/inventory.hpp"
#include "gradwire/io/parcels.hpp"

namespace gradwire::detail {

/// Some elements of one of a checkpoint's arrays, which has the same number on all ranks.
struct Extent {
  std::size_t array = 0;
  Range range;
};

/// Reads the arrays of an `Inventory`, wherever they are. Ranks first say what they `need`. They then
/// `verify` it, and `fetch` into memory what is in none of their own files.
class StoredArrays {
 public:
  GRADWIRE_COLD StoredArrays(JointIo& io, const Inventory& inventory) : io_(&io), inventory_(&inventory) {
    for (std::size_t file = 0; file < inventory.files().size(); ++file) {
      for (const auto& entry : inventory.files()[file].header().arrays)
        arrays_.push_back({file, &entry.second});
    }
    unverified_.resize(arrays_.size());
  }

  [[nodiscard]] std::size_t size() const { return arrays_.size(); }
  [[nodiscard]] const StoredArray& operator[](std::size_t array) const { return *arrays_[array].stored; }
  [[nodiscard]] std::size_t file_of(std::size_t array) const { return arrays_[array].file; }
  [[nodiscard]] bool is_local(std::size_t array) const {
    return entry_of(array).find_local((*this)[array]) != nullptr;
  }

  /// The rank that reads an array on behalf of all.
  [[nodiscard]] int reader_of(std::size_t array) const { return holder_for(array, file_of(array)); }

  void need(const Extent& extent) {
    if (is_local(extent.array)) {
      unverified_[extent.array] = true;
    } else if (!extent.range.empty()) {
      requests_.push_back(extent);
    }
  }

  /// All ranks need all of this array of a common file. Those that lack the file get it by a broadcast.
  void need_everywhere(std::size_t array) {
    common_.push_back(whole(array));
    if (entry_of(array).local) need(whole(array));
  }

  [[nodiscard]] Extent whole(std::size_t array) const { return {array, {0, (*this)[array].size()}}; }

  /// All ranks call this together, and each compares what it will read with its checksums. It returns false
  /// if any has found something to add to its `damage`.
  GRADWIRE_COLD bool verify(Damage& damage) {
    Packet own;
    own.put(lacks_common());
    own.put_all(requests_);
    std::vector<Packet> packets = io_->share(std::move(own));
    for (int rank = 0; rank < io_->size(); ++rank) {
      Packet& packet = packets[static_cast<std::size_t>(rank)];
      any_lacks_common_ = packet.take<bool>() || any_lacks_common_;
      for (const Extent& extent : packet.take_all<std::vector<Extent>>()) {
        any_requests_ = true;
        if (holder_for(extent.array, static_cast<std::size_t>(rank)) != io_->rank()) continue;
        unverified_[extent.array] = true;
        served_[rank].add(bytes_of(extent), reading(extent));
      }
    }
    const std::size_t before = damage.size();
    io_->attempt([&, this] { verify_own(damage); });
    return !io_->share_any(damage.size() > before);
  }

  /// All ranks call this together.
  GRADWIRE_COLD void fetch() {
    if (any_lacks_common_) {
      Parcel parcel;
      for (const Extent& extent : common_) {
        if (io_->rank() == inventory_->leader()) parcel.add(bytes_of(extent), reading(extent));
        if (lacks_common()) parcel.add(bytes_of(extent), keeping(extent));
      }
      broadcast(*io_, parcel, inventory_->leader());
    }
    if (!any_requests_) return;
    Parcels incoming;
    for (const Extent& extent : requests_)
      incoming[holder_for(extent.array, static_cast<std::size_t>(io_->rank()))].add(bytes_of(extent),
                                                                                    keeping(extent));
    exchange(*io_, served_, incoming);
    io_->share();
  }

  /// Reads from the element `first` of an extent that was needed. `to` has the array's type.
  void read(const Extent& extent, std::size_t first, View to) const {
    io_->show_progress();
    if (to.empty()) return;
    const Inventory::Entry& file = entry_of(extent.array);
    if (const StoredArray* own = file.find_local((*this)[extent.array]))
      return file.local->read(*own, extent.range.begin + first, to);
    const Buffer<std::byte>& kept = fetched_.at(key_of(extent));
    copy_into(kept.span().subspan(first * size_of(to.type()), to.bytes().size()), to.bytes());
  }

 private:
  struct Array {
    std::size_t file;
    const StoredArray* stored;
  };
  using Key = std::array<std::size_t, 3>;

  static Key key_of(const Extent& extent) { return {extent.array, extent.range.begin, extent.range.end}; }

  [[nodiscard]] const Inventory::Entry& entry_of(std::size_t array) const {
    return inventory_->files()[file_of(array)];
  }
  [[nodiscard]] bool lacks_common() const { return !inventory_->files()[Inventory::state].local; }

  /// Spreads the work over the ranks that can read the array.
  [[nodiscard]] int holder_for(std::size_t array, std::size_t number) const {
    const std::vector<int>& holders = entry_of(array).holders;
    return holders[number % holders.size()];
  }

  [[nodiscard]] std::size_t width_of(const Extent& extent) const {
    return size_of((*this)[extent.array].type.value());
  }
  [[nodiscard]] std::size_t bytes_of(const Extent& extent) const {
    return extent.range.size() * width_of(extent);
  }

  [[nodiscard]] Parcel::Move reading(const Extent& extent) const {
    return [this, extent](std::uint64_t at, std::span<std::byte> bytes) {
      entry_of(extent.array)
          .local->read((*this)[extent.array], extent.range.begin * width_of(extent) + at, bytes);
    };
  }

  [[nodiscard]] Parcel::Move keeping(const Extent& extent) {
    return [this, extent](std::uint64_t at, std::span<std::byte> bytes) {
      Buffer<std::byte>& kept = fetched_[key_of(extent)];
      if (kept.empty()) kept = allocate_on_host<std::byte>(bytes_of(extent));
      copy_into(bytes, kept.span().subspan(at, bytes.size()));
    };
  }

  void verify_own(Damage& damage) const {
    const Buffer<std::byte> room = allocate_on_host<std::byte>(file_chunk_bytes);
    std::uint64_t bytes = 0;
    for (std::size_t array = 0; array < size(); ++array)
      bytes += unverified_[array] ? (*this)[array].bytes.size() : 0;
    io_->block_on(bytes, [&, this] {
      for (std::size_t array = 0; array < size(); ++array) {
        const Inventory::Entry& file = entry_of(array);
        try {
          if (unverified_[array]) file.local->verify(*file.find_local((*this)[array]), room.span());
        } catch (const DamagedFile&) {
          damage.emplace(file.local->path(), cause_of(std::current_exception()));
        }
      }
    });
  }

  JointIo* io_;
  const Inventory* inventory_;
  std::vector<Array> arrays_;
  std::vector<bool> unverified_;  ///< By array: whether this rank will read it from a file.
  std::vector<Extent> common_, requests_;
  bool any_lacks_common_ = false, any_requests_ = false;
  Parcels served_;
  std::map<Key, Buffer<std::byte>> fetched_;
};

}  // namespace gradwire::detail
