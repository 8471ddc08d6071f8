// Times one collective at a series of sizes, and checks its results.

#include <array>
#include <bit>
#include <cmath>
#include <map>

#include "elements.hpp"
#include "measure.hpp"
#include "report.hpp"

namespace perf {
namespace {

/// A collective's shape, with N ranks and a count of c.
struct Collective {
  bool reduces = false;
  bool whole_in = false, whole_out = false;  ///< Whether it has N c elements there, and not c.
  bool out_of_place = false, in_place = false;
};

Collective collective_named(const std::string& name) {
  if (name == "all_reduce") return {.reduces = true, .in_place = true};
  if (name == "all_gather") return {.whole_out = true, .out_of_place = true, .in_place = true};
  if (name == "reduce_scatter")
    return {.reduces = true, .whole_in = true, .out_of_place = true, .in_place = true};
  if (name == "all_to_all") return {.whole_in = true, .whole_out = true, .out_of_place = true};
  return {.out_of_place = name == "sendrecv", .in_place = name != "sendrecv"};
}

gw::Op op_named(const std::string& name) {
  const std::map<std::string, gw::Op> ops{{"min", gw::Op::min}, {"max", gw::Op::max}, {"avg", gw::Op::mean}};
  return ops.contains(name) ? ops.at(name) : gw::Op::sum;
}

class Sweep {
 public:
  Sweep(const Settings& settings, gw::AnyBackend& world, const Bench& bench)
      : settings_(settings),
        world_(world),
        bench_(bench),
        shape_(collective_named(settings.collective)),
        rank_(static_cast<std::size_t>(world.rank())),
        ranks_(static_cast<std::size_t>(world.size())) {}

  Row collective(std::size_t bytes, const std::string& type_name, const std::string& op) {
    const ElementType& type = element_type(type_name);
    const std::size_t parts = shape_.whole_in || shape_.whole_out ? ranks_ : 1;
    const std::size_t count = bytes / type.size / parts;
    const std::size_t part = count * type.size;
    Row row{parts * part, count, type_name, op, settings_.collective == "broadcast" ? settings_.root : -1,
            bus_factor(), {},    {}};
    const gw::Buffer<std::byte> first = bench_.allocate(row.bytes);
    const gw::Buffer<std::byte> second = bench_.allocate(shape_.out_of_place ? row.bytes : 0);
    const auto cut = [&](const gw::Buffer<std::byte>& buffer, bool whole) {
      return whole || parts == 1 ? buffer.span() : buffer.span().subspan(rank_ * part, part);
    };
    const auto time_into = [&](const gw::Buffer<std::byte>& output) {
      return time(type, count,
                  {settings_.collective, cut(first, shape_.whole_in), cut(output, shape_.whole_out),
                   op_named(op), settings_.root});
    };
    if (shape_.out_of_place) row.out_of_place = time_into(second);
    if (shape_.in_place) row.in_place = time_into(first);
    return row;
  }

  /// The gradient is one matrix, as square as powers of two allow. It is set afresh before each call.
  Row average(std::size_t bytes, const std::string& codec) {
    const std::size_t columns = std::size_t{1} << (std::bit_width(bytes / sizeof(float)) / 2);
    const Tensors tensors{1, bytes / sizeof(float) / columns, columns};
    const std::vector<float> gradient = random_gradient(world_.rank(), tensors.count());
    Timing timing;
    for (int check = 0; check < settings_.checks; ++check)
      timing.wrong = timing.wrong.value_or(0) + lost(codec, tensors, gradient, check);
    const auto sync = bench_.averager(world_, codec, tensors, {});
    const std::int64_t calls = std::int64_t{settings_.iterations} * settings_.aggregated;
    for (std::int64_t call = -settings_.warm_up; call < calls; ++call) {
      sync->set_gradient(gradient);
      const double seconds = seconds_of(world_, [&] { sync->average(); });
      if (call >= 0) timing.seconds += seconds / static_cast<double>(calls);
    }
    return {tensors.count() * sizeof(float),
            tensors.count(),
            "float",
            gw::parse_codec(codec).describe(),
            -1,
            bus_factor(),
            {},
            over_ranks(timing)};
  }

 private:
  [[nodiscard]] double bus_factor() const {
    const double others = static_cast<double>(ranks_ - 1) / static_cast<double>(ranks_);
    if (settings_.collective == "all_reduce" || settings_.collective == "average") return 2 * others;
    return shape_.whole_in || shape_.whole_out ? others : 1;
  }

  /// Small whole numbers, so that sums are exact in any order.
  static double input(std::size_t rank, std::size_t index, int check) {
    return static_cast<double>(gw::detail::derive(rank, index, check) % 16);
  }

  [[nodiscard]] double expected(const Call& call, std::size_t count, std::size_t index, int check) const {
    if (call.collective == "broadcast") return input(static_cast<std::size_t>(call.root), index, check);
    if (call.collective == "sendrecv") return input((rank_ + ranks_ - 1) % ranks_, index, check);
    const std::size_t source = (shape_.whole_in ? rank_ * count : 0) + index % count;
    if (!shape_.reduces) return input(index / count, source, check);
    double result = input(0, source, check);
    for (std::size_t rank = 1; rank < ranks_; ++rank) {
      const double term = input(rank, source, check);
      result = call.op == gw::Op::min   ? std::min(result, term)
               : call.op == gw::Op::max ? std::max(result, term)
                                        : result + term;
    }
    return call.op == gw::Op::mean ? result / static_cast<double>(ranks_) : result;
  }

