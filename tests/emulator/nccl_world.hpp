#pragma once

// What happens on the streams of an emulated NCCL communicator.

#include <nccl.h>

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <tuple>
#include <vector>

namespace emulator {

using Bytes = std::vector<std::byte>;

enum class Kind { send, receive, broadcast, all_gather, reduce, all_reduce, reduce_scatter };

struct Operation {
  Kind kind;
  const void* in;
  void* out;
  std::size_t count;
  ncclDataType_t type;
  int peer = 0;  ///< Or the root.
  ncclRedOp_t op = ncclSum;
  double factor = 1;

  [[nodiscard]] std::size_t in_bytes(int ranks) const;
  [[nodiscard]] std::size_t out_bytes(int ranks) const;
  /// What all ranks of a collective must agree on.
  [[nodiscard]] auto signature() const { return std::tuple(kind, count, type, peer, op); }
};

/// The ranks of one communicator. Nothing is buffered: a send ends only when its receive has run, so calls in
/// an order that would hang a GPU hang here too, until they are aborted.
class World {
 public:
  /// Returns once all operations of the group are done, or the rank has been aborted.
  void run(int rank, const std::vector<Operation>& group);

  void join(int rank, int size, int gpu);
  void wait_until_complete();
  void abort(int rank);
  void report(int rank, ncclResult_t error, const std::string& cause);
  ncclResult_t state(int rank);

 private:
  struct Offer {
    Bytes bytes;
    bool taken = false;
  };
  struct Collective {
    Operation first;
    std::map<int, Bytes> inputs;
  };
  struct Rank {
    int gpu = 0;
    std::size_t collectives = 0;
    bool aborted = false;
    ncclResult_t error = ncclSuccess;
    std::string cause;
  };

  Bytes take_part(int rank, const Operation& operation, Bytes input, std::unique_lock<std::mutex>& lock);
  Bytes receive(int rank, const Operation& operation, std::unique_lock<std::mutex>& lock);
  void accuse(const std::string& cause);

  std::mutex mutex_;
  std::condition_variable changed_;
  int size_ = 0;
  std::map<int, Rank> ranks_;
  std::map<std::pair<int, int>, std::deque<std::shared_ptr<Offer>>> offers_;  ///< By sender and receiver.
  std::map<std::size_t, Collective> collectives_;                             ///< By their number.
};

/// For ncclGetLastError.
std::string& last_nccl_error();

}  // namespace emulator
