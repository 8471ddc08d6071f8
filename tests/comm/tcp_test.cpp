// What is particular to messages over TCP. The rest is in the conformance suite.

#include <algorithm>
#include <atomic>
#include <gradwire/comm/threads.hpp>
#include <gradwire/tcp.hpp>
#include <numeric>
#include <random>

#include "support/checks.hpp"
#include "support/ports.hpp"
#include "support/processes.hpp"

using test::check_error;

namespace {

/// Only rank 0 listens, so it relays for all others.
void on_a_star(int ranks, const std::function<void(std::optional<gw::AnyBackend>&)>& body,
               double timeout_of_rank_0 = 20) {
  const int port = test::free_port();
  gw::run_threads(ranks, [&](gw::Threads& threads) {
    gw::detail::MeetingPoint point = test::point_at(port, threads.rank(), ranks);
    point.listens = false;
    const gw::Seconds timeout(threads.rank() == 0 ? timeout_of_rank_0 : 20);
    std::optional<gw::AnyBackend> world(
        gw::detail::tcp_world(point, gw::detail::WaitPolicy({.timeout = timeout})));
    body(world);
  });
}

std::vector<std::byte> random_bytes(std::size_t count, std::mt19937& random) {
  std::vector<std::byte> bytes(count);
  std::ranges::generate(bytes, [&] { return static_cast<std::byte>(random()); });
  return bytes;
}

}  // namespace

TEST_CASE("an inbox restores a lane's bytes, in whatever order they and their receives come") {
  constexpr std::size_t allowance = 4096, total = 50'000;
  for (unsigned seed = 0; seed < 20; ++seed) {
    std::mt19937 random(seed);
    const std::vector<std::byte> sent = random_bytes(total, random);
    std::vector<std::byte> received(total);
    gw::detail::Outbox outbox(allowance);
    gw::detail::Inbox inbox(allowance);
    outbox.add(sent, 1);
    std::vector<gw::detail::Range> under_way;
    for (std::size_t expected = 0; expected < total || inbox.owes(1);) {
      if (const std::size_t length = outbox.next(1 + random() % 700).size(); length > 0) {
        under_way.push_back({outbox.sent(), outbox.sent() + length});
        outbox.advance(length);
      }
      if (random() % 8 == 0 && expected < total) {
        const std::size_t length = std::min<std::size_t>(1 + random() % (500U << seed % 5), total - expected);
        outbox.take_credit(inbox.expect(std::span(received).subspan(expected, length), 1).value_or(0));
        expected += length;
      }
      if (under_way.empty()) continue;
      gw::detail::Range& frame = under_way[random() % under_way.size()];
      const std::span<std::byte> place = inbox.place_for(frame.begin, 1 + random() % frame.size());
      REQUIRE(!place.empty());
      std::ranges::copy(std::span(sent).subspan(frame.begin, place.size()), place.begin());
      inbox.note_arrival(frame.begin, place.size());
      frame.begin += place.size();
      std::erase_if(under_way, [](const gw::detail::Range& each) { return each.empty(); });
    }
    CHECK(received == sent);
    CHECK(inbox.place_for(total + allowance, 1).empty());
    CHECK(inbox.place_for(total - 1, 1).empty());
  }
}

TEST_CASE("a TLS stream keeps its bytes through changes of its key") {
  using gw::detail::Side;
  using gw::detail::TcpStream;
  test::Listener listener;
  const auto context = std::make_shared<const gw::detail::TlsContext>("a secret", "a purpose");
  const auto dialed = gw::detail::Socket::connect(test::loopback(listener.port), listener.poller);
  listener.poller.sleep(std::chrono::seconds(5));
  listener.poller.collect();
  const gw::detail::Socket accepted = listener.socket.accept();
  gw::detail::TlsSession writer(context, dialed, Side::dialer, 3), reader(context, accepted, Side::listener);
  std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  const std::vector<std::byte> sent = random_bytes(20 * TcpStream::longest_body, random);
  std::vector<std::byte> received(sent.size());
  for (std::size_t written = 0, read = 0; read < sent.size(); listener.poller.collect()) {
    if (written < sent.size() && writer.flush()) {
      writer.write({}, std::span(sent).subspan(written, TcpStream::longest_body));
      written += TcpStream::longest_body;
    }
    writer.flush();
    reader.flush();
    read += reader.read(std::span(received).subspan(read)).value();
  }
  CHECK(received == sent);
}

