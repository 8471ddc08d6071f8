// Collectives on a GPU's memory. Their oracle is the same call on host memory, which tests/comm checks.

#include <gradwire/nccl.cuh>

#include "support/gpus.cuh"

using test::Floats;
using test::OnGpu;

namespace {

/// Multiples of 12, whose sums and means are exact in any order.
template <class T>
std::vector<T> values_of(const gw::AnyBackend& world, std::size_t count) {
  std::vector<T> values;
  for (const float x : test::normal(count, test::rank_of(world))) {
    if constexpr (std::is_integral_v<T>) {
      values.push_back(static_cast<T>(12 * std::lround(4 * x)));
    } else {
      values.push_back(static_cast<T>(12 * std::round(4 * x)));
    }
  }
  return values;
}

template <class T>
void check_reductions(gw::AnyBackend& world, const gw::Cuda& gpu, std::size_t count) {
  for (const gw::Op op : {gw::Op::sum, gw::Op::mean, gw::Op::min, gw::Op::max}) {
    INFO(gw::detail::Call("reduction", gw::detail::dtype_of<T>(), count).with(op).describe());
    std::vector<T> all = values_of<T>(world, count * test::size_of(world)), part(count);
    const OnGpu gpu_all(gpu, all, 1);
    const OnGpu gpu_part(gpu, part);
    world.reduce_scatter(all, part, op);
    world.reduce_scatter(gpu_all.view(), gpu_part.span(), op);
    world.all_reduce(all, op);
    world.all_reduce(gpu_all.span(), op);
    if (op == gw::Op::mean &&
        gw::Real<T>) {  // NCCL multiplies by the rounded reciprocal of the number of ranks.
      CHECK(std::max(test::distance(gpu_part.get(), part), test::distance(gpu_all.get(), all)) < 1e-4);
      CHECK(test::same_on_all_ranks(world, gpu_all.get()));
    } else {
      CHECK((gpu_part.get() == part && gpu_all.get() == all));
    }
  }
}

template <class... T>
void check_reductions_of(gw::AnyBackend& world, const gw::Cuda& gpu) {
  (check_reductions<T>(world, gpu, 45), ...);
}

void check_moves(gw::AnyBackend& world, const gw::Cuda& gpu, std::size_t count) {
  Floats part = values_of<float>(world, count), all(count * test::size_of(world)),
         mine = values_of<float>(world, all.size());
  const OnGpu<float> gpu_part(gpu, part), gpu_all(gpu, all, 1), gpu_mine(gpu, mine);
  world.all_gather(part, all);
  world.all_gather(gpu_part.view(), gpu_all.span());
  CHECK(test::same_bits(gpu_all.get(), all));
  world.all_to_all(mine, all);
  world.all_to_all(gpu_mine.view(), gpu_all.span());
  CHECK(test::same_bits(gpu_all.get(), all));
  world.broadcast(part, world.size() - 1);
  world.broadcast(gpu_part.span(), world.size() - 1);
  CHECK(test::same_bits(gpu_part.get(), part));
}

}  // namespace

TEST_CASE("reductions on a GPU give the host's results") {
  test::on_every_gpu_backend({1, 2, 3}, [](gw::AnyBackend& world, gw::Cuda& gpu) {
    check_reductions<float>(world, gpu, 301);
    check_reductions<gw::Half>(world, gpu, 37);
  });
}

TEST_CASE("reductions on a GPU take every type, and no elements" * doctest::test_suite("long")) {
  test::on_every_gpu_backend({2, 3}, [](gw::AnyBackend& world, gw::Cuda& gpu) {
    check_reductions_of<double, gw::BFloat16, std::int8_t, std::uint8_t, std::int16_t, std::uint16_t,
                        std::int32_t, std::uint32_t, std::int64_t, std::uint64_t>(world, gpu);
    check_reductions<float>(world, gpu, 0);
  });
}

