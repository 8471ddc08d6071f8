// Ranks joined by TCP, and on one host by shared memory.

#pragma once

#include <algorithm>
#include <exception>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "gradwire/comm/channel.hpp"
#include "gradwire/comm/host_route.hpp"
#include "gradwire/comm/transport/shm/process_link.hpp"
#include "gradwire/comm/transport/tcp/wire.hpp"

namespace gradwire::detail {

class TcpLink final : public ProcessLink {
 public:
  GRADWIRE_COLD TcpLink(Connections made, const WaitPolicy& wait_policy)
      : ProcessLink(wait_policy),
        rank_(made.rank),
        hosts_(made.hosts),
        window_bytes_(window_for(made.longest_round_trip.count(), hosts_.size() - 1)),
        engine_(std::make_shared<ProgressEngine>(std::move(made), wait_policy.timeout)) {
    share_memory("TCP", -1);
  }

  TcpLink(const TcpLink&) = delete;
  TcpLink& operator=(const TcpLink&) = delete;
  GRADWIRE_COLD ~TcpLink() override {
    // A child of fork has no thread to join, so its copy of the engine is never destroyed.
    engine_->in_forked_child() ? reset_after_fork(engine_) : leave();
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return static_cast<int>(hosts_.size()); }
  [[nodiscard]] int host_of(int rank) const override { return hosts_[static_cast<std::size_t>(rank)]; }
  [[nodiscard]] const std::vector<int>& hosts() const { return hosts_; }

  GRADWIRE_COLD void announce(const Wait& wait) override {
    engine_->use([&, this](Mesh& mesh) {
      mesh.waits().update(wait);
      for (int peer = 0; peer < size(); ++peer) {
        if (!mesh.peer(peer).ended)
          mesh.notify(mesh.frame_to(peer, Frame::Kind::wait), std::as_bytes(std::span(&wait, 1)));
      }
      mesh.flush();
    });
  }

  GRADWIRE_COLD std::optional<std::vector<Wait>> announced() override {
    return engine_->use([](Mesh& mesh) {
      mesh.pump();
      return mesh.waits().all();
    });
  }

 private:
  /// Enough for 25 Gbit/s nearby, and for `long_link_rate` far away. More would only leave the cache.
  static std::size_t window_for(double round_trip, std::size_t peers) {
    const double nearby = std::min(0x2p20 * static_cast<double>(peers) + 3e9 * round_trip, 0x8p20);
    return static_cast<std::size_t>(std::clamp(long_link_rate * round_trip, nearby, 0x40p20));
  }

  GRADWIRE_COLD std::unique_ptr<NetworkWire> open_network(int id, std::span<const int> members) override {
    std::vector<int> peers(members.begin(), members.end());
    std::erase(peers, rank_);
    return std::make_unique<TcpWire>(engine_, static_cast<std::uint32_t>(id + 1), std::move(peers),
                                     all_ranks(hosts_.size()), window_bytes_);
  }

  /// A socket that is closed too early is reset, and its last data is lost. So this waits until every peer
  /// has had all, which takes a round trip, and on rank 0 until nobody needs the relay. After a failure it
  /// waits only a moment, since a peer may be stuck.
  GRADWIRE_COLD void leave() try {
    const bool unwinding = std::uncaught_exceptions() > exceptions_;
    const bool failed = engine_->use([&, this](Mesh& mesh) {
      for (int peer = 0; peer < size(); ++peer) {
        if (peer != rank_)
          mesh.notify(mesh.frame_to(peer, unwinding ? Frame::Kind::abort : Frame::Kind::goodbye,
                                    mesh.peer(peer).sent));
      }
      return unwinding || mesh.has_failed;
    });
    Deadline deadline(wait_policy(), rank_, "the end of its world");
    const auto first_dependent = [&](Mesh& mesh) {
      mesh.pump();
      if (std::exchange(mesh.has_relayed, false) && !unwinding) deadline.renew();
      return mesh.first_dependent();
    };
    while (const std::optional<int> peer = engine_->use(first_dependent)) {
      if (failed && deadline.waited() > std::min(Seconds(2), wait_policy().timeout / 4)) return;
      engine_->pause(*peer, deadline);
    }
  } catch (const std::exception&) {
    wait_policy().warn(rank_, cause_of(std::current_exception()));
  }

  int rank_;
  std::vector<int> hosts_;
  std::size_t window_bytes_;
  std::shared_ptr<ProgressEngine> engine_;
  int exceptions_ = std::uncaught_exceptions();
};

GRADWIRE_COLD inline std::unique_ptr<Channel> tcp_world(const MeetingPoint& point,
                                                        const WaitPolicy& wait_policy) {
  const auto link = std::make_shared<TcpLink>(Rendezvous::meet(point, wait_policy), wait_policy);
  return Channel::of_world(link, std::make_unique<HostRoute>(link->hosts()), wait_policy);
}

}  // namespace gradwire::detail
