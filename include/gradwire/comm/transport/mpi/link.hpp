#pragma once

#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "gradwire/comm/transport/mpi/message_wire.hpp"
#include "gradwire/comm/transport/shm/process_link.hpp"

namespace gradwire::detail {

class MpiLink final : public ProcessLink {
 public:
  GRADWIRE_COLD MpiLink(std::shared_ptr<MpiWorld> world, WaitPolicy wait_policy)
      : ProcessLink(std::move(wait_policy)), world_(std::move(world)) {
    share_memory("MPI", 0);
  }

  [[nodiscard]] int rank() const override { return world_->rank(); }
  [[nodiscard]] int size() const override { return world_->size(); }
  [[nodiscard]] int host_of(int rank) const override { return world_->host_of(rank); }

  [[nodiscard]] bool takes_threads() const override {
    int granted = 0;
    check_mpi(MPI_Query_thread(&granted), "MPI_Query_thread");
    return granted == MPI_THREAD_MULTIPLE;
  }

  void require_threads(std::string_view for_what) const override {
    if (takes_threads()) return;
    throw InvalidArgument(text(for_what,
                               " calls MPI from a second thread. Start MPI with MPI_Init_thread and "
                               "MPI_THREAD_MULTIPLE, or let gradwire::Mpi start it with its defaults."));
  }

  [[nodiscard]] ThreadInUse* sole_user() override { return takes_threads() ? nullptr : &user_; }

  void announce(const Wait& wait) override { world_->announce(wait); }
  std::optional<std::vector<Wait>> announced() override {
    world_->require_open();
    return world_->notices().announced();
  }

 private:
  GRADWIRE_COLD std::unique_ptr<NetworkWire> open_network(int id, std::span<const int> members) override {
    return std::make_unique<MessageWire>(world_, id, members);
  }

  std::shared_ptr<MpiWorld> world_;
  ThreadInUse user_{};
};

}  // namespace gradwire::detail
