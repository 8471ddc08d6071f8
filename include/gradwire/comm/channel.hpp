#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <exception>
#include <memory>
#include <numeric>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "gradwire/comm/call.hpp"
#include "gradwire/comm/routes.hpp"

namespace gradwire::detail {

/// A few bytes that a rank tells all others as they meet.
inline constexpr std::size_t note_bytes = 32;
template <class T>
concept Note = std::is_trivially_copyable_v<T> && sizeof(T) <= note_bytes;

/// An ordered series of operations among some ranks, apart from all other channels. One thread at a time
/// drives it, and it keeps its first error.
class Channel {
 public:
  GRADWIRE_COLD Channel(std::shared_ptr<Link> link, int id, std::vector<int> members,
                        std::unique_ptr<Route> route, Patience patience)
      : patience_(std::move(patience)),
        group_(std::move(link), id, std::move(members), patience_),
        route_(std::move(route)),
        envelopes_(group_.members().size()) {}

  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  GRADWIRE_COLD ~Channel() = default;

  /// Channel 0, of all ranks.
  GRADWIRE_COLD static std::unique_ptr<Channel> of_world(const std::shared_ptr<Link>& link,
                                                         std::unique_ptr<Route> route, Patience patience) {
    std::vector<int> everyone(static_cast<std::size_t>(link->size()));
    std::iota(everyone.begin(), everyone.end(), 0);
    return std::make_unique<Channel>(link, 0, std::move(everyone), std::move(route), std::move(patience));
  }

  [[nodiscard]] int rank() const { return group_.rank(); }
  [[nodiscard]] int size() const { return group_.size(); }
  [[nodiscard]] const Group& group() const { return group_; }
  Group& group() { return group_; }

  /// Runs one operation. All that follows is called from inside this. If `body` throws, the other ranks are
  /// told, and every later operation throws the same error.
  void run(std::string_view operation, FunctionRef<void()> body) {
    if (error_) std::rethrow_exception(error_);
    const int world_rank = group_.world_rank(rank());
    group_.deadline() = Deadline(patience_, world_rank, operation);
    try {
      body();
    } catch (...) {
      error_ = std::current_exception();
      group_.wire().fail(known_to_all_ ? "" : text("rank ", world_rank, " failed: ", cause_of(error_)));
      throw;
    }
  }

  void warn(std::string_view message) const {
    if (patience_.log) patience_.log(text(Error::prefix, message));
  }

  /// Throws an error that every rank is throwing too.
  GRADWIRE_COLD [[noreturn]] void disagree(std::string_view message) {
    known_to_all_ = true;
    throw Mismatch(message);
  }

  /// Waits for all ranks and checks that they make the same call. Each hears from each directly, so a rank
  /// that is late is known by name.
  template <Note N = std::byte>
  void meet(const Call& call, const N& note = {}) {
    Envelope& own = envelope(rank());
    own = {call, {}};
    std::memcpy(own.note.data(), &note, sizeof note);
    exchange_envelopes();
  }

  /// What `rank` brought to the last `meet`.
  template <Note N>
  [[nodiscard]] N note_of(int rank) {
    N note;
    std::memcpy(static_cast<void*>(&note), envelope(rank).note.data(), sizeof note);
    return note;
  }

  /// With one rank it copies, and ignores the weights.
  void reduce_scatter(const Scatter& job) {
    size() == 1 ? Host::copy(job.input, job.output) : route_->reduce_scatter(group_, job);
  }

  void all_gather(Parts parts) { route_->all_gather(group_, parts); }

  void all_gather(std::span<std::byte> data, const Partition& bytes) {
    all_gather([&](int rank) { return bytes[rank].of(data); });
  }

  void all_reduce(std::span<std::byte> data, const Reduction& reduction) {
    const Partition bytes{data.size(), size(), cache_line};
    reduce_scatter({data, bytes, bytes[rank()].of(data), reduction});
    all_gather(data, bytes);
  }

  /// Sends `outgoing(r)` to each other rank r, and receives `incoming(r)` from it.
  void all_to_all(FunctionRef<std::span<const std::byte>(int)> outgoing, Parts incoming) {
    for (int distance = 1; distance < size(); ++distance) {
      group_.send(group_.after(distance), outgoing(group_.after(distance)));
      group_.receive(group_.after(-distance), incoming(group_.after(-distance)));
    }
    group_.transfer();
  }

  /// The root sends short data to everyone. Long data it deals out, and an all-gather completes it, so
  /// that the root sends less than twice its length, for any number of ranks.
  void broadcast(std::span<std::byte> data, int root) {
    const bool deal = size() > 2 && data.size() > (32 << 10);
    const Partition bytes{data.size(), size(), cache_line};
    const auto share = [&](int rank) { return deal ? bytes[rank].of(data) : data; };
    const std::span<std::byte> none;
    all_to_all([&](int to) { return rank() == root ? share(to) : none; },
               [&](int from) { return from == root ? share(rank()) : none; });
    if (deal) all_gather(data, bytes);
  }

  /// A new channel of the ranks that give the same `color`, ordered by `key` and then by rank. It takes
  /// this channel's kind of route unless it is given one. It is an operation of its own.
  GRADWIRE_COLD std::unique_ptr<Channel> open(std::string_view purpose, int color, int key,
                                              std::unique_ptr<Route> route = nullptr) {
    struct Wish {
      int id, color, key;
    };
    const std::shared_ptr<Link>& link = group_.link();
    std::unique_ptr<Channel> opened;
    run(purpose, [&] {
      meet(Call(purpose), Wish{link->next_channel, color, key});
      int id = 0;
      std::vector<int> members;
      for (int rank = 0; rank < size(); ++rank) {
        id = std::max(id, note_of<Wish>(rank).id);
        if (note_of<Wish>(rank).color != color) continue;
        const auto later = [&](int member) { return note_of<Wish>(member).key > note_of<Wish>(rank).key; };
        members.insert(std::find_if(members.begin(), members.end(), later), rank);
      }
      for (int& member : members) member = group_.world_rank(member);
      link->next_channel = id + 1;
      opened = std::make_unique<Channel>(link, id, members, route ? std::move(route) : route_->another(),
                                         patience_);
      meet(Call(purpose));  // Nobody sends on the new channel, or closes it, before all have opened it.
    });
    return opened;
  }

 private:
  struct Envelope {
    Call call;
    std::array<std::byte, note_bytes> note{};
  };

  Envelope& envelope(int rank) { return envelopes_[static_cast<std::size_t>(rank)]; }

  void exchange_envelopes() {
    const auto bytes_of = [&](int rank) {
      return std::span<std::byte>(std::as_writable_bytes(std::span(&envelope(rank), 1)));
    };
    all_to_all([&](int /*to*/) { return bytes_of(rank()); }, bytes_of);
    for (int other = 1; other < size(); ++other) {
      if (envelope(other).call == envelope(0).call) continue;
      disagree(text("ranks disagree on the operation: rank ", group_.world_rank(0), " called ",
                    envelope(0).call.describe(), ", rank ", group_.world_rank(other), " called ",
                    envelope(other).call.describe(),
                    ".\nMake the same calls in the same order on every rank."));
    }
  }

  Patience patience_;
  Group group_;
  std::unique_ptr<Route> route_;
  std::vector<Envelope> envelopes_;
  std::exception_ptr error_;
  bool known_to_all_ = false;
};

}  // namespace gradwire::detail
