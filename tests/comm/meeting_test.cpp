// How ranks find each other over TCP, and keep others out.

#include <gradwire/comm/threads.hpp>
#include <gradwire/tcp.hpp>
#include <mutex>

#include "support/checks.hpp"
#include "support/ports.hpp"

using gw::detail::Hello;
using gw::detail::Socket;
using test::check_error;

namespace {

const std::string secret = "0123456789abcdef";

/// A job on a free port of loopback.
struct Site {
  int port = test::free_port();
  int ranks = 2;
  bool encrypt = true;
  std::mutex mutex{};
  std::string warnings{};

  [[nodiscard]] gw::TcpOptions options(std::optional<int> rank) const {
    return {"127.0.0.1:" + std::to_string(port), rank, ranks, secret, encrypt};
  }

  gw::Tcp join(const gw::TcpOptions& where, double seconds = 20) {
    return gw::Tcp(where, {.timeout = gw::Seconds(seconds), .log = [this](std::string_view line) {
                             const std::scoped_lock lock(mutex);
                             warnings += line;
                           }});
  }

  /// Joins, checks that all ranks are there once, and returns this one.
  int run(std::optional<int> rank) {
    gw::Tcp world = join(options(rank));
    std::array seen{1 << world.rank()};
    world.all_reduce(seen);
    CHECK(seen[0] == (1 << ranks) - 1);
    return world.rank();
  }

  /// Rank 1 comes once `disturb` has returned.
  void run_after(const std::function<void()>& disturb) {
    gw::run_threads(2, [&](gw::Threads& threads) {
      if (threads.rank() == 1) disturb();
      run(threads.rank());
    });
  }
};

void poll_until(gw::detail::Poller& poller, const std::function<bool()>& done) {
  for (int tries = 0; poller.collect(), !done(); ++tries) {
    REQUIRE(tries < 4000);
    poller.sleep(std::chrono::milliseconds(5));
  }
}

/// Once somebody listens there.
Socket call(int port, gw::detail::Poller& poller) {
  Socket socket;
  poll_until(poller, [&] {
    const int error = socket.is_open() ? socket.connect_error() : ECONNREFUSED;
    if (error != 0 && error != EINPROGRESS) {
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
      socket = Socket::connect(test::loopback(port), poller);
    }
    return error == 0;
  });
  return socket;
}

/// All that comes until the other end hangs up.
std::string rest_of(const Socket& socket, gw::detail::Poller& poller) {
  std::string all;
  poll_until(poller, [&] {
    std::array<char, 1024> piece{};
    const std::optional<std::size_t> got = socket.read(std::as_writable_bytes(std::span(piece)));
    all.append(piece.data(), got.value_or(0));
    return !got;
  });
  return all;
}

/// Says `hello` under TLS, and returns the answer.
Hello greet(int port, const Hello& hello) {
  gw::detail::Poller poller;
  gw::detail::Handshake handshake(
      gw::detail::secured_streams(secret, true)(call(port, poller), gw::detail::Side::dialer));
  poll_until(poller, [&] {
    handshake.say(hello);
    return handshake.listen(hello.greeting) != gw::detail::Handshake::State::pending;
  });
  return handshake.heard();
}

}  // namespace

TEST_CASE("ranks come in any order, and those that give none take what is left") {
  for (const bool encrypt : {true, false}) {
    Site site{.ranks = 5, .encrypt = encrypt};
    gw::run_threads(5, [&](gw::Threads& threads) {
      if (threads.rank() == 0) std::this_thread::sleep_for(std::chrono::milliseconds(30));
      CHECK(site.run(threads.rank()) == threads.rank());
      const int second = site.run(threads.rank() == 4 ? std::optional(1) : std::nullopt);
      CHECK((second == 1) == (threads.rank() == 4));
    });
    CHECK(site.warnings.empty());
  }
}

TEST_CASE("spaces and a line end around the secret do not count") {
  Site site;
  gw::run_threads(2, [&](gw::Threads& threads) {
    gw::TcpOptions typed = site.options(threads.rank());
    if (threads.rank() == 1) typed.secret = " " + secret + "\r\n";
    CHECK(site.join(typed).size() == 2);
  });
}

