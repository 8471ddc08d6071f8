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

#include "gradwire/step/inflow.hpp"
#include "gradwire/step/user_writes.hpp"
#include "gradwire/strategy/server/copies.hpp"
#include "gradwire/strategy/server/staleness.hpp"

namespace gradwire::detail {

/// One server, without threads or a network: requests are put into its boxes, and it leaves replies there.
template <Real T>
class Server {
 public:
  /// `fill` writes the first weights of its shard. An elastic server has no `optimizer`.
  GRADWIRE_COLD Server(const Charter& charter, int number, std::unique_ptr<ServerOptimizer<T>> optimizer,
                       FunctionRef<void(std::span<T>)> fill)
      : charter_(&charter),
        number_(number),
        host_(charter.isa),
        optimizer_(std::move(optimizer)),
        freight_(charter, number),
        shard_(charter, freight_),
        boxes_(boxes_for(charter.workers, freight_.box_bytes())),
        referee_(charter, boxes_),
        copies_(charter, freight_, filled(shard_.weights(), fill)),
        used_(charter.layout.tensors.size()) {}

  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server() = default;

  /// Returns the workers whose replies are now ready.
  std::span<const int> handle(const ServerEvent& event, SumOverServers sum) {
    const bool heard = event.kind == ServerEvent::request && referee_.present(event.worker);
    if (heard) receive(event.worker);
    const Referee::Ruling& ruling = referee_.hear(event);
    // Those of a round are measured once all have come, so that their order of arrival does not matter.
    for (const int worker : ruling.counted) copies_.measure(worker, referee_, box(worker).reply);
    if (heard && box(event.worker).reply.dropped)
      copies_.measure(event.worker, referee_, box(event.worker).reply);
    if (!ruling.counted.empty())
      charter_->elastic ? add_differences(ruling.counted) : update(ruling.counted, sum);
    for (const int worker : ruling.answered) fill_reply(worker);
    return ruling.answered;
  }

  [[nodiscard]] std::span<Box> boxes() { return boxes_; }
  [[nodiscard]] Referee& referee() { return referee_; }
  [[nodiscard]] Copies<T>& copies() { return copies_; }
  [[nodiscard]] ServerOptimizer<T>& optimizer() { return *optimizer_; }
  [[nodiscard]] const Dissent& dissent() const { return dissent_; }

 private:
  static std::span<T> filled(std::span<T> weights, FunctionRef<void(std::span<T>)> fill) {
    fill(weights);
    return weights;
  }

  static std::vector<Box> boxes_for(int workers, std::size_t bytes) {
    std::vector<Box> boxes;
    while (std::ssize(boxes) < workers) boxes.emplace_back(bytes);
    return boxes;
  }

  Box& box(int worker) { return boxes_[static_cast<std::size_t>(worker)]; }
  Parcel parcel_of(int worker) { return freight_.parcel_in(box(worker).payload(box(worker).request.bytes)); }

  void receive(int worker) {
    const Request& request = box(worker).request;
    box(worker).reply = {};
    if (request.ask == Ask::write && request.patches) {
      const Range part = shard_.within(request.range);
      const std::span<T> patch = elements_in<T>(box(worker).payload(part.size() * sizeof(T)));
      // Workers make the same writes, each in its own time. A late one must not undo the updates since the
      // first.
      const std::int64_t version = referee_.version();
      const bool made_before = last_patch_.worker != worker && last_patch_.version < version &&
                               last_patch_.version >= version - referee_.delay_of(worker);
      if (!made_before) {
        apply_patch(host_, patch, part.of(shard_.weights()));
        last_patch_ = {worker, version};
      }
      if (!copies_.of(worker).empty()) apply_patch(host_, patch, part.of(copies_.of(worker)));
      copies_.weights_have_changed();
    } else if (request.ask == Ask::write) {
      const std::span<std::byte> to =
          request.array == copy_array
              ? std::as_writable_bytes(shard_.within(request.range).of(copies_.of(worker)))
              : shard_.bytes_of(request);
      Host::copy(box(worker).payload(to.size()), to);
      copies_.weights_have_changed();
      if (request.exact) copies_.note_exact(worker);
    } else if (request.ask == Ask::push && charter_->elastic && request.gives()) {
      std::ranges::copy(parcel_of(worker).probe, copies_.probe_of(worker).begin());
    }
    if (request.ask == Ask::write && (request.patches || request.array == copy_array) && !charter_->elastic)
      copies_.probe_what_was_sent(worker);
  }

