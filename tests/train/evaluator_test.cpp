#include <semaphore>

#include "support/files.hpp"
#include "support/strategies.hpp"

TEST_CASE("an Evaluator scores a snapshot while the model moves on, and keeps the best") {
  test::Model model({2}), twin({2});
  std::binary_semaphore go(0);
  gw::Evaluator evaluator(twin.params, [&] {
    go.acquire();
    if (twin.w[1] < 0) throw test::Quit();
    return double{twin.w[1]};
  });
  test::check_error<gw::InvalidArgument>([&] { evaluator.restore_best(model.params); }, {"no best weights"});
  int step = 0;
  for (const float weight : {test::nan(), 1.0f, 3.0f, -1.0f, 2.0f}) {
    model.w = {0, weight};
    CHECK(evaluator.offer(model.params, ++step));
    model.w[1] = 100;
    CHECK(!evaluator.offer(model.params, 99));
    go.release();
    if (step == 4) CHECK_THROWS_AS(evaluator.wait(), test::Quit);
    evaluator.wait();
    CHECK(evaluator.best().has_value() == (step > 1));
  }
  CHECK(evaluator.results().size() == 4);
  CHECK(evaluator.best().value().step == 3);
  evaluator.restore_best(model.params);
  CHECK(model.w[1] == 3);
  test::check_error<gw::InvalidArgument>([&] { evaluator.offer(test::Model({3}).params, 0); }, {"twin"});
}

TEST_CASE("as a callback an Evaluator scores the final weights, and its best survives a checkpoint") {
  test::on_every_backend(
      [](gw::AnyBackend& world) {
        const test::Folder folder(world.rank());
        float best = 0;
        for (const bool resumes : {false, true}) {
          test::Job job(world, {.epochs = 2, .batch_size = 2});
          test::Model twin({1});
          gw::Evaluator evaluator(
              twin.params, [&] { return double{twin.w[0]}; }, gw::Goal::lower);
          job.trainer.add(evaluator);
          if (resumes) {
            gw::load(folder / "saved", job.trainer);
            evaluator.restore_best(twin.params);
            if (world.rank() == 0) CHECK(twin.w[0] == best);
            continue;
          }
          job.trainer.fit(test::Floats(20, 5));
          gw::save(folder / "saved", job.trainer);
          if (world.rank() != 0) continue;
          CHECK(evaluator.results().back().score == double{job.model.w[0]});
          CHECK(evaluator.best().value().step == 1);
          best = 0.5f;
        }
      },
      test::of_size(2));
}
