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
#include "gradwire/strategy/server/dispatcher.hpp"
#include "gradwire/strategy/server/server.hpp"
#include "gradwire/strategy/server/weight_client.hpp"

namespace gradwire::detail {

/// One rank's part in a strategy with servers: it finds its role, and sets up either a server or a line to
/// them.
template <Real T>
class Service {
 public:
  /// All ranks call this together. A server ignores `parameters`, and a worker `optimizer`.
  GRADWIRE_COLD Service(AnyBackend& world, const AnyParameters& parameters, ServerConfig config,
                        std::unique_ptr<ServerOptimizer<T>> optimizer)
      : config_(checked(std::move(config), world)),
        is_server_(world.rank() >= config_.workers),
        everyone_(host_channel(world)),
        peers_(agree_and_split(world)) {
    Channel& all = everyone_.channel();
    all.run(config_.name, [&] {
      if (is_server_) return;
      peers_.channel().run(config_.name, [&] {
        require_same_tensors(peers_.channel(), "parameter", parameters.tensors());
        require_same_tensors(peers_.channel(), "buffer", parameters.buffers());
        if (!config_.sync.broadcast) require_same_weights(peers_.channel(), parameters);
      });
    });
    share_layout(parameters);
    for (int worker = 0; worker < config_.workers; ++worker) {
      const bool member = is_server_ || world.rank() == worker;
      std::unique_ptr<Channel> connection =
          all.open(config_.name, member ? -1 : world.rank(), is_server_ ? 0 : 1);
      if (member) connections_.push_back(std::move(connection));
    }
    all.run(config_.name,
            [&] { is_server_ ? set_up_server(std::move(optimizer)) : set_up_worker(parameters); });
  }

  Service(const Service&) = delete;
  Service& operator=(const Service&) = delete;
  ~Service() = default;

  [[nodiscard]] const ServerConfig& config() const { return config_; }
  [[nodiscard]] bool is_server() const { return is_server_; }
  /// The ranks that have this one's role.
  [[nodiscard]] AnyBackend& peers() { return peers_; }

  void serve() {
    if (!is_server_) config_.refuse(text("cannot serve on rank ", everyone_.rank(), ", which is a worker."));
    Channel& servers = peers_.channel();
    if (server_->scheduler().over()) return;
    const auto sum = [&](std::span<double> values) {
      servers.host().all_reduce(std::as_writable_bytes(values), reduction_of<double, Op::sum>());
    };
    try {
      Dispatcher(servers, connections_, server_->rpcs(), server_->scheduler(), silence_of(config_, peers_))
          .serve([&](const ServerEvent& event) { return server_->handle(event, sum); });
    } catch (const PeerFailure&) {
      server_->mismatch().require_none();  // That is why the workers have given up.
      throw;
    }
    server_->mismatch().require_none();
  }

  // The rest is for workers.

  void require_worker() const {
    if (is_server_)
      config_.refuse(
          text("has a server on rank ", everyone_.rank(), ". Call serve there, and nothing else."));
  }
  [[nodiscard]] RemoteConnection& connection() const { return of_worker(connection_); }
  [[nodiscard]] HostStaging<T>& staging() const { return of_worker(staging_); }
  [[nodiscard]] WeightClient<T>& client() const { return of_worker(client_); }
  [[nodiscard]] std::uint64_t bytes_sent() const {
    return is_server_ ? 0 : everyone_.bytes_sent() + broadcast_bytes_ + connection_->bytes();
  }

  /// Gives the servers and all workers the first worker's tensors. See `WeightClient::publish`.
  void broadcast_weights(std::optional<FunctionRef<void(std::span<T>)>> read_precise = {}) {
    const auto first = [&] { return peers_.channel().group().world_rank(0); };
    const int source = first();
    connection().between_barriers([&] {
      if (first() != source)
        throw PeerFailure(text("rank ", source, " is gone, whose weights were to be broadcast."));
      broadcast_tensors();
      if (peers_.rank() == 0) client_->publish(read_precise);
    });
    connection().between_barriers([&] { client_->pull(true); });
  }

  /// Waits for all workers. Each then calls `write`, and once all have done so, `read`.
  void settle(FunctionRef<void()> write, FunctionRef<void()> read) const {
    connection().between_barriers([&] {
      write();
      connection_->repeat_barrier();
      read();
    });
  }

  /// The first worker shows the servers' state as its own.
  void visit_state(StateVisitor visit, const Layout& optimizer) {
    client().visit_copy(visit);
    if (peers_.rank() == 0) client_->visit_state(visit, optimizer);
  }

