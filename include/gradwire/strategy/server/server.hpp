#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "gradwire/core/algorithms.hpp"
#include "gradwire/core/copy.hpp"
#include "gradwire/step/feedback_lag.hpp"
#include "gradwire/step/inflow.hpp"
#include "gradwire/step/user_writes.hpp"
#include "gradwire/strategy/server/staleness.hpp"
#include "gradwire/strategy/server/worker_copies.hpp"

namespace gradwire::detail {

/// One server, without threads or a network. Its caller puts requests into its `Rpc`s, and finds the replies
/// there.
template <Real T>
class Server {
 public:
  /// `fill` writes the initial weights of the shard. An elastic server has no `optimizer`.
  GRADWIRE_COLD Server(const ServerConfig& config, int number, std::unique_ptr<ServerOptimizer<T>> optimizer,
                       FunctionRef<void(std::span<T>)> fill)
      : config_(&config),
        number_(number),
        host_(config.isa),
        optimizer_(std::move(optimizer)),
        format_(config, number),
        shard_(config, format_),
        rpcs_(make_rpcs(config.workers, format_.max_payload_bytes())),
        scheduler_(config, rpcs_),
        copies_(config, format_, shard_.weights()),
        used_(config.layout.tensors.size()) {
    host_.set_threads(config.threads);
    fill(shard_.weights());
    for (int worker = 0; worker < config.workers; ++worker) {
      // An elastic worker's first exchange is then like any other, and costs the same after a resume.
      copies_.restore(worker, shard_.weights(), !config.elastic);
    }
  }

  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server() = default;

  /// Handles one event, and returns the workers whose replies are now ready.
  std::span<const int> handle(const ServerEvent& event, SumOverServers sum) {
    const bool heard = event.kind == ServerEvent::request && scheduler_.present(event.worker);
    if (heard) receive(event.worker);
    const PushScheduler::Decision& decision = scheduler_.handle(event);
    // A round's workers are measured once all have come, so that their order of arrival does not matter.
    for (const int worker : decision.counted) copies_.measure(worker, scheduler_, rpc(worker).reply);
    if (heard && rpc(event.worker).reply.dropped)
      copies_.measure(event.worker, scheduler_, rpc(event.worker).reply);
    if (!decision.counted.empty())
      config_->elastic ? add_differences(decision.counted) : update(decision.counted, sum);
    for (const int worker : decision.answered) fill_reply(worker);
    return decision.answered;
  }

  [[nodiscard]] std::span<Rpc> rpcs() { return rpcs_; }
  [[nodiscard]] PushScheduler& scheduler() { return scheduler_; }
  [[nodiscard]] WorkerCopies<T>& copies() { return copies_; }
  [[nodiscard]] ServerOptimizer<T>& optimizer() { return *optimizer_; }
  [[nodiscard]] const OptimizerMismatch& mismatch() const { return mismatch_; }

 private:
  static std::vector<Rpc> make_rpcs(int workers, std::size_t bytes) {
    std::vector<Rpc> rpcs;
    while (std::ssize(rpcs) < workers) rpcs.emplace_back(bytes);
    return rpcs;
  }

  Rpc& rpc(int worker) { return rpcs_[static_cast<std::size_t>(worker)]; }
  PushPayload push_of(int worker) {
    return format_.split_push(rpc(worker).payload(rpc(worker).request.bytes));
  }

