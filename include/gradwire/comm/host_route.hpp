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
class HostRoute final : public DirectRoute {
 public:
  /// By rank in the world.
  explicit HostRoute(std::vector<int> hosts) : host_by_world_rank_(std::move(hosts)) {}

  void reduce_scatter(Group& group, const Scatter& job, AfterWindow then) override {
    if (flat(group) || !job.reduction.in_stages) return DirectRoute::reduce_scatter(group, job, then);
    const std::size_t length = chunk_length(group, job, static_cast<std::size_t>(group.size()));
    const std::size_t inboxes = std::max(home().size(), hosts_.size());
    const std::span<std::byte> buffers = room(group, length * (inboxes + turns()));
    const auto buffer = [&](std::size_t number, std::size_t bytes) {
      return buffers.subspan(number * length, bytes);
    };
    for (std::size_t i = 0; i * length < job.bytes.longest(); ++i) {
      const auto input = [&](int owner) {
        return owner == nobody ? std::span<const std::byte>() : job.chunk(owner, i, length);
      };
      const auto sum = [&](std::size_t turn) {
        return buffer(inboxes + turn, input(client(turn, seat_)).size());
      };
      for (std::size_t turn = 0; turn < turns(); ++turn)
        sum_at_home(group, job.reduction, turn, input, buffer, sum(turn));
      for (std::size_t turn = 1; turn < turns(); ++turn) {
        if (client(turn, seat_) != nobody) group.send(client(turn, seat_), sum(turn));
      }
      sum_over_hosts(group, job.reduction, sum(0), buffer, job.output_chunk(i, length));
      then({i * length, (i + 1) * length});
    }
  }

  void all_gather(Group& group, Parts parts) override {
    if (flat(group)) return DirectRoute::all_gather(group, parts);
    const auto part = [&](int owner) { return owner == nobody ? std::span<std::byte>() : parts(owner); };
    for (std::size_t host = 0; host < hosts_.size(); ++host) {
      if (host != home_) group.send(delegates_[host], parts(group.rank()));
    }
    for (std::size_t turn = 1; turn < turns(); ++turn)
      group.receive(client(turn, seat_), part(client(turn, seat_)));
    group.transfer();
    for (std::size_t turn = 0; turn < turns(); ++turn) {
      for (std::size_t seat = 0; seat < home().size(); ++seat) {
        if (seat == seat_) continue;
        group.send(home()[seat], part(client(turn, seat_)));
        group.receive(home()[seat], part(client(turn, seat)));
      }
      group.transfer();
    }
  }

  Ticket start_all_gather(Group& group, Parts parts) override {
    if (flat(group)) return DirectRoute::start_all_gather(group, parts);
    all_gather(group, parts);
    return 0;
  }

  [[nodiscard]] std::unique_ptr<Route> another() const override {
    return std::make_unique<HostRoute>(host_by_world_rank_);
  }

 private:
  static constexpr int nobody = -1;
  using Buffers = FunctionRef<std::span<std::byte>(std::size_t number, std::size_t bytes)>;

  /// With one host, or one rank on each, there is nothing to save.
  bool flat(const Group& group) {
    if (hosts_.empty()) plan(group);
    return hosts_.size() == 1 || std::ssize(hosts_) == group.size();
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

  void sum_at_home(Group& group, const Reduction& reduction, std::size_t turn, ReadParts input, Buffers inbox,
                   std::span<std::byte> sum) {
    terms_.clear();
    for (std::size_t seat = 0; seat < home().size(); ++seat) {
      terms_.push_back({input(client(turn, seat_)).data(), reduction.weight_of(home()[seat])});
      if (seat == seat_) continue;
      group.send(home()[seat], input(client(turn, seat)));
      group.receive(home()[seat], inbox(seat, sum.size()));
    }
    if (home().size() == 1) return group.memory().copy(input(client(turn, seat_)), sum);
    fold_arrivals(group, reduction, seat_, 1, sum);
  }

  /// The term of a host of one rank has not been weighed yet.
  void sum_over_hosts(Group& group, const Reduction& reduction, std::span<const std::byte> own, Buffers inbox,
                      std::span<std::byte> output) {
    terms_.clear();
    for (std::size_t host = 0; host < hosts_.size(); ++host) {
      terms_.push_back({own.data(), hosts_[host].size() == 1 ? reduction.weight_of(hosts_[host][0]) : 1});
      if (host != home_) group.receive(delegates_[host], inbox(host, output.size()));
    }
    fold_arrivals(group, reduction, home_, group.size(), output);
  }

  /// Runs the round, whose messages are all terms but the `own`-th.
  void fold_arrivals(Group& group, const Reduction& reduction, std::size_t own, int ranks,
                     std::span<std::byte> output) {
    group.borrow([&](std::span<const Receive> arrived) {
      for (std::size_t i = 0; i < arrived.size(); ++i)
        terms_[i < own ? i : i + 1].bytes = arrived[i].bytes.data();
      group.memory().fold(reduction, terms_, ranks, output);
    });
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