  std::int64_t count_wrong(const ElementType& type, std::size_t count, const Call& call, int check) {
    std::vector<std::byte> bytes(call.out.size(), std::byte{0x55});
    bench_.upload(bytes, call.out);
    bytes.resize(call.in.size());
    for (std::size_t i = 0; i * type.size < bytes.size(); ++i)
      type.store(input(rank_, i, check), &bytes[i * type.size]);
    bench_.upload(bytes, call.in);
    type.run(world_, call);
    world_.wait();
    bytes.resize(call.out.size());
    bench_.download(call.out, bytes);
    std::int64_t wrong = 0;
    for (std::size_t i = 0; i * type.size < bytes.size(); ++i) {
      alignas(double) std::array<std::byte, sizeof(double)> rounded{};
      type.store(expected(call, count, i, check), rounded.data());
      const double right = type.load(rounded.data());
      const double tolerance = call.op == gw::Op::mean ? type.tolerance * right : 0;
      wrong += std::abs(type.load(&bytes[i * type.size]) - right) <= tolerance ? 0 : 1;
    }
    return wrong;
  }

  /// With feedback, the mean that a codec delivers plus the mean of the residuals is the true mean.
  std::int64_t lost(const std::string& codec, Tensors tensors, const std::vector<float>& gradient,
                    int check) {
    const auto sync = bench_.averager(world_, codec, tensors, {.seed = check, .feedback = true});
    sync->set_gradient(gradient);
    sync->average();
    std::vector<float> missing = sync->delivered_and_owed();
    for (std::size_t i = 0; i < missing.size(); ++i) missing[i] -= gradient[i];
    world_.all_reduce(missing, gw::Op::mean);
    if (rank_ != 0) return 0;
    return std::ranges::count_if(missing, [](float value) { return !(std::abs(value) < 1e-6f); });
  }

  Timing time(const ElementType& type, std::size_t count, const Call& call) {
    const auto repeat = [&](std::int64_t calls) {
      for (std::int64_t i = 0; i < calls; ++i) {
        type.run(world_, call);
        if (settings_.blocking) world_.wait();
      }
    };
    const std::int64_t calls = std::int64_t{settings_.iterations} * settings_.aggregated;
    repeat(settings_.warm_up);
    Timing timing{seconds_of(world_, [&] { repeat(calls); }) / static_cast<double>(calls), {}};
    for (int check = 0; check < settings_.checks; ++check)
      timing.wrong = timing.wrong.value_or(0) + count_wrong(type, count, call, check);
    return over_ranks(timing);
  }

  Timing over_ranks(Timing own) {
    constexpr std::array ops{gw::Op::mean, gw::Op::min, gw::Op::max};
    if (settings_.average > 0)
      world_.all_reduce(std::span(&own.seconds, 1), ops.at(static_cast<std::size_t>(settings_.average - 1)));
    if (own.wrong) world_.all_reduce(std::span(&*own.wrong, 1));
    return own;
  }

  const Settings& settings_;
  gw::AnyBackend& world_;
  const Bench& bench_;
  Collective shape_;
  std::size_t rank_, ranks_;
};

std::vector<std::size_t> sizes_of(const Settings& settings) {
  std::vector<std::size_t> sizes;
  for (std::size_t bytes = settings.min_bytes; bytes <= settings.max_bytes;) {
    sizes.push_back(bytes);
    bytes = settings.step_factor > 1 ? std::max<std::size_t>(1, bytes * settings.step_factor)
                                     : bytes + settings.step_bytes;
  }
  return sizes;
}

}  // namespace

std::int64_t sweep(const Settings& settings, gw::AnyBackend& world, const Bench& bench) {
  if (settings.collective == "sendrecv" && world.size() == 1)
    throw gw::InvalidArgument("sendrecv needs two ranks or more.");
  Sweep sweep(settings, world, bench);
  std::vector<Row> rows;
  const auto add = [&](const auto& measure) {
    for (const std::size_t bytes : sizes_of(settings)) {
      rows.push_back(measure(bytes));
      if (world.rank() == 0) print_row(settings, rows.back());
    }
  };
  if (world.rank() == 0) print_head(settings, world.size());
  if (settings.collective == "average") {
    for (const std::string& codec : settings.codecs.empty() ? usual_codecs() : settings.codecs)
      add([&](std::size_t bytes) { return sweep.average(bytes, codec); });
  } else {
    const bool reduces = collective_named(settings.collective).reduces;
    for (const std::string& type : settings.types) {
      for (const std::string& op : reduces ? settings.ops : std::vector<std::string>{"none"})
        add([&](std::size_t bytes) { return sweep.collective(bytes, type, op); });
    }
  }
  return world.rank() == 0 ? finish_sweep(settings, world.size(), rows) : 0;
}

}  // namespace perf