  void receive(int worker) {
    const Request& request = rpc(worker).request;
    rpc(worker).reply = {};
    if (request.type == RequestType::write && request.patches) {
      const Range part = shard_.within(request.range);
      const std::span<T> patch = elements_in<T>(rpc(worker).payload(part.size() * sizeof(T)));
      // Each worker makes the same write in its own time. A late write must not undo the updates that have
      // been applied since the first one.
      const std::int64_t version = scheduler_.version();
      const bool made_before = last_patch_.worker != worker && last_patch_.version < version &&
                               last_patch_.version >= version - scheduler_.delay_of(worker);
      if (!made_before) {
        apply_patch(host_, patch, part.of(shard_.weights()));
        last_patch_ = {worker, version};
      }
      if (!copies_.of(worker).empty()) apply_patch(host_, patch, part.of(copies_.of(worker)));
      copies_.weights_have_changed();
    } else if (request.type == RequestType::write) {
      const std::span<std::byte> to =
          request.array == copy_array
              ? std::as_writable_bytes(shard_.within(request.range).of(copies_.of(worker)))
              : shard_.bytes_of(request);
      Host::copy(rpc(worker).payload(to.size()), to);
      copies_.weights_have_changed();
      if (request.exact) copies_.note_exact(worker);
    } else if (request.type == RequestType::push && config_->elastic && request.has_gradient()) {
      copy_into(push_of(worker).probe, copies_.probe_of(worker));
    }
    if (request.type == RequestType::write && (request.patches || request.array == copy_array) &&
        !config_->elastic)
      copies_.probe_what_was_sent(worker);
  }

  /// A reply that only wakes an exhausted worker carries no lossy pull. The number of such replies depends on
  /// timing, and each pull would change the worker's weights.
  [[nodiscard]] bool only_wakes(const Reply& reply) const {
    return config_->options.pull_codec && reply.assignment.data_rank == Assignment::no_batch &&
           !reply.assignment.over;
  }

  void fill_reply(int worker) {
    Rpc& own = rpc(worker);
    const RequestType type = own.request.type;
    own.reply.updates = static_cast<std::int64_t>(shard_.updates());
    if (type == RequestType::read) {
      const std::span<const std::byte> bytes = shard_.bytes_of(own.request);
      Host::copy(bytes, own.room.span());
      own.reply.bytes = bytes.size();
    } else if (type == RequestType::barrier || type == RequestType::reassign) {
      for (int other = 0; other < config_->workers; ++other)
        own.room[own.reply.bytes++] = scheduler_.present(other) ? std::byte{1} : std::byte{0};
    } else if (type == RequestType::pull ||
               (type == RequestType::push && !config_->elastic && !only_wakes(own.reply))) {
      copies_.send(host_, worker, own,
                   derive(~config_->sync.seed, static_cast<std::int64_t>(shard_.updates()), worker, number_));
      if (!config_->elastic) copies_.probe_what_was_sent(worker);
    }
  }

  void add_differences(std::span<const int> workers) {
    for (const int worker : workers) {
      if (rpc(worker).request.has_gradient())
        format_.add_push(host_, push_of(worker), never, 1, shard_.weights());
    }
    count_update();
  }

  /// Applies the mean of the workers' pushes. As under `DataParallel`, one skip or fault cancels the update.
  void update(std::span<const int> workers, SumOverServers sum) {
    const auto any = [&, this](bool Request::*flag) {
      return any_of(workers, [&, this](int worker) { return rpc(worker).request.*flag; });
    };
    std::int64_t samples = 0;
    for (const int worker : workers) samples += rpc(worker).request.samples;
    Verdict verdict{any(&Request::fault) && !any(&Request::skip) ? not_a_number() : 0, 1, false};
    const OptimizerMismatch mismatch = mismatch_among(workers);
    if (samples > 0 && !any(&Request::skip) && !any(&Request::fault) && mismatch.first == mismatch.other) {
      const int first = *std::ranges::find_if(
          workers, [&, this](int worker) { return rpc(worker).request.has_gradient(); });
      const bool in_place = workers.size() == 1 && format_.push.lossy() == 0;
      const auto room = host_.scratch<T>(in_place ? 0 : format_.range.size());
      const std::span<T> mean = in_place ? elements_in<T>(push_of(first).message) : room.span();
      take_mean(workers, samples, room.span());
      Inflow inflow;
      for (const int worker : workers) {
        const Request& request = rpc(worker).request;
        inflow.add(request.norm * static_cast<double>(request.samples) / static_cast<double>(samples));
      }
      // An asynchronous worker has checked and clipped its gradient itself.
      verdict = config_->options.asynchronous ? Verdict()
                                              : inflow.verdict(squares_of(mean, sum), config_->sync.clip_norm,
                                                               rpc(first).request.ceiling);
      if (verdict.applied) apply(first, mean, verdict, sum);
    }
    for (const int worker : workers) {
      Reply& reply = rpc(worker).reply;
      reply.applied = verdict.applied;
      reply.norm = verdict.norm;
      reply.samples = samples;
      reply.inflow = verdict.inflow;
      reply.admitted = verdict.admitted;
      reply.mismatch = mismatch;
    }
  }

