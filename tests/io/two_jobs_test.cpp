// Two processes that are given one path for their checkpoints or their log.

#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <functional>
#include <map>
#include <memory>

#include "support/files.hpp"

using namespace test;

namespace {

using MakeWriter = std::function<std::unique_ptr<gw::Callback>(const fs::path&)>;

template <class Writer>
std::unique_ptr<gw::Callback> make_writer(const fs::path& path) {
  return std::make_unique<Writer>(path);
}

void fit_with(
    std::unique_ptr<gw::Callback>& writer, const std::function<void()>& in_second_epoch = [] {}) {
  gw::run_threads(1, [&](gw::AnyBackend& world) {
    std::optional<Job<>> job;
    const auto on_step = [&](const gw::StepReport& report) {
      if (report.step != 2) return;
      job->model.params.table()->status().for_saves(&gw::detail::PendingSaves::join);
      in_second_epoch();
    };
    job.emplace(world, gw::TrainerOptions{.epochs = 2, .on_step = on_step});
    job->trainer.add(*writer);
    job->trainer.fit(counting(4));
  });
}

/// A process that stays in the middle of its run. It has forked two children, as a loader might: one has
/// destroyed its copy of the writer, and the other outlives it. All end when this object does.
class OtherJob {
 public:
  OtherJob(const MakeWriter& make, const fs::path& path) {
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, ends_.data()) == 0);
    pid_ = fork();
    REQUIRE(pid_ >= 0);
    close(ends_[pid_ == 0 ? 0 : 1]);
    if (pid_ == 0) run(make(path));
    char ready = 0;
    REQUIRE(read(ends_[0], &ready, 1) == 1);
  }
  OtherJob(const OtherJob&) = delete;
  OtherJob& operator=(const OtherJob&) = delete;
  ~OtherJob() {
    close(ends_[0]);
    if (pid_ > 0) waitpid(pid_, nullptr, 0);
  }

  void kill() {
    ::kill(pid_, SIGKILL);
    waitpid(std::exchange(pid_, 0), nullptr, 0);
  }

 private:
  [[noreturn]] void run(std::unique_ptr<gw::Callback> writer) try {
    fit_with(writer, [&] {
      if (fork() == 0) {
        writer.reset();
        _exit(0);
      }
      wait(nullptr);
      char byte = 0;
      if (fork() == 0 && write(ends_[1], &byte, 1) != 1) _exit(1);
      _exit(static_cast<int>(read(ends_[1], &byte, 1)));
    });
    _exit(1);
  } catch (...) {
    _exit(1);
  }

  std::array<int, 2> ends_{};
  pid_t pid_ = 0;
};

std::map<fs::path, std::string> files_under(const fs::path& folder) {
  std::map<fs::path, std::string> files;
  for (const auto& entry : fs::recursive_directory_iterator(folder))
    files[entry.path()] = entry.is_regular_file() ? text_of(entry.path()) : "";
  return files;
}

}  // namespace

TEST_CASE("a second job is refused before it changes anything, and a killed one is no obstacle") {
  for (const MakeWriter& make : std::array<MakeWriter, 5>{
           make_writer<gw::Checkpoints>, make_writer<gw::CsvLog>, make_writer<gw::JsonLinesLog>,
           make_writer<gw::DlLog>, make_writer<gw::TensorBoardLog>}) {
    const Folder folder;
    OtherJob other(make, folder / "path");
    const auto before = files_under(folder.path());
    std::unique_ptr<gw::Callback> writer = make(folder / "path"), next = make(folder / "path");
    check_error([&] { fit_with(writer); }, {"another job is writing to", (folder / "path").string()});
    CHECK(files_under(folder.path()) == before);
    other.kill();
    fit_with(writer);
    fit_with(next);
    for (const auto& file : files_under(folder.path())) CHECK(!file.first.native().ends_with("lock"));
  }
}

TEST_CASE("without a Trainer, a second job may read but not write") {
  const Folder folder;
  OtherJob saver(make_writer<gw::Checkpoints>, folder / "run");
  gw::run_threads(2, [&](gw::AnyBackend& world) {
    Job job(world, {});
    const gw::Checkpoints checkpoints(folder / "run");
    CHECK(checkpoints.resume(job.trainer) == folder / "run/step-000000001");
    check_error([&] { checkpoints.save(job.trainer, 7); }, {"another job"});
  });
  const OtherJob logger(make_writer<gw::CsvLog>, folder / "log.csv");
  check_error([&] { gw::CsvLog(folder / "log.csv").write({}); }, {"another job"});

  // What a killed job leaves of its lock does not make the folder one of other things.
  saver.kill();
  fs::remove_all(folder / "run/step-000000001");
  gw::run_threads(1, [&](gw::AnyBackend& world) {
    Job job(world, {});
    CHECK_NOTHROW(gw::save(folder / "run", job.dp));
  });
}

TEST_CASE("where there can be no lock, a job says so and goes on") {
  const Folder folder;
  fs::create_directory(folder / ".gradwire-lock");
  std::string warnings;
  const auto rank = [&](gw::AnyBackend& world) {
    Job job(world, {});
    const gw::Checkpoints checkpoints(folder.path());
    for (const int step : {1, 2}) checkpoints.save(job.dp, step);
    CHECK(checkpoints.list().size() == 2);
  };
  gw::run_threads(1, rank, {.log = [&](std::string_view warning) { warnings += warning; }});
  CHECK(warnings.find("cannot lock") != std::string::npos);
  CHECK(warnings.find("cannot lock") == warnings.rfind("cannot lock"));
}
