#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "gradwire/io/file.hpp"
#include "gradwire/io/joint_io.hpp"

namespace gradwire::detail {

/// Which ranks see the same folder. They form a site, and its first rank is its keeper, who writes what is
/// common to all ranks and renames and removes for them. A rank that cannot write belongs to rank 0's site.
class Sites {
 public:
  /// All ranks call this together. `place` returns a path in or beside this rank's folder, or throws if that
  /// will not do. All ranks then try to create a file there, which only one in each folder can.
  GRADWIRE_COLD Sites(JointIo& io, FunctionRef<Path()> place) : rank_(io.rank()) {
    std::optional<Path> probe;
    int mark = no_mark;
    const auto where_possible = [&](FunctionRef<void()> work) {
      if (io.rank() == 0) return io.attempt(work);
      try {
        work();
      } catch (const std::exception&) {
        probe.reset();
      }
    };
    const auto remove_probe = [&] {
      std::error_code ignored;
      if (probe) std::filesystem::remove(*probe, ignored);
    };
    where_possible([&] { probe = place() += probe_suffix; });
    remove_probe();  // A job that was killed may have left one.
    io.share();
    if (io.size() == 1) {
      ranks_ = {{0, true, 0}};
      return;
    }
    try {
      where_possible([&] {
        if (const std::optional<File> file = probe ? File::to_create(*probe) : std::nullopt)
          file->write(0, std::as_bytes(std::span(&rank_, 1)));
      });
      io.share();
      where_possible([&] {
        if (probe) File::to_change(*probe).read(0, std::as_writable_bytes(std::span(&mark, 1)));
      });
      Packet own;
      own.put(mark);
      group(io.share(std::move(own)), io.world().channel());
    } catch (...) {
      remove_probe();
      throw;
    }
    if (keeps()) remove_probe();
  }

  [[nodiscard]] int keeper_of(int rank) const { return at(rank).keeper; }
  [[nodiscard]] bool can_write(int rank) const { return at(rank).writes; }
  /// Whether this rank is a keeper.
  [[nodiscard]] bool keeps() const { return keeper_of(rank_) == rank_; }
  [[nodiscard]] bool are_several() const { return keeper_after(0) != 0; }

  /// The keeper of the next site, which is on another host if any is. With one site, it is the same.
  [[nodiscard]] int keeper_after(int keeper) const {
    const auto count = static_cast<int>(ranks_.size());
    int next = keeper;
    for (int distance = 1; distance < count; ++distance) {
      const int other = (keeper + distance) % count;
      if (keeper_of(other) != other) continue;
      if (at(other).host != at(keeper).host) return other;
      if (next == keeper) next = other;
    }
    return next;
  }

  /// Runs `work`, which may block, if this rank is a keeper. The next `share` throws its error.
  void on_keepers(JointIo& io, FunctionRef<void()> work) const {
    if (keeps()) io.attempt([&] { io.block_on(0, work); });
  }

  /// All ranks call this together, and get the words that any keeper has put.
  std::set<std::string> from_keepers(JointIo& io, FunctionRef<void(Packet&)> put) const {
    Packet own;
    on_keepers(io, [&] { put(own); });
    std::set<std::string> words;
    for (Packet& packet : io.share(std::move(own))) {
      while (!packet.exhausted()) words.insert(packet.take_all());
    }
    return words;
  }

 private:
  static constexpr int no_mark = -1;

  struct Rank {
    int keeper;
    bool writes;
    int host;
  };

  [[nodiscard]] const Rank& at(int rank) const { return ranks_[static_cast<std::size_t>(rank)]; }

  /// Each packet has what a rank has read from the probe.
  void group(std::vector<Packet> packets, const Channel& channel) {
    std::vector<int> marks;
    for (Packet& packet : packets) {
      const int mark = marks.emplace_back(packet.take<int>());
      const auto first = static_cast<int>(std::ranges::find(marks, mark) - marks.begin());
      const int host = channel.link().host_of(channel.group().world_rank(static_cast<int>(ranks_.size())));
      ranks_.push_back({mark == no_mark ? 0 : first, mark != no_mark, host});
    }
  }

  int rank_;
  std::vector<Rank> ranks_;
};

}  // namespace gradwire::detail
