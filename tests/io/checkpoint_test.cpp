#include <sys/resource.h>

#include <csignal>

#include "support/files.hpp"

using namespace test;

namespace {

/// Has every kind of state: 16-bit weights, a tensor that stays dense, a buffer, and a random generator.
struct Rich {
  Floats matrix = normal(600, 1), bias = normal(70, 2), gradient = Floats(710), statistic = Floats(2);
  std::vector<gw::BFloat16> narrow = std::vector<gw::BFloat16>(40);
  std::uint64_t calls = 0;
  gw::Parameters<> params;

  Rich() {
    params.add("matrix", matrix, std::span(gradient).first(600), {30, 20});
    params.add("bias", bias, std::span(gradient).subspan(600, 70), {.compress = false});
    params.add("narrow", narrow, std::span(gradient).last(40), {.compress = false});
    params.add_buffer("statistic", statistic);
  }

  double train_batch(const Floats& data, gw::Batch batch, gw::BatchContext& context) {
    std::ranges::copy(normal(710, context.seed + (calls += batch[0]), static_cast<float>(context.loss_scale)),
                      gradient.begin());
    if (context.loss_scale > 100) gradient[0] = infinity();
    statistic[0] = 0.9f * statistic[0] + data[batch[0]];
    return double{matrix[0] * matrix[0] + statistic[0]};
  }
  [[nodiscard]] gw::Score evaluate_batch(const Floats& /*data*/, gw::Batch /*batch*/) const {
    return {.loss = statistic[0]};
  }

  void visit_state(gw::StateVisitor visit) {
    visit({"", "calls", 0, std::span(&calls, 1), false, gw::Spread::own});
  }
};

/// Tensors with momentum and a residual, after some steps.
struct Trained : Model<> {
  AnyStep dp;

  Trained(gw::AnyBackend& world, const char* codec, std::size_t steps,
          const std::vector<std::size_t>& sizes = {300, 7}, const gw::AnyOptimizer& optimizer = gw::Adam{})
      : Model(sizes), dp(world, params, gw::parse_codec(codec), optimizer, {.dense_below = 100}) {
    for (std::size_t step = 0; step < steps; ++step) {
      set_gradient(gradient_of(rank_of(world), step, g.size()));
      dp.step();
    }
  }

  auto all() { return std::pair(w, all_state(dp)); }
};

void alter(gw::AnyBackend& world, const fs::path& path, const std::function<void(std::string&)>& change) {
  if (world.rank() != 0) return;
  std::string text = text_of(path);
  change(text);
  write_text(path, text);
}

}  // namespace

TEST_CASE("a run that is resumed at any step equals an unbroken one, bit for bit") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        for (const char* codec :
             {"none", "quantize:4", "sign", "topk:0.1+fp16", "threshold:0.5+bf16", "dgc:0.1", "powersgd:1"}) {
          INFO(std::string(codec));
          const Folder folder(world.rank());
          const Floats data = counting(20);
          const auto run = [&](std::int64_t stop, bool resume) {
            std::optional<Job<Rich>> job;
            job.emplace(
                world,
                gw::TrainerOptions{
                    .epochs = 3,
                    .batch_size = 1,
                    .schedule = gw::Cosine{},
                    .accumulate = 2,
                    .loss_scale = gw::LossScaleOptions{.initial = 64, .growth_interval = 3},
                    .stop_when = [&] { return job->trainer.position().step + 1 == stop; },
                    .on_epoch = [&](const gw::EpochReport& /*report*/) { job->dp.optimizer().lr *= 0.5f; }},
                gw::AdamW{.lr = 0.1f}, codec);
            if (resume) gw::load(folder / "run", job->trainer);
            const std::vector<gw::EpochReport> reports = job->trainer.fit(data, data);
            if (stop > 0) gw::save(folder / "run", job->trainer);
            const gw::EpochReport last = reports.empty() ? gw::EpochReport() : reports.back();
            return std::tuple(gw::weights_hash(job->model.params), all_state(job->dp), job->model.statistic,
                              last.train.loss, last.validation.loss, job->trainer.totals().skipped_steps);
          };
          const auto unbroken = run(0, false);
          CHECK(std::get<5>(unbroken) > 1);
          for (const std::int64_t stop : {1, 4, 6, 11}) run(stop, stop > 1);
          CHECK((run(0, true) == unbroken));
        }
      },
      three_ranks);
}

