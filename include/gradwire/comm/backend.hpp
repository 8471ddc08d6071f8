#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <ranges>
#include <span>
#include <string_view>
#include <utility>

#include "gradwire/comm/changing_world.hpp"
#include "gradwire/comm/channel.hpp"
#include "gradwire/comm/point_to_point.hpp"
#include "gradwire/core/integer.hpp"

namespace gradwire {
namespace detail {

template <class In, class Out>
concept SameElements = std::same_as<std::ranges::range_value_t<In>, std::ranges::range_value_t<Out>>;

template <Elements R>
auto bytes_of(R& elements) {
  const std::span values(std::ranges::data(elements), std::ranges::size(elements));
  if constexpr (WritableElements<R&>) {
    return std::as_writable_bytes(values);
  } else {
    return std::as_bytes(values);
  }
}

template <Elements R>
inline constexpr DType dtype_in = dtype_of<std::ranges::range_value_t<R>>();

/// Gives `channel` to `body`. In a swarm it gets the members' channel instead, and is run again if they
/// change meanwhile.
inline void jointly(Channel& channel, FunctionRef<void(Channel&)> body) {
  ChangingWorld* const swarm = channel.link().changing_world();
  swarm != nullptr ? swarm->jointly(body) : body(channel);
}

/// The same, as one operation of the channel.
inline void run_jointly(Channel& channel, std::string_view operation, FunctionRef<void(Channel&)> body) {
  jointly(channel, [&](Channel& members) { members.run(operation, [&] { body(members); }); });
}

}  // namespace detail

/// A world of ranks and its collectives. Every backend is one, so code that chooses its backend at run time
/// takes an `AnyBackend&`. A copy is another handle to the same world.
///
/// All ranks make the same collective calls in the same order, from one thread at a time. After a `Mismatch`,
/// `Timeout` or `PeerFailure`, every later call throws that error again. Only a `Swarm` outlives the last.
class AnyBackend {
 public:
  // For gradwire's own use.

  explicit AnyBackend(std::shared_ptr<detail::Channel> channel) : channel_(std::move(channel)) {}
  explicit AnyBackend(std::shared_ptr<detail::ChangingWorld> swarm) : swarm_(std::move(swarm)) {}
  [[nodiscard]] detail::Channel& channel() const { return swarm_ ? swarm_->channel() : *channel_; }
  /// Null unless it is a `Swarm`.
  [[nodiscard]] const std::shared_ptr<detail::ChangingWorld>& swarm() const { return swarm_; }
  /// The ranks among which syncs are set up and files are written. In a swarm each does that alone.
  [[nodiscard]] AnyBackend& fixed_ranks() { return swarm_ ? swarm_->alone() : *this; }

  /// Runs `body`, which makes calls on this world. A swarm does so again if its members change meanwhile.
  void jointly(detail::FunctionRef<void()> body) const {
    detail::jointly(channel(), [&](detail::Channel& /*members*/) { body(); });
  }

  // For all.

  [[nodiscard]] int rank() const { return channel().rank(); }
  [[nodiscard]] int size() const { return channel().size(); }
  /// The same, among the ranks on this host.
  [[nodiscard]] int local_rank() const { return neighbours_before(rank()); }
  [[nodiscard]] int local_size() const { return neighbours_before(size()); }
  /// What this rank has sent through this world's own calls. Each sync counts for itself.
  [[nodiscard]] std::uint64_t bytes_sent() const { return channel().bytes_sent(); }
  [[nodiscard]] std::uint64_t messages_sent() const { return channel().messages_sent(); }
  /// Whether this process has joined a `Swarm` whose run had begun, and has not made its first step yet.
  [[nodiscard]] bool is_newcomer() const { return swarm_ && swarm_->is_newcomer(); }

  void barrier() {
    jointly([this] { channel().run("barrier", [&] { channel().meet(detail::Call("barrier")); }); });
  }

  /// Waits, up to the deadline, for this rank's calls on a GPU's memory, which return once they are queued.
  /// Throws what went wrong in them.
  void wait() const {
    const detail::Accelerator* gpu = channel().accelerator();
    channel().run("wait", [&] { channel().wait_while([&] { return gpu != nullptr && gpu->busy(); }); });
  }

