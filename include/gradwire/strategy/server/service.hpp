#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "gradwire/comm/packets.hpp"
#include "gradwire/step/broadcast.hpp"
#include "gradwire/step/replica_check.hpp"
#include "gradwire/strategy/server/dispatcher.hpp"
#include "gradwire/strategy/server/server.hpp"
#include "gradwire/strategy/server/weight_client.hpp"

namespace gradwire::detail {

/// The base of the strategies with servers. It finds this rank's role, and sets up either a server or a
/// worker's connection to the servers. Its parts lie on the heap, so that a strategy can be moved.
template <Real T>
class Service {
 public:
  [[nodiscard]] bool is_server() const { return everyone_.rank() >= config_->workers; }

  /// Does all of a server's work, and returns when every worker has left or is lost.
  void serve() {
    if (!is_server())
      config_->refuse(text("cannot serve on rank ", everyone_.rank(), ", which is a worker."));
    Channel& channel = peers_->channel();
    if (server_->scheduler().over()) return;
    const auto sum = [&](std::span<double> values) {
      channel.host().all_reduce(std::as_writable_bytes(values), reduction_of<double, Op::sum>());
    };
    try {
      Dispatcher(channel, channels_, server_->rpcs(), server_->scheduler(), *config_->options.silence)
          .serve([&](const ServerEvent& event) { return server_->handle(event, sum); });
    } catch (const PeerFailure&) {
      server_->mismatch().require_none();  // A mismatch would be why the workers have given up.
      throw;
    }
    server_->mismatch().require_none();
  }

  /// Tells the servers that this worker is done, as the destructor does. The others go on without it.
  void leave() { connection().leave(); }

  /// The world of the workers alone.
  [[nodiscard]] AnyBackend& world() const { return *peers_; }
  /// The bytes that this worker has sent and received since construction.
  [[nodiscard]] std::uint64_t bytes_sent() const {
    return is_server() ? 0 : everyone_.bytes_sent() + broadcast_bytes_ + connection_->bytes();
  }

  // For gradwire's own use.
  [[nodiscard]] RemoteConnection* servers() const { return &connection(); }

 protected:
  /// All ranks call this together. A server ignores `parameters`, and a worker ignores `optimizer`.
  GRADWIRE_COLD Service(AnyBackend& world, const AnyParameters& parameters, ServerConfig config,
                        std::unique_ptr<ServerOptimizer<T>> optimizer)
      : config_(std::make_unique<ServerConfig>(checked(std::move(config), world))),
        everyone_(world.channel().open(config_->name, 0, 0)) {
    Channel& all = everyone_.channel();
    all.attach(nullptr);
    all.run(config_->name, [&] {
      const Agreement settings =
          agreement_on_settings(Host::name, dtype_of<T>(), config_->codec.traits(),
                                config_->codec.max_bytes(1 << 20), config_->sync, config_->agreement());
      const Introduction others(all, Parameters<T>(), settings, static_cast<int>(config_->isa),
                                config_->sync);
      if (!others.same_processors) config_->isa = common_isa(all, config_->isa);
      config_->threads = others.threads;
    });
    peers_ = std::make_unique<AnyBackend>(world.split(is_server() ? 1 : 0));
    if (!is_server()) all.run(config_->name, [&, this] { require_same_model(parameters); });
    share_layout(parameters);
    for (int worker = 0; worker < config_->workers; ++worker) {
      const bool member = is_server() || world.rank() == worker;
      auto channel = all.open(config_->name, member ? -1 : world.rank(), is_server() ? 0 : 1);
      if (member) channels_.push_back(std::move(channel));
    }
    all.run(config_->name,
            [&, this] { is_server() ? set_up_server(std::move(optimizer)) : set_up_worker(parameters); });
  }

  [[nodiscard]] const ServerConfig& config() const { return *config_; }
  [[nodiscard]] RemoteConnection& connection() const { return *of_worker(connection_); }
  [[nodiscard]] HostStaging<T>& staging() const { return *of_worker(staging_); }
  [[nodiscard]] WeightClient<T>& client() const { return *of_worker(client_); }

  /// Returns `part`, or throws on a server, which lacks a worker's parts.
  template <class Part>
  [[nodiscard]] Part& of_worker(Part& part) const {
    if (!is_server()) return part;
    config_->refuse(text("has a server on rank ", everyone_.rank(), ". Call serve there, and nothing else."));
  }

