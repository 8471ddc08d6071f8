#include <arpa/inet.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstring>
#include <stdexcept>
#include <thread>

#include "c/support.hpp"

using namespace test::c;

namespace {

std::string free_address() {
  const int listener = socket(AF_INET, SOCK_STREAM, 0);
  sockaddr_in address{};
  address.sin_family = AF_INET;
  inet_pton(AF_INET, "127.0.0.1", &address.sin_addr);
  socklen_t length = sizeof address;
  REQUIRE(bind(listener, reinterpret_cast<sockaddr*>(&address), length) == 0);
  getsockname(listener, reinterpret_cast<sockaddr*>(&address), &length);
  close(listener);
  return "127.0.0.1:" + std::to_string(ntohs(address.sin_port));
}

void check_collectives(gradwire_world* world, gradwire_error* error) {
  using Ints = std::vector<int32_t>;
  REQUIRE(gradwire_size(world) == 3);
  const int rank = gradwire_rank(world);
  const Ints own{10 * rank, 10 * rank + 1, 10 * rank + 2};
  for (const auto& [op, expected] : {std::pair(GRADWIRE_SUM, Ints{30, 33, 36}),
                                     {GRADWIRE_MEAN, {10, 11, 12}},
                                     {GRADWIRE_MIN, {0, 1, 2}},
                                     {GRADWIRE_MAX, {20, 21, 22}}}) {
    Ints values = own;
    gradwire_all_reduce(world, values.data(), 3, GRADWIRE_I32, op, error);
    CHECK(values == expected);
  }
  Ints out = own;
  gradwire_broadcast(world, out.data(), 3, GRADWIRE_I32, 1, error);
  CHECK(out == Ints{10, 11, 12});
  gradwire_all_gather(world, own.data(), out.data(), 1, GRADWIRE_I32, error);
  CHECK(out == Ints{0, 10, 20});
  gradwire_all_to_all(world, own.data(), out.data(), 1, GRADWIRE_I32, error);
  CHECK(out == Ints{rank, 10 + rank, 20 + rank});
  gradwire_reduce_scatter(world, own.data(), out.data(), 1, GRADWIRE_I32, GRADWIRE_SUM, error);
  CHECK(out[0] == 30 + 3 * rank);

  if (rank == 2) gradwire_send(world, own.data(), 3, GRADWIRE_I32, 0, error);
  if (rank == 2) gradwire_send(world, own.data(), 3, GRADWIRE_I32, 1, error);
  int sender = 2;
  if (rank == 0) gradwire_recv(world, out.data(), 3, GRADWIRE_I32, 2, error);
  if (rank == 1) gradwire_recv_any(world, out.data(), 3, GRADWIRE_I32, &(sender = -1), error);
  CHECK((rank == 2 || (sender == 2 && out == Ints{20, 21, 22})));
  gradwire_barrier(world, error);
  gradwire_wait(world, error);
}

template <class T>
void check_max(gradwire_world* world, gradwire_type type, T low, T high) {
  T value = gradwire_rank(world) == 0 ? high : low;
  CHECK(gradwire_all_reduce(world, &value, 1, type, GRADWIRE_MAX, nullptr) == GRADWIRE_OK);
  CHECK(value == high);
}

}  // namespace

TEST_CASE("collectives from C, on threads and on a ring") {
  on_threads(3, [](gradwire_world* world, gradwire_error* error) {
    check_collectives(world, error);
    check_collectives(gradwire_ring(world, error), error);
    CHECK(gradwire_local_rank(world) == gradwire_rank(world));
    CHECK(gradwire_local_size(world) == 3);

    gradwire_world* part = gradwire_split(world, gradwire_rank(world) / 2, -gradwire_rank(world), error);
    CHECK(gradwire_size(part) == (gradwire_rank(world) < 2 ? 2 : 1));
    CHECK(gradwire_rank(part) == (gradwire_rank(world) == 0 ? 1 : 0));
    gradwire_close(part, error);
  });
}

TEST_CASE("each type of C's is read as that type") {
  on_threads(2, [](gradwire_world* world, gradwire_error* /*error*/) {
    check_max<uint8_t>(world, GRADWIRE_U8, 1, UINT8_MAX);
    check_max<uint16_t>(world, GRADWIRE_U16, 1, UINT16_MAX);
    check_max<uint32_t>(world, GRADWIRE_U32, 1, UINT32_MAX);
    check_max<uint64_t>(world, GRADWIRE_U64, 1, UINT64_MAX);
    check_max<int8_t>(world, GRADWIRE_I8, -1, 1);
    check_max<int16_t>(world, GRADWIRE_I16, -1, 1);
    check_max<int32_t>(world, GRADWIRE_I32, -1, 1);
    check_max<int64_t>(world, GRADWIRE_I64, -1, 1);
    check_max<float>(world, GRADWIRE_F32, -2, -1);
    check_max<double>(world, GRADWIRE_F64, -2, -1);
    uint16_t half = 0x3c00, bfloat = 0x3f80;  // Both are 1.
    gradwire_all_reduce(world, &half, 1, GRADWIRE_F16, GRADWIRE_SUM, nullptr);
    gradwire_all_reduce(world, &bfloat, 1, GRADWIRE_BF16, GRADWIRE_SUM, nullptr);
    CHECK((half == 0x4000 && bfloat == 0x4000));
  });
}

