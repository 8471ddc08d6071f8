#pragma once

// A backend that wraps any other, and goes wrong in the n-th transfer of one rank, whatever its channel.

#include <atomic>
#include <gradwire/comm/backend.hpp>
#include <thread>

#include "support/checks.hpp"

namespace test {

enum class Fault : std::uint8_t {
  none,
  delay,    ///< The transfer begins late, well within the deadline.
  reorder,  ///< Its sends and its receives are made in reverse order.
  stall,    ///< It begins after the deadline.
  failure   ///< It throws.
};

/// One rank's plan. A server's threads share it.
struct Saboteur {
  static constexpr std::string_view cause = "the cable was cut";

  Fault fault = Fault::none;
  int target = 0;
  gw::Seconds timeout{60};
  std::atomic<int> transfers = 0;

  [[nodiscard]] bool has_struck() const { return fault != Fault::none && transfers > target; }

  /// Before each transfer. Returns whether to reorder it.
  bool strike() {
    if (transfers++ != target) return false;
    if (fault == Fault::failure) throw gw::Error(cause);
    if (fault == Fault::delay) std::this_thread::sleep_for(std::chrono::milliseconds(3));
    if (fault == Fault::stall) std::this_thread::sleep_for(1.5 * timeout);
    return fault == Fault::reorder;
  }
};

class FaultyWire final : public gw::detail::Wire {
 public:
  using Lane = gw::detail::Lane;
  using Ticket = gw::detail::Ticket;
  using Sends = std::span<const gw::Send>;

  FaultyWire(std::unique_ptr<Wire> inner, Saboteur& saboteur)
      : inner_(std::move(inner)), saboteur_(&saboteur) {}

  void transfer(Lane lane, Sends sends, std::span<const gw::Receive> receives,
                gw::Deadline& deadline) override {
    const bool reorder = saboteur_->strike();
    inner_->transfer(lane, arranged(sends, reorder), arranged(receives, reorder), deadline);
  }

  Ticket start(Sends sends, std::span<const gw::Receive> receives, gw::Deadline& deadline) override {
    const bool reorder = saboteur_->strike();
    return inner_->start(arranged(sends, reorder), arranged(receives, reorder), deadline);
  }

  void borrow(Lane lane, Sends sends, std::span<gw::Receive> receives, gw::Deadline& deadline,
              gw::detail::FunctionRef<void()> use) override {
    const bool reorder = saboteur_->strike();
    std::vector<gw::Receive> lent = arranged<gw::Receive>(receives, reorder);
    inner_->borrow(lane, arranged(sends, reorder), lent, deadline, [&] {
      std::ranges::copy(arranged<gw::Receive>(lent, reorder), receives.begin());
      use();
    });
  }

  void finish(Ticket ticket, gw::Deadline& deadline) override { inner_->finish(ticket, deadline); }
  int probe(Lane lane, std::span<const int> peers, gw::Deadline& deadline) override {
    return inner_->probe(lane, peers, deadline);
  }
  void add_absent(std::vector<int>& ranks) override { inner_->add_absent(ranks); }
  [[nodiscard]] bool sends_early() const override { return inner_->sends_early(); }
  bool progress() override { return inner_->progress(); }
  void bypass_cache(bool on) override { inner_->bypass_cache(on); }
  [[nodiscard]] gw::detail::Reach reach() const override { return inner_->reach(); }
  void heed_failure(const gw::Deadline& deadline) override { inner_->heed_failure(deadline); }
  void fail(const std::string& cause) override { inner_->fail(cause); }

 private:
  template <class Message>
  static std::vector<Message> arranged(std::span<const Message> messages, bool reversed) {
    return reversed ? std::vector(messages.rbegin(), messages.rend())
                    : std::vector(messages.begin(), messages.end());
  }

  std::unique_ptr<Wire> inner_;
  Saboteur* saboteur_;
};

class FaultyLink final : public gw::detail::Link {
 public:
  FaultyLink(gw::detail::Channel& world, int first_channel, Saboteur& saboteur)
      : inner_(&world.link()),
        patient_(world.wait_policy(), rank(), "the start of a trial"),
        first_channel_(first_channel),
        saboteur_(&saboteur) {
    inner_->next_channel = next_channel = first_channel + 1;
  }

  [[nodiscard]] int rank() const override { return inner_->rank(); }
  [[nodiscard]] int size() const override { return inner_->size(); }
  [[nodiscard]] int host_of(int rank) const override { return inner_->host_of(rank); }
  [[nodiscard]] std::shared_ptr<std::byte> allocate(std::size_t bytes) override {
    return inner_->allocate(bytes);
  }

  std::unique_ptr<gw::detail::Wire> open(int id, std::span<const int> members,
                                         gw::Deadline& deadline) override {
    inner_->next_channel = id + 1;
    return std::make_unique<FaultyWire>(inner_->open(id, members, id == first_channel_ ? patient_ : deadline),
                                        *saboteur_);
  }

 private:
  Link* inner_;
  gw::Deadline patient_;
  int first_channel_;
  Saboteur* saboteur_;
};

/// The ranks of `world` on new channels, whose failure leaves `world` whole. All call this together.
inline gw::AnyBackend faulty_backend(gw::AnyBackend& world, Saboteur& saboteur) {
  gw::detail::Channel& sound = world.channel();
  std::array id{sound.link().next_channel.load()};
  world.all_reduce(id, gw::Op::max);
  gw::AnyBackend faulty(std::make_shared<gw::detail::Channel>(
      std::make_shared<FaultyLink>(sound, id[0], saboteur), id[0], sound.group().members(),
      sound.host().route().another(), gw::detail::WaitPolicy({.timeout = saboteur.timeout})));
  world.barrier();
  return faulty;
}

}  // namespace test