  /// Gives the servers and all workers the first worker's tensors. See `WeightClient::publish`.
  void broadcast_first_worker(std::optional<FunctionRef<void(std::span<T>)>> read_precise = {}) {
    const auto first = [&] { return peers_->channel().group().world_rank(0); };
    const int source = first();
    const auto publish = [&] {
      if (first() != source)
        throw PeerFailure(text("rank ", source, " is gone, whose weights were to be broadcast."));
      broadcast_tensors();
      if (peers_->rank() == 0) client_->publish(read_precise);
    };
    connection().between_barriers({publish, [&] { client_->pull(true); }});
  }

  /// Visits this worker's copy of the weights, and on the first worker also the servers' state.
  void visit_server_state(StateVisitor visit, const Layout& optimizer) {
    client().visit_copy(visit);
    if (peers_->rank() == 0) client_->visit_state(visit, optimizer);
  }

 private:
  static ServerConfig checked(ServerConfig config, const AnyBackend& world) {
    world.channel().require_fixed_ranks(config.name);
    const std::int64_t servers = config.options.servers;
    if (servers < 1 || servers >= world.size()) {
      config.refuse(text("got ", servers, " servers in a world of ", world.size(),
                         " ranks. It needs at least one rank to serve, and one more to work."));
    }
    config.set_workers(world.size() - config.servers());
    world.channel().link().require_threads("a server");
    const Seconds timeout = world.channel().wait_policy().timeout;
    config.options.silence = config.options.silence.value_or(timeout / 2);
    if (*config.options.silence > 0.8 * timeout) {
      config.refuse(text("got a silence above 0.8 times the timeout of ", timeout.count(),
                         " s. Workers would give up before the one that they wait for is dismissed."));
    }
    return config;
  }

  void require_same_model(const AnyParameters& parameters) {
    Channel& workers = peers_->channel();
    workers.run(config_->name, [&] {
      require_same_tensors(workers, "parameter", parameters.tensors());
      require_same_tensors(workers, "buffer", parameters.buffers());
      if (!config_->sync.broadcast) require_same_weights(workers, parameters);
    });
  }

  void share_layout(const AnyParameters& parameters) {
    Packet packet;
    const FlatLayout own =
        FlatLayout::of(parameters.tensors(), static_cast<std::size_t>(config_->sync.dense_below));
    packet.put_all(own.tensors);
    packet.put(own.compressible);
    packet.put(own.count);
    packet = broadcast_packet(everyone_, config_->name, packet);
    config_->layout = {packet.take_all<std::vector<FlatTensor>>(), packet.take<std::size_t>(),
                       packet.take<std::size_t>()};
  }

  void set_up_server(std::unique_ptr<ServerOptimizer<T>> optimizer) {
    const auto fill = [&](std::span<T> weights) {
      receive_message(everyone_.channel(), 0, dtype_of<T>(), std::as_writable_bytes(weights));
    };
    server_ = std::make_unique<Server<T>>(*config_, peers_->rank(), std::move(optimizer), fill);
  }

  void set_up_worker(const AnyParameters& parameters) {
    staging_ = std::make_unique<HostStaging<T>>(*config_, parameters);
    parameters.status().checked = config_->sync.check_weights;
    if (config_->sync.broadcast) broadcast_tensors();
    std::vector<Rpc> rpcs;
    for (const ShardFormat<T>& format : staging_->formats) rpcs.emplace_back(format.max_payload_bytes());
    connection_ = std::make_unique<RemoteConnection>(std::move(channels_[0]), std::move(rpcs), *peers_,
                                                     *config_->options.silence);
    client_ = std::make_unique<WeightClient<T>>(*staging_, *connection_);
    for (int server = 0; server < config_->servers() && everyone_.rank() == 0; ++server) {
      send_message(everyone_.channel(), config_->workers + server, dtype_of<T>(),
                   std::as_bytes(config_->shard(server).of(client_->weights())));
    }
  }

  void broadcast_tensors() {
    Channel& channel = peers_->channel();
    const std::uint64_t before = channel.bytes_sent();
    channel.run("broadcast_weights", [&] {
      channel.meet(Call("broadcast_weights"));
      broadcast_through_host(channel, staging_->parameters);
    });
    broadcast_bytes_ += channel.bytes_sent() - before;
  }

  std::unique_ptr<ServerConfig> config_;
  AnyBackend everyone_;
  std::unique_ptr<AnyBackend> peers_;               ///< The ranks that have the same role as this one.
  std::vector<std::unique_ptr<Channel>> channels_;  ///< Each joins one worker with all servers.
  std::unique_ptr<Server<T>> server_;
  std::unique_ptr<HostStaging<T>> staging_;
  std::unique_ptr<RemoteConnection> connection_;
  std::unique_ptr<WeightClient<T>> client_;
  std::uint64_t broadcast_bytes_ = 0;
};

}  // namespace gradwire::detail
