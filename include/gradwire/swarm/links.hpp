#pragma once

#include <algorithm>
#include <memory>
#include <numeric>
#include <utility>
#include <vector>

#include "gradwire/comm/transport/tcp/wire.hpp"
#include "gradwire/swarm/node.hpp"

namespace gradwire::detail {

/// One membership as ranks. Its channels open without a message, and fail once the members begin to change.
class MembershipLink final : public Link {
 public:
  GRADWIRE_COLD MembershipLink(ChangingWorld& world, Node& node, Membership membership)
      : world_(&world),
        engine_(node.engine()),
        membership_(std::move(membership)),
        rank_(static_cast<int>(std::ranges::find(membership_.members, node.id()) -
                               membership_.members.begin())) {
    node.use([&, this] {
      for (const MemberId member : membership_.members) {
        const auto contact = node.contacts().find(member);
        machines_.push_back(
            (contact != node.contacts().end() ? contact->second.card : node.switchboard().card()).machine);
      }
    });
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return static_cast<int>(machines_.size()); }
  [[nodiscard]] int host_of(int rank) const override {
    return static_cast<int>(std::ranges::find(machines_, machines_[static_cast<std::size_t>(rank)]) -
                            machines_.begin());
  }
  [[nodiscard]] ChangingWorld* changing_world() const override { return world_; }

  GRADWIRE_COLD std::unique_ptr<Wire> open(int id, std::span<const int> members,
                                           Deadline& /*deadline*/) override {
    constexpr std::size_t window_bytes = 8 << 20;
    std::vector<int> peers(members.begin(), members.end());
    std::erase(peers, rank_);
    return std::make_unique<TcpWire>(
        engine_, membership_.number * channels_per_membership + static_cast<std::uint32_t>(id),
        std::move(peers), membership_.members, window_bytes);
  }

 private:
  ChangingWorld* world_;
  std::shared_ptr<ProgressEngine> engine_;
  Membership membership_;
  int rank_;
  std::vector<std::uint64_t> machines_;
};

/// A world of one rank.
class SoloLink final : public Link {
 public:
  [[nodiscard]] int rank() const override { return 0; }
  [[nodiscard]] int size() const override { return 1; }
  [[nodiscard]] int host_of(int /*rank*/) const override { return 0; }

  std::unique_ptr<Wire> open(int /*id*/, std::span<const int> /*members*/, Deadline& /*deadline*/) override {
    return std::make_unique<SoloWire>();
  }

 private:
  struct SoloWire final : Wire {
    void transfer(Lane /*lane*/, std::span<const Send> /*sends*/, std::span<const Receive> /*receives*/,
                  Deadline& /*deadline*/) override {}
    [[nodiscard]] Reach reach() const override { return Reach::process; }
    void fail(const std::string& /*cause*/) override {}
  };
};

}  // namespace gradwire::detail
