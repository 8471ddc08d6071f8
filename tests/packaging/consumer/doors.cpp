// With it, two translation units include the library, and the program needs OpenSSL, MPI, a CBLAS and
// nlohmann/json to link.

#include <gradwire/gradwire.hpp>
#include <gradwire/io.hpp>
#include <gradwire/mpi.hpp>
#include <gradwire/muon.hpp>
#include <gradwire/tcp.hpp>

namespace {

// Local, so that the file can be linked twice.
[[gnu::used]] void doors(const gradwire::Parameters<>& parameters) {
  const gradwire::Mpi world;
  gradwire::Tcp().barrier();
  gradwire::multiply<float>(gradwire::Host(), {}, {}, {});
  if (world.rank() == 0) gradwire::save_weights("model.safetensors", parameters);
}

}  // namespace
