// Ranks that are processes: those of one host share memory, and the others are reached over a network.

#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "gradwire/comm/memory.hpp"
#include "gradwire/comm/network_wire.hpp"
#include "gradwire/comm/transport/shm/board_wire.hpp"
#include "gradwire/comm/transport/shm/neighbours.hpp"
#include "gradwire/comm/transport/shm/staging_copy.hpp"

namespace gradwire::detail {

/// Messages among the processes of one host. What does not lie in the sender's heap is staged there.
class HeapWire final : public BoardWire {
 public:
  /// `stage` holds a piece for each peer. It, `neighbours` and the channel's `far` wire must outlive this.
  GRADWIRE_COLD HeapWire(const Link& link, const Neighbours& neighbours, Board board,
                         std::span<const int> members, std::byte* stage, NetworkWire& far)
      : BoardWire(board, members, link.rank(), link.size(),
                  {.piece_bytes = piece_bytes_among(members.size()), .wait_for_readers = Seconds(1)}),
        neighbours_(&neighbours),
        stage_(stage),
        far_(&far) {}

  /// A chunk of a reduction is one piece, so that it is read where it lies.
  static std::size_t piece_bytes_among(std::size_t ranks) {
    return chunk_bytes(HostMemory(), Reach::memory, ranks - 1);
  }

 private:
  Loan lend(std::span<const std::byte> piece, std::size_t number) override {
    if (const auto offset = neighbours_->heap().offset_of(piece)) return *offset;
    std::byte* const place = stage_ + number * piece_bytes();
    copy_to_stage_(piece, place);
    return static_cast<Loan>(place - neighbours_->heap().at(0));
  }

  [[nodiscard]] std::byte* address_of(int lender, Loan loan) const override {
    return neighbours_->at(lender, loan);
  }

  /// Asking also lets the network progress, on which the peer may be waiting.
  std::optional<std::string> news_of(int peer, const Deadline& deadline) override {
    return deadline.waited() < Seconds(50e-6) ? std::nullopt : far_->news_of(peer);
  }

  const Neighbours* neighbours_;
  std::byte* stage_;
  StagingCopy copy_to_stage_;
  NetworkWire* far_;
};

/// Sends each message through shared memory if it can, and else over the network.
class HybridWire final : public Wire {
 public:
  /// `near` lists two or more of the members, who share `neighbours`. The first provides the board.
  /// It takes `far` once it has started.
  GRADWIRE_COLD HybridWire(const Link& link, std::unique_ptr<NetworkWire>& far, bool all_near,
                           const std::shared_ptr<Neighbours>& neighbours, std::span<const int> near,
                           Deadline& deadline)
      : reach_(all_near ? Reach::memory : Reach::network),
        stage_(
            Neighbours::allocate(neighbours, (near.size() - 1) * HeapWire::piece_bytes_among(near.size()))),
        near_(link, *neighbours, find_board(link.rank(), *far, *neighbours, near, deadline), near,
              stage_.get(), *far),
        far_(std::move(far)) {}

  void transfer(Lane lane, std::span<const Send> sends, std::span<const Receive> receives,
                Deadline& deadline) override {
    finish(begin(lane, sends, receives, deadline), deadline);
  }

  Ticket start(std::span<const Send> sends, std::span<const Receive> receives, Deadline& deadline) override {
    return begin(Lane::collective, sends, receives, deadline);
  }

  [[nodiscard]] bool sends_early() const override { return true; }
  bool progress() override { return far_->progress(); }
  void finish(Ticket ticket, Deadline& deadline) override { far_->finish(ticket, deadline); }

  void borrow(Lane lane, std::span<const Send> sends, std::span<Receive> receives, Deadline& deadline,
              FunctionRef<void()> use) override {
    const auto is_near = [&](const auto& message) { return near_.reaches(message.peer); };
    if (std::ranges::all_of(sends, is_near) && std::ranges::all_of(receives, is_near))
      return beside_network([&, this] { near_.borrow(lane, sends, receives, deadline, use); });
    Wire::borrow(lane, sends, receives, deadline, use);
  }

  int probe(Lane lane, std::span<const int> peers, Deadline& deadline) override {
    for (far_->require_open();; far_->idle(Deadline::any_rank, deadline)) {
      for (const int peer : peers) {
        if (near_.reaches(peer) ? near_.has_mail(lane, peer) : far_->has_mail(lane, peer)) return peer;
      }
    }
  }

  void add_absent(std::vector<int>& ranks) override {
    near_.add_absent(ranks);
    far_->add_absent(ranks);
  }

