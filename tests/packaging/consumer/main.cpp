// A program outside the checkout. It prints gradwire's version, and a sum over three ranks.

#include <gradwire/gradwire.hpp>
#include <iostream>

int main() try {
  gradwire::run_threads(3, [](gradwire::Threads& world) {
    std::array sum{world.rank() + 1};
    world.all_reduce(sum);
    if (world.rank() == 0)
      std::cout << GRADWIRE_VERSION_MAJOR << '.' << GRADWIRE_VERSION_MINOR << '.' << GRADWIRE_VERSION_PATCH
                << ' ' << sum[0] << '\n';
  });
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