TEST_CASE("a NaN on one GPU is a NaN on all, under every Op") {
  test::on_every_gpu_backend({3}, [](gw::AnyBackend& world, gw::Cuda& gpu) {
    for (const gw::Op op : {gw::Op::sum, gw::Op::min, gw::Op::max}) {
      Floats values(test::size_of(world), 1);
      values[test::rank_of(world)] = test::nan();
      const OnGpu on_gpu(gpu, values);
      world.all_reduce(on_gpu.span(), op);
      CHECK(std::ranges::all_of(on_gpu.get(), test::is_nan));
    }
  });
}

TEST_CASE("all_gather, all_to_all and broadcast move a GPU's memory") {
  test::on_every_gpu_backend({1, 2, 3}, [](gw::AnyBackend& world, gw::Cuda& gpu) {
    for (const std::size_t count : {0UL, 1UL, 20'001UL}) check_moves(world, gpu, count);
  });
}

TEST_CASE("messages longer than the staging buffers arrive whole" * doctest::test_suite("long")) {
  test::on_every_gpu_backend({2}, [](gw::AnyBackend& world, gw::Cuda& gpu) {
    Floats values(9'000'001);
    for (std::size_t i = 0; i < values.size(); ++i)
      values[i] = static_cast<float>(i * (2 + test::rank_of(world)) % 1001);
    const OnGpu on_gpu(gpu, values);
    world.all_reduce(values, gw::Op::max);
    world.all_reduce(on_gpu.span(), gw::Op::max);
    CHECK(test::same_bits(on_gpu.get(), values));
  });
}

TEST_CASE("send and recv pass a GPU's memory around a ring of ranks") {
  test::on_every_gpu_backend({2, 3}, [](gw::AnyBackend& world, gw::Cuda& gpu) {
    const OnGpu token(gpu, world.rank() == 0 ? test::normal(5000, 1) : Floats(5000));
    const OnGpu back(gpu, Floats(5000));
    if (world.rank() > 0) world.recv(token.span(), world.rank() - 1);
    world.send(token.view(), (world.rank() + 1) % world.size());
    if (world.rank() == 0) world.recv(back.span(), world.size() - 1);
    CHECK((world.rank() == 0 ? back : token).get() == test::normal(5000, 1));
  });
}

TEST_CASE("the parts of a split reduce a GPU's memory among themselves") {
  test::on_every_gpu_backend({3}, [](gw::AnyBackend& world, gw::Cuda& gpu) {
    gw::AnyBackend part = world.split(world.rank() % 2, -world.rank());
    check_moves(part, gpu, 100);
    const OnGpu count(gpu, Floats{1});
    part.all_reduce(count.span());
    CHECK(count.get()[0] == static_cast<float>(part.size()));
  });
}

TEST_CASE("memory on the wrong side is an error that says so") {
  test::on_every_gpu_backend({2}, [](gw::AnyBackend& world, gw::Cuda& gpu) {
    Floats host(test::size_of(world));
    const OnGpu<float> one(gpu, Floats(1)), all(gpu, host);
    test::check_error<gw::InvalidArgument>([&] { world.all_gather(one.view(), host); },
                                           {"only one of its input and its output"});
    gw::AnyBackend doomed = world.split(0);
    test::check_error<gw::Mismatch>(
        [&] { doomed.all_reduce(world.rank() == 1 ? all.span() : std::span(host)); },
        {"rank 1 called all_reduce (sum) of", "on a GPU"});
  });
}

TEST_CASE("an Nccl without a launcher is one rank" * doctest::skip(gw::find_launcher().has_value())) {
  const test::Gpu gpu;
  gw::Nccl nccl{gpu.cuda};
  CHECK(nccl.size() == 1);
  check_reductions<float>(nccl, gpu.cuda, 5);
  test::check_error<gw::InvalidArgument>(
      [&] {
        const gw::Nccl none{ncclComm_t{}, gpu.cuda};
      },
      {"null communicator"});
}