TEST_CASE("a rank that never comes to the meeting is named, and so is what keeps rank 0 away") {
  Site site;
  check_error<gw::Timeout>([&] { site.join(site.options(0), 0.1); },
                           {"rank 0 waited in the meeting", "for rank 1"});
  check_error<gw::Timeout>([&] { site.join(site.options(1), 0.1); },
                           {"\"127.0.0.1\", port", "for rank 0", "Connection refused"});
}

TEST_CASE("a port that is taken is an error that says what to do") {
  const test::Listener holder;
  Site site{.port = holder.port};
  check_error([&] { site.join(site.options(0)); }, {"cannot listen", "GRADWIRE_PORT"});
}

TEST_CASE("a rank with another secret, or that does not encrypt alike, is turned away, and the job goes on") {
  for (const bool encrypt : {true, false}) {
    Site site{.encrypt = encrypt};
    site.run_after([&] {
      for (const int difference : {0, 1, 2}) {
        gw::TcpOptions other = site.options(1);
        other.secret =
            std::array{secret + "x", std::string(), secret}.at(static_cast<std::size_t>(difference));
        other.encrypt = encrypt != (difference == 2);
        check_error<gw::PeerFailure>([&] { site.join(other); }, {"turned away", "secret"});
      }
    });
    CHECK(site.warnings ==
          "gradwire: rank 0 turned away a caller from 127.0.0.1 that lacks this job's secret or token.");
  }
}

TEST_CASE("stray clients get no data, and silent ones take up a fixed number of places") {
  for (const bool encrypt : {true, false}) {
    Site site{.encrypt = encrypt};
    gw::detail::Poller poller;
    std::vector<Socket> silent;
    site.run_after([&] {
      for (const std::string& words : {std::string("GET / HTTP/1.1\r\n\r\n"), std::string(100, '\xff')}) {
        const Socket stray = call(site.port, poller);
        CHECK(stray.write(std::as_bytes(std::span(words))) == words.size());
        CHECK(rest_of(stray, poller).size() < 20);
      }
      for (std::size_t i = 0; i <= gw::detail::Acceptor::most_callers; ++i)
        silent.push_back(call(site.port, poller));
      CHECK(rest_of(silent[0], poller).empty());
    });
  }
}

TEST_CASE("a process with a rank that is taken, or another number of ranks, fails alone") {
  Site site{.ranks = 3};
  gw::run_threads(3, [&](gw::Threads& threads) {
    if (threads.rank() == 2) {
      gw::TcpOptions other = site.options(2);
      other.ranks = 4;
      check_error<gw::Mismatch>([&] { site.join(other); }, {"told of 4 ranks, and rank 0 of 3"});
      // This takes rank 1's place and hangs up, until rank 1 has come.
      while (greet(site.port, {.greeting = gw::detail::Greeting::of_job(""), .from = 1, .size = 3}).to !=
             Hello::none) {
      }
      check_error<gw::Mismatch>([&] { site.join(site.options(1)); }, {"no place for rank 1"});
    }
    for (bool joined = false; !joined;) {
      try {
        joined = site.run(threads.rank()) >= 0;
      } catch (const gw::Mismatch&) {
        REQUIRE(threads.rank() == 1);
      }
    }
  });
  CHECK(site.warnings.find("rank 0 of 3 turned away rank 2 of 4") != std::string::npos);
}

