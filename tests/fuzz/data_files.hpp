#pragma once

#include <zlib.h>

#include "cifar.hpp"
#include "fuzz/target.hpp"
#include "idx.hpp"

namespace fuzz {

inline std::string gzipped(std::string_view bytes) {
  gzFile file = gzopen("packed", "wb");
  gzwrite(file, bytes.data(), static_cast<unsigned>(bytes.size()));
  gzclose(file);
  return read("packed");
}

inline void check_images(train::Images (*read_images)()) {
  train::Images images;
  try {
    images = read_images();
  } catch (const std::runtime_error& error) {
    return require(std::string_view(error.what()).starts_with("the data file "), "an error names no file");
  }
  require(images.values.size() == images.size() * images.pixels(), "pixels are missing");
  for (const std::uint8_t label : images.labels) require(label < images.classes, "a label has no class");
}

/// Each input is tried as each kind of file.
inline constexpr Target data_file{
    [] {
      using namespace std::string_literals;
      Seeds seeds{"\0\0\x08\x03\0\0\0\x02\0\0\0\x02\0\0\0\x02"s + "abcdefgh",
                  "\0\0\x08\x01\0\0\0\x02\x03\x09"s, std::string(3073, 1), std::string(3074, 1)};
      for (const std::string kind : {"images-idx3", "labels-idx1"}) {
        const bool images = kind.starts_with("images");
        write((images ? "b-" : "a-") + kind + "-ubyte", seeds[images ? 0 : 1]);
        std::filesystem::remove((images ? "a-" : "b-") + kind + "-ubyte");
        std::filesystem::create_symlink("input", (images ? "a-" : "b-") + kind + "-ubyte");
      }
      for (const std::string& plain : Seeds(seeds)) seeds.push_back(gzipped(plain));
      return seeds;
    },
    [](std::string_view input) {
      write("input", input);
      check_images([] { return train::read_idx_images(".", "a"); });
      check_images([] { return train::read_idx_images(".", "b"); });
      check_images([] { return train::read_cifar_file("input", 10); });
      check_images([] { return train::read_cifar_file("input", 100); });
      check_images([] { return train::read_inputs("input", {2, 2, {}, {}}); });
    }};

}  // namespace fuzz
