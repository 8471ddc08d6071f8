// A block as fibers on the stream's thread, each of which runs until it has to wait. It is much quicker than
// threads.cpp, and notices a barrier that not all threads reach.

#include <array>
#include <boost/context/fiber.hpp>
#include <boost/context/pooled_fixedsize_stack.hpp>

#include "emulator.hpp"

namespace {

using boost::context::fiber;

struct Meeting {
  unsigned arrived = 0;
  unsigned number = 0;
};

struct Block {
  boost::context::pooled_fixedsize_stack stacks{64 << 10};
  std::array<Meeting, emulator::block_threads / 32> warps;
  Meeting all;
  fiber* scheduler = nullptr;  ///< Of the fiber that runs.
  bool moved = false;
};

Block& block() {
  static Block& shared = *new Block;  // Streams still run while statics are destroyed.
  return shared;
}

void meet(Meeting& meeting, unsigned count) {
  const unsigned number = meeting.number, thread = threadIdx.x;
  fiber* const scheduler = block().scheduler;
  block().moved = true;
  if (++meeting.arrived == count) meeting = {0, number + 1};
  // NOLINTNEXTLINE(clang-analyzer-core.NonNullParamChecker): it does not know that fibers switch
  while (meeting.number == number) *scheduler = std::move(*scheduler).resume();
  block().scheduler = scheduler;
  threadIdx = thread;
}

}  // namespace

void emulator::run_block(const std::function<void(unsigned)>& body) {
  std::array<fiber, block_threads> threads;
  for (unsigned thread = 0; thread < block_threads; ++thread) {
    threads[thread] = fiber(std::allocator_arg, block().stacks, [&body, thread](fiber&& scheduler) {
      block().scheduler = &scheduler;
      body(thread);
      block().moved = true;
      return std::move(scheduler);
    });
  }
  for (bool running = true; running;) {
    running = block().moved = false;
    for (fiber& thread : threads) {
      if (thread) thread = std::move(thread).resume();
      running = running || thread;
    }
    if (running && !block().moved)
      crash("some threads wait at a barrier or a shuffle that others never reach");
  }
}

void emulator::meet_warp(unsigned warp) { meet(block().warps.at(warp), 32); }
void emulator::meet_block() { meet(block().all, block_threads); }