  /// In place. All ranks get the same bits.
  template <WritableElements R>
  void all_reduce(R&& data, Op op = Op::sum) {
    const detail::Reduction reduction = detail::reduction_of<std::ranges::range_value_t<R>>(op);
    collective(call("all_reduce", data).with(op), detail::bytes_of(data),
               [&](detail::Collectives& on) { on.all_reduce(detail::bytes_of(data), reduction); });
  }

  /// Returns the result for one number.
  template <Element T>
  [[nodiscard]] T all_reduce(T value, Op op = Op::sum) {
    all_reduce(std::span(&value, 1), op);
    return value;
  }

  template <WritableElements R>
  void broadcast(R&& data, int root) {
    require_rank("broadcast", root);
    collective(call("broadcast", data).from(root), detail::bytes_of(data),
               [&](detail::Collectives& on) { on.broadcast(detail::bytes_of(data), root); });
  }

  /// `out` gets every rank's `in`, in rank order. `in` may lie in `out`.
  template <Elements In, WritableElements Out>
    requires detail::SameElements<In, Out>
  void all_gather(const In& in, Out&& out) {
    require_parts("all_gather", "output", std::ranges::size(out), "input", std::ranges::size(in));
    const std::span<std::byte> all = detail::bytes_of(out);
    const detail::Partition parts{all.size(), size()};
    collective(call("all_gather", in, out), all, [&](detail::Collectives& on) {
      on.copy(detail::bytes_of(in), parts[rank()].of(all));
      on.all_gather(all, parts);
    });
  }

  /// `out` gets the reduction of this rank's part of every rank's `in`. It may be that part of `in`.
  template <Elements In, WritableElements Out>
    requires detail::SameElements<In, Out>
  void reduce_scatter(const In& in, Out&& out, Op op = Op::sum) {
    require_parts("reduce_scatter", "input", std::ranges::size(in), "output", std::ranges::size(out));
    const std::span<const std::byte> all = detail::bytes_of(in);
    const std::span<std::byte> own = detail::bytes_of(out);
    const detail::Partition parts{all.size(), size()};
    const detail::Reduction reduction = detail::reduction_of<std::ranges::range_value_t<In>>(op);
    if (own.data() != parts[rank()].of(all).data()) require_apart("reduce_scatter", all, own);
    collective(call("reduce_scatter", in, out).with(op), own,
               [&](detail::Collectives& on) { on.reduce_scatter(all, parts, own, reduction); });
  }

  /// Part r of `in` goes to rank r, and part r of `out` comes from it.
  template <Elements In, WritableElements Out>
    requires detail::SameElements<In, Out>
  void all_to_all(const In& in, Out&& out) {
    const std::span<const std::byte> from = detail::bytes_of(in);
    const std::span<std::byte> to = detail::bytes_of(out);
    require_equal_parts(std::ranges::size(in), std::ranges::size(out));
    require_apart("all_to_all", from, to);
    const detail::Partition parts{from.size(), size()};
    collective(call("all_to_all", in, out), to, [&](detail::Collectives& on) {
      on.copy(parts[rank()].of(from), parts[rank()].of(to));
      on.all_to_all([&](int peer) { return parts[peer].of(from); },
                    [&](int peer) { return parts[peer].of(to); });
    });
  }

  /// May wait until `to` receives, so of two ranks that swap messages, one must receive first.
  template <Elements R>
  void send(const R& data, int to) {
    require_peer("send", to);
    channel().run("send",
                  [&] { detail::send_message(channel(), to, detail::dtype_in<R>, detail::bytes_of(data)); });
  }

  /// `data` has the type and length of what `from` sends.
  template <WritableElements R>
  void recv(R&& data, int from) {
    require_peer("recv", from);
    channel().run("recv", [&] {
      detail::receive_message(channel(), from, detail::dtype_in<R>, detail::bytes_of(data));
    });
  }

  /// Receives from whichever rank has sent, and returns that rank.
  template <WritableElements R>
  int recv_any(R&& data) {
    channel().require_fixed_ranks("recv_any");
    if (size() == 1) throw InvalidArgument("recv_any has nobody to receive from in a world of one rank.");
    int from = 0;
    channel().run("recv_any", [&] { from = senders_.find(channel().host().group()); });
    recv(data, from);
    return from;
  }

