#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "gradwire/comm/routes.hpp"

namespace gradwire::detail {

/// For hosts of several ranks: each byte crosses the network once per host. On every host, each rank of the
/// group has a delegate, which sums that host's terms for it and takes its part of an all-gather there. A
/// rank is its own delegate at home. Hosts may have different numbers of ranks.
class HostRoute final : public Route {
 public:
  /// By rank in the world.
  explicit HostRoute(std::vector<int> hosts) : host_by_world_rank_(std::move(hosts)) {}

  std::size_t room_bytes(const Group& group, const Scatter& job) override {
    return staged(group, job) ? (inboxes() + turns()) * job.stride() : Route::room_bytes(group, job);
  }

  bool reduce_scatter(Group& group, Task& task, const Scatter& job) override {
    if (!staged(group, job)) return Route::reduce_scatter(group, task, job);
    for (std::size_t turn = 0; turn < turns() && !task.resumed(); ++turn) sum_at_home(group, job, turn);
    for (std::size_t turn = 1; turn < turns(); ++turn) {
      if (client(turn, seat_) != nobody) group.send(client(turn, seat_), home_sum(job, turn));
    }
    terms_.clear();
    for (std::size_t host = 0; host < hosts_.size(); ++host) {
      // The term of a host of one rank has not been weighed yet.
      const double weight = hosts_[host].size() == 1 ? job.reduction.weight_of(hosts_[host][0]) : 1;
      terms_.push_back({home_sum(job, 0).data(), weight});
      if (host != home_) group.receive(delegates_[host], job.buffer(host, job.output.size()));
    }
    return group.run_round(task, [&, this](std::span<const Receive> arrived) {
      group.memory().fold(job.reduction, terms_with(arrived, home_), group.size(), job.output);
    });
  }

  bool all_gather(Group& group, Task& task, Parts parts) override {
    if (!sums_by_host(group)) return Route::all_gather(group, task, parts);
    const auto part = [&](int owner) { return owner == nobody ? std::span<std::byte>() : parts(owner); };
    for (std::size_t host = 0; host < hosts_.size(); ++host) {
      if (host != home_) group.send(delegates_[host], parts(group.rank()));
    }
    for (std::size_t turn = 1; turn < turns(); ++turn)
      group.receive(client(turn, seat_), part(client(turn, seat_)));
    if (!group.run_round(task)) return false;
    for (std::size_t turn = 0; turn < turns(); ++turn) {
      for (std::size_t seat = 0; seat < home().size(); ++seat) {
        if (seat == seat_) continue;
        group.send(home()[seat], part(client(turn, seat_)));
        group.receive(home()[seat], part(client(turn, seat)));
      }
      group.transfer();
    }
    return true;
  }

  /// With one host, or one rank on each, there is nothing to save.
  bool sums_by_host(const Group& group) override {
    if (hosts_.empty()) plan(group);
    return hosts_.size() > 1 && std::ssize(hosts_) < group.size();
  }

  [[nodiscard]] std::unique_ptr<Route> another() const override {
    return std::make_unique<HostRoute>(host_by_world_rank_);
  }

 private:
  static constexpr int nobody = -1;

  bool staged(const Group& group, const Scatter& job) {
    return sums_by_host(group) && job.reduction.in_stages;
  }

  GRADWIRE_COLD void plan(const Group& group) {
    const auto host_of = [&](int rank) {
      return host_by_world_rank_[static_cast<std::size_t>(group.world_rank(rank))];
    };
    for (int rank = 0; rank < group.size(); ++rank) {
      std::size_t host = 0;
      while (host < hosts_.size() && host_of(hosts_[host].front()) != host_of(rank)) ++host;
      if (host == hosts_.size()) hosts_.emplace_back();
      if (rank == group.rank()) {
        home_ = host;
        seat_ = hosts_[host].size();
      }
      hosts_[host].push_back(rank);
    }
    // A host deals its own ranks, and then all others, to its ranks in turn.
    for (const std::vector<int>& host : hosts_) {
      std::vector<int> clients = host;
      for (int rank = 0; rank < group.size(); ++rank) {
        if (host_of(rank) != host_of(host.front())) clients.push_back(rank);
      }
      const auto place = static_cast<std::size_t>(std::ranges::find(clients, group.rank()) - clients.begin());
      delegates_.push_back(host[place % host.size()]);
      if (&host == &home()) clients_ = std::move(clients);
    }
    clients_.resize(round_up(clients_.size(), home().size()), nobody);
    terms_.reserve(static_cast<std::size_t>(group.size()));
  }

  [[nodiscard]] const std::vector<int>& home() const { return hosts_[home_]; }
  [[nodiscard]] std::size_t turns() const { return clients_.size() / home().size(); }
  /// For whom a rank of this host acts. In turn 0 that is itself.
  [[nodiscard]] int client(std::size_t turn, std::size_t seat) const {
    return clients_[turn * home().size() + seat];
  }

  /// A chunk's room starts with so many buffers for what arrives, and goes on with a sum for each turn.
  [[nodiscard]] std::size_t inboxes() const { return std::max(home().size(), hosts_.size()); }

  static std::span<const std::byte> part_of(const Scatter& job, int owner) {
    return owner == nobody ? std::span<const std::byte>() : job.part(owner);
  }

  [[nodiscard]] std::span<std::byte> home_sum(const Scatter& job, std::size_t turn) const {
    return job.buffer(inboxes() + turn, part_of(job, client(turn, seat_)).size());
  }

  void sum_at_home(Group& group, const Scatter& job, std::size_t turn) {
    const std::span<const std::byte> own = part_of(job, client(turn, seat_));
    if (home().size() == 1) return group.memory().copy(own, home_sum(job, turn));
    terms_.clear();
    for (std::size_t seat = 0; seat < home().size(); ++seat) {
      terms_.push_back({own.data(), job.reduction.weight_of(home()[seat])});
      if (seat == seat_) continue;
      group.send(home()[seat], part_of(job, client(turn, seat)));
      group.receive(home()[seat], job.buffer(seat, own.size()));
    }
    group.borrow([&, this](std::span<const Receive> arrived) {
      group.memory().fold(job.reduction, terms_with(arrived, seat_), 1, home_sum(job, turn));
    });
  }

  /// Points all terms but the `own`-th at the messages that have arrived.
  std::span<const Term> terms_with(std::span<const Receive> arrived, std::size_t own) {
    for (std::size_t i = 0; i < arrived.size(); ++i)
      terms_[i < own ? i : i + 1].bytes = arrived[i].bytes.data();
    return terms_;
  }

  std::vector<int> host_by_world_rank_;
  std::vector<std::vector<int>> hosts_;  ///< The group's ranks on each.
  std::size_t home_ = 0;
  std::size_t seat_ = 0;        ///< This rank's place among those at home.
  std::vector<int> delegates_;  ///< This rank's, by host.
  std::vector<int> clients_;
  std::vector<Term> terms_;
};

}  // namespace gradwire::detail
