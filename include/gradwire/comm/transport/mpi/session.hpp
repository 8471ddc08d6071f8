#pragma once

#include <mpi.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <thread>
#include <utility>

#include "gradwire/comm/deadline.hpp"
#include "gradwire/comm/launcher.hpp"
#include "gradwire/comm/posix/after_fork.hpp"
#include "gradwire/core/fork_detector.hpp"

namespace gradwire::detail {

/// Turns the result of an MPI call into an error.
inline void check_mpi(int code, std::string_view call) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> reason{};
  int length = 0;
  MPI_Error_string(code, reason.data(), &length);
  std::replace(reason.begin(), reason.end(), '\n', ' ');
  throw Error(text(call, " failed: ", reason.data()));
}

inline bool mpi_finalized() {
  int finalized = 0;
  MPI_Finalized(&finalized);
  return finalized != 0;
}

inline bool mpi_running() {
  int initialized = 0;
  MPI_Initialized(&initialized);
  return initialized != 0 && !mpi_finalized();
}

GRADWIRE_COLD [[noreturn]] inline void refuse_launcher(const Launcher& launcher) {
  throw Mismatch(
      text("launcher and MPI library do not match: ", launcher.name, " started ", launcher.size,
           " ranks, which Mpi cannot join. Start them with mpiexec alone, or use Tcp or Nccl{gpu}."));
}

/// Inside an MPI launcher, several processes of another would each claim the same MPI rank, and hang or
/// abort.
GRADWIRE_COLD inline void refuse_nested_launcher() {
  const std::vector<LauncherKind> present = launchers_present();
  if (present.size() < 2 || innermost_of(present).starts_mpi) return;
  const Launcher inner = innermost_of(present).read();
  const auto same_ranks = [&](const LauncherKind& kind) {
    return kind.starts_mpi && count_in(kind.size) == inner.size;
  };
  if (inner.size > 1 && std::ranges::none_of(present, same_ranks)) refuse_launcher(inner);
}

/// Under a launcher that its MPI does not speak to, every process would be rank 0 of 1, and train alone
/// without a word.
inline void require_matching_launcher() {
  int size = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  const auto launcher = size > 1 ? std::nullopt : find_launcher();
  if (!launcher || launcher->size == 1) return;
  if (!innermost_of(launchers_present()).starts_mpi) refuse_launcher(*launcher);
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> version{};
  int length = 0;
  MPI_Get_library_version(version.data(), &length);
  std::replace(version.begin(), version.end(), '\t', ' ');
  const std::string_view library = version.data();
  throw Mismatch(text("launcher and MPI library do not match: ", launcher->name, " started ", launcher->size,
                      " ranks, but ", library.substr(0, library.find_first_of(",\n")),
                      " sees a world of one. Use the mpiexec of the MPI that this program was linked with."));
}

/// MPI from its start to its end. Both calls wait for every rank and cannot time out, and MPICH's launcher
/// does not notice a process that exits before the first. So they run on a thread that can be left behind.
/// MPI wants them on the same one.
class MpiSession {
 public:
  /// Null if somebody else has started MPI.
  GRADWIRE_COLD static std::unique_ptr<MpiSession> start(const WaitPolicy& wait_policy, int thread_level) {
    if (mpi_finalized()) {
      throw Error(
          "MPI has been finalized and cannot start again. Keep one gradwire::Mpi for the whole program.");
    }
    if (mpi_running()) return nullptr;
    refuse_nested_launcher();
    auto session = std::make_unique<MpiSession>(wait_policy, thread_level);
    session->await(Stage::running, "MPI_Init_thread");
    check_mpi(session->shared_->code, "MPI_Init_thread");
    if (session->shared_->granted < MPI_THREAD_SERIALIZED)
      throw Error("this MPI serves only the thread that starts it. Call MPI_Init yourself, before Mpi.");
    return session;
  }

  MpiSession(WaitPolicy wait_policy, int thread_level)
      : wait_policy_(std::move(wait_policy)), thread_(run, shared_, thread_level) {}
  MpiSession(const MpiSession&) = delete;
  MpiSession& operator=(const MpiSession&) = delete;

  /// Without `finalize`, MPI is left running.
  ~MpiSession() {
    if (!thread_.joinable()) return;
    give(Order::leave);
    shared_->stage == Stage::starting || finalizing_ ? thread_.detach() : thread_.join();
  }

  GRADWIRE_COLD void finalize() try {
    finalizing_ = true;
    give(Order::finalize);
    await(Stage::ended, "MPI_Finalize");
    finalizing_ = false;
  } catch (const Timeout&) {
    wait_policy_.warn(rank_, cause_of(std::current_exception()));
  }

 private:
  enum class Stage : std::uint8_t { starting, running, ended };
  enum class Order : int { none, finalize, leave };

  struct Shared {
    std::atomic<Stage> stage = Stage::starting;
    std::atomic<Order> order = Order::none;
    int code = MPI_SUCCESS, granted = 0;
  };

  static void run(const std::shared_ptr<Shared>& shared, int thread_level) {
    shared->code = MPI_Init_thread(nullptr, nullptr, thread_level, &shared->granted);
    shared->stage = Stage::running;
    shared->order.wait(Order::none);
    if (shared->order == Order::finalize) MPI_Finalize();
    shared->stage = Stage::ended;
  }

  /// Only the first order counts.
  void give(Order order) const {
    Order none = Order::none;
    if (shared_->order.compare_exchange_strong(none, order)) shared_->order.notify_one();
  }

  void await(Stage stage, std::string_view call) const {
    Deadline deadline(wait_policy_, rank_, call);
    while (shared_->stage < stage) deadline.wait_for(Deadline::any_rank);
  }

  WaitPolicy wait_policy_;
  int rank_ = find_launcher().value_or(Launcher()).rank;
  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
  std::thread thread_;
  bool finalizing_ = false;
  AfterFork after_fork_{[this] { reset_after_fork(thread_); }};
};

}  // namespace gradwire::detail
