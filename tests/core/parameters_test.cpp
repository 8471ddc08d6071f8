#include <gradwire/core/parameters.hpp>
#include <gradwire/device/host.hpp>

#include "support/checks.hpp"

using test::check_error;
using test::Floats;

namespace {

template <class P, class Memory>
concept Borrows = requires(P params, Memory&& memory) { params.add("w", std::forward<Memory>(memory), {}); };

static_assert(Borrows<gw::Parameters<>, Floats&> && Borrows<gw::Parameters<>, std::span<gw::BFloat16>>);
static_assert(!Borrows<gw::Parameters<>, Floats>, "a temporary would dangle");
static_assert(!Borrows<gw::Parameters<>, const Floats&> && !Borrows<gw::Parameters<>, test::Doubles&>);
static_assert(Borrows<gw::Parameters<double>, test::Doubles&> && !Borrows<gw::Parameters<double>, Floats&>);

}  // namespace

TEST_CASE("Parameters borrows memory, and takes shapes of any integer type") {
  Floats w(6), g(6), bias(3), other(6);
  const std::size_t rows = 2;
  const short columns = 3;
  gw::Parameters params;
  const gw::Slot slot = params.add("w", w, g, {rows, columns});
  const gw::Slot late = params.add("bias", bias, {}, {}, {.lr_scale = 2, .decay = false, .compress = false});
  CHECK(params[slot].weights.as<float>().data() == w.data());
  CHECK(params[slot].shape == gw::Shape(std::vector<long>{2, 3}));
  CHECK(params[late].shape == gw::Shape{3});
  CHECK(params[late].gradient.empty());

  const gw::Slot raw = params.add("raw", {g.data(), columns}, {other.data(), 3}, {.decay = false});
  CHECK((params[raw].shape == gw::Shape{3} && !params[raw].options.decay));
  CHECK(params[params.add("one", {g.data(), 1}, {}, {1})].shape == gw::Shape{1});
  CHECK(params[params.add("column", bias, {}, {3, 1})].shape == gw::Shape{3, 1});
  CHECK(gw::Parameters{gw::Host{gw::Isa::portable}}.device().isa() == gw::Isa::portable);

  params.rebind(slot, w, other);
  CHECK(params[slot].gradient.as<float>().data() == other.data());
}

TEST_CASE("Parameters names what is wrong, and stays as it was") {
  Floats w(6), g(6), five(5);
  std::vector<gw::Half> halves(6);
  gw::Parameters params;
  const gw::Slot slot = params.add("fc.weight", w, g);
  using gw::InvalidArgument;
  check_error<InvalidArgument>([&] { params.add("b", w, five); }, {"\"b\"", "6 weights", "length 5"});
  check_error<InvalidArgument>([&] { params.add("fc.weight", five, {}); }, {"\"fc.weight\" was added twice"});
  check_error<InvalidArgument>([&] { params.add_buffer("fc.weight", five); },
                               {"\"fc.weight\" was added twice"});
  check_error<InvalidArgument>([&] { params.add("b", five, {}, {2, 3}); }, {"\"b\"", "5 elements", "[2, 3]"});
  check_error<InvalidArgument>([&] { params.add("b", five, {}, {-1, -5}); }, {"[-1, -5]"});
  check_error<InvalidArgument>([&] { params.add("b", five, five); },
                               {"\"b\" has its gradient in the memory"});
  check_error<InvalidArgument>([&] { params.add("b", five, {}, {}, {.lr_scale = -1}); }, {"lr_scale -1"});
  check_error<InvalidArgument>([&] { params.add("", five, {}); }, {"name must not be empty"});
  check_error<InvalidArgument>([&] { params.add("a\n\"b", w, five); }, {R"("a\x0a\"b")"});
  check_error<InvalidArgument>([&] { params.rebind(slot, five, five); }, {"\"fc.weight\"", "rebound to 5"});
  check_error<InvalidArgument>([&] { params.rebind(slot, halves, g); }, {"float", "fp16"});
  check_error<InvalidArgument>([&] { params.rebind(slot, w, five); }, {"length 5"});
  check_error<InvalidArgument>([&] { params.rebind(gw::Slot{3}, w, g); }, {"no slot 3"});
  CHECK(params.tensors().size() == 1);
  CHECK(params[slot].gradient.as<float>().data() == g.data());
  CHECK(params.add("b", five, {}).index == 1);
}

TEST_CASE("weights_hash sees every bit") {
  Floats w = test::normal(5, 1);
  gw::Parameters params;
  params.add("w", w, {});
  const std::uint64_t before = gw::weights_hash(params);
  for (std::byte& byte : std::as_writable_bytes(std::span(w))) {
    byte ^= std::byte{1};
    CHECK(gw::weights_hash(params) != before);
    byte ^= std::byte{1};
  }
  CHECK(gw::weights_hash(params) == before);
}
