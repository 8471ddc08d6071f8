#pragma once

#include <algorithm>
#include <array>
#include <gradwire/comm/transport.hpp>
#include <map>
#include <mutex>
#include <set>
#include <stdexcept>

namespace test {

/// A user's transport that gives no more than the concept promises. It buffers nothing, so an algorithm that
/// counts on buffering hangs, and it throws when `transfer` gets what it was promised not to.
class StrictTransport {
 public:
  struct Network {
    std::mutex mutex;
    std::map<std::array<int, 3>, std::span<const std::byte>> offers;  // By channel, sender and receiver.
  };

  StrictTransport(Network& network, int rank, int size) : network_(&network), rank_(rank), size_(size) {}

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }

  void transfer(int channel, std::span<const gradwire::Send> sends,
                std::span<const gradwire::Receive> receives, gradwire::Deadline& deadline) {
    check(sends);
    check(receives);
    std::unique_lock lock(network_->mutex);
    auto& offers = network_->offers;
    const auto wait_for = [&](int peer) {
      lock.unlock();
      try {
        deadline.wait_for(peer);
      } catch (...) {
        lock.lock();
        for (const gradwire::Send& send : sends) offers.erase({channel, rank_, send.peer});
        throw;
      }
      lock.lock();
    };

    for (const gradwire::Send& send : sends) offers[{channel, rank_, send.peer}] = send.bytes;
    for (const gradwire::Receive& receive : receives) {
      const std::array key{channel, receive.peer, rank_};
      while (!offers.contains(key)) wait_for(receive.peer);
      if (offers[key].size() != receive.bytes.size())
        throw std::logic_error("a receive does not match its send");
      std::ranges::copy(offers[key], receive.bytes.begin());
      offers.erase(key);
    }
    for (const gradwire::Send& send : sends) {
      while (offers.contains({channel, rank_, send.peer})) wait_for(send.peer);
    }
  }

 private:
  template <class Message>
  void check(std::span<const Message> messages) const {
    std::set<int> peers;
    for (const Message& message : messages) {
      const bool valid =
          message.peer >= 0 && message.peer < size_ && message.peer != rank_ && !message.bytes.empty();
      if (!valid || !peers.insert(message.peer).second)
        throw std::logic_error("transfer's contract was broken");
    }
  }

  Network* network_;
  int rank_;
  int size_;
};

}  // namespace test
