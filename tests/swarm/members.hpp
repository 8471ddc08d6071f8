#pragma once

// Members of a swarm as threads that talk over loopback. One that is killed loses its sockets without a word.

#include <atomic>
#include <future>
#include <gradwire/tcp.hpp>
#include <list>
#include <map>
#include <mutex>

#include "support/ports.hpp"
#include "support/processes.hpp"
#include "support/training.hpp"

namespace test {

/// The fate of one member's connections.
struct Fate {
  std::atomic<bool> is_cut = false;     ///< They end.
  std::atomic<bool> is_silent = false;  ///< They stay open, and carry nothing.
  /// They are cut once the member has made so many more writes.
  std::atomic<std::int64_t> writes_left = INT64_MAX;
};

class MortalStream final : public gw::detail::PlainStream {
 public:
  MortalStream(gw::detail::Socket socket, Fate& fate) : PlainStream(std::move(socket)), fate_(&fate) {}

  bool flush() override { return !fate_->is_silent && PlainStream::flush(); }

  void write(std::span<const std::byte> head, std::span<const std::byte> body) override {
    if (--fate_->writes_left < 0) fate_->is_cut = true;
    fate_->is_cut ? socket().end_writing() : PlainStream::write(head, body);
  }

  std::optional<std::size_t> read(std::span<std::byte> bytes) override {
    if (fate_->is_cut) return std::nullopt;
    return fate_->is_silent ? 0 : PlainStream::read(bytes);
  }

 private:
  Fate* fate_;
};

/// What the members have had at each step, which must be the same.
class Ledger {
 public:
  void note(std::int64_t step, std::uint64_t hash) {
    const std::scoped_lock lock(mutex_);
    const auto [entry, is_new] = hashes_.try_emplace(step, hash);
    CHECK_MESSAGE(entry->second == hash, "two results for step ", step);
    latest_ = std::max<std::int64_t>(latest_, step);
  }

  [[nodiscard]] std::int64_t latest() const { return latest_; }
  void await(std::int64_t step) const {
    wait_until([&, this] { return latest_ >= step; });
    REQUIRE(latest_ >= step);
  }
  void await_more(std::int64_t steps) const { await(latest_ + steps); }

 private:
  std::mutex mutex_;
  std::map<std::int64_t, std::uint64_t> hashes_;
  std::atomic<std::int64_t> latest_ = 0;
};

struct Member {
  int number = 0, port = free_port();
  Fate fate{};
  std::atomic<bool> has_begun = false;  ///< Its `Swarm` is made.
  std::future<void> end{};
};

struct MemberOptions {
  int min_ranks = 1;
  double timeout = 20, silence = 5;
  bool takes_calls = true;
};

class Members {
 public:
  using Work = std::function<void(gw::AnyBackend&, Member&)>;

  Members() = default;
  Members(const Members&) = delete;
  Members& operator=(const Members&) = delete;
  ~Members() {
    for (Member& member : members_) {
      if (member.end.valid()) member.end.wait();
    }
  }

  /// The first founds the run, and the others call all who came before them.
  Member& start(const Work& work, const MemberOptions& options = {}) {
    gw::detail::SwarmSettings settings{.listen{},
                                       .min_ranks = options.min_ranks,
                                       .silence = gw::Seconds(options.silence),
                                       .takes_calls = options.takes_calls};
    for (const Member& other : members_) settings.join.push_back({"127.0.0.1", other.port});
    Member& member = members_.emplace_back();
    member.number = static_cast<int>(settings.join.size());
    settings.listen = loopback(member.port);
    settings.make_stream = [&member](gw::detail::Socket socket, gw::detail::Side /*side*/) {
      return std::make_unique<MortalStream>(std::move(socket), member.fate);
    };
    const gw::detail::WaitPolicy policy(
        {.timeout = gw::Seconds(options.timeout), .log = [this](std::string_view line) {
           const std::scoped_lock lock(mutex_);
           warnings_ += std::string(line) + "\n";
         }});
    member.end = std::async(std::launch::async, [=, &member] {
      gw::AnyBackend world(std::make_shared<gw::detail::SwarmWorld>(settings, policy));
      member.has_begun = true;
      work(world, member);
    });
    return member;
  }

  /// Starts so many founders. Their order, but for the first, is that of their arrival.
  void found(int count, const Work& work, MemberOptions options = {}) {
    const int later = options.min_ranks;
    for (int number = 0; number < count; ++number) {
      options.min_ranks = number == 0 ? count : later;
      start(work, options);
    }
  }

  Member& operator[](int number) { return *std::next(members_.begin(), number); }

  /// Waits for all that have not been waited for. Only one whose connections were cut may fail.
  void finish() {
    for (Member& member : members_) {
      try {
        if (member.end.valid()) member.end.get();
      } catch (const gw::Error& error) {
        CHECK_MESSAGE(member.fate.is_cut, "member ", member.number, ": ", std::string(error.what()), "\n",
                      warnings());
      }
    }
  }

  /// For the `stop` of a step. A run that only one member can stop must also end if that one has failed.
  [[nodiscard]] bool stops(bool wish) const {
    return wish || std::chrono::steady_clock::now() - made_ > std::chrono::minutes(2);
  }

  bool have_said(std::string_view words) { return warnings().find(words) != std::string::npos; }

  std::string warnings() {
    const std::scoped_lock lock(mutex_);
    return warnings_;
  }

 private:
  std::chrono::steady_clock::time_point made_ = std::chrono::steady_clock::now();
  std::mutex mutex_;
  std::string warnings_;
  std::list<Member> members_;
};

}  // namespace test
