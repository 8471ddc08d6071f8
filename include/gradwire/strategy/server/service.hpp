#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "gradwire/comm/packets.hpp"
#include "gradwire/step/replica_check.hpp"
#include "gradwire/strategy/server/centre.hpp"
#include "gradwire/strategy/server/server.hpp"
#include "gradwire/strategy/server/switchboard.hpp"

namespace gradwire::detail {

/// One rank's part in a strategy with servers: it finds its role, and sets up either a server or a line to
/// them.
template <Real T>
class Service {
 public:
  /// All ranks call this together. A server ignores `parameters`, and a worker `optimizer`.
  GRADWIRE_COLD Service(AnyBackend& world, const AnyParameters& parameters, Charter charter,
                        std::unique_ptr<ServerOptimizer<T>> optimizer)
      : charter_(checked(std::move(charter), world)),
        is_server_(world.rank() >= charter_.workers),
        everyone_(host_channel(world)),
        peers_(agree_and_split(world)) {
    Channel& all = everyone_.channel();
    all.run(charter_.name, [&] {
      if (is_server_) return;
      peers_.channel().run(charter_.name, [&] {
        require_same_tensors(peers_.channel(), "parameter", parameters.tensors());
        require_same_tensors(peers_.channel(), "buffer", parameters.buffers());
        if (!charter_.sync.broadcast) require_same_weights(peers_.channel(), parameters);
      });
    });
    share_layout(parameters);
    for (int worker = 0; worker < charter_.workers; ++worker) {
      const bool member = is_server_ || world.rank() == worker;
      std::unique_ptr<Channel> line = all.open(charter_.name, member ? -1 : world.rank(), is_server_ ? 0 : 1);
      if (member) lines_.push_back(std::move(line));
    }
    all.run(charter_.name,
            [&] { is_server_ ? set_up_server(std::move(optimizer)) : set_up_worker(parameters); });
  }

  Service(const Service&) = delete;
  Service& operator=(const Service&) = delete;
  ~Service() = default;

  [[nodiscard]] const Charter& charter() const { return charter_; }
  [[nodiscard]] bool is_server() const { return is_server_; }
  /// The ranks that have this one's role.
  [[nodiscard]] AnyBackend& peers() { return peers_; }

  void serve() {
    if (!is_server_) charter_.refuse(text("cannot serve on rank ", everyone_.rank(), ", which is a worker."));
    Channel& servers = peers_.channel();
    if (server_->referee().over()) return;
    const auto sum = [&](std::span<double> values) {
      servers.host().all_reduce(std::as_writable_bytes(values), reduction_of<double, Op::sum>());
    };
    try {
      Switchboard(servers, lines_, server_->boxes(), server_->referee(), silence_of(charter_, peers_))
          .serve([&](const ServerEvent& event) { return server_->handle(event, sum); });
    } catch (const PeerFailure&) {
      server_->dissent().require_none();  // That is why the workers have given up.
      throw;
    }
    server_->dissent().require_none();
  }

  // The rest is for workers.

  void require_worker() const {
    if (is_server_)
      charter_.refuse(
          text("has a server on rank ", everyone_.rank(), ". Call serve there, and nothing else."));
  }
  [[nodiscard]] ChannelLine& line() const { return of_worker(line_); }
  [[nodiscard]] Workbench<T>& bench() const { return of_worker(bench_); }
  [[nodiscard]] Centre<T>& centre() const { return of_worker(centre_); }
  [[nodiscard]] std::uint64_t bytes_sent() const {
    return is_server_ ? 0 : everyone_.bytes_sent() + broadcast_bytes_ + line_->bytes();
  }

  /// Gives the servers and all workers the first worker's tensors. See `Centre::publish`.
  void broadcast_weights(std::optional<FunctionRef<void(std::span<T>)>> read_precise = {}) {
    const auto first = [&] { return peers_.channel().group().world_rank(0); };
    const int source = first();
    line().while_all_rest([&] {
      if (first() != source)
        throw PeerFailure(text("rank ", source, " is gone, whose weights were to be broadcast."));
      broadcast_tensors();
      if (peers_.rank() == 0) centre_->publish(read_precise);
    });
    line().while_all_rest([&] { centre_->pull(true); });
  }

  /// Waits for all workers. Each then calls `write`, and once all have done so, `read`.
  void settle(FunctionRef<void()> write, FunctionRef<void()> read) const {
    line().while_all_rest([&] {
      write();
      line_->meet_again();
      read();
    });
  }

  /// The first worker shows the servers' state as its own.
  void visit_state(StateVisitor visit, const Layout& optimizer) {
    centre().visit_copy(visit);
    if (peers_.rank() == 0) centre_->visit_state(visit, optimizer);
  }