  /// How often a worker that has run dry is woken depends on timing, and each lossy pull changes its weights.
  [[nodiscard]] bool only_wakes(const Reply& reply) const {
    return charter_->options.pull_codec && reply.turn.seat == Turn::no_seat && !reply.turn.over;
  }

  void fill_reply(int worker) {
    Box& own = box(worker);
    const Ask ask = own.request.ask;
    own.reply.updates = static_cast<std::int64_t>(shard_.updates());
    if (ask == Ask::read) {
      const std::span<const std::byte> bytes = shard_.bytes_of(own.request);
      Host::copy(bytes, own.room.span());
      own.reply.bytes = bytes.size();
    } else if (ask == Ask::meet || ask == Ask::deal) {
      for (int other = 0; other < charter_->workers; ++other)
        own.room[own.reply.bytes++] = referee_.present(other) ? std::byte{1} : std::byte{0};
    } else if (ask == Ask::pull || (ask == Ask::push && !charter_->elastic && !only_wakes(own.reply))) {
      copies_.send(
          host_, worker, own,
          derive(~charter_->sync.seed, static_cast<std::int64_t>(shard_.updates()), worker, number_));
      if (!charter_->elastic) copies_.probe_what_was_sent(worker);
    }
  }

  void add_differences(std::span<const int> workers) {
    for (const int worker : workers) {
      if (box(worker).request.gives())
        freight_.push.decode_add(host_, parcel_of(worker).message, never, 1, shard_.weights());
    }
    count_update();
  }

  /// As under `DataParallel`, one worker's skip or fault costs a round its update.
  void update(std::span<const int> workers, SumOverServers sum) {
    const auto any = [&](bool Request::*flag) {
      return std::ranges::any_of(workers, [&](int worker) { return box(worker).request.*flag; });
    };
    std::int64_t samples = 0;
    for (const int worker : workers) samples += box(worker).request.samples;
    Verdict verdict{any(&Request::fault) && !any(&Request::skip) ? not_a_number() : 0, 1, false};
    const Dissent dissent = dissent_among(workers);
    if (samples > 0 && !any(&Request::skip) && !any(&Request::fault) && dissent.first == dissent.other) {
      const int first =
          *std::ranges::find_if(workers, [&](int worker) { return box(worker).request.gives(); });
      const bool in_place = workers.size() == 1 && freight_.push.lossy() == 0;
      const auto room = host_.scratch<T>(in_place ? 0 : freight_.range.size());
      const std::span<T> mean = in_place ? elements_in<T>(parcel_of(first).message) : room.span();
      take_mean(workers, samples, room.span());
      verdict = charter_->options.asynchronous ? Verdict() : judge(mean, sum);
      if (verdict.applied) {
        if (!charter_->options.asynchronous)
          verdict =
              inflow_of(workers, samples)
                  .verdict(verdict.norm * verdict.norm, charter_->sync.clip_norm, box(first).request.ceiling);
        apply(first, mean, verdict, sum);
      }
    }
    for (const int worker : workers) {
      Reply& reply = box(worker).reply;
      reply.applied = verdict.applied;
      reply.norm = verdict.norm;
      reply.samples = samples;
      reply.inflow = verdict.inflow;
      reply.admitted = verdict.admitted;
      reply.dissent = dissent;
    }
  }

  /// With backup workers, or in a simulation, those of one round may rightly be at different points of a
  /// schedule.
  Dissent dissent_among(std::span<const int> workers) {
    if (!charter_->in_full_rounds() || charter_->simulated) return {};
    const auto lr_of = [&](int worker) { return static_cast<float>(box(worker).request.knobs.lr); };
    std::optional<int> first;
    for (const int worker : workers) {
      if (!box(worker).request.gives()) continue;
      first = first.value_or(worker);
      if (box(worker).request.optimizer != box(*first).request.optimizer)
        return dissent_ = {*first, worker, lr_of(*first), lr_of(worker)};
    }
    return {};
  }

