#pragma once

// The door to MPI: include this, and link with an MPI library.

#include <mpi.h>

#include <cstdint>
#include <exception>
#include <memory>
#include <utility>

#include "gradwire/comm/backend.hpp"
#include "gradwire/comm/host_route.hpp"
#include "gradwire/comm/transport/mpi/link.hpp"

namespace gradwire {

/// What `Mpi` asks for when it starts MPI. With `serialized`, only one thread may communicate at a time,
/// which rules out overlap, a delay and servers. Open MPI needs that to use a UCX that was built without
/// threads.
enum class MpiThreads : std::uint8_t { multiple, serialized };

/// Ranks that are MPI processes: those of one host share memory, and hosts exchange MPI messages. All ranks
/// construct and destroy it together, and it outlives all that uses it.
class Mpi : public AnyBackend {
 public:
  /// All processes of the job. Starts MPI if nobody has, and then also finalizes it.
  explicit Mpi(const BackendOptions& options = {}, MpiThreads threads = MpiThreads::multiple)
      : Mpi(start(detail::WaitPolicy(options), threads)) {}

  /// Works on a duplicate of `comm`, so that its messages never meet the caller's.
  explicit Mpi(MPI_Comm comm, const BackendOptions& options = {})
      : Mpi(adopt(comm, detail::WaitPolicy(options))) {}

  Mpi(const Mpi&) = delete;
  Mpi& operator=(const Mpi&) = delete;

  /// After a failure, or while an exception unwinds, it neither finalizes, which would hang, nor aborts,
  /// which would cut off the report. The program exits non-zero, and the launcher ends the other ranks. In a
  /// child of `fork` it does nothing.
  ~Mpi() {
    try {
      const bool unwinding = std::uncaught_exceptions() > exceptions_;
      if (world_->close(unwinding, session_ != nullptr) && session_) session_->finalize();
    } catch (...) {  // NOLINT(bugprone-empty-catch): MPI is broken, and that too is a reason not to finalize
    }
  }

 private:
  struct Connection {
    std::shared_ptr<detail::MpiWorld> world;
    detail::WaitPolicy wait_policy;
    std::unique_ptr<detail::MpiSession> session{};
  };

  explicit Mpi(Connection connection)
      : AnyBackend(detail::Channel::of_world(
            std::make_shared<detail::MpiLink>(connection.world, connection.wait_policy),
            std::make_unique<detail::HostRoute>(connection.world->hosts()), connection.wait_policy)),
        world_(connection.world),
        session_(std::move(connection.session)) {}

  static Connection start(const detail::WaitPolicy& wait_policy, MpiThreads threads) {
    std::unique_ptr<detail::MpiSession> session = detail::MpiSession::start(
        wait_policy, threads == MpiThreads::multiple ? MPI_THREAD_MULTIPLE : MPI_THREAD_SERIALIZED);
    Connection connection = adopt(MPI_COMM_WORLD, wait_policy);
    connection.session = std::move(session);
    return connection;
  }

  static Connection adopt(MPI_Comm comm, const detail::WaitPolicy& wait_policy) {
    if (!detail::mpi_running())
      throw InvalidArgument("Mpi got a communicator while MPI is not running. Call MPI_Init first.");
    if (comm == MPI_COMM_NULL) throw InvalidArgument("Mpi got MPI_COMM_NULL.");
    detail::require_matching_launcher();
    return {std::make_shared<detail::MpiWorld>(comm, wait_policy), wait_policy};
  }

  std::shared_ptr<detail::MpiWorld> world_;
  std::unique_ptr<detail::MpiSession> session_;  ///< Null unless this has started MPI.
  int exceptions_ = std::uncaught_exceptions();
};

}  // namespace gradwire
