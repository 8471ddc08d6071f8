#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <exception>
#include <future>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "gradwire/comm/backend.hpp"
#include "gradwire/core/packet.hpp"

namespace gradwire::detail {

/// Work on files in which all ranks of a world take part. An error on one becomes the same error on all, and
/// leaves their world usable. Ranks that wait do not time out while another makes progress.
class JointIo {
 public:
  JointIo(AnyBackend& world, std::string_view operation) : world_(&world), operation_(operation) {}

  [[nodiscard]] AnyBackend& world() const { return *world_; }
  [[nodiscard]] int rank() const { return world_->rank(); }
  [[nodiscard]] int size() const { return world_->size(); }

  /// Runs `work` on this rank, unless earlier work has failed here. The next `share` throws its error.
  void attempt(FunctionRef<void()> work) {
    if (fault_ != Fault::none) return;
    try {
      work();
    } catch (const DamagedFile&) {
      note(Fault::damaged);
    } catch (const InvalidArgument&) {
      note(Fault::invalid);
    } catch (const std::exception&) {
      note(Fault::other);
    }
  }

  /// Long work calls this often.
  void show_progress() {
    if (Clock::now() - met_ >= interval()) run([this] { meet({.busy = true}); });
  }

  /// Runs a call that blocks, such as a sync of so many `bytes`. That counts as progress while a disk that
  /// takes 1 MB a second could still be at it.
  void block_on(std::uint64_t bytes, FunctionRef<void()> call) {
    if (size() == 1) return call();
    const Seconds allowed =
        world_->channel().wait_policy().timeout + Seconds(static_cast<double>(bytes) / 1e6);
    const Clock::time_point start = Clock::now();
    std::future<void> done = std::async(std::launch::async, call);
    do show_progress();
    while (done.wait_for(interval()) != std::future_status::ready && Clock::now() - start < allowed);
    done.get();
  }

  /// All ranks call this together. Each gets every rank's packet, or throws the error of the first rank that
  /// has met one. With short packets it costs one flight.
  GRADWIRE_COLD std::vector<Packet> share(Packet own = {}) {
    std::string& sent = fault_ != Fault::none ? cause_ : own.bytes();
    Note mine{sent.size(), std::exchange(fault_, Fault::none)};
    sent.copy(mine.start.data(), mine.start.size());
    std::vector<Note> notes;
    std::vector<Packet> packets;
    run([&, this] {
      do notes = meet(mine);
      while (std::ranges::any_of(notes, &Note::busy));
      for (const Note& note : notes)
        packets.emplace_back(std::string(note.start.data(), note.start.size())).bytes().resize(note.length);
      const auto rest_of = [&](std::string& bytes) {
        return std::as_writable_bytes(std::span(bytes)).subspan(std::min(bytes.size(), mine.start.size()));
      };
      if (std::ranges::any_of(packets, [&](Packet& packet) { return !rest_of(packet.bytes()).empty(); }))
        world_->channel().host().all_to_all(
            [&](int /*to*/) { return rest_of(sent); },
            [&](int from) { return rest_of(packets[static_cast<std::size_t>(from)].bytes()); });
    });
    packets[static_cast<std::size_t>(rank())].bytes() = std::move(sent);
    for (std::size_t from = 0; from < notes.size(); ++from)
      raise(notes[from].fault, from, packets[from].bytes());
    return packets;
  }

  /// A `share` of whether something is true on any rank.
  bool share_any(bool own) {
    return std::ranges::any_of(share(Packet(own ? "y" : "")),
                               [](const Packet& each) { return !each.exhausted(); });
  }

  /// Runs collectives of the world's channel, between two calls of `share`.
  void run(FunctionRef<void()> body) {
    try {
      world_->channel().run(operation_, body);
    } catch (...) {
      in_touch_ = false;
      throw;
    }
  }

  /// False once the ranks have lost each other. An error may then be known to only some.
  [[nodiscard]] bool in_touch() const { return in_touch_; }

 private:
  using Clock = std::chrono::steady_clock;
  enum class Fault : std::uint8_t { none, damaged, invalid, other };

  struct Note {
    std::uint64_t length = 0;  ///< Of the packet, or of the error's cause.
    Fault fault = Fault::none;
    bool busy = false;  ///< The rank is still at work, and will come again.
    std::array<char, 22> start{};
  };

  [[nodiscard]] Seconds interval() const {
    return std::min(world_->channel().wait_policy().timeout / 16, Seconds(5));
  }

  std::vector<Note> meet(const Note& own) {
    Channel& channel = world_->channel();
    channel.meet(Call(operation_), own);
    met_ = Clock::now();
    std::vector<Note> notes(static_cast<std::size_t>(size()));
    for (int rank = 0; rank < size(); ++rank)
      notes[static_cast<std::size_t>(rank)] = channel.note_of<Note>(rank);
    return notes;
  }

  void note(Fault fault) {
    fault_ = fault;
    cause_ = cause_of(std::current_exception());
  }

  static void raise(Fault fault, std::size_t rank, std::string_view cause) {
    if (fault == Fault::none) return;
    const std::string words = text(rank == 0 ? "" : text("on rank ", rank, ", "), cause);
    if (fault == Fault::damaged) throw DamagedFile(words);
    if (fault == Fault::invalid) throw InvalidArgument(words);
    throw Error(words);
  }

  AnyBackend* world_;
  std::string_view operation_;
  Fault fault_ = Fault::none;
  std::string cause_;
  Clock::time_point met_ = Clock::now();
  bool in_touch_ = true;
};

/// In a swarm, `work` is run again if members go meanwhile, and an error that all have shared ends none of
/// them.
GRADWIRE_COLD inline void with_joint_io(AnyBackend& world, std::string_view operation,
                                        FunctionRef<void(JointIo&)> work) {
  std::exception_ptr error;
  world.jointly([&] {
    JointIo io(world, operation);
    error = nullptr;
    try {
      work(io);
    } catch (const Error&) {
      if (!io.in_touch()) throw;
      error = std::current_exception();
    }
  });
  if (error) std::rethrow_exception(error);
}

/// Runs `work` on rank 0, and throws its error on every rank. All ranks call this together. In a swarm
/// the error is that member's alone, and the next takes its place.
inline void on_rank_0(AnyBackend& world, std::string_view operation, FunctionRef<void()> work) {
  if (world.swarm()) return world.rank() == 0 ? work() : void();
  JointIo io(world, operation);
  if (world.rank() == 0) io.attempt(work);
  io.share();
}

}  // namespace gradwire::detail
