#pragma once

#include "gradwire/step/buckets.hpp"
#include "gradwire/step/trainee.hpp"

namespace gradwire::detail {

/// What a `Pipeline` asks of its place in a swarm. It is an interface so that only programs whose backend
/// `MayBeSwarm` compile `SwarmSeat`.
class Seat {
 public:
  virtual ~Seat() = default;

  [[nodiscard]] virtual ChangingWorld& swarm() const = 0;
  /// The channel on which the pipeline was set up, of this rank alone.
  [[nodiscard]] virtual Channel& home() const = 0;

  /// Opens a step whose exchange another thread will run.
  virtual void open(Trainee* trainee) = 0;
  /// Runs `attempt` until it has come to its `commit`, which it may call itself before it changes anything.
  /// After one that has failed, it calls `forget`.
  virtual void run(Trainee* trainee, FunctionRef<void()> attempt, FunctionRef<void()> forget) = 0;
  [[nodiscard]] virtual bool is_open() const = 0;
  /// Before a bucket is exchanged.
  virtual void keep_gradients(const Bucket& bucket) = 0;
  virtual void commit() = 0;
};

}  // namespace gradwire::detail
