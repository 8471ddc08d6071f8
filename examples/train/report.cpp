#include "report.hpp"

#include <unistd.h>

#include <cerrno>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <nlohmann/json.hpp>
#include <sstream>
#include <stdexcept>
#include <system_error>

namespace train {
namespace {

constexpr const char* clear_line = "\r\x1b[K";

std::string fixed(double number, int digits) {
  std::ostringstream out;
  out << std::fixed << std::setprecision(digits) << number;
  return out.str();
}

std::string hex(std::uint64_t number) {
  std::ostringstream out;
  out << std::hex << std::setfill('0') << std::setw(16) << number;
  return out.str();
}

[[noreturn]] void refuse_output(const std::filesystem::path& path, const std::error_code& error) {
  throw std::runtime_error("cannot write to " + path.string() + ": " + error.message() +
                           ". Give --out another folder.");
}

}  // namespace

Progress::Progress(int epochs) : epochs_(epochs), terminal_(isatty(STDOUT_FILENO) != 0) {}

void Progress::step(const gradwire::StepReport& report) {
  if (Clock::now() - shown_ < std::chrono::milliseconds(terminal_ ? 100 : 10'000)) return;
  shown_ = Clock::now();
  std::cout << (terminal_ ? clear_line : "") << "epoch " << report.epoch << '/' << epochs_ << "  step "
            << report.step << '/' << report.steps << "  loss " << fixed(report.loss, 4)
            << (terminal_ ? "" : "\n") << std::flush;
}

void Progress::epoch(const gradwire::EpochReport& report) {
  shown_ = Clock::now();
  std::cout << (terminal_ ? clear_line : "") << "epoch " << report.epoch << '/' << epochs_ << "  train loss "
            << fixed(report.train_loss, 4) << "  test loss " << fixed(report.validation.loss, 4)
            << "  accuracy " << fixed(100 * report.validation.accuracy, 2) << "%  "
            << fixed(report.train_seconds, 1) << " s";
  if (report.skipped_steps > 0)
    std::cout << "  (" << report.skipped_steps << " steps skipped: gradients not finite)";
  std::cout << '\n' << std::flush;
}

void prepare_output(const Settings& settings) {
  std::error_code error;
  std::filesystem::create_directories(settings.out, error);
  if (!error && access(settings.out.c_str(), W_OK) != 0) error.assign(errno, std::generic_category());
  if (error) refuse_output(settings.out, error);
}

void write_summary(const Settings& settings, const Summary& summary) {
  const std::filesystem::path path = settings.out / "summary.json";
  std::cout << "accuracy " << fixed(100 * summary.test.accuracy, 2) << "%, "
            << fixed(summary.bytes_sent / 1e6, 1) << " MB sent per rank, " << fixed(summary.train_seconds, 1)
            << " s of training\n";

  std::vector<std::string> hashes(summary.weights_hash.size());
  std::ranges::transform(summary.weights_hash, hashes.begin(), hex);
  const nlohmann::ordered_json json{{"accuracy", summary.test.accuracy},
                                    {"loss", summary.test.loss},
                                    {"train_seconds", summary.train_seconds},
                                    {"bytes_sent", summary.bytes_sent},
                                    {"weights_hash", hashes},
                                    {"skipped_steps", summary.skipped_steps},
                                    {"backend", settings.backend},
                                    {"device", settings.device},
                                    {"ranks", summary.ranks},
                                    {"model", settings.model},
                                    {"compress", summary.codec},
                                    {"optimizer", settings.optimizer},
                                    {"epochs", settings.epochs},
                                    {"batch_size", settings.batch_size},
                                    {"seed", settings.seed}};
  const std::filesystem::path draft = settings.out / "summary.json.part";
  std::ofstream file(draft);
  file << json.dump(2) << '\n';
  file.close();
  if (!file) refuse_output(draft, {errno, std::generic_category()});
  std::filesystem::rename(draft, path);
  std::cout << "wrote " << path.string() << '\n';
}

}  // namespace train
