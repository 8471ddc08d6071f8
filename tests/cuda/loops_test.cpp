// The GPU's loops and selections against the host's.

#include <numeric>

#include "support/awkward.hpp"
#include "support/gpus.cuh"

using test::Floats;
using test::OnGpu;
using Indices = std::vector<std::uint32_t>;

namespace {

/// Around a 128-bit word and a tile.
constexpr std::array<std::size_t, 7> lengths{0, 1, 7, 1023, 1024, 1029, 5001};

/// Its product is exact, so fusing it changes nothing.
struct Mix {
  template <class V>
  GRADWIRE_INLINE void operator()(const V& from, V& both, V& to) const {
    to = gw::select(from > both, gw::sqrt(gw::abs(from)), both / 3);
    both = 2 * from - both;
  }
};

struct OneMore {
  template <class V>
  GRADWIRE_INLINE V operator()(const V& x) const {
    return x + 1;
  }
};

template <class T>
std::vector<T> normal_as(std::size_t count, std::uint64_t seed) {
  const Floats values = test::normal(count, seed);
  return {values.begin(), values.end()};
}

template <class T, class A, class B>
void check_mix(const gw::Cuda& gpu, std::size_t count, std::size_t offset) {
  const auto from = normal_as<A>(count, 1);
  auto both = normal_as<B>(count, 2);
  std::vector<T> to(count);
  const OnGpu gpu_from(gpu, from, offset);
  const OnGpu gpu_both(gpu, both);
  const OnGpu gpu_to(gpu, to, 2 * offset);
  gw::Host().for_each<T>(Mix{}, std::span(from), std::span(both), std::span(to));
  gpu.for_each<T>(Mix{}, gpu_from.view(), gpu_both.span(), gpu_to.span());
  CHECK(test::same_bits(gpu_both.get(), both));
  CHECK(test::same_bits(gpu_to.get(), to));
}

void check_largest(const gw::Cuda& gpu, const Floats& values, std::initializer_list<std::size_t> ks) {
  const OnGpu on_gpu(gpu, values, values.size() % 2);
  for (const std::size_t k : ks) {
    INFO("k = ", k, " of ", values.size());
    Indices indices(k);
    Floats kept(k);
    const OnGpu gpu_indices(gpu, indices, 1);
    const OnGpu gpu_kept(gpu, kept);
    gw::Host().select_largest(values, indices, kept);
    gpu.select_largest(on_gpu.view(), gpu_indices.span(), gpu_kept.span());
    CHECK(test::same_bits(gpu_indices.get(), indices));
    CHECK(test::same_bits(gpu_kept.get(), kept));
  }
}

}  // namespace

TEST_CASE("for_each gives the host's bits, at any length, address and type") {
  const test::Gpu gpu;
  for (const std::size_t count : lengths) {
    for (const std::size_t offset : {0UL, 1UL}) {
      INFO(count, " elements at offset ", offset);
      check_mix<float, float, float>(gpu.cuda, count, offset);
      check_mix<float, gw::Half, gw::BFloat16>(gpu.cuda, count, offset);
      check_mix<double, float, double>(gpu.cuda, count, offset);
    }
  }
}

