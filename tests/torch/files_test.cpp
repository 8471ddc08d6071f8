#include <gradwire/io.hpp>

#include "torch/support.hpp"

// After LibTorch.
#include "support/files.hpp"

using test::flat, test::Net;

TEST_CASE("files hold channels-last weights in their logical order") {
  const test::Folder folder;
  gw::run_threads(2, [&](gw::Threads& world) {
    struct Run {
      Run(gw::Threads& ranks, int seed, bool channels_last) : net(seed) {
        if (channels_last) test::to_channels_last(net.convolution);
        auto params = gw::parameters(net);
        dp.emplace(ranks, params, gw::Dense{}, test::our_sgd);
      }
      void step(int batch) {
        net.zero_grad();
        net.loss(batch).backward();
        dp->step();
      }
      Net net;
      std::optional<gw::DataParallel<gw::Threads, gw::Dense, gw::Sgd>> dp;
    };
    Run first(world, 0, true), resumed(world, 1, true), plain(world, 2, false), from_plain(world, 3, true);
    first.step(world.rank());
    gw::save(folder / "run", *first.dp);
    gw::load_weights(folder / "run", gw::parameters(plain.net));
    CHECK(flat(plain.net).equal(flat(first.net)));
    test::check_error<gw::InvalidArgument>([&] { gw::load(folder / "run", *plain.dp); },
                                           {"convolution.weight", "memory format"});

    gw::save(folder / "plain", *plain.dp);
    gw::load_weights(folder / "plain", gw::parameters(from_plain.net));
    CHECK(flat(from_plain.net).equal(flat(first.net)));

    gw::load(folder / "run", *resumed.dp);
    for (Run* run : {&first, &resumed}) run->step(2 + world.rank());
    CHECK(flat(resumed.net).equal(flat(first.net)));
  });
}

TEST_CASE("files hold a tied weight under both names, and tensors of no dimensions or of bools as such") {
  const test::Folder folder;
  const Net net;
  gw::save_weights(folder / "w", gw::parameters(net));
  const gw::detail::SafetensorsReader file(folder / "w");
  CHECK((file.find("tied") != nullptr && file.find("hidden.weight") != nullptr));
  CHECK((file.find("norm.num_batches_tracked")->shape.extents().empty() &&
         file.find("mask")->type_name == "BOOL"));
}

TEST_CASE("a checkpoint holds torch's optimizer") {
  const test::Folder folder;
  gw::run_threads(2, [&](gw::Threads& world) {
    struct Run {
      Run(gw::Threads& ranks, int seed) : net(seed), sync(ranks, params, gw::Dense{}) {}
      void step(int batch) {
        optimizer.zero_grad();
        net.loss(batch).backward();
        sync.average();
        optimizer.step();
      }
      Net net;
      gw::Parameters<> params = gw::parameters(net);
      gw::GradientSync<gw::Threads, gw::Dense> sync;
      torch::optim::SGD optimizer = test::torch_sgd(net);
    };
    Run first(world, 0), resumed(world, 1);
    first.step(world.rank());
    first.optimizer.param_groups()[0].options().set_lr(0.05);
    gw::save(folder / "run", first.sync, gw::UserState().add("sgd", first.optimizer));
    torch::optim::Adam other(resumed.net.head->parameters());
    test::check_error<gw::InvalidArgument>(
        [&] { gw::load(folder / "run", resumed.sync, gw::UserState().add("sgd", other)); },
        {"torch::optim::SGD", "2 tensors under torch::optim::Adam"});
    gw::load(folder / "run", resumed.sync, gw::UserState().add("sgd", resumed.optimizer));
    for (Run* run : {&first, &resumed}) run->step(2 + world.rank());
    CHECK(flat(resumed.net).equal(flat(first.net)));
  });
}