 private:
  template <class Part>
  [[nodiscard]] Part& of_worker(const std::unique_ptr<Part>& part) const {
    require_worker();
    return *part;
  }

  static Seconds silence_of(const Charter& charter, const AnyBackend& world) {
    return charter.options.silence.value_or(world.channel().wait_policy().timeout / 2);
  }

  static Charter checked(Charter charter, const AnyBackend& world) {
    const std::int64_t servers = charter.options.servers;
    if (servers < 1 || servers >= world.size()) {
      charter.refuse(text("got ", servers, " servers in a world of ", world.size(),
                          " ranks. It needs at least one rank to serve, and one more to work."));
    }
    charter.workers = world.size() - charter.servers();
    charter.resolve_staleness();
    charter.validate();
    world.channel().link().require_threads("a server");
    if (const Seconds timeout = world.channel().wait_policy().timeout;
        silence_of(charter, world) > 0.8 * timeout) {
      charter.refuse(text("got a silence above 0.8 times the timeout of ", timeout.count(),
                          " s. Workers would give up before the one that they wait for is dismissed."));
    }
    return charter;
  }

  [[nodiscard]] AnyBackend host_channel(AnyBackend& world) const {
    std::unique_ptr<Channel> channel = world.channel().open(charter_.name, 0, 0);
    channel->attach(nullptr);
    return AnyBackend(std::move(channel));
  }

  AnyBackend agree_and_split(AnyBackend& world) {
    Channel& all = everyone_.channel();
    all.run(charter_.name, [&] {
      require_same_settings(
          all, agreement_on_settings(Host::name, dtype_of<T>(), charter_.codec.traits(),
                                     charter_.codec.max_bytes(1 << 20), charter_.sync, charter_.agreement()));
      charter_.isa = common_isa(all, charter_.isa);
    });
    return world.split(is_server_ ? 1 : 0);
  }

  void share_layout(const AnyParameters& parameters) {
    Packet packet;
    const FlatLayout own =
        FlatLayout::of(parameters.tensors(), static_cast<std::size_t>(charter_.sync.dense_below));
    packet.put_all(own.tensors);
    packet.put(own.compressible);
    packet.put(own.count);
    packet = broadcast_packet(everyone_, charter_.name, std::move(packet));
    charter_.layout = {packet.take_all<std::vector<FlatTensor>>(), packet.take<std::size_t>(),
                       packet.take<std::size_t>()};
  }

  void set_up_server(std::unique_ptr<ServerOptimizer<T>> optimizer) {
    server_ =
        std::make_unique<Server<T>>(charter_, peers_.rank(), std::move(optimizer), [&](std::span<T> weights) {
          receive_message(everyone_.channel(), 0, dtype_of<T>(), std::as_writable_bytes(weights));
        });
  }

  void set_up_worker(const AnyParameters& parameters) {
    bench_ = std::make_unique<Workbench<T>>(charter_, parameters);
    parameters.status().checked = charter_.sync.check_weights;
    if (charter_.sync.broadcast) broadcast_tensors();
    std::vector<Box> boxes;
    for (const Freight<T>& freight : bench_->freights) boxes.emplace_back(freight.box_bytes());
    line_ = std::make_unique<ChannelLine>(std::move(lines_[0]), std::move(boxes), peers_,
                                          silence_of(charter_, peers_));
    centre_ = std::make_unique<Centre<T>>(*bench_, *line_);
    for (int server = 0; server < charter_.servers() && everyone_.rank() == 0; ++server) {
      send_message(everyone_.channel(), charter_.workers + server, dtype_of<T>(),
                   std::as_bytes(charter_.shard(server).of(centre_->weights())));
    }
  }

  void broadcast_tensors() {
    Channel& channel = peers_.channel();
    const std::uint64_t before = channel.bytes_sent();
    channel.run("broadcast_weights", [&] {
      channel.meet(Call("broadcast_weights"));
      broadcast_through_host(channel, bench_->parameters);
    });
    broadcast_bytes_ += channel.bytes_sent() - before;
  }

  Charter charter_;
  bool is_server_;
  AnyBackend everyone_, peers_;
  std::vector<std::unique_ptr<Channel>> lines_;
  std::unique_ptr<Server<T>> server_;
  std::unique_ptr<Workbench<T>> bench_;
  std::unique_ptr<ChannelLine> line_;
  std::unique_ptr<Centre<T>> centre_;
  std::uint64_t broadcast_bytes_ = 0;
};

}  // namespace gradwire::detail