TEST_CASE("TCP from C, with ranks that are given and ranks that count as they come") {
  for (const bool given : {true, false}) {
    const std::string address = free_address();
    std::vector<std::thread> threads;
    for (const int rank : {0, 1, 2}) {
      threads.emplace_back([&, rank] {
        const gradwire_tcp_options options{address.c_str(),    3,      given ? rank : GRADWIRE_ANY_RANK,
                                           "0123456789abcdef", !given, {20, {}, {}}};
        gradwire_error error{};
        gradwire_world* world = gradwire_tcp(&options, &error);
        CHECK((!given || gradwire_rank(world) == rank));
        if (world != nullptr) check_collectives(world, &error);
        gradwire_close(world, &error);
        succeeded(error);
      });
    }
    for (std::thread& thread : threads) thread.join();
  }
}

TEST_CASE("a newcomer to a swarm gets the weights and the program's state, from C") {
  const std::string address = free_address(), members = " ," + address + ",";
  std::atomic<bool> has_begun = false;
  std::array<Floats, 2> ends;
  const auto member = [&](bool founds) {
    gradwire_swarm_options options{};
    options.listen = founds ? address.c_str() : "127.0.0.1:0";
    options.join = founds ? nullptr : members.c_str();
    options.backend = {20, [](const char* /*message*/, void* /*data*/) {}, nullptr};
    gradwire_error error{};
    gradwire_world* world = gradwire_swarm(&options, &error);
    Model model(world, &error);
    gradwire_strategy* sync = gradwire_gradient_sync(world, model.parameters, "none", nullptr, &error);
    float updates = 0;
    gradwire_add_state(sync, "updates", &updates, 1, GRADWIRE_F32, GRADWIRE_SAME, &error);
    gradwire_carry_state(sync, &error);
    CHECK(gradwire_is_newcomer(world) == !founds);
    for (int together = 0; together < 3 && gradwire_steps(sync) < 20'000 && error.code == GRADWIRE_OK;) {
      model.backward(1);
      gradwire_average(sync, 1, nullptr, nullptr, &error);
      model.weights[0] += model.gradient[0] + ++updates;
      together += gradwire_size(world) - 1;
      has_begun = true;
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    has_begun = true;
    ends.at(founds ? 0 : 1) = {model.weights[0], updates};
    gradwire_close(world, &error);
    succeeded(error);
  };
  std::thread founder(member, true);
  while (!has_begun) std::this_thread::yield();
  member(false);
  founder.join();
  CHECK(ends[0] == ends[1]);
  CHECK(ends[1][1] > 3);
}

TEST_CASE("an error stays until it is cleared, and later calls do nothing") {
  on_threads(1, [](gradwire_world* world, gradwire_error* error) {
    float in = 1, out = 0;
    CHECK(gradwire_broadcast(world, &in, 1, GRADWIRE_F32, 5, error) == GRADWIRE_INVALID_ARGUMENT);
    CHECK(gradwire_all_gather(world, &in, &out, 1, GRADWIRE_F32, error) == GRADWIRE_INVALID_ARGUMENT);
    CHECK(gradwire_ring(world, error) == nullptr);
    CHECK(out == 0);
    refused(error, "names rank 5");
    CHECK(gradwire_all_gather(world, &in, &out, 1, GRADWIRE_F32, error) == GRADWIRE_OK);
    CHECK(out == 1);
    CHECK(gradwire_barrier(nullptr, nullptr) == GRADWIRE_INVALID_ARGUMENT);
  });
}

TEST_CASE("collectives refuse bad memory, types and operations") {
  on_threads(1, [](gradwire_world* world, gradwire_error* error) {
    std::array<float, 2> data{};
    const auto reduce = [&](void* first, size_t count, int type, int op) {
      gradwire_all_reduce(world, first, count, gradwire_type(type), gradwire_op(op), error);
      return error;
    };
    refused(reduce(nullptr, 1, GRADWIRE_F32, 0), "gradwire_all_reduce got a null pointer for the data");
    refused(reduce(data.data(), SIZE_MAX / 4 + 2, GRADWIRE_F32, 0), "which no memory can hold");
    refused(reduce(reinterpret_cast<char*>(data.data()) + 1, 1, GRADWIRE_F32, 0), "not aligned for float");
    for (const int type : {-1, 0, 13}) refused(reduce(data.data(), 1, type, 0), "no type of elements");
    for (const int op : {-1, 4}) refused(reduce(data.data(), 1, GRADWIRE_F32, op), "no gradwire_op");
    succeeded(*reduce(nullptr, 0, GRADWIRE_F32, 0));
    gradwire_close(world, error);
    refused(error, "end by themselves");
  });
}

TEST_CASE("worlds refuse bad options") {
  gradwire_error error{};
  gradwire_tcp_options tcp{"127.0.0.1:1", 2, 2, nullptr, false, {}};
  CHECK(gradwire_tcp(&tcp, &error) == nullptr);
  refused(&error, "rank");
  tcp = {"127.0.0.1:1", 2, 0, "short", false, {}};
  gradwire_tcp(&tcp, &error);
  refused(&error, "the secret is too short");
  const gradwire_swarm_options swarm{"127.0.0.1:0", nullptr, -1, nullptr, false, 0, {}};
  gradwire_swarm(&swarm, &error);
  refused(&error, "min_ranks");
  error = outcome_on_threads(1, {}, {-1, nullptr, nullptr});
  refused(&error, "the timeout is -1");
  error = outcome_on_threads(0, {});
  refused(&error, "got 0 ranks");
  gradwire_run_threads(1, nullptr, nullptr, nullptr, &error);
  refused(&error, "null pointer for the body");
}

TEST_CASE("each kind of failure among ranks has its code") {
  gradwire_error first = outcome_on_threads(2, [](gradwire_world* world, gradwire_error* error) {
    std::array<float, 2> data{};
    const auto count = static_cast<size_t>(gradwire_rank(world)) + 1;
    gradwire_all_reduce(world, data.data(), count, GRADWIRE_F32, GRADWIRE_SUM, error);
  });
  expect(&first, GRADWIRE_MISMATCH, "ranks disagree");

  first = outcome_on_threads(2, [](gradwire_world* world, gradwire_error* error) {
    if (gradwire_rank(world) == 0) return void(*error = {GRADWIRE_DAMAGED_FILE, "my data is cut short"});
    CHECK(gradwire_barrier(world, error) == GRADWIRE_PEER_FAILURE);
    CHECK(std::strstr(error->message, "my data is cut short") != nullptr);
  });
  expect(&first, GRADWIRE_DAMAGED_FILE, "my data is cut short");

  std::atomic<bool> gave_up = false;
  std::string logged;
  const auto log = [](const char* message, void* data) { *static_cast<std::string*>(data) += message; };
  const Body stuck = [&](gradwire_world* world, gradwire_error* error) {
    if (gradwire_rank(world) == 0) gave_up = gradwire_barrier(world, error) != GRADWIRE_OK;
    while (!gave_up) std::this_thread::yield();
  };
  first = outcome_on_threads(2, stuck, {0.2, log, &logged});
  expect(&first, GRADWIRE_TIMEOUT, "barrier");
  CHECK(logged.find("rank 1") != std::string::npos);
}

TEST_CASE("what a callback throws becomes a code, and a long message is cut between characters") {
  gradwire_error error = outcome_on_threads(1, [](auto... /*arguments*/) { throw std::bad_alloc(); });
  expect(&error, GRADWIRE_OUT_OF_MEMORY, "out of memory");
  error = outcome_on_threads(1, [](auto... /*arguments*/) { throw 1; });
  expect(&error, GRADWIRE_FAILURE, "no std::exception");
  for (std::string words : {"", "x"}) {
    while (words.size() < 5000) words += "\xc3\xa9";
    error = outcome_on_threads(1, [&](auto... /*arguments*/) { throw std::runtime_error(words); });
    const std::string message = error.message;
    CHECK(message.substr(message.size() - 5) == "\xc3\xa9...");
  }
}

TEST_CASE("a call into a part that is not compiled in names its macro") {
  on_threads(1, [](gradwire_world* world, gradwire_error* error) {
    const auto lacks = [&](const void* made, const std::string& macro) {
      CHECK(made == nullptr);
      expect(error, GRADWIRE_MISSING_PART, "Define GRADWIRE_WITH_" + macro);
    };
    lacks(gradwire_mpi(nullptr, nullptr, error), "MPI");
    lacks(gradwire_nccl(world, nullptr, error), "NCCL");
    lacks(gradwire_nccl_from_comm(nullptr, nullptr, nullptr, error), "NCCL");
    lacks(gradwire_staged(world, nullptr, error), "CUDA");
    lacks(gradwire_gpu_parameters(world, GRADWIRE_F32, nullptr, error), "CUDA");
    lacks(gradwire_host_parameters(world, GRADWIRE_F64, error), "DOUBLE");
    lacks(gradwire_diloco(world, Model(world, error).parameters, "muon", nullptr, error), "MUON");
  });
}