TEST_CASE("rank 0 relays while it is busy, and after its own last call") {
  for (const bool ends : {false, true}) {
    std::atomic<int> done = 0;
    on_a_star(3, [&](std::optional<gw::AnyBackend>& world) {
      std::optional<gw::AnyBackend> pair = world->split(world->rank() == 0 ? 0 : 1);
      if (world->rank() == 0) {
        pair.reset();
        if (ends) world.reset();
        test::wait_until([&] { return done == 2; });
        return;
      }
      std::vector<int> values(6 << 20, world->rank());
      pair->all_reduce(values);
      CHECK(std::ranges::count(values, 3) == std::ssize(values));
      ++done;
    });
  }
}

TEST_CASE("rank 0 relays past its deadline while the others have something to send") {
  on_a_star(
      3,
      [](std::optional<gw::AnyBackend>& world) {
        gw::AnyBackend pair = world->split(world->rank() == 0 ? 0 : 1);
        std::array sum{0};
        for (int step = 0; step < 30 && world->rank() > 0; ++step) {
          std::this_thread::sleep_for(std::chrono::milliseconds(50));
          pair.all_reduce(sum = {1});
        }
        CHECK(sum[0] == (world->rank() > 0 ? 2 : 0));
      },
      1);
}

TEST_CASE("a sender that runs ahead of its receiver is held back, and holds up no other channel") {
  constexpr int messages = 40'000;  // Twice the receiver's allowance.
  std::atomic<int> sent = 0;
  on_a_star(2, [&](std::optional<gw::AnyBackend>& world) {
    gw::AnyBackend other = world->split(0);
    std::array<int, 256> message{};
    if (world->rank() == 0) {
      std::thread sender([&] {
        for (; sent < messages; ++sent) world->send(std::array<int, 256>{sent}, 1);
      });
      other.barrier();
      other.barrier();
      return sender.join();
    }
    while (sent < messages / 3) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    for (int before = -1; std::exchange(before, sent) != sent;)
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
    other.barrier();
    other.barrier();
    CHECK(sent < messages / 2);
    int in_order = 0;
    for (int i = 0; i < messages; ++i) {
      world->recv(message, 0);
      in_order += message[0] == i ? 1 : 0;
    }
    CHECK(in_order == messages);
  });
}

TEST_CASE("a rank that sends something that is no frame is hung up on") {
  const int port = test::free_port();
  gw::run_threads(2, [&](gw::Threads& threads) {
    const gw::detail::MeetingPoint point = test::point_at(port, threads.rank(), 2);
    const gw::detail::WaitPolicy patient({.timeout = gw::Seconds(20)});
    if (threads.rank() == 0) {
      check_error<gw::PeerFailure>([&] { gw::AnyBackend(gw::detail::tcp_world(point, patient)).barrier(); },
                                   {"hung up on rank 1", "no rank sends"});
      return threads.barrier();
    }
    const gw::detail::Connections made = gw::detail::Rendezvous::meet(point, patient);
    const gw::detail::Frame frame{
        .kind = gw::detail::Frame::Kind::data, .from = 1, .channel = 1, .length = 1U << 31U};
    made.streams[0][0]->write(std::as_bytes(std::span(&frame, 1)), {});
    threads.barrier();
  });
}

TEST_CASE("a wait for the GPU ends when a peer has died, but not when one has finished") {
  on_a_star(3, [](std::optional<gw::AnyBackend>& joined) {
    const int rank = joined->rank();
    const auto run = [&] {
      const gw::AnyBackend world = *std::exchange(joined, std::nullopt);
      if (rank == 2) throw std::runtime_error("dying");
      gw::detail::Channel& channel = world.channel();
      if (rank == 0) channel.run("step", [&] { channel.wait_while([] { return true; }); });
    };
    if (rank == 1) return run();
    check_error<std::exception>(run, {rank == 0 ? "rank 2 has already ended" : "dying"});
  });
}
