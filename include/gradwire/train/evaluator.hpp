#pragma once

#include <algorithm>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <span>
#include <thread>
#include <utility>
#include <vector>

#include "gradwire/comm/packets.hpp"
#include "gradwire/core/fork_detector.hpp"
#include "gradwire/device/arithmetic.hpp"
#include "gradwire/train/early_stopping.hpp"

namespace gradwire {

/// Scores snapshots of a model on a thread of its own while training goes on, and keeps the best. As a
/// callback it works on rank 0, and takes a snapshot whenever it is idle and that rank has the common
/// weights. It also scores the final weights, and then gives all ranks the best.
///
/// Any member of a swarm may go, so there all members score the same snapshots, and no weights need travel.
class Evaluator : public Callback {
 public:
  struct Result {
    double score = 0;
    std::int64_t step = -1;
  };

  /// `twin` has the tensors of the model that trains, in memory of its own. Each snapshot is copied there,
  /// and `score` is then called on the thread. `score` must not call collectives.
  Evaluator(detail::AnyParameters twin, std::function<double()> score, Goal goal = Goal::higher)
      : twin_(std::move(twin)),
        score_(std::move(score)),
        record_({"score", goal}),
        room_(twin_.room_for_one()) {
    twin_.for_each([&](const Tensor& tensor) {
      best_weights_.push_back(detail::zeros<std::byte>(Host(), tensor.weights.bytes().size()));
      snapshot_.push_back(detail::allocate_on_host<std::byte>(tensor.weights.bytes().size()));
    });
    thread_ = std::thread([this] { serve(); });
  }

  Evaluator(const Evaluator&) = delete;
  Evaluator& operator=(const Evaluator&) = delete;

  /// Waits for a call of `score` that is under way.
  ~Evaluator() override {
    if (maker_.in_forked_child()) {
      detail::reset_after_fork(thread_, mutex_, changed_);
      return;
    }
    change([&] { ending_ = true; });
    thread_.join();
  }

  /// Takes a snapshot, unless the last one is still being scored, and returns whether it took one. It
  /// rethrows an exception of `score`.
  bool offer(const detail::AnyParameters& model, Count step) {
    if (is_busy()) return false;
    rethrow();
    each_pair(model, snapshot_, [&](View values, std::span<std::byte> copy) {
      Host::copy(model.fetch(values, copy).bytes(), copy);
    });
    change([&] {
      step_ = step;
      busy_ = true;
    });
    return true;
  }

