#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "gradwire/io/contents.hpp"

namespace gradwire::detail {

/// What one rank needs to save while it trains: a thread, a channel for that thread, and room for a copy.
class BackgroundSaves final : public PendingSaves {
 public:
  /// All ranks call this together. See `Sites` for `place`.
  GRADWIRE_COLD BackgroundSaves(const Replica& replica, FunctionRef<Path()> place)
      : trains_on_(replica.world),
        status_(&replica.parameters.status()),
        ranks_may_go_(replica->servers() != nullptr),
        world_(replica.world.channel().open("checkpoints", 0, 0)),
        io_(world_, "save"),
        sites_(io_, place) {
    world_.channel().attach(nullptr);
  }

  BackgroundSaves(const BackgroundSaves&) = delete;
  BackgroundSaves& operator=(const BackgroundSaves&) = delete;

  GRADWIRE_COLD ~BackgroundSaves() override {
    if (world_.channel().link().in_forked_child()) {
      reset_after_fork(thread_, joining_);
      return;
    }
    join();
    if (error_ && !told_) warn("a save has failed in the background: ");
  }

  /// All ranks call this together, after `finish`. They get the same answer.
  [[nodiscard]] bool serves(const Replica& replica) const {
    if (&replica.world.channel() != &trains_on_.channel() || &replica.parameters.status() != status_)
      return false;
    return ranks_may_go_ ? !on_any_rank(replica.world, "checkpoints", spent_) : !spent_;
  }

  // The caller may use these three between `finish` and `start`, and the job in between those.
  [[nodiscard]] JointIo& io() { return io_; }
  [[nodiscard]] const Sites& sites() const { return sites_; }
  [[nodiscard]] Buffer<std::byte>& room() { return room_; }

  /// Where the backend takes only one thread, the job is done before this returns.
  void start(std::function<void()> job) {
    auto run = [this, job = std::move(job)]() mutable {
      try {
        std::exchange(job, nullptr)();
      } catch (...) {
        note(std::current_exception());
      }
    };
    if (!world_.channel().link().takes_threads()) return run();
    const std::scoped_lock lock(joining_);
    thread_ = std::thread(std::move(run));
  }

  /// Takes the page faults of the first copy in the background.
  void touch_room(std::size_t bytes) {
    constexpr std::size_t page = 4096;
    make_room(room_, bytes);
    start([this] {
      for (std::size_t at = 0; at < room_.size(); at += page) room_[at] = std::byte();
    });
  }

  [[nodiscard]] bool has_failed() const { return failed_; }

  void join() override {
    const std::scoped_lock lock(joining_);
    if (thread_.joinable()) thread_.join();
  }

  void finish() override {
    join();
    told_ = false;
    if (failed_.exchange(false)) std::rethrow_exception(std::exchange(error_, nullptr));
  }

  void heed() override {
    if (!tells_steps || !failed_ || std::exchange(told_, true)) return;
    std::rethrow_exception(error_);
  }

  /// A `Trainer` has a better way than an error in one rank's step: it stops all ranks at the same one.
  bool tells_steps = true;

 private:
  /// Under a strategy with servers, the run goes on without a worker that has gone.
  void note(std::exception_ptr error) {
    spent_ = true;
    error_ = std::move(error);
    if (!ranks_may_go_ || io_.in_touch()) {
      failed_ = true;
      return;
    }
    warn("a checkpoint is left out, because ");
    error_ = nullptr;
  }

  void warn(std::string_view what) const { world_.channel().warn(text(what, cause_of(error_))); }

  AnyBackend trains_on_;
  const WeightStatus* status_;
  bool ranks_may_go_;
  AnyBackend world_;
  JointIo io_;
  Sites sites_;
  Buffer<std::byte> room_;
  std::exception_ptr error_;  ///< Is set before `failed_`.
  std::atomic<bool> failed_ = false;
  bool spent_ = false;  ///< A save has failed, so the channel or the sites may be of no use any more.
  bool told_ = false;
  std::mutex joining_;
  std::thread thread_;
};

}  // namespace gradwire::detail
