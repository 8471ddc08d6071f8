#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "gradwire/step/setup.hpp"
#include "gradwire/strategy/flat_layout.hpp"
#include "gradwire/strategy/server/options.hpp"

namespace gradwire::detail {

/// The settings that servers and workers agree on before they start.
struct ServerConfig {
  std::string_view name;
  ServerOptions options;
  SyncOptions sync;
  AnyCodec codec;
  /// Elastic workers take `period` steps alone, and then push a difference that is added to the weights.
  bool elastic = false;
  std::int64_t period = 1;
  std::string pull_strength{};  ///< The elastic alpha as text, for ranks to compare.
  bool simulated = false;
  bool has_momentum = false;  ///< The optimizer or the codec adds momentum.
  bool suits_dana = false;
  int workers = 0;
  bool automatic = false;  ///< `Staleness::automatic` has chosen the policy and `rate_factor`.
  double rate_factor = 1;
  FlatLayout layout{};
  Isa isa = best_isa();
  std::size_t threads = 1;  ///< For a server's updates.

  [[nodiscard]] int servers() const { return static_cast<int>(options.servers); }
  [[nodiscard]] Range shard(int server) const {
    return Partition{layout.count, servers(), most_lanes}[server];
  }

  /// Whether workers add the momentum to their gradients before they push them.
  [[nodiscard]] bool workers_keep_momentum() const {
    return options.staleness == Staleness::dana || codec.traits().adds_momentum();
  }

  /// Whether every update is the mean of all workers' gradients, as under `DataParallel`.
  [[nodiscard]] bool in_full_rounds() const { return !options.asynchronous && options.backup_workers == 0; }

  /// Completes the configuration, by resolving `Staleness::automatic`, and validates it.
  GRADWIRE_COLD void set_workers(int count) {
    workers = count;
    if (options.staleness == Staleness::automatic) {
      automatic = options.asynchronous && !elastic;
      const bool stale = automatic && workers > 1;
      if (stale) rate_factor = std::min(1.0, (has_momentum ? 1.0 : 4.0) / workers);
      options.staleness = stale && suits_dana ? Staleness::dana : Staleness::none;
    }
    validate();
  }

  /// Whether the server keeps a running mean of squares for each weight.
  [[nodiscard]] bool keeps_mean_square() const {
    return options.staleness == Staleness::dc_asgd_adaptive || options.staleness == Staleness::gap_aware;
  }
  /// Whether the server keeps a copy of the weights that each worker has.
  [[nodiscard]] bool tracks_workers() const {
    return options.pull_codec || options.staleness == Staleness::dc_asgd || keeps_mean_square();
  }

  GRADWIRE_COLD void validate() const {
    detail::validate(sync, codec.traits());
    require_at_least("the period", period, 1);
    require_at_least("max_delay", options.max_delay.value_or(0), 0);
    require_not_negative("lambda", options.lambda.value_or(0));
    require_positive("silence", options.silence.value_or(Seconds(1)).count());
    if (options.backup_workers < 0 || options.backup_workers >= workers) {
      refuse(text("has ", workers, " workers, and so takes 0 to ", workers - 1, " backup_workers, not ",
                  std::int64_t{options.backup_workers}, "."));
    }
    if (options.asynchronous && options.backup_workers > 0)
      refuse("has no use for backup_workers when it is asynchronous, since it waits for nobody.");
    if (!options.asynchronous && (options.max_delay || options.staleness != Staleness::none))
      refuse("takes max_delay and staleness only when it is asynchronous. Otherwise it drops what is stale.");
    if (options.lambda && options.staleness != Staleness::dc_asgd &&
        options.staleness != Staleness::dc_asgd_adaptive)
      refuse("takes lambda only with DC-ASGD.");
    if (sync.mean_over_senders)
      refuse("cannot take mean_over_senders, since servers add messages as they come.");
    if (elastic && sync.residual_decay < 1)
      refuse("has no residual to decay: a worker moves by just what has come through the codec.");
    if (!sync.master_weights)
      refuse("keeps its weights in full precision, and cannot turn master_weights off.");
    if (sync.check_every > 0) refuse("has no use for check_every, since its workers hold no replicas.");
    const CodecTraits push = codec.traits(),
                      pull = options.pull_codec ? options.pull_codec->traits() : CodecTraits();
    if (push.rounds > 0 || pull.rounds > 0)
      refuse("cannot use PowerSgd, which needs all ranks in each exchange. Use another codec, or LocalSgd.");
    if (pull.correction || (elastic && push.correction))
      refuse("cannot use Dgc on differences of weights, as it is made for gradients. Use TopK.");
    if (push.correction && options.staleness == Staleness::dana)
      refuse("cannot use Dgc with DANA, since each would add momentum. Use TopK, or another staleness.");
  }

  GRADWIRE_COLD [[nodiscard]] Agreement agreement() const {
    Agreement agreement;
    const auto add = [&](std::string_view label, const std::optional<double>& value) {
      agreement.add(label, value ? text(*value) : "none");
    };
    add("the number of servers", servers());
    agreement.add("asynchronous", options.asynchronous ? "it on" : "it off");
    add("backup_workers", static_cast<double>(options.backup_workers));
    agreement.add("max_delay", options.max_delay ? text(std::int64_t{*options.max_delay}) : "none");
    add("staleness", static_cast<int>(options.staleness));
    add("the factor on the rate", rate_factor);
    add("lambda", options.lambda);
    agreement.add("alpha", pull_strength);
    add("the period", static_cast<double>(period));
    agreement.add("pull_codec", options.pull_codec ? in_quotes(options.pull_codec->describe()) : "none");
    return agreement;
  }

  [[noreturn]] void refuse(std::string_view reason) const { throw InvalidArgument(text(name, " ", reason)); }
};

}  // namespace gradwire::detail
