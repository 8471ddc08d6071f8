#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "gradwire/core/integer.hpp"

namespace gradwire {

struct SyncOptions {
  /// If above 0, a mean gradient with a larger norm is scaled down to it, as by torch's clip_grad_norm_.
  /// Under feedback, the part of an outlier that stays in the residual is scaled down too.
  double clip_norm = 0;
  /// Of stochastic rounding.
  Seed seed = 0;
  /// Tensors travel together in buckets of up to this size. A larger tensor is a bucket of its own. Unset,
  /// it is 4 MiB on the host and 32 MiB on a GPU.
  std::optional<Count> bucket_bytes{};
  /// Whether what the codec drops is kept and sent later. Unset, the codec decides.
  std::optional<bool> feedback{};
  /// Tensors with fewer elements than this travel dense, whatever the codec.
  Count dense_below = 0;
  /// Whether each rank of a `DataParallel` updates only its share of the dense tensors, and keeps only that
  /// share's optimizer state. Half of the traffic then follows the update, where backward cannot hide it. So
  /// when this is unset, ranks on several hosts do not shard if their first step overlaps, unless that
  /// divides the work of a `MatrixOptimizer`. The bits are the same.
  std::optional<bool> shard{};
  /// If above 0, each rank limits the norm of its own gradient to this, before codec and residual see it.
  /// That needs the whole gradient, so it rules out `begin`, and it waits for a GPU.
  double local_clip_norm = 0;
  /// False spares the copy of rank 0's weights and buffers at the start. All ranks must then hold the same.
  bool broadcast = true;
  /// If above 0, the first step and then one in so many compares all weights, and not just a slice of them.
  /// Such a step allocates, and waits for a GPU.
  Count check_every = 0;
  /// Each step compares a slice of the ranks' weights, and all that a sharded update is about to overwrite. A
  /// save or an evaluation compares all. A difference is a `Mismatch` that names the tensor. False spares
  /// that, and is needed by ranks whose own optimizers are known to round differently.
  bool check_weights = true;
  /// For this rank's passes over host memory. With 0 it takes its share of the cores that it may run on. The
  /// bits do not depend on it, and ranks may differ.
  Count threads = 0;
  /// The factor on a tensor's residual from one of its exchanges to the next. Below 1, feedback forgets what
  /// it has long held back.
  float residual_decay = 1;
  /// With a codec that selects, each value of the mean is over the ranks that sent it, and not over all. A
  /// value that few ranks send then counts as much as one that all do.
  bool mean_over_senders = false;
  /// Feedback holds gradients back much as a momentum does. Optimizers are told by how much, and `Adam` then
  /// takes less momentum and shorter steps. False keeps it from them.
  bool correct_lag = true;
  /// False spares a `DataParallel` its float copy of 16-bit weights. It then rounds each update at random, so
  /// that small ones still add up.
  bool master_weights = true;
  /// Where several hosts have several ranks each, the ranks of a host sum their gradients densely. Each then
  /// compresses and sends one share of that sum, and keeps only that share's feedback and, if it shards,
  /// optimizer state. False has every rank compress its own gradient.
  bool per_host = true;
};

/// Sees the norm of a finite mean gradient before anything changes, and returns whether to skip that step.
using SkipRule = std::function<bool(double grad_norm)>;

struct StepOptions {
  /// The number of samples, or tokens, of which this rank's gradients are the mean. With 0 they are not read.
  Count samples = 1;
  /// The factor by which this rank's gradients are too large.
  double loss_scale = 1;
  /// Skips this step on all ranks.
  bool skip = false;
  /// Tells all ranks that this one wants to end the run. The step goes ahead, and then `stopping()` is true.
  bool stop = false;
};

/// How far apart a worker had come from the others when it spoke to the centre: the servers' weights, or the
/// last average. Distances are Euclidean, over all weights that train.
struct Drift {
  /// Its rank at the start, or the number of a simulated worker.
  int worker = 0;
  /// The updates of the centre since this worker last got it.
  std::int64_t delay = 0;
  /// Its gradient came too late, and was not used.
  bool dropped = false;
  double to_centre = 0;
  /// To the mean of all workers' weights.
  double to_mean = 0;
};

/// As under `DataParallel`. Where a strategy lets a rank step alone, the first three are that rank's own.
struct StepResult {
  /// False, on all ranks, if a rank skipped, if there were no samples, or if a gradient was not finite.
  bool applied = false;
  /// Of the mean gradient, unscaled and before clipping. NaN if a gradient was not finite.
  double grad_norm = 0;
  /// Over all ranks.
  std::int64_t samples = 0;
  /// By this rank, in this step.
  std::uint64_t bytes_sent = 0;
  /// Of a strategy that has a centre, in the steps that speak to it.
  std::optional<Drift> drift{};
};

}  // namespace gradwire
