#pragma once

#include <gradwire/comm/transport/tcp/mesh.hpp>

#include "fuzz/target.hpp"

namespace fuzz {

/// A stream that gives its input in short pieces and then ends, and that swallows all that is written.
class ScriptedStream final : public gw::detail::TcpStream {
 public:
  explicit ScriptedStream(std::string_view input, gw::detail::Socket socket = {})
      : TcpStream(std::move(socket)), input_(input) {}

  bool flush() override { return true; }
  void write(std::span<const std::byte> /*head*/, std::span<const std::byte> /*body*/) override {}

  std::optional<std::size_t> read(std::span<std::byte> bytes) override {
    if (input_.empty()) return std::nullopt;
    const std::size_t count =
        input_.copy(reinterpret_cast<char*>(bytes.data()), std::min<std::size_t>(bytes.size(), 19));
    input_.remove_prefix(count);
    return count;
  }

 private:
  std::string_view input_;
};

template <class Form>
std::string bytes_of(const Form& form) {
  return {reinterpret_cast<const char*>(&form), sizeof form};
}

/// Whatever a rank sends to rank 0, or rank 0 to another, stays within the memory of the receives, and ends
/// as a connection that has ended.
inline constexpr Target frames{
    [] {
      using gw::detail::Frame;
      Seeds seeds;
      for (const auto [from, to] : {std::array{1, 0}, {1, 2}, {0, 1}, {2, 1}}) {
        std::string all;
        for (std::uint8_t kind = 0; kind <= static_cast<std::uint8_t>(Frame::Kind::heartbeat); ++kind) {
          Frame frame{
              .kind = static_cast<Frame::Kind>(kind), .from = from, .to = to, .channel = 1, .offset = 2};
          if (frame.kind == Frame::Kind::data || frame.kind == Frame::Kind::failure) frame.length = 40;
          if (frame.kind == Frame::Kind::wait) frame.length = sizeof(gw::detail::Wait);
          all += bytes_of(frame) + std::string(frame.length, '\0');
        }
        seeds.push_back(all);
      }
      return seeds;
    },
    [](std::string_view input) {
      for (const int rank : {0, 1}) {
        gw::detail::Connections made{.rank = rank, .streams = decltype(made.streams)(3)};
        const int sender = 1 - rank;
        made.streams[static_cast<std::size_t>(sender)].push_back(std::make_unique<ScriptedStream>(input));
        if (rank == 0) made.streams[2].push_back(std::make_unique<ScriptedStream>(input));
        if (rank == 0) made.relayed = {{1, 2}};
        gw::detail::Mesh mesh(std::move(made), gw::Seconds(1));
        std::vector<std::byte> first(30), second(100);
        mesh.open(1);
        gw::detail::Conversation& with = *mesh.conversation(sender, 1);
        mesh.receive(with, gw::detail::Lane::collective, first, 1);
        mesh.send(with, gw::detail::Lane::direct, second, 1);
        mesh.pump();
        mesh.receive(with, gw::detail::Lane::collective, second, 2);
        require(mesh.peer(sender).ended, "a stream that has ended has left its rank alive");
        for (const gw::detail::Wait& wait : mesh.waits().all()) static_cast<void>(wait.describe());
      }
    }};

/// Only a whole `Hello` with this job's token is heard.
inline constexpr Target hello{
    [] {
      return Seeds{bytes_of(gw::detail::Hello{.greeting = gw::detail::Greeting::of_job("token")}),
                   "GET / HTTP/1.1\r\n"};
    },
    [](std::string_view input) {
      const gw::detail::Greeting own = gw::detail::Greeting::of_job("token");
      gw::detail::Handshake handshake(std::make_unique<ScriptedStream>(input));
      const bool heard = handshake.listen(own) == gw::detail::Handshake::State::heard;
      require(heard == (input.size() >= sizeof(gw::detail::Hello) && input.starts_with(bytes_of(own))),
              "a caller was misjudged");
      for (const gw::detail::Address& address : handshake.heard().card.addresses)
        require(!address.describe().empty() && address.for_system().length > 0, "an address has no form");
    }};

}  // namespace fuzz
