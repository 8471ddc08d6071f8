#pragma once

#include <gradwire/gradwire.hpp>
#include <gradwire/io.hpp>

#include "fuzz/target.hpp"

namespace fuzz {

/// A model with three types of tensor, and a run with each kind of state.
class Run {
 public:
  Run() : dp_(world_, described(), gw::parse_codec("topk:0.5"), gw::Adam{}) {
    dp_.step();
    gw::save("checkpoint", dp_);
  }

  /// A load that is refused must have changed nothing.
  void load(bool whole) {
    const std::uint64_t before = hash();
    try {
      whole ? gw::load("checkpoint", dp_) : void(gw::load_weights("input", params_, {.strict = false}));
    } catch (const gw::Error&) {
      require(hash() == before, "a load that was refused has changed the run");
    }
    // A file that was signed anew may bring a rate that no save would write, and that the next call refuses.
    dp_.optimizer() = gw::Adam{};
  }

 private:
  gw::Parameters<>& described() {
    params_.add("w", weights_, gradient_, {2, 3});
    params_.add("h", halves_, {});
    params_.add_buffer("n", counts_);
    return params_;
  }

  std::uint64_t hash() {
    std::uint64_t all = gw::detail::hash_bytes(std::as_bytes(std::span(counts_)), gw::weights_hash(params_));
    dp_.visit_state([&](const gw::State& state) { all = gw::detail::hash_bytes(state.values.bytes(), all); });
    return all;
  }

  struct Alone {
    static int rank() { return 0; }
    static int size() { return 1; }
    static void transfer(int /*channel*/, std::span<const gw::Send> /*sends*/,
                         std::span<const gw::Receive> /*receives*/, gw::Deadline& /*deadline*/) {}
  };

  Alone transport_;
  gw::AnyBackend world_ = gw::Ring(transport_);
  std::vector<float> weights_{1, 2, 3, 4, 5, 6}, gradient_ = weights_;
  std::vector<gw::Half> halves_ = std::vector<gw::Half>(2);
  std::vector<std::int16_t> counts_{7};
  gw::Parameters<> params_;
  gw::DataParallel<gw::AnyBackend, gw::AnyCodec, gw::AnyOptimizer> dp_;
};

inline Run& run() {
  static Run only;
  return only;
}

/// Makes a file look like another program's, whose checksums nobody checks.
inline std::string unsigned_copy(std::string file) {
  for (const char* key : {gw::detail::version_key, gw::detail::header_key}) file.at(file.find(key)) = 'x';
  return file;
}

/// Writes the input as the checkpoint's state, with the right checksums, so that changes get past those.
inline bool sign_as_state() try {
  const gw::detail::SafetensorsReader file("input");
  std::vector<gw::detail::StoredArray> arrays;
  for (const auto& entry : file.header().arrays) {
    if (entry.second.type) arrays.push_back(entry.second);
  }
  gw::detail::Metadata metadata;
  for (const char* key : {gw::detail::ranks_key, gw::detail::model_key, gw::detail::parts_key})
    metadata[key] = file.metadata(key).value_or("");
  std::filesystem::remove("checkpoint/state.safetensors");
  const auto state = gw::detail::File::to_write("checkpoint/state.safetensors");
  gw::detail::SafetensorsWriter writer(
      [&](std::uint64_t at, std::span<const std::byte> bytes) { state.write(at, bytes); }, arrays, metadata);
  for (const gw::detail::StoredArray& array : arrays) {
    std::vector<std::byte> bytes(array.bytes.size());
    file.read(array, 0, std::span(bytes));
    writer.append(bytes);
  }
  writer.finish();
  return true;
} catch (const gw::Error&) {
  return false;
}

/// Each input is tried as weights, and as a checkpoint's state.
inline constexpr Target checkpoint{[] {
                                     run();
                                     const std::string model = read("checkpoint/model.safetensors"),
                                                       state = read("checkpoint/state.safetensors");
                                     return Seeds{model, state, unsigned_copy(model), unsigned_copy(state)};
                                   },
                                   [](std::string_view input) {
                                     write("input", input);
                                     run().load(false);
                                     if (sign_as_state()) run().load(true);
                                   }};

}  // namespace fuzz