  /// Waits until the last snapshot is scored.
  void wait() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !busy_; });
    lock.unlock();
    rethrow();
  }

  /// Returns nothing until some score has been a number.
  [[nodiscard]] std::optional<Result> best() const {
    const std::scoped_lock lock(mutex_);
    return best_.step < 0 ? std::nullopt : std::optional(best_);
  }
  /// Returns the result of each snapshot that this object has scored, oldest first.
  [[nodiscard]] std::vector<Result> results() const {
    const std::scoped_lock lock(mutex_);
    return results_;
  }

  /// Waits, and copies the best weights and buffers to `model`, which may be the twin. If only rank 0 calls
  /// it, the others get those weights at the next save, evaluation or `fit`.
  void restore_best(const detail::AnyParameters& model) {
    wait();
    if (!best()) throw InvalidArgument("an Evaluator has no best weights until it has scored some.");
    write(model, best_weights_);
    model.note_replaced([](const Tensor& /*tensor*/) { return true; });
    model.status().restored_best = true;
  }

  void on_start(Run& run) override {
    if (run.position().step > 0) return;
    wait();
    change([&] {
      record_.forget();
      best_ = {};
    });
  }

  void on_step(Run& run, const StepReport& report) override {
    const auto& swarm = run.world().swarm();
    if (swarm ? all_were_idle(swarm->attendance()) : run.world().rank() == 0 && !is_busy()) {
      wait();  // A delayed average may have left before the last snapshot was taken.
      run.peek([&, this] { offer(run.parameters(), report.step); });
    }
  }

  void on_end(Run& run) override {
    AnyBackend& world = run.world();
    bool has_offered = false;
    detail::Packet best;
    world.jointly([&, this] {
      detail::Packet own;
      wait();
      if (world.rank() == 0) {
        if (!std::exchange(has_offered, true)) offer(run.parameters(), run.position().step);
        visit_state([&](const State& state) { own.put_all(state.values.bytes()); });
      }
      best = detail::broadcast_packet(world, "evaluator", own);
    });
    take_state(best);
  }

  [[nodiscard]] bool is_busy() const override {
    const std::scoped_lock lock(mutex_);
    return busy_;
  }

  /// Waits for the scoring thread first, so that the best score and the best weights belong together.
  void visit_state(StateVisitor visit) override {
    wait();
    const std::scoped_lock lock(mutex_);
    record_.visit_state(visit, "evaluator");
    visit(detail::loose_state("evaluator score", std::span(&best_.score, 1)));
    visit(detail::loose_state("evaluator step", std::span(&best_.step, 1)));
    std::size_t i = 0;
    twin_.for_each([&](const Tensor& tensor) {
      visit({tensor.name, "evaluator", 0, View(best_weights_[i++].span(), tensor.weights.type()), false});
    });
  }

 private:
  using Copy = std::vector<Buffer<std::byte>>;

  /// Whether that step or average is a new one, and no member was busy when it began. All members see the
  /// same attendance, so all decide alike.
  bool all_were_idle(const detail::Attendance& attendance) {
    return std::exchange(last_attendance_, attendance.serial) != attendance.serial &&
           std::ranges::none_of(attendance.entries, [](const auto& entry) { return entry.is_busy != 0; });
  }

  void take_state(detail::Packet& best) {
    if (best.exhausted()) return;
    visit_state([&](const State& state) {
      const std::span<const std::byte> bytes = best.take_bytes();
      if (bytes.size() != state.values.bytes().size())
        throw Mismatch("the Evaluators of two ranks have twins with different tensors.");
      Host::copy(bytes, state.values.bytes());
    });
  }

  void each_pair(const detail::AnyParameters& model, const Copy& copy,
                 detail::FunctionRef<void(View, std::span<std::byte>)> use) const {
    const auto same = [](const Tensor& a, const Tensor& b) {
      return a.weights.size() == b.weights.size() && a.weights.type() == b.weights.type() &&
             a.name == b.name && a.strides == b.strides;
    };
    if (!std::ranges::equal(model.tensors(), twin_.tensors(), same) ||
        !std::ranges::equal(model.buffers(), twin_.buffers(), same))
      throw InvalidArgument(
          "an Evaluator's twin must have the model's tensors, with the same names, types, strides and "
          "order.");
    std::size_t i = 0;
    model.for_each([&](const Tensor& tensor) { use(tensor.weights, copy.at(i++).span()); });
  }

  void write(const detail::AnyParameters& model, const Copy& copy) const {
    each_pair(model, copy, [&](View values, std::span<std::byte> from) {
      model.store(values, room_.span(), [&](View to) { Host::copy(from, to.bytes()); });
    });
  }

  void change(detail::FunctionRef<void()> what) {
    const std::scoped_lock lock(mutex_);
    what();
    changed_.notify_all();
  }

  /// Call it only while the scoring thread is idle.
  void rethrow() {
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  }

  void serve() {
    for (;;) {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] { return busy_ || ending_; });
      if (ending_) return;
      lock.unlock();
      try {
        twin_.make_device_current();
        write(twin_, snapshot_);
        note({score_(), step_});
      } catch (...) {
        error_ = std::current_exception();
      }
      change([&] { busy_ = false; });
    }
  }

  void note(const Result& result) {
    const std::scoped_lock lock(mutex_);
    results_.push_back(result);
    if (!record_.offer(result.score)) return;
    best_ = result;
    best_weights_.swap(snapshot_);
  }

  detail::AnyParameters twin_;
  std::function<double()> score_;
  BestSoFar record_;
  Result best_;
  std::vector<Result> results_;
  Buffer<std::byte> room_;
  Copy snapshot_, best_weights_;
  std::int64_t step_ = 0;              ///< The step at which the snapshot was taken.
  std::uint64_t last_attendance_ = 0;  ///< The serial of the last one that `on_step` has seen.
  std::exception_ptr error_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  bool busy_ = false, ending_ = false;
  detail::ForkDetector maker_;
  std::thread thread_;
};

}  // namespace gradwire
