// What two ranks say first on each connection.

#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <memory>
#include <random>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "gradwire/comm/transport/tcp/stream.hpp"
#include "gradwire/core/random.hpp"
#include "gradwire/core/version.hpp"

namespace gradwire::detail {

/// It has this form in every version and byte order, so that ranks which differ in those can say so.
struct Greeting {
  static constexpr std::array<char, 8> usual_magic{'g', 'r', 'a', 'd', 'w', 'i', 'r', 'e'};

  std::array<char, 8> magic = usual_magic;
  std::array<std::uint8_t, 16> job{};
  /// The last number counts changes to what ranks send between two releases.
  std::array<std::uint8_t, 4> version{GRADWIRE_VERSION_MAJOR, GRADWIRE_VERSION_MINOR, GRADWIRE_VERSION_PATCH,
                                      2};
  std::array<std::uint8_t, 4> byte_order = std::bit_cast<std::array<std::uint8_t, 4>>(0x0102'0304U);

  /// The same in every byte order.
  static std::uint64_t hash_of(std::string_view token, std::uint64_t hash) {
    for (const char c : token) hash = derive(hash, static_cast<std::uint8_t>(c));
    return hash;
  }

  GRADWIRE_COLD static Greeting of_job(std::string_view token) {
    Greeting greeting;
    for (std::size_t place = 0; place < greeting.job.size(); ++place)
      greeting.job[place] = static_cast<std::uint8_t>(hash_of(token, place));
    return greeting;
  }

  [[nodiscard]] bool fits(const Greeting& other) const {
    return version == other.version && byte_order == other.byte_order;
  }

  GRADWIRE_COLD [[noreturn]] void refuse(const Greeting& other, const Address& where) const {
    const std::string who = text("the rank at ", where.describe());
    if (version == other.version)
      throw Mismatch(
          text(who, " has another byte order than this one. Run all ranks on processors of one kind."));
    throw Mismatch(text(who, " has gradwire ", other.describe_version(), ", and this one has ",
                        describe_version(), ". Build all ranks with the same version."));
  }

 private:
  [[nodiscard]] std::string describe_version() const {
    return text(+version[0], ".", +version[1], ".", +version[2], " (protocol ", +version[3], ")");
  }
};

/// Where a rank can be dialed.
struct Card {
  std::uint64_t machine = 0;
  /// The first is where rank 0 saw it, with the port on which it listens, or 0. The others are its
  /// interfaces, as far as they have that port.
  std::array<Address, 8> addresses{};

  void list(std::vector<Address> interfaces, std::uint32_t port) {
    interfaces.insert(interfaces.begin(), Address());
    for (std::size_t i = 0; i < std::min(interfaces.size(), addresses.size()); ++i)
      addresses[i] = interfaces[i].with_port(port);
  }
};

/// It is never 0.
inline std::uint64_t draw_run_id() {
  std::random_device random;
  return derive(random(), random()) | 1U;
}

struct Hello {
  /// In place of a rank: a dialer leaves its own to rank 0, or a listener has no place for the dialer.
  static constexpr int none = -1;

  Greeting greeting;
  std::int32_t from = none, to = none, size = 0;
  std::uint32_t stream = 0;  ///< Which of the pair's connections this is.
  std::uint64_t run = 0;     ///< Drawn by rank 0 once all have come, and 0 before that.
  Card card{};
};
static_assert(std::has_unique_object_representations_v<Hello>, "padding would carry stray memory");

/// A new connection, until the other end's `Hello` has come.
class Handshake {
 public:
  enum class State : std::uint8_t {
    pending,
    heard,
    hung_up,
    stranger,  ///< It lacks the secret or the token, or is no rank at all.
    misfit     ///< It belongs to the job, but only its `Greeting` can be read.
  };

  explicit Handshake(std::unique_ptr<TcpStream> stream) : stream_(std::move(stream)) {}

  State listen(const Greeting& own) {
    const std::span<std::byte> all = std::as_writable_bytes(std::span(&heard_, 1));
    while (filled_ < all.size()) {
      const std::optional<std::size_t> got = stream_->read(all.subspan(filled_));
      stream_->flush();
      if (!got) return stream_->garbled() ? State::stranger : State::hung_up;
      if (*got == 0) return State::pending;
      filled_ += *got;
      if (heard_.greeting.magic != own.magic) return State::stranger;
      if (filled_ < sizeof own) continue;
      if (heard_.greeting.job != own.job) return State::stranger;
      if (!own.fits(heard_.greeting)) return State::misfit;
    }
    return State::heard;
  }

  /// Says `hello` if the stream is ready and has not said it yet.
  void say(const Hello& hello) {
    if (!said_ && stream_->flush()) {
      stream_->write({}, std::as_bytes(std::span(&hello, 1)));
      said_ = true;
    }
  }

  /// A rank of another job then fails at once. It would take a mere hang-up for a rank 0 that is not up yet.
  void turn_away() const {
    static_cast<void>(stream_->socket().write(std::as_bytes(std::span("turned away"))));
  }

  [[nodiscard]] const Hello& heard() const { return heard_; }
  [[nodiscard]] const Socket& socket() const { return stream_->socket(); }
  std::unique_ptr<TcpStream> take() { return std::move(stream_); }

 private:
  std::unique_ptr<TcpStream> stream_;
  Hello heard_{};
  std::size_t filled_ = 0;
  bool said_ = false;
};

}  // namespace gradwire::detail
