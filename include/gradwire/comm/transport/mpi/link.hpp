#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "gradwire/comm/memory.hpp"
#include "gradwire/comm/transport/mpi/neighbours.hpp"
#include "gradwire/comm/transport/shm/board_wire.hpp"
#include "gradwire/comm/transport/shm/staging_copy.hpp"

namespace gradwire::detail {

/// Messages among the processes of one host. What does not lie in the sender's heap is staged there.
class HeapWire final : public BoardWire {
 public:
  /// `stage` holds a piece for each peer. It, `neighbours` and the channel's `far` wire must outlive this.
  GRADWIRE_COLD HeapWire(MpiWorld& world, int id, const Neighbours& neighbours, Board board,
                         std::span<const int> members, std::byte* stage, MessageWire& far)
      : BoardWire(board, members, world.rank(), world.size(),
                  {.piece_bytes = piece_bytes_among(members.size()), .wait_for_readers = Seconds(1)}),
        world_(&world),
        id_(id),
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

  /// Asking also lets MPI progress, on which the peer may be waiting.
  std::optional<std::string> news_of(int peer, const Deadline& deadline) override {
    if (deadline.waited() < Seconds(50e-6)) return std::nullopt;
    far_->progress();
    std::optional<std::string> ending = world_->notices().ending_of(peer);
    const std::optional<std::string> failure = world_->notices().failure_of(id_);
    return failure ? failure : ending;
  }

  MpiWorld* world_;
  int id_;
  const Neighbours* neighbours_;
  std::byte* stage_;
  StagingCopy copy_to_stage_;
  MessageWire* far_;
};

/// Sends each message through shared memory if it can, and else through MPI.
class MpiWire final : public Wire {
 public:
  /// `near` lists two or more of the members, who share `neighbours`. The first provides the board.
  GRADWIRE_COLD MpiWire(std::shared_ptr<MpiWorld> world, int id, std::span<const int> members,
                        const std::shared_ptr<Neighbours>& neighbours, std::span<const int> near,
                        Deadline& deadline)
      : world_(std::move(world)),
        reach_(near.size() == members.size() ? Reach::memory : Reach::network),
        far_(world_, id, members),
        stage_(
            Neighbours::allocate(neighbours, (near.size() - 1) * HeapWire::piece_bytes_among(near.size()))),
        near_(*world_, id, *neighbours, find_board(*neighbours, near, deadline), near, stage_.get(), far_) {}

  void transfer(Lane lane, std::span<const Send> sends, std::span<const Receive> receives,
                Deadline& deadline) override {
    finish(begin(lane, sends, receives, deadline), deadline);
  }

  Ticket start(std::span<const Send> sends, std::span<const Receive> receives, Deadline& deadline) override {
    return begin(Lane::collective, sends, receives, deadline);
  }

  [[nodiscard]] bool sends_early() const override { return true; }
  bool progress() override { return far_.progress(); }
  void finish(Ticket ticket, Deadline& deadline) override { far_.finish(ticket, deadline); }

  void borrow(Lane lane, std::span<const Send> sends, std::span<Receive> receives, Deadline& deadline,
              FunctionRef<void()> use) override {
    const auto is_near = [&](const auto& message) { return near_.reaches(message.peer); };
    if (std::ranges::all_of(sends, is_near) && std::ranges::all_of(receives, is_near))
      return near_.borrow(lane, sends, receives, deadline, use);
    Wire::borrow(lane, sends, receives, deadline, use);
  }

  int probe(Lane lane, std::span<const int> peers, Deadline& deadline) override {
    for (world_->require_open();; far_.idle(Deadline::any_rank, deadline)) {
      for (const int peer : peers) {
        if (near_.reaches(peer) ? near_.has_mail(lane, peer) : far_.has_mail(lane, peer)) return peer;
      }
    }
  }

  void add_absent(std::vector<int>& ranks) override {
    near_.add_absent(ranks);
    far_.add_absent(ranks);
  }

  void bypass_cache(bool on) override { near_.bypass_cache(on); }
  [[nodiscard]] Reach reach() const override { return reach_; }

  void heed_failure(const Deadline& deadline) override {
    near_.heed_failure(deadline);
    far_.heed_failure(deadline);
  }

  void fail(const std::string& cause) override {
    near_.fail(cause);
    far_.fail(cause);
  }

