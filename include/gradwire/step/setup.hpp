#pragma once

// What happens once, when a sync is made: checks of this rank's settings, then of all ranks against each
// other.

#include <algorithm>
#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#include "gradwire/comm/agreement.hpp"
#include "gradwire/compress/codec.hpp"
#include "gradwire/core/checks.hpp"
#include "gradwire/core/tensor_table.hpp"
#include "gradwire/device/cores.hpp"
#include "gradwire/step/options.hpp"
#include "gradwire/step/replica_check.hpp"

namespace gradwire::detail {

GRADWIRE_COLD inline void validate(const SyncOptions& options, const CodecTraits& codec) {
  if (codec.correction && options.feedback == false)
    throw InvalidArgument(
        "the momentum correction of Dgc is a kind of feedback, which cannot be turned off. Use TopK without "
        "it.");
  if (!is_finite(options.residual_decay) || options.residual_decay < 0 || options.residual_decay > 1)
    throw InvalidArgument(text("residual_decay is ", options.residual_decay, ". It must be from 0 to 1."));
  if (options.residual_decay < 1 && (codec.identity || !options.feedback.value_or(codec.feedback)))
    throw InvalidArgument(text("residual_decay needs a codec with feedback, and ",
                               in_quotes(codec.description), " runs without."));
  if (options.mean_over_senders && !codec.selects)
    throw InvalidArgument(text("mean_over_senders needs a codec that selects, such as TopK, and not ",
                               in_quotes(codec.description), "."));
  if (options.mean_over_senders && codec.by_owner)
    throw InvalidArgument("mean_over_senders needs every rank's message, and by_owner sends only their sum.");
  require_not_negative("clip_norm", options.clip_norm);
  require_not_negative("local_clip_norm", options.local_clip_norm);
  require_at_least("check_every", options.check_every, 0);
  require_at_least("bucket_bytes", options.bucket_bytes.value_or(1), 1);
  require_at_least("dense_below", options.dense_below, 0);
  if (options.threads < 0 || options.threads > 1024)
    throw InvalidArgument(text("threads is ", std::int64_t{options.threads}, ". It must be from 0 to 1024."));
}

/// A GPU needs long messages to reach its links' rate, and pays for each call to NCCL.
template <Device D>
std::size_t bucket_bytes_on(const SyncOptions& options) {
  return static_cast<std::size_t>(options.bucket_bytes.value_or(std::same_as<D, Host> ? 4 << 20 : 32 << 20));
}

GRADWIRE_COLD inline std::string describe(const Tensor& tensor) {
  std::string words = text(in_quotes(tensor.name), " ", describe(tensor.shape));
  if (tensor.weights.type() != DType::f32) words += text(" of ", name_of(tensor.weights.type()));
  if (!tensor.strides.empty()) words += text(" with strides ", describe(Shape(tensor.strides)));
  if (tensor.options.lr_scale != 1) words += text(" with lr_scale ", tensor.options.lr_scale);
  if (!tensor.options.decay) words += " without decay";
  if (!tensor.options.compress) words += " uncompressed";
  if (tensor.options.frozen) words += " frozen";
  if (tensor.options.role == Role::embedding) words += " as an embedding";
  if (tensor.options.role == Role::head) words += " as a head";
  return words;
}

GRADWIRE_COLD inline Agreement agreement_on(std::string_view kind, std::span<const Tensor> tensors) {
  Agreement agreement;
  for (std::size_t i = 0; i < tensors.size(); ++i) agreement.add(text(kind, " ", i), describe(tensors[i]));
  return agreement;
}

GRADWIRE_COLD inline void require_same_tensors(Channel& channel, std::string_view kind,
                                               std::span<const Tensor> tensors) {
  agreement_on(kind, tensors)
      .require(channel, text("Add the same ", kind, "s in the same order on every rank."));
}

/// `sample_bytes` is the codec's bound for some fixed count, which tells apart codecs without a description.
GRADWIRE_COLD inline Agreement agreement_on_settings(std::string_view device, DType sums,
                                                     const CodecTraits& codec, std::size_t sample_bytes,
                                                     const SyncOptions& options, Agreement agreement = {}) {
  agreement.add("where their Parameters are", text("them on ", device));
  agreement.add("the type of their Parameters", name_of(sums));
  agreement.add("the codec", in_quotes(codec.description));
  agreement.add("the size of the codec's messages", text(sample_bytes, " bytes in blocks of ", codec.block));
  agreement.add("feedback", options.feedback.value_or(codec.feedback) ? "it on" : "it off");
  agreement.add("residual_decay", text(options.residual_decay));
  agreement.add("mean_over_senders", options.mean_over_senders ? "it on" : "it off");
  agreement.add("correct_lag", options.correct_lag ? "it on" : "it off");
  agreement.add("clip_norm", text(options.clip_norm));
  agreement.add("local_clip_norm", text(options.local_clip_norm));
  agreement.add("bucket_bytes",
                options.bucket_bytes ? text(std::int64_t{*options.bucket_bytes}) : "it unset");
  agreement.add("per_host", options.per_host ? "it on" : "it off");
  agreement.add("master_weights", options.master_weights ? "it on" : "it off");
  agreement.add("dense_below", text(std::int64_t{options.dense_below}));
  agreement.add("check_every", text(std::int64_t{options.check_every}));
  agreement.add("check_weights", options.check_weights ? "it on" : "it off");
  agreement.add("broadcast", options.broadcast ? "it on" : "it off");
  agreement.add("shard", options.shard ? (*options.shard ? "it on" : "it off") : "it unset");
  return agreement;
}

/// The instruction set that all ranks run. Sets round differently, so replicas that used two would drift.
GRADWIRE_COLD inline Isa common_isa(Channel& channel, Isa own) {
  channel.meet(Call("set-up check"), own);
  for (int rank = 0; rank < channel.size(); ++rank) {
    const Isa other = channel.note_of<Isa>(rank);
    if (other == own) continue;
    if (own != Isa::portable) {
      channel.warn(text("rank ", channel.group().world_rank(channel.rank()), " gives up ", to_string(own),
                        " for the portable loops, because rank ", channel.group().world_rank(rank), " runs ",
                        to_string(other), "."));
    }
    return Isa::portable;
  }
  return own;
}

/// A GPU has no portable form to fall back on.
GRADWIRE_COLD inline void compare_architectures(Channel& channel, int own) {
  channel.meet(Call("set-up check"), own);
  if (const int first = channel.note_of<int>(0); first != own) {
    channel.warn(text(
        "rank ", channel.group().world_rank(channel.rank()), " has a GPU of sm_", own, " and rank ",
        channel.group().world_rank(0), " one of sm_", first,
        ". If the two round differently, replicas with a codec drift apart; compile with --fmad=false."));
  }
}

/// What ranks learn of each other in the one flight with which a sync starts.
struct Introduction {
  bool same_processors = true, same_weights = true;
  std::size_t threads = 1;  ///< By default, this rank's share of the cores that it may run on.