  void bypass_cache(bool on) override { near_.bypass_cache(on); }
  [[nodiscard]] Reach reach() const override { return reach_; }
  [[nodiscard]] std::size_t window_bytes() const override { return far_->window_bytes(); }
  [[nodiscard]] std::size_t longest_chunk() const override { return far_->longest_chunk(); }

  void heed_failure(const Deadline& deadline) override {
    near_.heed_failure(deadline);
    far_->heed_failure(deadline);
  }

  void fail(const std::string& cause) override {
    near_.fail(cause);
    far_->fail(cause);
  }

 private:
  /// The messages to and from this host are done when it returns.
  Ticket begin(Lane lane, std::span<const Send> sends, std::span<const Receive> receives,
               Deadline& deadline) {
    far_->require_open();
    sort(sends, near_sends_, far_sends_);
    sort(receives, near_receives_, far_receives_);
    const bool all_near = far_sends_.empty() && far_receives_.empty();
    const Ticket ticket = all_near ? 0 : far_->enqueue(lane, far_sends_, far_receives_);
    beside_network([&, this] { near_.transfer(lane, near_sends_, near_receives_, deadline); });
    return ticket;
  }

  /// An exception may free the memory of the network's messages on its way.
  void beside_network(FunctionRef<void()> work) try { work(); } catch (...) {
    far_->withdraw();
    throw;
  }

  static Board find_board(int rank, Wire& far, Neighbours& neighbours, std::span<const int> near,
                          Deadline& deadline) {
    const std::size_t board = rank == near.front() ? neighbours.set_up_board(near.size()) : 0;
    const std::size_t offset = swap_values(far, near, rank, board, deadline).front();
    return {neighbours.at(near.front(), offset), near.size()};
  }

  template <class Message>
  void sort(std::span<const Message> messages, std::vector<Message>& near, std::vector<Message>& far) const {
    near.clear();
    far.clear();
    for (const Message& message : messages) (near_.reaches(message.peer) ? near : far).push_back(message);
  }

  Reach reach_;
  std::shared_ptr<std::byte> stage_;  ///< It keeps the heaps mapped.
  HeapWire near_;
  std::unique_ptr<NetworkWire> far_;
  std::vector<Send> near_sends_, far_sends_;
  std::vector<Receive> near_receives_, far_receives_;
};

class ProcessLink : public Link {
 public:
  GRADWIRE_COLD std::unique_ptr<Wire> open(int id, std::span<const int> members, Deadline& deadline) final {
    std::unique_ptr<NetworkWire> far = open_network(id, members);
    const std::vector<int> near = neighbours_among(members);
    if (!neighbours_ || near.size() == 1) return far;
    try {
      return std::make_unique<HybridWire>(*this, far, near.size() == members.size(), neighbours_, near,
                                          deadline);
    } catch (const Error&) {
      far->fail(text("rank ", rank(), " failed: ", cause_of(std::current_exception())));
      throw;
    }
  }

  GRADWIRE_COLD std::shared_ptr<std::byte> allocate(std::size_t bytes) final try {
    return neighbours_ ? Neighbours::allocate(neighbours_, bytes) : Link::allocate(bytes);
  } catch (const Error&) {
    wait_policy_.warn(rank(), text("rank ", rank(), " allocates private memory, which is slower to send: ",
                                   cause_of(std::current_exception())));
    return Link::allocate(bytes);
  }

 protected:
  explicit ProcessLink(WaitPolicy wait_policy) : wait_policy_(std::move(wait_policy)) {}

  virtual std::unique_ptr<NetworkWire> open_network(int id, std::span<const int> members) = 0;

  /// All ranks call this once, before any channel opens. It talks on channel `id` of the `network`.
  GRADWIRE_COLD void share_memory(std::string_view network, int id) {
    const std::vector<int> everyone = all_ranks(static_cast<std::size_t>(size()));
    const std::vector<int> near = neighbours_among(everyone);
    if (near.size() > 1)
      neighbours_ = Neighbours::meet(*open_network(id, near), near, rank(), wait_policy_, network);
  }

  [[nodiscard]] const WaitPolicy& wait_policy() const { return wait_policy_; }

 private:
  [[nodiscard]] std::vector<int> neighbours_among(std::span<const int> ranks) const {
    std::vector<int> near(ranks.begin(), ranks.end());
    std::erase_if(near, [&, this](int other) { return host_of(other) != host_of(rank()); });
    return near;
  }

  WaitPolicy wait_policy_;
  std::shared_ptr<Neighbours> neighbours_;  ///< None if this rank shares no memory.
};

}  // namespace gradwire::detail
