// A block as one system thread per CUDA thread. It is slow, but the sanitizers understand it.

#include <pthread.h>

#include <array>
#include <thread>

#include "emulator.hpp"

namespace {

class Barrier {
 public:
  explicit Barrier(unsigned count = 32) { pthread_barrier_init(&barrier_, nullptr, count); }
  void wait() { pthread_barrier_wait(&barrier_); }

 private:
  pthread_barrier_t barrier_{};
};

struct Crew {
  Barrier start{emulator::block_threads + 1}, end{emulator::block_threads + 1},
      block{emulator::block_threads};
  std::array<Barrier, emulator::block_threads / 32> warps{Barrier(), Barrier(), Barrier(), Barrier()};
  const std::function<void(unsigned)>* body = nullptr;

  Crew() {
    for (unsigned thread = 0; thread < emulator::block_threads; ++thread) {
      std::thread([this, thread] {
        for (;; end.wait()) {
          start.wait();
          (*body)(thread);
        }
      }).detach();
    }
  }
};

Crew& crew() {
  static Crew& shared = *new Crew;  // Its threads never end.
  return shared;
}

}  // namespace

void emulator::run_block(const std::function<void(unsigned)>& body) {
  crew().body = &body;
  crew().start.wait();
  crew().end.wait();
}

void emulator::meet_warp(unsigned warp) { crew().warps.at(warp).wait(); }
void emulator::meet_block() { crew().block.wait(); }