  /// Only if ranks disagree on their `settings` or their tensors does it take more flights, to say on what.
  GRADWIRE_COLD Introduction(Channel& channel, const AnyParameters& parameters, const Agreement& settings,
                             int processor, const SyncOptions& options) {
    struct Note {
      std::uint64_t facts, weights;
      std::uint32_t cores;
      int processor;
    };
    const Cores cores = Cores::of_this_thread();
    Note own{derive(settings.hash(), agreement_on("", parameters.tensors()).hash(),
                    agreement_on("", parameters.buffers()).hash()),
             0, cores.id, processor};
    if (options.broadcast && channel.size() > 1) own.weights = checksum_of(parameters);
    channel.meet(Call("set-up check"), own);
    const Link& link = channel.link();
    const auto is_near = [&](int rank) -> std::size_t {
      return link.host_of(rank) == link.host_of(link.rank()) ? 1 : 0;
    };
    bool same_facts = true;
    std::size_t on_same_cores = 0, near_members = 0, near_ranks = 0;
    for (int rank = 0; rank < channel.size(); ++rank) {
      const auto note = channel.note_of<Note>(rank);
      same_facts = same_facts && note.facts == own.facts;
      same_weights = same_weights && note.weights == own.weights;
      same_processors = same_processors && note.processor == own.processor;
      on_same_cores += note.cores == own.cores ? 1 : 0;
      near_members += is_near(channel.group().world_rank(rank));
    }
    // Ranks of this host that are outside the channel are taken to share cores as its members do.
    for (int rank = 0; rank < link.size(); ++rank) near_ranks += is_near(rank);
    threads = std::max<std::size_t>(1, cores.count * near_members / (on_same_cores * near_ranks));
    if (options.threads > 0) threads = static_cast<std::size_t>(options.threads);
    if (same_facts) return;
    settings.require(channel, "Use the same codec and options on every rank.");
    require_same_tensors(channel, "parameter", parameters.tensors());
    require_same_tensors(channel, "buffer", parameters.buffers());
  }
};

}  // namespace gradwire::detail
