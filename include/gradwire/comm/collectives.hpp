#pragma once

#include <memory>
#include <span>
#include <utility>

#include "gradwire/comm/routes.hpp"

namespace gradwire::detail {

/// A channel's collectives over one kind of memory. They count on ranks having agreed on the call.
class Collectives {
 public:
  Collectives(Group group, std::unique_ptr<Route> route)
      : group_(std::move(group)), route_(std::move(route)) {}

  [[nodiscard]] const Group& group() const { return group_; }
  Group& group() { return group_; }
  [[nodiscard]] const Route& route() const { return *route_; }

  void copy(std::span<const std::byte> from, std::span<std::byte> to) const {
    group_.memory().copy(from, to);
  }

  // With one rank, reductions ignore their weights.

  void reduce_scatter(const Scatter& job) {
    alone() ? copy(job.input, job.output) : reduce_scatter(job, [](Range /*window*/) {});
  }

  /// Among two or more ranks.
  void reduce_scatter(const Scatter& job, AfterWindow then) { route_->reduce_scatter(group_, job, then); }

  void all_reduce(std::span<std::byte> data, const Reduction& reduction) {
    if (!alone()) route_->all_reduce(group_, data, reduction);
  }

  void all_gather(Parts parts) {
    if (!alone()) route_->all_gather(group_, parts);
  }

  void all_gather(std::span<std::byte> data, const Partition& bytes) {
    if (!alone()) route_->complete(group_, data, bytes);
  }

  void all_to_all(ReadParts outgoing, Parts incoming) { Route::all_to_all(group_, outgoing, incoming); }

  // These two are complete after `finish`. Work in between goes on while the network is busy.

  Ticket start_all_gather(Parts parts) { return alone() ? 0 : route_->start_all_gather(group_, parts); }
  Ticket start_all_to_all(ReadParts outgoing, Parts incoming) {
    return Route::start_all_to_all(group_, outgoing, incoming);
  }
  void finish(Ticket ticket) { group_.finish(ticket); }

  void broadcast(std::span<std::byte> data, int root) {
    if (!alone()) route_->broadcast(group_, data, root);
  }

 private:
  [[nodiscard]] bool alone() const { return group_.size() == 1; }

  Group group_;
  std::unique_ptr<Route> route_;
};

}  // namespace gradwire::detail