TEST_CASE("ranks of different versions or byte orders say so") {
  for (const bool same_version : {true, false}) {
    Site site;
    Hello other{.greeting = gw::detail::Greeting::of_job(""), .from = 1, .size = 2};
    same_version ? std::ranges::reverse(other.greeting.byte_order),
        void()   : void(other.greeting.version = {9, 8, 7, 6});
    const std::string words =
        same_version ? "another byte order" : "has gradwire 9.8.7 (protocol 6), and this one has";
    gw::run_threads(2, [&](gw::Threads& threads) {
      if (threads.rank() == 0) return check_error<gw::Mismatch>([&] { site.run(0); }, {words});
      CHECK(greet(site.port, other).greeting.fits({}));
    });

    test::Listener listener;
    Site old{.port = listener.port};
    gw::run_threads(2, [&](gw::Threads& threads) {
      if (threads.rank() == 1) return check_error<gw::Mismatch>([&] { old.run(1); }, {words});
      gw::detail::Acceptor acceptor(std::move(listener.socket), gw::detail::secured_streams(secret, true));
      const auto serve = [&] {
        acceptor.advance(
            other, [](gw::detail::Handshake& /*caller*/) {}, [](const gw::detail::Address& /*from*/) {});
        return false;
      };
      CHECK_THROWS_AS(poll_until(listener.poller, serve), gw::Mismatch);
    });
  }
}

TEST_CASE("a listener that lacks the secret gets no greeting, with or without encryption") {
  for (const bool encrypt : {true, false}) {
    test::Listener listener;
    Site site{.port = listener.port, .encrypt = encrypt};
    gw::run_threads(2, [&](gw::Threads& threads) {
      if (threads.rank() == 1) return check_error<gw::PeerFailure>([&] { site.run(1); }, {"turned away"});
      Socket caller;
      poll_until(listener.poller, [&] { return (caller = listener.socket.accept()).is_open(); });
      // It plays back what it hears, which would pass for a rank if the proof were a fixed token.
      std::string heard;
      poll_until(listener.poller, [&] {
        std::array<char, 1024> piece{};
        const std::optional<std::size_t> got = caller.read(std::as_writable_bytes(std::span(piece)));
        heard.append(piece.data(), caller.write(std::as_bytes(std::span(piece).first(got.value_or(0)))));
        return !got;
      });
      CHECK(heard.starts_with("\x16\x03"));  // A handshake record of TLS.
    });
  }
}

TEST_CASE("a flood of silent callers pushes out its own calls, and not those of a host with two ranks") {
  test::Listener listener;
  gw::detail::Acceptor acceptor(std::move(listener.socket), gw::detail::PlainStream::make);
  std::vector<Socket> callers;
  const auto call_from = [&](std::uint8_t host) {
    const int descriptor = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
    gw::detail::SocketAddress from = gw::detail::Address::v4({127, 0, 0, host}).for_system(),
                              to = test::loopback(listener.port).for_system();
    REQUIRE(bind(descriptor, from.raw(), from.length) == 0);
    static_cast<void>(connect(descriptor, to.raw(), to.length));
    callers.emplace_back(descriptor, listener.poller);
    poll_until(listener.poller, [&] { return callers.back().connect_error() == 0 && acceptor.is_behind(); });
    acceptor.advance(
        {}, [](gw::detail::Handshake& /*caller*/) {}, [](const gw::detail::Address& /*from*/) {});
  };
  for (std::size_t i = 0; i < gw::detail::Acceptor::most_callers; ++i) call_from(2);
  for (int rank = 0; rank < 2; ++rank) call_from(3);
  CHECK(rest_of(callers[0], listener.poller).empty());
  CHECK(rest_of(callers[1], listener.poller).empty());
}

TEST_CASE("a pair connects in whichever direction works, and rank 0 relays where neither does") {
  const int port = test::free_port();
  gw::run_threads(5, [&](gw::Threads& threads) {
    gw::detail::MeetingPoint point = test::point_at(port, threads.rank(), 5);
    point.listens = threads.rank() % 2 == 0;
    const gw::detail::Connections made = gw::detail::Rendezvous::meet(point, gw::detail::WaitPolicy({}));
    for (int other = 0; other < 5; ++other) {
      const bool direct = other != threads.rank() && (point.listens || other % 2 == 0);
      CHECK(made.streams.at(static_cast<std::size_t>(other)).size() == (direct ? 1 : 0));
    }
    if (threads.rank() == 0) CHECK(made.relayed == std::vector{std::pair{1, 3}});
    threads.barrier();
  });
}
