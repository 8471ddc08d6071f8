// gradwire-lm: trains a GPT on the bytes of a text, or on token ids.

#include "job.hpp"

int main(int argc, char** argv) {
  lm::Settings own;
  return train::run_program(
      "gradwire-lm", [&](train::Settings& shared) { return lm::parse_settings(argc, argv, shared, own); },
      [&](const train::Settings& shared) { return std::make_unique<lm::Job>(shared, own); });
}