 private:
  template <class Part>
  [[nodiscard]] Part& of_worker(const std::unique_ptr<Part>& part) const {
    require_worker();
    return *part;
  }

  static Seconds silence_of(const ServerConfig& config, const AnyBackend& world) {
    return config.options.silence.value_or(world.channel().wait_policy().timeout / 2);
  }

  static ServerConfig checked(ServerConfig config, const AnyBackend& world) {
    const std::int64_t servers = config.options.servers;
    if (servers < 1 || servers >= world.size()) {
      config.refuse(text("got ", servers, " servers in a world of ", world.size(),
                         " ranks. It needs at least one rank to serve, and one more to work."));
    }
    config.workers = world.size() - config.servers();
    config.resolve_staleness();
    config.validate();
    world.channel().link().require_threads("a server");
    if (const Seconds timeout = world.channel().wait_policy().timeout;
        silence_of(config, world) > 0.8 * timeout) {
      config.refuse(text("got a silence above 0.8 times the timeout of ", timeout.count(),
                         " s. Workers would give up before the one that they wait for is dismissed."));
    }
    return config;
  }

  [[nodiscard]] AnyBackend host_channel(AnyBackend& world) const {
    std::unique_ptr<Channel> channel = world.channel().open(config_.name, 0, 0);
    channel->attach(nullptr);
    return AnyBackend(std::move(channel));
  }

  AnyBackend agree_and_split(AnyBackend& world) {
    Channel& all = everyone_.channel();
    all.run(config_.name, [&] {
      require_same_settings(all, Host::name, dtype_of<T>(), config_.codec.traits(),
                            config_.codec.max_bytes(1 << 20), config_.sync, config_.agreement());
      config_.isa = common_isa(all, config_.isa);
    });
    return world.split(is_server_ ? 1 : 0);
  }

  void share_layout(const AnyParameters& parameters) {
    Packet packet;
    const FlatLayout own =
        FlatLayout::of(parameters.tensors(), static_cast<std::size_t>(config_.sync.dense_below));
    packet.put_all(own.tensors);
    packet.put(own.compressible);
    packet.put(own.count);
    packet = broadcast_packet(everyone_, config_.name, std::move(packet));
    config_.layout = {packet.take_all<std::vector<FlatTensor>>(), packet.take<std::size_t>(),
                      packet.take<std::size_t>()};
  }

  void set_up_server(std::unique_ptr<ServerOptimizer<T>> optimizer) {
    server_ =
        std::make_unique<Server<T>>(config_, peers_.rank(), std::move(optimizer), [&](std::span<T> weights) {
          receive_message(everyone_.channel(), 0, dtype_of<T>(), std::as_writable_bytes(weights));
        });
  }

  void set_up_worker(const AnyParameters& parameters) {
    staging_ = std::make_unique<HostStaging<T>>(config_, parameters);
    parameters.status().checked = config_.sync.check_weights;
    if (config_.sync.broadcast) broadcast_tensors();
    std::vector<Rpc> rpcs;
    for (const ShardFormat<T>& format : staging_->formats) rpcs.emplace_back(format.max_payload_bytes());
    connection_ = std::make_unique<RemoteConnection>(std::move(connections_[0]), std::move(rpcs), peers_,
                                                     silence_of(config_, peers_));
    client_ = std::make_unique<WeightClient<T>>(*staging_, *connection_);
    for (int server = 0; server < config_.servers() && everyone_.rank() == 0; ++server) {
      send_message(everyone_.channel(), config_.workers + server, dtype_of<T>(),
                   std::as_bytes(config_.shard(server).of(client_->weights())));
    }
  }

  void broadcast_tensors() {
    Channel& channel = peers_.channel();
    const std::uint64_t before = channel.bytes_sent();
    channel.run("broadcast_weights", [&] {
      channel.meet(Call("broadcast_weights"));
      broadcast_through_host(channel, staging_->parameters);
    });
    broadcast_bytes_ += channel.bytes_sent() - before;
  }

  ServerConfig config_;
  bool is_server_;
  AnyBackend everyone_, peers_;
  std::vector<std::unique_ptr<Channel>> connections_;
  std::unique_ptr<Server<T>> server_;
  std::unique_ptr<HostStaging<T>> staging_;
  std::unique_ptr<RemoteConnection> connection_;
  std::unique_ptr<WeightClient<T>> client_;
  std::uint64_t broadcast_bytes_ = 0;
};

}  // namespace gradwire::detail
