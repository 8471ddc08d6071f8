// A backend of one's own needs rank, size and transfer; Ring makes the collectives. This one passes messages
// between threads through a map of queues, where a real one would use its network.

#include <deque>
#include <gradwire/gradwire.hpp>
#include <iostream>
#include <map>
#include <mutex>
#include <thread>

namespace gw = gradwire;

struct PostOffice {
  std::mutex mutex;
  std::map<std::array<int, 3>, std::deque<std::vector<std::byte>>> boxes;  // By channel, sender and receiver.
};

struct Post {
  PostOffice& office;
  int self, ranks;

  [[nodiscard]] int rank() const { return self; }
  [[nodiscard]] int size() const { return ranks; }

  void transfer(int channel, std::span<const gw::Send> sends, std::span<const gw::Receive> receives,
                gw::Deadline& deadline) const {
    for (const auto& [peer, bytes] : sends) {
      const std::scoped_lock lock(office.mutex);
      office.boxes[{channel, self, peer}].emplace_back(bytes.begin(), bytes.end());
    }
    for (const gw::Receive& receive : receives) {
      while (!collect(channel, receive)) deadline.wait_for(receive.peer);
    }
  }

  [[nodiscard]] bool collect(int channel, const gw::Receive& receive) const {
    const std::scoped_lock lock(office.mutex);
    auto& box = office.boxes[{channel, receive.peer, self}];
    if (box.empty()) return false;
    std::ranges::copy(box.front(), receive.bytes.begin());
    box.pop_front();
    return true;
  }
};

void run_rank(Post post) {
  gw::Ring ring{post};
  std::array values{ring.rank() + 1};
  ring.all_reduce(values);
  if (ring.rank() == 0) std::cout << "1 + 2 + 3 = " << values[0] << '\n';
}

int main() {
  PostOffice office;
  std::thread second(run_rank, Post{office, 1, 3}), third(run_rank, Post{office, 2, 3});
  run_rank(Post{office, 0, 3});
  second.join();
  third.join();
}
