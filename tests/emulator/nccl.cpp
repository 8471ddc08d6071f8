// NCCL's calls, and the rules that it has for the host's side of them.

#include <array>
#include <list>
#include <thread>
#include <utility>

#include "emulator.hpp"
#include "nccl_world.hpp"

using emulator::Kind;
using emulator::Operation;

struct ncclComm {
  std::shared_ptr<emulator::World> world;
  int rank = 0, size = 0, gpu = 0;
  bool blocking = true;
  std::atomic<bool> in_use = false;
  bool gone = false, finalized = false;
  /// Without blocking, a group reaches its stream only once the caller has polled for it.
  std::function<void()> launch;
  int polls_left = 0;
};

namespace {

/// A communicator takes one thread at a time, and none after it has been destroyed or aborted.
class Entry {
 public:
  explicit Entry(ncclComm_t comm) : comm_(comm) {
    if (comm->in_use.exchange(true)) emulator::crash("two threads are in NCCL with one communicator");
    if (comm->gone) emulator::crash("a communicator was used after its end");
  }
  Entry(const Entry&) = delete;
  Entry& operator=(const Entry&) = delete;
  ~Entry() { comm_->in_use = false; }

 private:
  test::Uncounted uncounted_;
  ncclComm_t comm_;
};

struct Group {
  int depth = 0;
  ncclComm_t comm = nullptr;
  cudaStream_t stream = nullptr;
  std::vector<Operation> operations;
  bool broken = false;
};

Group& group() {
  static thread_local Group own;
  return own;
}

struct Registry {
  std::mutex mutex;
  std::vector<std::shared_ptr<emulator::World>> worlds;  // By id.
  std::list<ncclComm> comms;                             // Kept, so that a late use is seen.
};

Registry& registry() {
  static Registry shared;
  return shared;
}

ncclResult_t refuse(const char* cause) {
  emulator::last_nccl_error() = cause;
  return ncclInvalidUsage;
}

/// Buffers of a collective are apart, or in place in the one way that NCCL allows.
bool placed_well(const Operation& operation, const ncclComm& comm) {
  const auto *in = static_cast<const char*>(operation.in), *out = static_cast<const char*>(operation.out);
  const std::size_t in_bytes = operation.in_bytes(comm.size), out_bytes = operation.out_bytes(comm.size);
  if (in_bytes > 0 && !emulator::on_current_gpu(in, in_bytes)) return false;
  if (out_bytes > 0 && !emulator::on_current_gpu(out, out_bytes)) return false;
  if (in_bytes == 0 || out_bytes == 0 || in + in_bytes <= out || out + out_bytes <= in) return true;
  const auto rank = static_cast<std::size_t>(comm.rank);
  if (operation.kind == Kind::all_gather) return in == out + rank * in_bytes;
  return out == in + (operation.kind == Kind::reduce_scatter ? rank * out_bytes : 0);
}

ncclResult_t check_and_add(Operation operation, ncclComm_t comm, cudaStream_t stream) {
  const Entry entry(comm);
  int gpu = 0;
  cudaGetDevice(&gpu);
  if (comm->launch || comm->finalized || comm->world->state(comm->rank) == ncclInProgress)
    return refuse("the communicator is not ready");
  if (gpu != comm->gpu || !placed_well(operation, *comm)) return refuse("a buffer is misplaced");
  if (operation.peer < 0 || operation.peer >= comm->size) return refuse("there is no such rank");
  if (operation.op == ncclAvg) operation.factor = 1.0 / comm->size;
  if (emulator::DryRun::skips(operation.count)) operation.count = 0;
  if (group().comm != nullptr && (group().comm != comm || group().stream != stream))
    return refuse("a group has two communicators or streams");
  group().comm = comm;
  group().stream = stream;
  group().operations.push_back(operation);
  ++(operation.kind > Kind::receive ? emulator::counts().collectives : emulator::counts().sends_and_receives);
  return ncclSuccess;
}

ncclResult_t add(const Operation& operation, ncclComm_t comm, cudaStream_t stream) {
  ncclGroupStart();
  const ncclResult_t result = check_and_add(operation, comm, stream);
  const ncclResult_t ended = ncclGroupEnd();
  return result == ncclSuccess ? ended : result;
}

}  // namespace

