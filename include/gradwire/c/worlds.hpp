#pragma once

// The calls of the C interface that make and close worlds.

#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "gradwire/c/handles.hpp"
#include "gradwire/c/settings.hpp"

namespace gradwire::detail::c {

inline BackendOptions backend_options(const gradwire_backend_options& given) {
  BackendOptions options;
  if (given.timeout != 0 || !is_finite(given.timeout)) options.timeout = Seconds(given.timeout);
  if (given.log != nullptr)
    options.log = [given](std::string_view line) { given.log(std::string(line).c_str(), given.log_data); };
  return options;
}

template <Backend B, class... Arguments>
std::unique_ptr<gradwire_world> new_world(Arguments&&... arguments) {
  return std::make_unique<gradwire_world>(std::make_shared<B>(std::forward<Arguments>(arguments)...));
}

#ifdef GRADWIRE_WITH_CUDA
/// A `Staged` or an `Nccl`, which take their GPU second.
template <Backend B, class Ranks, class... Options>
std::unique_ptr<gradwire_world> new_gpu_world(Ranks&& ranks, void* stream, const Options&... options) {
  const Cuda gpu(static_cast<cudaStream_t>(stream));
  std::unique_ptr<gradwire_world> world = new_world<B>(std::forward<Ranks>(ranks), gpu, options...);
  world->gpu = gpu;
  return world;
}
#endif

/// What a rank's body has left in its `error`, on the way to the caller of `gradwire_run_threads`.
template <class Kind>
struct RankError : Kind {
  explicit RankError(const gradwire_error& left) : Kind(message_of(left)), code(left.code) {}

  static std::string_view message_of(const gradwire_error& left) {
    std::string_view message(std::begin(left.message), std::ranges::find(left.message, '\0'));
    if (message.starts_with(Error::prefix)) message.remove_prefix(Error::prefix.size());
    return message.empty() ? "a rank's body has failed, and left no message." : message;
  }

