#include "output.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <nlohmann/json.hpp>
#include <sstream>
#include <stdexcept>
#include <system_error>

namespace train {
namespace {

using Json = nlohmann::ordered_json;

std::string fixed(double number, int digits) {
  return (std::ostringstream() << std::fixed << std::setprecision(digits) << number).str();
}

std::string hex(std::uint64_t number) {
  return (std::ostringstream() << std::hex << std::setfill('0') << std::setw(16) << number).str();
}

[[noreturn]] void refuse_output(const std::filesystem::path& path, const std::error_code& error) {
  throw std::runtime_error("cannot write to " + path.string() + ": " + error.message() +
                           ". Give --out another folder.");
}

std::filesystem::path replace(const Settings& settings, const std::string& name, const std::string& text) {
  std::filesystem::path path = std::filesystem::path(settings.out) / name;
  replace_text(path, text);
  return path;
}

}  // namespace

void replace_text(const std::filesystem::path& path, const std::string& text) {
  gradwire::detail::replace_file(path, [&](const std::filesystem::path& draft) {
    const auto file = gradwire::detail::File::to_write(draft);
    file.write(0, gradwire::detail::bytes_in(text));
    file.sync();
  });
}

OutputLock claim_output(const Settings& settings, const gradwire::AnyBackend& world) {
  std::error_code error;
  std::filesystem::create_directories(settings.out, error);
  if (!error && access(settings.out.c_str(), W_OK) != 0) error.assign(errno, std::generic_category());
  if (error) refuse_output(settings.out, error);
  const std::string name =
      (settings.trains() ? "" : settings.mode) + std::string(gradwire::detail::lock_suffix);
  auto lock =
      std::make_unique<gradwire::detail::PathLock>(settings.out, std::filesystem::path(settings.out) / name);
  if (const auto warning = lock->acquire()) world.channel().warn(*warning);
  return lock;
}

std::int64_t steps_of_last_run(const Settings& settings) {
  const Json summary = Json::parse(std::ifstream(settings.out + "/summary.json"), nullptr, false);
  return summary.contains("steps") && summary["steps"].is_number() ? summary["steps"].get<std::int64_t>() : 0;
}

void print_start(const Settings& s, int ranks, const std::string& data,
                 std::span<const gradwire::Tensor> tensors) {
  std::ostringstream out;
  out << s.model << " on " << data << ": backend " << s.backend << ", device " << s.device << ", ranks "
      << ranks << ", strategy " << s.strategy.name << ", compress " << s.compress << ", optimizer "
      << s.optimizer << ", lr " << s.lr.value_or(0) << '\n';
  std::size_t all = 0, longest_name = 0;
  for (const gradwire::Tensor& tensor : tensors) longest_name = std::max(longest_name, tensor.name.size());
  for (const gradwire::Tensor& tensor : tensors) {
    std::string shape;
    for (const std::int64_t extent : tensor.shape.extents())
      shape += (shape.empty() ? "" : " x ") + std::to_string(extent);
    out << "  " << std::left << std::setw(static_cast<int>(longest_name) + 2) << tensor.name << std::setw(18)
        << shape << std::right << std::setw(9) << tensor.weights.size();
    if (tensor.options.frozen) out << "  frozen";
    if (tensor.options.lr_scale != 1) out << "  lr x " << tensor.options.lr_scale;
    out << (tensor.options.decay ? "\n" : "  no decay\n");
    all += tensor.weights.size();
  }
  std::cout << out.str() << "  " << all << " parameters in " << s.precision << '\n' << std::flush;
}

void write_settings(const Settings& settings) {
  replace(settings, settings.trains() ? "settings.toml" : settings.mode + ".toml", settings.as_config);
}

void set_aside_last_run(const Settings& settings) {
  const std::array names{settings.out + "/settings.toml", settings.out + "/summary.json"};
  std::string suffix;
  const auto is_taken = [&](const std::string& name) { return std::filesystem::exists(name + suffix); };
  for (int number = 1; std::ranges::any_of(names, is_taken); ++number)
    suffix = ".before-" + std::to_string(number);
  for (const std::string& name : names) {
    if (std::filesystem::exists(name)) std::filesystem::rename(name, name + suffix);
  }
}

void write_summary(const Settings& settings, const Summary& summary) {
  Json json;
  if (summary.test) {
    std::cout << "accuracy " << fixed(100 * summary.test->accuracy, 2) << "%, loss "
              << fixed(summary.test->loss, 4) << ", ";
    json = {{"accuracy", summary.test->accuracy},
            {"loss", summary.test->loss},
            {"validation", summary.test->values}};
  }
  std::cout << fixed(summary.totals.bytes_sent / 1e6, 1) << " MB sent per rank, "
            << fixed(summary.totals.seconds, 1) << " s of training\n";
  std::vector<std::string> hashes(summary.weights_hash.size());
  std::ranges::transform(summary.weights_hash, hashes.begin(), hex);
  json.update({{"train_seconds", summary.totals.seconds},
               {"bytes_sent", summary.totals.bytes_sent},
               {"weights_hash", hashes},
               {"skipped_steps", std::llround(summary.totals.skipped_steps)},
               {"epochs", summary.position.epoch},
               {"steps", summary.position.step},
               {"backend", settings.backend},
               {"device", settings.device},
               {"ranks", summary.ranks},
               {"strategy", settings.strategy.name},
               {"model", settings.model},
               {"compress", settings.compress},
               {"optimizer", settings.optimizer},
               {"batch_size", settings.batch_size},
               {"seed", settings.seed}});
  write_json(settings, "summary.json", json);
}

void write_values(const Settings& settings, const gradwire::NamedValues& values) {
  for (const auto& [name, value] : values) std::cout << std::left << std::setw(24) << name << value << '\n';
  write_json(settings, settings.mode + ".json", values);
}

void write_json(const Settings& settings, const std::string& name, const Json& json) {
  const std::filesystem::path path =
      replace(settings, name, json.dump(2, ' ', false, Json::error_handler_t::replace) + '\n');
  std::cout << "wrote " << path.string() << '\n';
}

}  // namespace train