TEST_CASE("on another number of ranks, the optimizer is resharded and the mean residual kept") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        const Folder folder(world.rank());
        const std::vector<std::size_t> sizes{140'000, 99, 90};  // Longer than a chunk.
        Floats weights, moments, residual;
        for (const int ranks : {3, 4, 1, 2}) {
          gw::AnyBackend some = world.split(world.rank() < ranks);
          if (world.rank() < ranks) {
            Trained model(some, "topk:0.1", ranks == 3 ? 2 : 0, sizes);
            int own = world.rank();
            if (ranks != 3) gw::load(folder / "run", model.dp, gw::UserState().add("own", own));
            Floats found = model.state(model.dp, "exp_avg"), mean = model.state(model.dp, "residual");
            some.all_reduce(std::span(found).last(189));
            some.all_reduce(mean, gw::Op::mean);
            if (ranks == 3) {
              std::tie(weights, moments, residual) = std::tie(model.w, found, mean);
              gw::save(folder / "run", model.dp, gw::UserState().add("own", own));
            }
            if (world.rank() < 3)
              CHECK((model.w == weights && found == moments && distance(mean, residual) < 1e-6));
            CHECK((own == world.rank() % 3 && same_on_all_ranks(some, model.w) && model.dp.step().applied));
          }
          world.barrier();
        }
      },
      {.sizes = {4}});
}

TEST_CASE("an epoch that is resumed on more ranks has each sample once") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        const Folder folder(world.rank());
        gw::AnyBackend two = world.split(world.rank() < 2);
        Floats times_seen(23);
        const auto note = [&](const MeanModel& model) {
          for (const float x : model.seen) ++times_seen[static_cast<std::size_t>(x)];
        };
        if (world.rank() < 2) {
          Job first(two, {.batch_size = 2, .steps = 2});
          first.trainer.fit(counting(23));
          gw::save(folder / "run", first.trainer);
          note(first.model);
        }
        Job second(world, {.batch_size = 3});
        gw::load(folder / "run", second.trainer);
        CHECK(second.trainer.fit(counting(23)).at(0).train.samples == 23);
        note(second.model);
        world.all_reduce(times_seen);
        CHECK(times_seen == Floats(23, 1));
      },
      three_ranks);
}

TEST_CASE("a GradientSync is saved with the user's own arrays, numbers and generators") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        const Folder folder(world.rank());
        Model model({50});
        gw::GradientSync<gw::AnyBackend, gw::AnyCodec> sync(world, model.params, gw::parse_codec("sign"));
        model.set_gradient(gradient_of(rank_of(world), 0, 50));
        sync.average();
        std::mt19937 random(static_cast<unsigned>(world.rank()));
        Doubles shared{1, 2};
        std::int64_t epoch = 7;
        gw::LossScale scale;
        gw::UserState state;
        state.add("random", random)
            .add("shared", shared, gw::Spread::same)
            .add("epoch", epoch)
            .add("amp", scale);
        const auto all = [&] { return std::tuple(all_state(sync), random, shared, epoch, scale.value()); };
        const auto saved = all();
        gw::save(folder / "deep/er/", sync, state);
        sync.average();
        random.discard(3);
        shared = {5, 6};
        scale.update({.grad_norm = gw::detail::not_a_number()});
        ++epoch;
        gw::load(folder / "deep/er", sync, state);
        CHECK((all() == saved));
        gw::load(folder / "deep/er", sync);
        check_error<gw::InvalidArgument>([&] { gw::load(folder / "deep/er", sync, scale); },
                                         {R"(no state "user/loss_scale")"});
        check_error<gw::InvalidArgument>([&] { gw::save(folder / "b", sync, state.add("epoch", epoch)); },
                                         {R"("user/epoch" comes twice)"});
        shared.resize(2 + rank_of(world));
        check_error<gw::Mismatch>([&] { gw::save(folder / "b", sync, state); },
                                  {R"(rank 1 has "user/shared" with 3 double)"});
      },
      two_ranks);
}

