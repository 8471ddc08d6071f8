// Trains a small convolutional network of dlib on Fashion-MNIST, on the processes of any launcher. dlib keeps
// its layers and its solver, and gradwire averages the gradients over TCP.

#include <dlib/dnn.h>

#include <charconv>
#include <gradwire/io.hpp>
#include <gradwire/tcp.hpp>
#include <iostream>

#include "idx.hpp"
#include "parameters.hpp"

namespace gw = gradwire;

namespace {

constexpr const char* usage = "usage: dlib_trainer OUT.safetensors [EPOCHS [BATCH_SIZE [CODEC [DATA]]]]";

template <long Filters, class Below>
using Block = dlib::max_pool<2, 2, 2, 2, dlib::relu<dlib::con<Filters, 5, 5, 1, 1, Below>>>;
using Features = Block<16, Block<8, dlib::input<dlib::matrix<float>>>>;
using Net = dlib::loss_multiclass_log<dlib::fc<10, dlib::relu<dlib::fc<64, Features>>>>;

struct Batch {
  Batch(const train::Images& data, std::span<const std::size_t> indices) {
    for (const std::size_t index : indices) {
      const auto bytes =
          dlib::mat(data.image(index).data(), static_cast<long>(data.height), static_cast<long>(data.width));
      images.emplace_back((dlib::matrix_cast<float>(bytes) / 255 - data.mean) / data.deviation);
      labels.push_back(data.labels[index]);
    }
  }

  void backward(Net& net) const {
    if (!images.empty()) net.compute_parameter_gradients(images.begin(), images.end(), labels.begin());
  }

  std::vector<dlib::matrix<float>> images;
  std::vector<unsigned long> labels;
};

/// Each rank scores its share of the images.
double accuracy(gw::Tcp& world, Net& net, const train::Images& data) {
  const gw::Sampler sampler(world, {.samples = data.size(), .batch_size = 100});
  double right = 0;
  for (std::int64_t step = 0; step < sampler.steps(); ++step) {
    const Batch batch(data, sampler.batch(step));
    const std::vector<unsigned long> guesses = net(batch.images);
    for (std::size_t i = 0; i < guesses.size(); ++i) right += guesses[i] == batch.labels[i] ? 1 : 0;
  }
  return world.all_reduce(right) / static_cast<double>(data.size());
}

int count_in(std::string_view typed) {
  int count = 0;
  if (std::from_chars(typed.begin(), typed.end(), count).ptr != typed.end() || count < 1)
    throw std::runtime_error(usage);
  return count;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 2 || argc > 6 || argv[1][0] == '-') throw std::runtime_error(usage);
  const auto argument = [&](int place, const char* usual) { return place < argc ? argv[place] : usual; };
  const int epochs = count_in(argument(2, "2")), batch_size = count_in(argument(3, "32"));
  const gw::AnyCodec codec = gw::parse_codec(argument(4, "none"));
  const train::Images training = train::read_idx_images(argument(5, GRADWIRE_TRAIN_DATA), "train"),
                      test = train::read_idx_images(argument(5, GRADWIRE_TRAIN_DATA), "t10k");

  Net net;
  std::vector<dlib::sgd> solvers(Net::num_computational_layers);
  Batch(training, std::array<std::size_t, 1>{}).backward(net);  // Allocates the tensors.

  gw::Tcp world;
  gw::Parameters params = parameters_of(net);
  gw::GradientSync sync(world, params, codec);
  gw::Sampler sampler(world, {.samples = training.size(), .batch_size = batch_size});

  for (int epoch = 0; epoch < epochs; ++epoch) {
    sampler.start_epoch(epoch);
    for (std::int64_t step = 0; step < sampler.steps(); ++step) {
      const Batch batch(training, sampler.batch(step));
      batch.backward(net);
      if (!sync.average({.samples = batch.images.size()}).applied)
        throw std::runtime_error("it has diverged.");
      net.update_parameters(solvers, 0.02);
    }
    const double score = accuracy(world, net, test);
    if (world.rank() == 0) std::cout << "epoch " << epoch + 1 << ": accuracy = " << score << std::endl;
  }
  if (world.rank() == 0) gw::save_weights(argv[1], params);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
