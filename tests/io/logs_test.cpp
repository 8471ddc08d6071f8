// What the logs hold. tests/programs gives them to their real readers.

#include <sstream>
#include <thread>

#include "support/files.hpp"

using namespace test;

namespace {

/// Each line's step and loss.
std::vector<std::pair<int, double>> losses_in(const fs::path& path) {
  std::vector<std::pair<int, double>> losses;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    const nlohmann::json record = nlohmann::json::parse(line);
    losses.emplace_back(record["step"],
                        record["values"].value("step/loss", record["values"].value("train/loss", 0.0)));
  }
  return losses;
}

}  // namespace

TEST_CASE(
    "a resumed log drops what came after its checkpoint, and a new run keeps the old one beside its own") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        const Folder folder(world.rank());
        const auto run = [&](int resume_at) {
          Job job(world, {.epochs = 2, .batch_size = 1});
          gw::JsonLinesLog log(folder / "log", 2);
          gw::Checkpoints checkpoints(folder / "checkpoints",
                                      {.every_steps = 1, .every_epochs = 0, .keep = 0});
          job.trainer.add(checkpoints);
          job.trainer.add(log);
          if (resume_at > 0)
            gw::load(folder / gw::detail::text("checkpoints/step-00000000", resume_at), job.trainer);
          job.trainer.fit(counting(6));
          return losses_in(folder / "log");
        };
        const auto unbroken = run(0);
        CHECK(unbroken.size() == (world.rank() == 0 ? 5 : 0));
        for (const int step : {4, 3, 1, 0}) CHECK(run(step) == unbroken);
        CHECK(losses_in(folder / "log.before-2") == unbroken);
      },
      two_ranks);
}

TEST_CASE("a step's record that cannot be written stops the run, with its error on all ranks") {
  struct FullLog : gw::Log {
    FullLog() : Log("full", 2) {}
    void open(Mark& /*mark*/) override {}
    void append(const gw::LogRecord& /*record*/, Mark& /*mark*/) override {
      throw gw::Error("the disk is full");
    }
  };
  on_every_backend(
      [](gw::AnyBackend& world) {
        Job job(world, {.batch_size = 1});
        FullLog log;
        job.trainer.add(log);
        check_error([&] { job.trainer.fit(counting(100)); }, {"the disk is full"});
        CHECK(job.trainer.position().step == 3);
        world.barrier();
      },
      two_ranks);
}

TEST_CASE("a log goes on after an editor has saved it, or a crash has torn its last line") {
  gw::run_threads(1, [](gw::AnyBackend& world) {
    const Folder folder;
    Job job(world, {});
    gw::CsvLog first(folder / "log.csv");
    first.write({1, 2, {{"a", 0.5}}});
    gw::save(folder / "run", job.dp, first);
    for (const char* edited :
         {"epoch,step,name,value\r\n1,2,a,0.5", "epoch,step,name,value\r\n1,2,a,0.5\n1,3,\"a"}) {
      write_text(folder / "log.csv", edited);
      gw::CsvLog second(folder / "log.csv");
      gw::load(folder / "run", job.dp, second);
      second.write({1, 3, {{"b", 1}}});
      CHECK(text_of(folder / "log.csv") == "epoch,step,name,value\r\n1,2,a,0.5\n1,3,\"b\",1\n");
    }
  });
}

TEST_CASE("a log that could not be opened tries again at its next record") {
  const Folder folder;
  std::filesystem::create_directory(folder / "log.csv");
  gw::CsvLog log(folder / "log.csv");
  for (int tries = 0; tries < 2; ++tries)
    check_error([&] { log.write({1, 1, {{"a", 1}}}); }, {"cannot write"});
  std::filesystem::remove(folder / "log.csv");
  log.write({1, 2, {{"a", 2}}});
  CHECK(text_of(folder / "log.csv") == "epoch,step,name,value\n1,2,\"a\",2\n");
}

TEST_CASE("names stay text, and a NaN stays readable") {
  const Folder folder;
  const gw::LogRecord record{
      1, 2, {{"=cmd|' /C calc'!A0", 1}, {"\t@a,\"b\"\n", gw::detail::not_a_number()}, {"\xff</script>", -2}}};
  gw::CsvLog(folder / "csv").write(record);
  CHECK(text_of(folder / "csv") ==
        "epoch,step,name,value\n1,2,\"' @a,\"\"b\"\" \",nan\n1,2,\"'=cmd|' /C "
        "calc'!A0\",1\n1,2,\"\xff</script>\",-2\n");
  gw::JsonLinesLog(folder / "json").write(record);
  const nlohmann::json expected{
      {"=cmd|' /C calc'!A0", 1}, {"\t@a,\"b\"\n", nullptr}, {"\xef\xbf\xbd</script>", -2}};
  CHECK(nlohmann::json::parse(text_of(folder / "json"))["values"] == expected);
  check_error([&] { gw::CsvLog("/dev/null/log.csv").write(record); }, {"/dev/null"});
}

TEST_CASE("a terminal gets a bar with the time left, and anything else plain lines") {
  for (const bool terminal : {true, false}) {
    std::ostringstream out;
    gw::Progress progress(out, terminal);
    progress.show(gw::StepReport{.epoch = 1, .step = 1, .steps = 4});
    std::this_thread::sleep_for(std::chrono::milliseconds(110));
    progress.show(gw::StepReport{.epoch = 1, .step = 2, .steps = 4, .loss = 0.25});
    progress.show(gw::EpochReport{1, 4, {.values = {{"loss", 0.5}}}, {.values = {{"accuracy", 0.875}}}});
    CHECK(out.str().ends_with("epoch 1  train loss 0.5000  accuracy 87.50%\n"));
    CHECK((out.str().find("step 2/4  [##########..........]  ETA 0:") != std::string::npos) == terminal);
    CHECK((out.str().find_first_of("\r\x1b") != std::string::npos) == terminal);
  }
  CHECK((gw::detail::clock_time(65) == "1:05" && gw::detail::clock_time(3725) == "1:02:05"));
}

TEST_CASE("a timeline that was never started says so, and writes no broken file") {
  gw::run_threads(1, [](gw::AnyBackend& world) {
    const Folder folder;
    gw::Timeline timeline(folder / "trace.json");
    check_error<gw::InvalidArgument>([&] { timeline.add("work", {}, {}); }, {"start"});
    check_error<gw::InvalidArgument>([&] { timeline.write(world); }, {"start"});
  });
}