TEST_CASE("a damaged checkpoint, or one of another model, is named on all ranks and changes nothing") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        const Folder folder(world.rank());
        const fs::path path = folder / "run";
        Trained saved(world, "topk:0.1", 2), target(world, "topk:0.1", 1);
        const auto before = target.all();
        const auto damaged = [&](const char* file, const std::function<void(std::string&)>& change,
                                 const std::string& words) {
          gw::save(path, saved.dp);
          alter(world, path / file, change);
          check_error<gw::DamagedFile>([&] { gw::load(path, target.dp); }, {words});
          CHECK((target.all() == before));
        };
        const auto flip_last = [](std::string& text) { text.back() = static_cast<char>(~text.back()); };
        damaged("model.safetensors", flip_last, R"(tensor "t1" does not match its checksum)");
        damaged("state.safetensors", flip_last, R"(tensor "optimizer_name" does not match its checksum)");
        damaged(
            "state.safetensors", [](std::string& text) { text.pop_back(); },
            R"("optimizer_name" reaches past the end)");
        damaged("shard-00000.safetensors", flip_last,
                R"(tensor "exp_avg_sq/t1" does not match its checksum)");
        damaged("rank-00001.safetensors", flip_last, R"(tensor "residual/t0" does not match its checksum)");
        gw::save(path, saved.dp);
        if (world.rank() == 0) fs::remove(path / "rank-00001.safetensors");
        check_error<gw::DamagedFile>([&] { gw::load(path, target.dp); }, {"rank-00001.safetensors"});
        gw::save(folder / "other", target.dp);
        damaged(
            "rank-00001.safetensors",
            [&](std::string& text) { text = text_of(folder / "other/rank-00001.safetensors"); },
            "belongs to another checkpoint");
        damaged(
            "model.safetensors",
            [&](std::string& text) { text = text_of(folder / "other/model.safetensors"); },
            "does not belong");

        gw::save(path, saved.dp);
        const auto unfit = [&](Trained&& other, const std::string& words) {
          const auto untouched = other.all();
          check_error<gw::InvalidArgument>([&] { gw::load(path, other.dp); }, {words});
          CHECK((other.all() == untouched));
        };
        unfit({world, "topk:0.1", 1, {300, 8}}, R"(tensor "t1" as [7], and the model as [8])");
        unfit({world, "topk:0.1", 1, {300, 7, 1}}, R"(has no tensor "t2")");
        unfit({world, "topk:0.1", 1, {300}}, R"("t1" that the model lacks)");
        unfit({world, "topk:0.1", 1, {300, 7}, gw::Sgd{.momentum = 0.5f}},
              R"("Adam", and this run has "Sgd")");
        check_error([&] { gw::load(folder / "nothing", target.dp); }, {"there is no checkpoint"});
        gw::load(path, target.dp);
        CHECK((target.all() == saved.all()));
      },
      two_ranks);
}

TEST_CASE("whichever byte of a checkpoint changes, it loads rightly or not at all") {
  gw::run_threads(1, [](gw::AnyBackend& world) {
    const Folder folder;
    Trained saved(world, "none", 2, {3}), target(world, "none", 1, {3});
    gw::save(folder / "first", target.dp);
    gw::save(folder / "run", saved.dp);
    const auto before = target.all();
    for (const char* name : {"model.safetensors", "state.safetensors"}) {
      const std::string whole = text_of(folder / "run" / name);
      for (std::size_t i = 0; i < whole.size(); ++i) {
        write_text(folder / "run" / name,
                   std::string(whole).replace(i, 1, 1, static_cast<char>(whole[i] ^ (1 << (i % 7)))));
        try {
          gw::load(folder / "run", target.dp);
          CHECK((target.all() == saved.all()));
          gw::load(folder / "first", target.dp);
        } catch (const gw::DamagedFile&) {
          CHECK((target.all() == before));
        }
      }
      write_text(folder / "run" / name, whole);
    }
  });
}

