#include "nccl_world.hpp"

#include <algorithm>

#include "emulator.hpp"

namespace emulator {
namespace {

template <class Use>
auto with_type(ncclDataType_t type, const Use& use) {
  switch (type) {
    case ncclInt8: return use(std::int8_t{});
    case ncclUint8: return use(std::uint8_t{});
    case ncclInt32: return use(std::int32_t{});
    case ncclUint32: return use(std::uint32_t{});
    case ncclInt64: return use(std::int64_t{});
    case ncclUint64: return use(std::uint64_t{});
    case ncclFloat32: return use(float{});
    case ncclFloat64: break;
  }
  return use(double{});
}

std::size_t size_of(ncclDataType_t type) {
  return with_type(type, [](auto element) { return sizeof element; });
}

/// Replaces each element of `to` with `combine` of it and that of `from`.
template <class Combine>
void transform(ncclDataType_t type, Bytes& to, const Bytes& from, const Combine& combine) {
  with_type(type, [&](auto a) {
    auto b = a;
    for (std::size_t at = 0; at < to.size(); at += sizeof a) {
      std::memcpy(&a, &to[at], sizeof a);
      std::memcpy(&b, &from[at], sizeof b);
      a = static_cast<decltype(a)>(combine(a, b));
      std::memcpy(&to[at], &a, sizeof a);
    }
  });
}

/// As in NCCL, a minimum or maximum may drop a NaN.
Bytes reduce(const Operation& operation, const std::map<int, Bytes>& inputs) {
  Bytes result = inputs.at(0);
  for (auto input = std::next(inputs.begin()); input != inputs.end(); ++input) {
    transform(operation.type, result, input->second, [&]<class T>(T a, T b) -> T {
      if (operation.op == ncclMin) return std::min(a, b);
      return operation.op == ncclMax ? std::max(a, b) : static_cast<T>(a + b);
    });
  }
  return result;
}

}  // namespace

std::size_t Operation::in_bytes(int ranks) const {
  if (kind == Kind::receive) return 0;
  return count * size_of(type) * static_cast<std::size_t>(kind == Kind::reduce_scatter ? ranks : 1);
}

std::size_t Operation::out_bytes(int ranks) const {
  if (out == nullptr) return 0;
  return count * size_of(type) * static_cast<std::size_t>(kind == Kind::all_gather ? ranks : 1);
}

std::string& last_nccl_error() {
  static thread_local std::string cause;
  return cause;
}

void World::run(int rank, const std::vector<Operation>& group) {
  std::unique_lock lock(mutex_);
  const auto input_of = [&](const Operation& operation) {
    const Access access;
    const auto* first = static_cast<const std::byte*>(operation.in);
    return Bytes(first, first + operation.in_bytes(size_));
  };
  std::vector<std::shared_ptr<Offer>> offered;
  for (const Operation& operation : group) {
    if (operation.kind != Kind::send || ranks_[rank].aborted) continue;
    offers_[{rank, operation.peer}].push_back(
        offered.emplace_back(std::make_shared<Offer>(Offer{input_of(operation)})));
  }
  changed_.notify_all();
  for (const Operation& operation : group) {
    if (operation.kind == Kind::send) continue;
    const Bytes output = operation.kind == Kind::receive
                             ? receive(rank, operation, lock)
                             : take_part(rank, operation, input_of(operation), lock);
    const Access access;
    // NCCL's kernels go on after an abort, with whatever is in their buffers.
    if (ranks_[rank].aborted && operation.out != nullptr)
      std::memset(operation.out, 0, operation.out_bytes(size_));
    std::ranges::copy(output, static_cast<std::byte*>(operation.out));
  }
  changed_.wait(lock, [&] {
    return ranks_[rank].aborted ||
           std::ranges::all_of(offered, [](const auto& offer) { return offer->taken; });
  });
}

Bytes World::receive(int rank, const Operation& operation, std::unique_lock<std::mutex>& lock) {
  auto& queue = offers_[{operation.peer, rank}];
  changed_.wait(lock, [&] {
    const bool fits = !queue.empty() && queue.front()->bytes.size() == operation.out_bytes(size_);
    if (!queue.empty() && !fits) accuse("a receive has another count than its send");
    return ranks_[rank].aborted || fits;
  });
  if (ranks_[rank].aborted) return {};
  const std::shared_ptr<Offer> offer = queue.front();
  queue.pop_front();
  offer->taken = true;
  changed_.notify_all();
  return offer->bytes;
}

Bytes World::take_part(int rank, const Operation& operation, Bytes input,
                       std::unique_lock<std::mutex>& lock) {
  if (ranks_[rank].aborted) return {};
  const std::size_t number = ranks_[rank].collectives++;
  Collective& collective = collectives_.try_emplace(number, Collective{operation, {}}).first->second;
  if (operation.factor != 1)
    transform(operation.type, input, input,
              [&]<class T>(T a, T /*same*/) { return a * static_cast<T>(operation.factor); });
  if (collective.first.signature() == operation.signature()) {
    collective.inputs[rank] = std::move(input);
  } else {
    accuse("ranks made different collective calls at the same place in the order");
  }
  changed_.notify_all();
  changed_.wait(lock, [&] { return ranks_[rank].aborted || std::ssize(collective.inputs) == size_; });
  if (ranks_[rank].aborted) return {};
  collectives_.erase(number - 1);  // All ranks are past it.

  if (operation.kind == Kind::broadcast) return collective.inputs[operation.peer];
  Bytes result;
  if (operation.kind == Kind::all_gather) {
    for (const auto& part : collective.inputs)
      result.insert(result.end(), part.second.begin(), part.second.end());
    return result;
  }
  result = reduce(operation, collective.inputs);
  const auto length = static_cast<std::ptrdiff_t>(operation.out_bytes(size_));
  const auto first = result.begin() + (operation.kind == Kind::reduce_scatter ? rank * length : 0);
  return {first, first + length};
}

void World::join(int rank, int size, int gpu) {
  const std::scoped_lock lock(mutex_);
  const bool shared = std::ranges::any_of(ranks_, [&](const auto& other) { return other.second.gpu == gpu; });
  ranks_[rank].gpu = gpu;
  size_ = size;
  if (shared) accuse("Duplicate GPU detected");
  changed_.notify_all();
}

void World::wait_until_complete() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return std::ssize(ranks_) == size_; });
}

void World::abort(int rank) {
  const std::scoped_lock lock(mutex_);
  ranks_[rank].aborted = true;
  changed_.notify_all();
}

void World::report(int rank, ncclResult_t error, const std::string& cause) {
  const std::scoped_lock lock(mutex_);
  ranks_[rank].error = error;
  ranks_[rank].cause = cause;
}

void World::accuse(const std::string& cause) {
  for (auto& rank : ranks_) {
    rank.second.error = ncclInvalidUsage;
    rank.second.cause = cause;
  }
}

ncclResult_t World::state(int rank) {
  const std::scoped_lock lock(mutex_);
  if (ranks_[rank].error == ncclSuccess) return std::ssize(ranks_) == size_ ? ncclSuccess : ncclInProgress;
  last_nccl_error() = ranks_[rank].cause;
  return ranks_[rank].error;
}

}  // namespace emulator