std::atomic<int>& emulator::groups_launched(int gpu) {
  static std::array<std::atomic<int>, gpus> launched{};
  return launched.at(static_cast<std::size_t>(gpu));
}

void emulator::break_next_group() { group().broken = true; }

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "remote error" : "invalid usage";
}
const char* ncclGetLastError(ncclComm_t /*comm*/) { return emulator::last_nccl_error().c_str(); }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const std::scoped_lock lock(registry().mutex);
  registry().worlds.push_back(std::make_shared<emulator::World>());
  const std::size_t number = registry().worlds.size();
  std::memcpy(id, &number, sizeof number);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  std::size_t number = 0;
  std::memcpy(&number, &id, sizeof number);
  std::unique_lock lock(registry().mutex);
  if (number == 0 || number > registry().worlds.size()) return refuse("the id was not made in this process");
  ncclComm& made = registry().comms.emplace_back();
  made.world = registry().worlds[number - 1];
  lock.unlock();
  made.rank = rank, made.size = size, made.blocking = config->blocking != 0;
  cudaGetDevice(&made.gpu);
  made.world->join(rank, size, made.gpu);
  *comm = &made;
  if (!made.blocking) return ncclInProgress;
  made.world->wait_until_complete();
  return made.world->state(rank);
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  return ncclCommInitRankConfig(comm, size, id, rank, &config);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const Entry entry(comm);
  if (comm->launch && comm->polls_left-- == 0) std::exchange(comm->launch, nullptr)();
  *state = comm->launch ? ncclInProgress : comm->world->state(comm->rank);
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* size) { return *size = comm->size, ncclSuccess; }
ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) { return *rank = comm->rank, ncclSuccess; }
ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* gpu) { return *gpu = comm->gpu, ncclSuccess; }

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  const Entry entry(comm);
  comm->finalized = true;
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  const Entry entry(comm);
  if (!comm->blocking && !comm->finalized)
    emulator::crash("a communicator that does not block was destroyed before it was finalized");
  comm->gone = true;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  const Entry entry(comm);
  ++emulator::counts().aborts;
  comm->gone = true;
  comm->world->abort(comm->rank);
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  const test::Uncounted uncounted;
  ++group().depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (group().depth == 0) return refuse("no group is open");
  if (--group().depth > 0 || group().comm == nullptr) return ncclSuccess;
  const Entry entry(group().comm);
  const Group ended = std::exchange(group(), {});
  ncclComm& comm = *ended.comm;
  ++emulator::counts().groups;
  comm.polls_left = 1;
  comm.launch = [ended, world = comm.world, rank = comm.rank, gpu = comm.gpu] {
    const cudaError_t queued = emulator::enqueue(ended.stream, [=] {
      if (!ended.broken) return world->run(rank, ended.operations);
      std::byte never_sent{};
      world->report(rank, ncclRemoteError, "the link was cut");
      world->run(rank, {{Kind::receive, nullptr, &never_sent, 1, ncclUint8, rank}});
    });
    ++emulator::groups_launched(gpu);
    if (queued != cudaSuccess) emulator::crash("NCCL got a stream of another GPU");
  };
  if (!comm.blocking) return ncclInProgress;
  std::exchange(comm.launch, nullptr)();
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* in, std::size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add({Kind::send, in, nullptr, count, type, peer}, comm, stream);
}

ncclResult_t ncclRecv(void* out, std::size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add({Kind::receive, nullptr, out, count, type, peer}, comm, stream);
}

ncclResult_t ncclBroadcast(const void* in, void* out, std::size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return add({Kind::broadcast, in, out, count, type, root}, comm, stream);
}

ncclResult_t ncclAllGather(const void* in, void* out, std::size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  return add({Kind::all_gather, in, out, count, type}, comm, stream);
}

ncclResult_t ncclReduce(const void* in, void* out, std::size_t count, ncclDataType_t type, ncclRedOp_t op,
                        int root, ncclComm_t comm, cudaStream_t stream) {
  if (root == comm->rank && out == nullptr) return refuse("a buffer is misplaced");
  return add({Kind::reduce, in, root == comm->rank ? out : nullptr, count, type, root, op}, comm, stream);
}

ncclResult_t ncclAllReduce(const void* in, void* out, std::size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  return add({Kind::all_reduce, in, out, count, type, 0, op}, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* in, void* out, std::size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return add({Kind::reduce_scatter, in, out, count, type, 0, op}, comm, stream);
}