TEST_CASE_TEMPLATE("CUDA's 16-bit types convert as the host's do, ties and subnormals too", Narrow, __half,
                   __nv_bfloat16) {
  const test::Gpu gpu;
  using Ours = gw::detail::canonical_t<Narrow>;
  Floats wide;
  for (std::uint32_t top = 0; top < (1U << 14U); ++top) {
    for (const std::uint32_t low : {0U, 0x1000U, 0x3001U, 0x8000U, 0x1'8000U})
      wide.push_back(test::float_with(top << 18U | low));
  }
  std::erase_if(wide, test::is_nan);
  const std::vector<Ours> expected(wide.begin(), wide.end());
  const OnGpu floats(gpu.cuda, wide);
  const gw::Buffer<Narrow> narrow = gpu.cuda.allocate<Narrow>(wide.size());
  gw::detail::convert<float>(gpu.cuda, floats.span(), narrow.span());
  gw::detail::convert<float>(gpu.cuda, narrow.span(), floats.span());
  CHECK(test::same_bits(floats.get(), Floats(expected.begin(), expected.end())));
}

TEST_CASE("a sum leaves out the padding, repeats its bits, and shows an inf or a NaN") {
  const test::Gpu gpu;
  for (const std::size_t count : lengths) {
    Floats values = test::normal(count, 3);
    const OnGpu on_gpu(gpu.cuda, values, 1);
    const double expected = std::accumulate(values.begin(), values.end(), static_cast<double>(count));
    const double sum = gpu.cuda.sum(OneMore{}, on_gpu.view());
    CHECK(sum == doctest::Approx(expected).epsilon(1e-6));
    CHECK(sum == gpu.cuda.sum(OneMore{}, on_gpu.view()));
    if (count == 0) continue;
    for (const float bad : {test::nan(), test::infinity()}) {
      values.back() = bad;
      on_gpu.set(values);
      CHECK_FALSE(gw::detail::is_finite(gpu.cuda.sum(OneMore{}, on_gpu.view())));
    }
  }
}

TEST_CASE("select_largest keeps what the host keeps, ties too") {
  const test::Gpu gpu;
  for (const std::size_t count : {1UL, 4099UL}) {
    for (const auto& input : test::awkward_inputs(count)) {
      INFO(input.first);
      check_largest(gpu.cuda, input.second, {count / 3 + 1});
    }
  }
  check_largest(gpu.cuda, test::normal(40'000, 1), {1, 40'000});
}

TEST_CASE("select_largest is exact where it samples, however the sample misleads" *
          doctest::test_suite("long")) {
  const test::Gpu gpu;
  constexpr std::size_t count =
      128 * (32 << 10) + 1;  // A stretch of the sample is 128 long, as "hostile" assumes.
  for (const auto& input : test::awkward_inputs(count)) {
    INFO(input.first);
    check_largest(gpu.cuda, input.second, {1, count / 200});
  }
}

TEST_CASE("loops, sums and selections go on past one turn of the grid" * doctest::test_suite("long")) {
  const test::Gpu gpu;
  const std::size_t count = test::past_the_grid(gpu.cuda);
  check_mix<float, gw::Half, float>(gpu.cuda, count, 0);
  const Floats values = test::normal(count, 3);
  const double expected = std::accumulate(values.begin(), values.end(), static_cast<double>(count));
  CHECK(gpu.cuda.sum(OneMore{}, OnGpu(gpu.cuda, values).view()) == doctest::Approx(expected).epsilon(1e-6));
  check_largest(gpu.cuda, values, {count / 100, count / 2});
}

TEST_CASE("select_at_least keeps what the host keeps") {
  const test::Gpu gpu;
  Floats values = test::normal(40'001, 5);
  for (float& value : values) value = std::round(value);
  const OnGpu on_gpu(gpu.cuda, values);
  const OnGpu gpu_indices(gpu.cuda, Indices(values.size()));
  const OnGpu gpu_kept(gpu.cuda, values);
  for (const float least : {0.0f, 2.0f, 100.0f}) {
    Indices indices(values.size());
    Floats kept(values.size());
    indices.resize(gw::Host().select_at_least(values, least, indices, kept));
    kept.resize(indices.size());
    const std::size_t count =
        gpu.cuda.select_at_least(on_gpu.view(), least, gpu_indices.span(), gpu_kept.span());
    CHECK(test::same_bits(test::download(gpu.cuda, gpu_indices.view().first(count)), indices));
    CHECK(test::same_bits(test::download(gpu.cuda, gpu_kept.view().first(count)), kept));
  }
}

TEST_CASE("scatter_add reports an index out of range at the next wait, once") {
  const test::Gpu gpu;
  const OnGpu indices(gpu.cuda, Indices{2, 9, 0});
  const OnGpu values(gpu.cuda, Floats{1, 2, 3});
  const OnGpu sums(gpu.cuda, Floats{10, 20, 30});
  gpu.cuda.scatter_add(indices.view(), values.view(), 2, sums.span());
  test::check_error([&] { gpu.cuda.wait(); }, {"index 9 for 3 values"});
  CHECK(sums.get() == Floats{16, 20, 32});
}

TEST_CASE("a copy may overlap itself") {
  const test::Gpu gpu;
  const OnGpu values(gpu.cuda, Floats{1, 2, 3, 4});
  gpu.cuda.copy(std::as_bytes(values.view().first(3)), std::as_writable_bytes(values.span().last(3)));
  CHECK(values.get() == Floats{1, 1, 2, 3});
}

TEST_CASE("a GPU that is out of memory says how much was asked for, and goes on") {
  const test::Gpu gpu;
  test::check_error([&] { static_cast<void>(gpu.cuda.allocate<float>(1UL << 40U)); },
                    {"allocate 4398046511104 bytes", "cudaErrorMemoryAllocation"});
  CHECK(OnGpu(gpu.cuda, Floats{5}).get() == Floats{5});
}
