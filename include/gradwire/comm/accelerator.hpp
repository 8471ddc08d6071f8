#pragma once

#include <exception>
#include <memory>
#include <span>

#include "gradwire/comm/collectives.hpp"

namespace gradwire::detail {

class Channel;

/// A GPU as one channel sees it: its memory, and how data in that memory reaches other ranks. Whatever ranks
/// must agree on stays on the host, so agreeing never waits for a stream.
class Accelerator : public Memory {
 public:
  [[nodiscard]] virtual bool holds(std::span<const std::byte> bytes) const = 0;
  /// Whether its stream has work left.
  [[nodiscard]] virtual bool busy() const = 0;
  /// What has gone wrong in work that was queued earlier, if anything.
  [[nodiscard]] virtual std::exception_ptr failure() const = 0;

  /// Forgets what lanes have held back.
  virtual void discard() const = 0;

  /// Whether a step that runs beside the caller has it to itself, for all channels.
  [[nodiscard]] virtual bool is_exclusive() const { return false; }
  /// Around such a step. It throws if another has the accelerator to itself.
  virtual void reserve() {}
  virtual void release() {}

  /// The wire and the route for its memory, given those that the channel has for the host's.
  [[nodiscard]] virtual std::unique_ptr<Wire> wire_beside(Collectives& host) const = 0;
  [[nodiscard]] virtual std::unique_ptr<Route> route_beside(Collectives& host) const = 0;
  /// One of the same kind, for another channel.
  [[nodiscard]] virtual std::unique_ptr<Accelerator> another() const = 0;
  /// The same for a `channel` of only some ranks that will carry much. They all call this together.
  [[nodiscard]] virtual std::unique_ptr<Accelerator> another_among(Channel& /*channel*/) const {
    return another();
  }
};

/// A device whose memory is not the host's specializes this.
template <class D>
struct AcceleratorFor {
  /// The accelerator for tensors on `device`, in a world that has `present` or none.
  static std::unique_ptr<Accelerator> make(const D& /*device*/, const Accelerator* /*present*/) {
    return nullptr;
  }
};

}  // namespace gradwire::detail