  /// Finds two workers whose optimizers differ. With backup workers or in a simulation there is no check,
  /// since the workers of one round may rightly be at different points of a schedule.
  OptimizerMismatch mismatch_among(std::span<const int> workers) {
    if (!config_->in_full_rounds() || config_->simulated) return {};
    const auto lr_of = [&, this](int worker) { return static_cast<float>(rpc(worker).request.knobs.lr); };
    std::optional<int> first;
    for (const int worker : workers) {
      if (!rpc(worker).request.has_gradient()) continue;
      first = first.value_or(worker);
      if (rpc(worker).request.optimizer != rpc(*first).request.optimizer)
        return mismatch_ = {*first, worker, lr_of(*first), lr_of(worker)};
    }
    return {};
  }

  /// Writes the weighted mean of the pushes to `mean`, and notes their `used_` and their `lag_`.
  void take_mean(std::span<const int> workers, std::int64_t samples, std::span<T> mean) {
    fill_with(used_, std::uint8_t{0});
    Host::zero(std::as_writable_bytes(mean));
    std::size_t kept = 0, count = 0;
    for (const int worker : workers) {
      const Request& request = rpc(worker).request;
      if (!request.has_gradient()) continue;
      const PushPayload pushed = push_of(worker);
      for (std::size_t i = 0; i < used_.size(); ++i) used_[i] |= pushed.used[i];
      const auto weight = static_cast<T>(static_cast<double>(request.samples) / static_cast<double>(samples));
      if (!mean.empty()) kept += format_.add_push(host_, pushed, request.pushes, weight, mean);
      count += format_.push.lossy();
    }
    lag_ = FeedbackLag(config_->codec.traits(), config_->sync)(kept, count);
  }

  double squares_of(std::span<const T> mean, SumOverServers sum) {
    double squares = 0;
    for (std::size_t i = 0; i < used_.size(); ++i) {
      if (used_[i] != 0)
        squares += sum_of_squares(host_, shard_.within(config_->layout.tensors[i].range).of(mean));
    }
    sum(std::span(&squares, 1));
    return squares;
  }

  /// Updates the shard, with the optimizer settings that `worker` has pushed.
  void apply(int worker, std::span<T> gradient, const Verdict& verdict, SumOverServers sum) {
    const Request& request = rpc(worker).request;
    if (optimizer_->set_knobs(request.knobs) != request.optimizer) {
      throw Mismatch(text("worker ", worker,
                          " has another optimizer than the server. Give every rank the same one. "
                          "Of its settings, only the rate, the momentum and the weight decay can change."));
    }
    update_despite_delay<T>(
        host_, config_->options, shard_,
        {gradient, copies_.of(worker), rpc(worker).reply.delay, request.knobs.lr}, [&](double rate_factor) {
          shard_.update(host_,
                        {*optimizer_, gradient, used_, verdict, rate_factor * config_->rate_factor,
                         request.knobs.momentum.value_or(0), lag_},
                        sum);
        });
    count_update();
  }

  void count_update() {
    ++shard_.updates();
    copies_.weights_have_changed();
  }

  const ServerConfig* config_;
  int number_;
  Host host_;
  std::unique_ptr<ServerOptimizer<T>> optimizer_;
  ShardFormat<T> format_;
  Shard<T> shard_;
  std::vector<Rpc> rpcs_;
  PushScheduler scheduler_;
  WorkerCopies<T> copies_;
  struct {
    int worker = -1;
    std::int64_t version = std::numeric_limits<std::int64_t>::min();
  } last_patch_;
  OptimizerMismatch mismatch_;      ///< The last mismatch that a round has had.
  std::vector<std::uint8_t> used_;  ///< Holds 1 for each tensor that has a gradient in this update.
  float lag_ = 0;                   ///< `Step::lag` of its compressed tensors.
};

}  // namespace gradwire::detail
