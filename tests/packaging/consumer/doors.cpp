// Goes through each door that needs a library of the host: OpenSSL, MPI, a CBLAS and nlohmann/json.

#include <gradwire/io.hpp>
#include <gradwire/mpi.hpp>
#include <gradwire/muon.hpp>
#include <gradwire/tcp.hpp>
#include <iostream>

int main() try {
  std::array<float, 3> values{2, 3, 0};
  const auto matrix = [&](std::size_t place) { return gradwire::Matrix<float>{&values.at(place), 1, 1}; };
  gradwire::multiply(gradwire::Host(), matrix(0), matrix(1), matrix(2));
  gradwire::Mpi().all_reduce(values);
  gradwire::Tcp().all_reduce(values);

  gradwire::Parameters parameters;
  parameters.add("values", values, {});
  gradwire::save_weights("model.safetensors", parameters);
  values = {};
  gradwire::load_weights("model.safetensors", parameters);
  std::cout << values[2] << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