TEST_CASE("a save that fails or is cut off leaves the checkpoint before it, and nobody's files are lost") {
  on_every_backend(
      [](gw::AnyBackend& world) {
        const Folder folder(world.rank());
        const fs::path path = folder / "run";
        Trained first(world, "none", 1, {40'000}), second(world, "none", 2, {40'000}),
            target(world, "none", 0, {40'000});
        const auto on_rank_0 = [&](const std::function<void()>& work) {
          world.rank() == 0 ? work() : void();
        };
        const auto loads = [&](Trained& expected) {
          gw::load(path, target.dp);
          return target.all() == expected.all();
        };
        gw::save(path, first.dp);
        on_rank_0([&] {  // As a writer that is killed leaves it.
          fs::copy(path, folder / "run.gradwire-new");
          fs::resize_file(folder / "run.gradwire-new/state.safetensors", 100);
        });
        CHECK(loads(first));
        rlimit limit{};
        getrlimit(RLIMIT_FSIZE, &limit);
        for (const rlim_t room :
             {1000U, 160'300U}) {  // The disk is full in the model's file, and then in a shard.
          const rlimit full{room, limit.rlim_max};
          on_rank_0([&] {
            CHECK((std::signal(SIGXFSZ, SIG_IGN) != SIG_ERR && setrlimit(RLIMIT_FSIZE, &full) == 0));
          });
          std::string message;
          try {
            gw::save(path, second.dp);
          } catch (const gw::Error& error) {
            message = error.what();
          }
          on_rank_0([&] { setrlimit(RLIMIT_FSIZE, &limit); });
          CHECK(message.find("File too large") != std::string::npos);
          CHECK(loads(first));
        }
        on_rank_0([&] {
          CHECK(names_in(folder.path()) == Names{"run"});
          write_text(path / "notes.txt", "mine");
          fs::copy(path, folder / "run.gradwire-new");  // Killed between the two renames.
          fs::remove(folder / "run.gradwire-new/notes.txt");
          fs::rename(path, folder / "run.gradwire-old");
        });
        CHECK(loads(first));
        gw::save(path, second.dp);
        CHECK(loads(second));
        check_error<gw::InvalidArgument>([&] { gw::save(folder.path(), first.dp); },
                                         {"holds files but no checkpoint"});
        on_rank_0([&] {
          CHECK((names_in(folder.path()) == Names{"run"} && text_of(path / "notes.txt") == "mine"));
        });
      },
      two_ranks);
}

TEST_CASE("a checkpoint of format version 1 goes on as it did when it was written") {
  gw::run_threads(2, [](gw::AnyBackend& world) {
    // It is this job, saved after four steps.
    const auto start = [&] {
      return std::make_unique<Job<>>(
          world, gw::TrainerOptions{.epochs = 2, .batch_size = 2, .schedule = gw::Constant{0.5}},
          gw::Adam{.lr = 0.5f}, "sign");
    };
    const auto unbroken = start(), resumed = start();
    gw::load(fs::path(GRADWIRE_FIXTURES) / "version-1", resumed->trainer);
    CHECK(resumed->trainer.position() == gw::Position{1, 4, 1, 1, 0, 1, 4});
    CHECK(resumed->trainer.fit(counting(11)).at(0).train.loss ==
          doctest::Approx(unbroken->trainer.fit(counting(11)).at(1).train.loss));
    CHECK(resumed->model.w[0] == doctest::Approx(unbroken->model.w[0]));
  });
}