  /// The world of the ranks that give this `color`, ordered by `key` and then by rank. Its errors name ranks
  /// by their numbers in the whole world.
  [[nodiscard]] AnyBackend split(int color, int key = 0) const {
    return AnyBackend(channel().open("split", color, key));
  }

  /// Zeroed host memory for collectives and tensors, on a cache line. Under `Mpi` and `Tcp`, other ranks of
  /// this host read it without a copy. All ranks call this together.
  template <Element T>
  [[nodiscard]] Buffer<T> allocate(Count count) {
    if (count < 0) throw InvalidArgument(detail::text("cannot allocate ", std::int64_t{count}, " elements."));
    const auto length = static_cast<std::size_t>(count);
    Buffer<T> buffer(channel().link().allocate(detail::checked_bytes(length, sizeof(T))), length);
    Host::zero(std::as_writable_bytes(buffer.span()));
    return buffer;
  }

 private:
  template <Elements R>
  [[nodiscard]] detail::Call call(std::string_view name, const R& data) const {
    return detail::Call(name, detail::dtype_in<R>, std::ranges::size(data))
        .on_gpu(channel().on_gpu(detail::bytes_of(data)));
  }

  template <Elements In, Elements Out>
  [[nodiscard]] detail::Call call(std::string_view name, const In& in, const Out& out) const {
    const detail::Call made = call(name, in);
    if (made.on_gpu() != channel().on_gpu(detail::bytes_of(out)))
      refuse(name, "has only one of its input and its output on the GPU.");
    return made;
  }

  void collective(const detail::Call& call, std::span<std::byte> output,
                  detail::FunctionRef<void(detail::Collectives&)> move_data) const {
    const auto run = [&, this] {
      channel().run(call.name(), [&, this] {
        channel().meet(call);
        move_data(call.on_gpu() ? channel().device() : channel().host());
      });
    };
    swarm_ ? swarm_->collective(call.name(), output, run) : run();
  }

  void require_peer(std::string_view operation, int peer) const {
    channel().require_fixed_ranks(operation);
    require_rank(operation, peer);
    if (peer == rank()) refuse(operation, "names itself as the peer.");
  }

  [[nodiscard]] int neighbours_before(int end) const {
    const detail::Group& group = channel().group();
    const auto host_of = [&](int member) { return channel().link().host_of(group.world_rank(member)); };
    int count = 0;
    for (int other = 0; other < end; ++other) count += static_cast<int>(host_of(other) == host_of(rank()));
    return count;
  }

  [[noreturn]] void refuse(std::string_view operation, std::string_view reason) const {
    throw InvalidArgument(detail::text(operation, " on rank ", rank(), " ", reason));
  }

  void require_rank(std::string_view operation, int peer) const {
    if (peer < 0 || peer >= size())
      refuse(operation, detail::text("names rank ", peer, ", but ranks go from 0 to ", size() - 1, "."));
  }

  void require_parts(std::string_view operation, std::string_view whole, std::size_t whole_length,
                     std::string_view part, std::size_t part_length) const {
    if (whole_length == part_length * static_cast<std::size_t>(size())) return;
    refuse(operation,
           detail::text("has an ", whole, " of length ", whole_length, " and an ", part, " of length ",
                        part_length, ". The first must be ", size(), " times the second."));
  }

  void require_equal_parts(std::size_t in, std::size_t out) const {
    if (in == out && in % static_cast<std::size_t>(size()) == 0) return;
    refuse("all_to_all", detail::text("has an input of length ", in, " and an output of length ", out,
                                      ". Both must be the same multiple of ", size(), "."));
  }

  void require_apart(std::string_view operation, std::span<const std::byte> in,
                     std::span<const std::byte> out) const {
    if (detail::overlap(in, out)) refuse(operation, "has an input and an output that overlap.");
  }

  std::shared_ptr<detail::Channel> channel_;  ///< Either this or the next is null.
  std::shared_ptr<detail::ChangingWorld> swarm_;
  detail::SenderFinder senders_;
};

/// `Threads`, `Tcp`, `Swarm`, `Mpi`, `Ring`, `Nccl`, `Staged` or `AnyBackend`. A user's own `Transport`
/// becomes one through `Ring`.
template <class B>
concept Backend = std::derived_from<B, AnyBackend>;

}  // namespace gradwire