 private:
  /// The messages to and from this host are done when it returns.
  Ticket begin(Lane lane, std::span<const Send> sends, std::span<const Receive> receives,
               Deadline& deadline) {
    world_->require_open();
    sort(sends, near_sends_, far_sends_);
    sort(receives, near_receives_, far_receives_);
    const bool all_near = far_sends_.empty() && far_receives_.empty();
    const Ticket ticket = all_near ? 0 : far_.enqueue(lane, far_sends_, far_receives_);
    near_.transfer(lane, near_sends_, near_receives_, deadline);
    return ticket;
  }

  Board find_board(Neighbours& neighbours, std::span<const int> near, Deadline& deadline) {
    const std::size_t own = world_->rank() == near.front() ? neighbours.set_up_board(near.size()) : 0;
    const std::size_t offset = swap_values(far_, near, world_->rank(), own, deadline).front();
    return {neighbours.at(near.front(), offset), near.size()};
  }

  template <class Message>
  void sort(std::span<const Message> messages, std::vector<Message>& near, std::vector<Message>& far) const {
    near.clear();
    far.clear();
    for (const Message& message : messages) (near_.reaches(message.peer) ? near : far).push_back(message);
  }

  std::shared_ptr<MpiWorld> world_;
  Reach reach_;
  MessageWire far_;
  std::shared_ptr<std::byte> stage_;  ///< It keeps the heaps mapped.
  HeapWire near_;
  std::vector<Send> near_sends_, far_sends_;
  std::vector<Receive> near_receives_, far_receives_;
};

class MpiLink final : public Link {
 public:
  GRADWIRE_COLD MpiLink(std::shared_ptr<MpiWorld> world, WaitPolicy wait_policy)
      : world_(std::move(world)), wait_policy_(std::move(wait_policy)) {
    std::vector<int> ranks;
    for (int other = 0; other < size(); ++other) {
      if (is_neighbour(other)) ranks.push_back(other);
    }
    MessageWire wire(world_, 0, ranks);
    if (ranks.size() > 1) neighbours_ = Neighbours::meet(wire, ranks, rank(), wait_policy_);
  }

  [[nodiscard]] int rank() const override { return world_->rank(); }
  [[nodiscard]] int size() const override { return world_->size(); }
  [[nodiscard]] int host_of(int rank) const override { return world_->host_of(rank); }

  GRADWIRE_COLD std::unique_ptr<Wire> open(int id, std::span<const int> members, Deadline& deadline) override
      try {
    std::vector<int> near(members.begin(), members.end());
    std::erase_if(near, [&, this](int member) { return !is_neighbour(member); });
    if (!neighbours_ || near.size() == 1) return std::make_unique<MessageWire>(world_, id, members);
    return std::make_unique<MpiWire>(world_, id, members, neighbours_, near, deadline);
  } catch (const Error&) {
    MessageWire(world_, id, members)
        .fail(text("rank ", rank(), " failed: ", cause_of(std::current_exception())));
    throw;
  }

  GRADWIRE_COLD std::shared_ptr<std::byte> allocate(std::size_t bytes) override try {
    return neighbours_ ? Neighbours::allocate(neighbours_, bytes) : Link::allocate(bytes);
  } catch (const Error&) {
    wait_policy_.warn(rank(), text("rank ", rank(), " allocates private memory, which is slower to send: ",
                                   cause_of(std::current_exception())));
    return Link::allocate(bytes);
  }

  void require_threads(std::string_view for_what) const override {
    if (takes_threads()) return;
    throw InvalidArgument(text(for_what,
                               " calls MPI from a second thread. Start MPI with MPI_Init_thread and "
                               "MPI_THREAD_MULTIPLE, or let gradwire::Mpi start it."));
  }

  [[nodiscard]] ThreadInUse* sole_user() override { return takes_threads() ? nullptr : &user_; }

  void announce(const Wait& wait) override { world_->announce(wait); }
  std::optional<std::vector<Wait>> announced() override {
    world_->require_open();
    return world_->notices().announced();
  }

 private:
  static bool takes_threads() {
    int granted = 0;
    check_mpi(MPI_Query_thread(&granted), "MPI_Query_thread");
    return granted == MPI_THREAD_MULTIPLE;
  }

  [[nodiscard]] bool is_neighbour(int other) const { return host_of(other) == host_of(rank()); }

  std::shared_ptr<MpiWorld> world_;
  WaitPolicy wait_policy_;
  std::shared_ptr<Neighbours> neighbours_;  ///< None if this rank shares no memory.
  ThreadInUse user_{};
};

}  // namespace gradwire::detail