  Inflow inflow_of(std::span<const int> workers, std::int64_t samples) {
    Inflow inflow;
    for (const int worker : workers) {
      const Request& request = box(worker).request;
      inflow.add(request.norm * static_cast<double>(request.samples) / static_cast<double>(samples));
    }
    return inflow;
  }

  /// Also notes which tensors are used.
  void take_mean(std::span<const int> workers, std::int64_t samples, std::span<T> mean) {
    std::ranges::fill(used_, std::uint8_t{0});
    Host::zero(std::as_writable_bytes(mean));
    for (const int worker : workers) {
      const Request& request = box(worker).request;
      if (!request.gives()) continue;
      const Parcel parcel = parcel_of(worker);
      for (std::size_t i = 0; i < used_.size(); ++i) used_[i] |= parcel.used[i];
      const auto weight = static_cast<T>(static_cast<double>(request.samples) / static_cast<double>(samples));
      if (!mean.empty()) add_push(parcel, request.pushes, weight, mean);
    }
  }

  /// A codec need not turn the zeros of an unused tensor into zeros, so those are left out.
  void add_push(const Parcel& parcel, std::int64_t step, T weight, std::span<T> mean) {
    if (std::ranges::count(parcel.used, 0) == 0)
      return freight_.push.decode_add(host_, parcel.message, step, weight, mean);
    const auto sums = host_.scratch<T>(mean.size());
    convert<T>(host_, mean, sums.span());
    freight_.push.decode_add(host_, parcel.message, step, weight, sums.span());
    for (std::size_t i = 0; i < parcel.used.size(); ++i) {
      const Range part = shard_.within(charter_->layout.tensors[i].range);
      if (parcel.used[i] != 0) convert<T>(host_, part.of(sums.span()), part.of(mean));
    }
  }

  Verdict judge(std::span<const T> mean, SumOverServers sum) {
    double squares = 0;
    for (std::size_t i = 0; i < used_.size(); ++i) {
      if (used_[i] != 0)
        squares += sum_of_squares(host_, shard_.within(charter_->layout.tensors[i].range).of(mean));
    }
    sum(std::span(&squares, 1));
    if (!is_finite(squares)) return {not_a_number(), 1, false};
    return {std::sqrt(squares), clip_factor(std::sqrt(squares), charter_->sync.clip_norm), true};
  }

  /// With the settings that `worker` has pushed.
  void apply(int worker, std::span<T> gradient, const Verdict& verdict, SumOverServers sum) {
    const Request& request = box(worker).request;
    if (optimizer_->set_knobs(request.knobs) != request.optimizer) {
      throw Mismatch(text("worker ", worker,
                          " has another optimizer than the server. Give every rank the same one. "
                          "Of its settings, only the rate, the momentum and the weight decay can change."));
    }
    update_despite_delay<T>(
        host_, charter_->options, shard_,
        {gradient, copies_.of(worker), box(worker).reply.delay, request.knobs.lr}, [&](double rate_factor) {
          shard_.update(host_,
                        {*optimizer_, gradient, used_, verdict, rate_factor * charter_->rate_factor,
                         request.knobs.momentum.value_or(0)},
                        sum);
        });
    count_update();
  }

  void count_update() {
    ++shard_.updates();
    copies_.weights_have_changed();
  }

  const Charter* charter_;
  int number_;
  Host host_;
  std::unique_ptr<ServerOptimizer<T>> optimizer_;
  Freight<T> freight_;
  Shard<T> shard_;
  std::vector<Box> boxes_;
  Referee referee_;
  Copies<T> copies_;
  struct {
    int worker = -1;
    std::int64_t version = std::numeric_limits<std::int64_t>::min();
  } last_patch_;
  Dissent dissent_;                 ///< The last that a round has had.
  std::vector<std::uint8_t> used_;  ///< By tensor.
};

}  // namespace gradwire::detail