  gradwire_status code;
};

inline void run_body(Threads& threads, gradwire_rank_body body, void* data) {
  gradwire_error error{};
  auto* const world = new gradwire_world(threads);
  guarded(&error, [&] { body(world, data, &error); });
  // `run_threads` knows by its type that a `PeerFailure` only echoes the first error.
  if (close(world, &error) == GRADWIRE_PEER_FAILURE) throw RankError<PeerFailure>(error);
  if (has_failed(&error)) throw RankError<Error>(error);
}

// NOLINTBEGIN(misc-definitions-in-headers): only the file with GRADWIRE_IMPLEMENTATION includes this
extern "C" {

gradwire_status gradwire_run_threads(int ranks, gradwire_rank_body body, void* data,
                                     const gradwire_backend_options* options, gradwire_error* error) {
  const Entry call(__func__, error);
  gradwire_status left = GRADWIRE_OK;
  const gradwire_status status = call.run([&] {
    const gradwire_rank_body checked = call.required(body, "the body");
    try {
      run_threads(
          ranks, [&](Threads& threads) { run_body(threads, checked, data); },
          backend_options(or_defaults(options)));
    } catch (const RankError<Error>& cause) {
      left = report(error, cause.code, cause.what());
    }
  });
  return status != GRADWIRE_OK ? status : left;
}

gradwire_world* gradwire_tcp([[maybe_unused]] const gradwire_tcp_options* options, gradwire_error* error) {
  const Entry call(__func__, error);
  return call.make<gradwire_world>([&]() -> gradwire_world* {
#ifdef GRADWIRE_WITH_TCP
    const gradwire_tcp_options given = or_defaults(options);
    TcpOptions where{.address = std::string(or_empty(given.address)),
                     .secret = std::string(or_empty(given.secret))};
    if (given.ranks != 0) where.ranks = given.ranks;
    if (given.rank != GRADWIRE_ANY_RANK && (given.ranks != 0 || given.rank != 0)) where.rank = given.rank;
    if (given.unencrypted) where.encrypt = false;
    return new_world<Tcp>(where, backend_options(given.backend)).release();
#else
    call.lacks("GRADWIRE_WITH_TCP");
#endif
  });
}

gradwire_world* gradwire_swarm([[maybe_unused]] const gradwire_swarm_options* options,
                               gradwire_error* error) {
  const Entry call(__func__, error);
  return call.make<gradwire_world>([&]() -> gradwire_world* {
#ifdef GRADWIRE_WITH_TCP
    const gradwire_swarm_options given = or_defaults(options);
    SwarmOptions where{.join = items_of(or_empty(given.join)), .secret = std::string(or_empty(given.secret))};
    if (given.listen != nullptr) where.listen = given.listen;
    if (given.min_ranks != 0) where.min_ranks = given.min_ranks;
    if (given.unencrypted) where.encrypt = false;
    if (given.silence != 0 || !is_finite(given.silence)) where.silence = Seconds(given.silence);
    return new_world<Swarm>(where, backend_options(given.backend)).release();
#else
    call.lacks("GRADWIRE_WITH_TCP");
#endif
  });
}

gradwire_world* gradwire_mpi([[maybe_unused]] const void* comm,
                             [[maybe_unused]] const gradwire_backend_options* options,
                             gradwire_error* error) {
  const Entry call(__func__, error);
  return call.make<gradwire_world>([&]() -> gradwire_world* {
#ifdef GRADWIRE_WITH_MPI
    const BackendOptions backend = backend_options(or_defaults(options));
    if (comm == nullptr) return new_world<Mpi>(backend).release();
    return new_world<Mpi>(*static_cast<const MPI_Comm*>(comm), backend).release();
#else
    call.lacks("GRADWIRE_WITH_MPI");
#endif
  });
}

gradwire_world* gradwire_nccl_from_comm([[maybe_unused]] void* comm, [[maybe_unused]] void* stream,
                                        [[maybe_unused]] const gradwire_backend_options* options,
                                        gradwire_error* error) {
  const Entry call(__func__, error);
  return call.make<gradwire_world>([&]() -> gradwire_world* {
#ifdef GRADWIRE_WITH_NCCL
    if (comm == nullptr) call.refuse("got a null pointer for the communicator.");
    return new_gpu_world<Nccl>(static_cast<ncclComm_t>(comm), stream, backend_options(or_defaults(options)))
        .release();
#else
    call.lacks("GRADWIRE_WITH_NCCL");
#endif
  });
}

gradwire_world* gradwire_split(gradwire_world* world, int color, int key, gradwire_error* error) {
  const Entry call(__func__, error);
  return call.make<gradwire_world>([&] {
    gradwire_world& whole = call.required(world, "the world");
    return whole.adopt_world(new_world<AnyBackend>(whole.backend.split(color, key)));
  });
}

gradwire_world* gradwire_ring(gradwire_world* world, gradwire_error* error) {
  const Entry call(__func__, error);
  return call.make<gradwire_world>([&] {
    gradwire_world& ranks = call.required(world, "the world");
    return ranks.adopt_world(new_world<Ring>(ranks.backend));
  });
}

gradwire_world* gradwire_nccl([[maybe_unused]] gradwire_world* world, [[maybe_unused]] void* stream,
                              gradwire_error* error) {
  const Entry call(__func__, error);
  return call.make<gradwire_world>([&]() -> gradwire_world* {
#ifdef GRADWIRE_WITH_NCCL
    gradwire_world& ranks = call.required(world, "the world");
    return ranks.adopt_world(new_gpu_world<Nccl>(ranks.backend, stream));
#else
    call.lacks("GRADWIRE_WITH_NCCL");
#endif
  });
}

gradwire_world* gradwire_staged([[maybe_unused]] gradwire_world* world, [[maybe_unused]] void* stream,
                                gradwire_error* error) {
  const Entry call(__func__, error);
  return call.make<gradwire_world>([&]() -> gradwire_world* {
#ifdef GRADWIRE_WITH_CUDA
    gradwire_world& ranks = call.required(world, "the world");
    return ranks.adopt_world(new_gpu_world<Staged>(ranks.backend, stream));
#else
    call.lacks("GRADWIRE_WITH_CUDA");
#endif
  });
}

gradwire_status gradwire_close(gradwire_world* world, gradwire_error* error) {
  if (world == nullptr || world->kept) return close(world, error);
  const Entry call(__func__, error);
  return call.run([&] {
    call.refuse("got a world of gradwire_run_threads or gradwire_workers. Those end by themselves.");
  });
}

int gradwire_rank(const gradwire_world* world) {
  return read_or(world, -1, [](const gradwire_world& known) { return known.backend.rank(); });
}
int gradwire_size(const gradwire_world* world) {
  return read_or(world, -1, [](const gradwire_world& known) { return known.backend.size(); });
}
int gradwire_local_rank(const gradwire_world* world) {
  return read_or(world, -1, [](const gradwire_world& known) { return known.backend.local_rank(); });
}
int gradwire_local_size(const gradwire_world* world) {
  return read_or(world, -1, [](const gradwire_world& known) { return known.backend.local_size(); });
}
bool gradwire_is_newcomer(const gradwire_world* world) {
  return read_or(world, false, [](const gradwire_world& known) { return known.backend.is_newcomer(); });
}

}  // extern "C"
// NOLINTEND(misc-definitions-in-headers)

}  // namespace gradwire::detail::c
