#include "settings.hpp"

#include <CLI/CLI.hpp>
#include <cmath>
#include <map>

#include "../../examples/common/strict_flags.hpp"

namespace perf {
namespace {

using Names = std::vector<std::string>;

CLI::Validator one_of(const Names& names) { return CLI::IsMember(names, CLI::ignore_case); }

/// Turns a number with a unit, such as 1.5M, into the whole number that it stands for.
CLI::Validator with_unit(const std::map<std::string, long double>& units, const std::string& description) {
  const auto multiply = [units](std::string& typed) -> std::string {
    const std::string plain = CLI::detail::to_lower(CLI::detail::trim_copy(typed));
    const std::size_t split = plain.find_last_not_of("abcdefghijklmnopqrstuvwxyz") + 1;
    const auto unit = units.find(plain.substr(split));
    const auto number = strict_flags::real_in(CLI::detail::trim_copy(plain.substr(0, split)));
    const long double count = number && unit != units.end() ? *number * unit->second : -1;
    if (count < 0 || count > 1e18L || std::abs(count - std::round(count)) > count * 1e-18L)
      return '"' + typed + "\" does not come to a whole number from 0 to 1e18";
    typed = std::to_string(std::llround(count));
    return "";
  };
  return {multiply, description};
}

/// These checks come before the others, so they are added last.
void read_numbers_strictly(CLI::App& app, CLI::App& advise) {
  strict_flags::apply(app);
  strict_flags::apply(advise);
  std::map<std::string, long double> sizes{{"", 1}, {"b", 1}};
  long double factor = 1;
  for (const std::string prefix : {"k", "m", "g", "t"}) {
    factor *= 1024;
    for (const char* ending : {"", "b", "i", "ib"}) sizes[prefix + ending] = factor;
  }
  for (const char* flag : {"-b", "-e", "-i"}) app.get_option(flag)->transform(with_unit(sizes, "SIZE"));
  advise.get_option("--parameters")
      ->transform(with_unit({{"", 1}, {"k", 1e3}, {"m", 1e6}, {"b", 1e9}, {"g", 1e9}}, ""));
}

/// Lets "all" stand for every name.
void add_choice(CLI::App& app, const std::string& flags, Names& chosen, const Names& names,
                const std::string& help) {
  Names typed = names;
  typed.emplace_back("all");
  const auto choose = [&chosen, names](const CLI::results_t& given) {
    chosen = given.front() == "all" ? names : given;
    return true;
  };
  app.add_option(flags, choose, help)->transform(one_of(typed))->default_str(chosen.front());
}

/// Options of the sweep alone. Returns the greatest size.
CLI::Option* add_sweep(CLI::App& app, Settings& settings) {
  constexpr int most = 1'000'000'000;
  const CLI::Validator size =
      CLI::Validator(CLI::Range(std::size_t{0}, std::size_t{1} << 40U)).description("");
  const auto add_bytes = [&](const std::string& flags, std::size_t& bytes, const std::string& help) {
    return app.add_option(flags, bytes, help)->check(size);
  };
  app.add_option("collective", settings.collective, "What to time; average is GradientSync's")
      ->transform(one_of(
          {"all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "sendrecv", "average"}));
  add_bytes("-b,--minbytes", settings.min_bytes, "The first size, such as 8 or 1K");
  CLI::Option* greatest = add_bytes("-e,--maxbytes", settings.max_bytes, "The last size");
  add_bytes("-i,--stepbytes", settings.step_bytes, "What each size adds")->check(CLI::PositiveNumber);
  app.add_option("-f,--stepfactor", settings.step_factor, "What each size is multiplied by instead")
      ->check(CLI::Range(1, 1024));
  app.add_option("-n,--iters", settings.iterations, "Timed iterations")->check(CLI::Range(1, most));
  app.add_option("-w,--warmup_iters", settings.warm_up, "Iterations before those")
      ->check(CLI::Range(0, most));
  app.add_option("-m,--agg_iters", settings.aggregated, "Calls per iteration")->check(CLI::Range(1, most));
  app.add_option("-c,--check", settings.checks, "How often results are checked")->check(CLI::Range(0, most));
  add_choice(app, "-o,--op", settings.ops, {"sum", "min", "max", "avg"}, "The reduction");
  add_choice(app, "-d,--datatype", settings.types,
             {"int8", "uint8", "int32", "uint32", "int64", "uint64", "half", "bfloat16", "float", "double"},
             "The elements");
  app.add_option("-r,--root", settings.root, "Of a broadcast")->check(CLI::Range(0, most));
  app.add_option("-a,--average", settings.average,
                 "Whose time: 0 rank 0's, 1 the mean, 2 the least, 3 the most")
      ->check(CLI::Range(0, 3));
  app.add_option("-z,--blocking", settings.blocking, "1 waits for the GPU after each call");
  app.add_option("-g,--ngpus", "GPUs per rank, which is always 1")->check(one_of({"1"}));
  app.add_option("-G,--cudagraph", "Graph launches, which is always 0")->check(one_of({"0"}));
  return greatest;
}

void add_advice(CLI::App& advise, Settings& settings) {
  advise.add_option("--parameters", settings.parameters, "Of the model, such as 25M")
      ->required()
      ->check(CLI::Range(1.0, 1e15));
  advise.add_option("--step-ms", settings.step_ms, "Of one step on one rank alone")
      ->required()
      ->check(CLI::Range(0.0, 1e9));
  advise.add_option("--ranks", settings.model_ranks, "Extrapolates to so many, by a model")
      ->check(CLI::Range(2, 1 << 20));
  advise.fallthrough();
}

}  // namespace

std::variant<Settings, int> parse_settings(int argc, char** argv, std::string_view codec_specs) {
  Settings settings;
  CLI::App app(
      "Times and checks gradwire's collectives and codecs, with the flags and columns of nccl-tests.",
      "gradwire-perf");
  CLI::App& advise =
      *app.add_subcommand("advise", "Ranks the codecs by step time on this link, and advises a strategy");
  add_advice(advise, settings);
  app.option_defaults()->always_capture_default();
  app.add_option("--backend", settings.backend,
                 "Unless set: mpi under mpiexec or srun, tcp under another launcher, or else threads")
      ->transform(one_of({"threads", "tcp", "mpi", "ring", "nccl", "staged"}));
  app.add_option("-t,--nthreads", settings.threads, "Ranks, without a launcher; 2 unless set")
      ->check(CLI::Range(1, 512));
  app.add_option("--compress,--codec", settings.codecs,
                 "Makes all_reduce an average. Separated by commas: " + std::string(codec_specs))
      ->delimiter(',')
      ->allow_extra_args(false)
      ->default_str("");
  app.add_option("-T,--timeout", settings.timeout, "Seconds to wait for a rank")->check(CLI::PositiveNumber);
  app.add_option("-J,--json", settings.json,
                 "Also writes the results to this file, or else to standard output")
      ->expected(0, 1)
      ->default_str("-");
  const std::size_t common = app.get_options().size();
  const CLI::Option* greatest = add_sweep(app, settings);
  read_numbers_strictly(app, advise);
  try {
    app.parse(argc, argv);
    if (greatest->empty()) settings.max_bytes = std::max(settings.max_bytes, settings.min_bytes);
    if (app.count("-b") == 0) settings.min_bytes = std::min(settings.min_bytes, settings.max_bytes);
    if (settings.min_bytes > settings.max_bytes) throw CLI::ValidationError("--minbytes is above --maxbytes");
    settings.advise = advise.parsed();
    const std::vector<CLI::Option*> options = app.get_options();
    for (std::size_t i = common; i < options.size() && settings.advise; ++i) {
      if (!options[i]->empty()) throw CLI::ValidationError("advise has no use for " + options[i]->get_name());
    }
    if (!settings.codecs.empty() && settings.collective == "all_reduce") settings.collective = "average";
    if (!settings.codecs.empty() && settings.collective != "average")
      throw CLI::ValidationError("--compress is for all_reduce and average, not for " + settings.collective);
    if (settings.collective == "average" && app.count("-d") + app.count("-o") > 0)
      throw CLI::ValidationError("average takes neither --datatype nor --op: it is a mean of floats");
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  return settings;
}

}  // namespace perf
