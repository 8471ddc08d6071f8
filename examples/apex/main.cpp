// Ape-X (Horgan et al., 2018) on CartPole: apex [SEED [MOST_STEPS]]
//
// Actors play and send what they see to a learner, which publishes its weights through a parameter server.
// Evaluators score those, and keep the best. Each is a rank, and none waits for another's weights.

#include <iostream>
#include <span>
#include <sstream>

#include "actor.hpp"
#include "learner.hpp"

namespace gw = gradwire;

using namespace apex;

namespace {

// The learner is rank 0, then come these, and the server is last.
constexpr int actors = 4, evaluators = 2;
constexpr int episodes = 100;

using Server = gw::ParameterServer<gw::Threads, gw::Dense, gw::Sgd>;

/// What the learner gets from an actor, or from an evaluator.
struct Letter {
  std::array<Transition, 50> transitions{};
  double best_score = 0;
};

/// Returns whether the learner wants more.
bool post(gw::AnyBackend& workers, const Letter& letter) {
  std::array<int, 1> more{};
  workers.send(std::as_bytes(std::span(&letter, 1)), 0);
  workers.recv(more, 0);
  return more[0] != 0;
}

/// Until some weights have not dropped the pole in any of their episodes.
void learn(Server& server, Learner& learner, int most_steps) {
  double best_score = 0;
  for (int senders = actors + evaluators; senders > 0;) {
    Letter letter;
    const int sender = server.world().recv_any(std::as_writable_bytes(std::span(&letter, 1)));
    best_score = std::max(best_score, letter.best_score);
    const bool more = best_score < CartPole::longest_episode && learner.steps() < most_steps;
    server.world().send(std::array{more ? 1 : 0}, sender);
    senders -= more ? 0 : 1;
    if (!more || sender > actors) continue;

    for (const Transition& transition : letter.transitions) learner.remember(transition);
    for (int step = 0; step < 10 && learner.ready(); ++step) learner.step();
    server.publish();
  }
  std::cout << "the learner made " << learner.steps() << " steps\n";
}

void act(Server& server, Actor actor) {
  for (Letter letter;;) {
    server.pull();
    std::ranges::generate(letter.transitions, [&] { return actor.next(); });
    if (!post(server.world(), letter)) return;
  }
}

/// Returns the best score, and leaves its weights in `network`.
double evaluate(Server& server, QNetwork& network, Random& random) {
  QNetwork twin(random);
  gw::Evaluator evaluator(twin.parameters(), [&] { return mean_return(twin, episodes, random); });
  Letter letter;
  for (int version = 0; version == 0 || post(server.world(), letter);) {
    if (!server.pull() && version > 0) continue;
    evaluator.offer(network.parameters(), version++);
    evaluator.wait();
    letter.best_score = evaluator.best().value().score;
  }
  evaluator.restore_best(network.parameters());
  return letter.best_score;
}

void run_rank(gw::Threads& world, int seed, int most_steps) {
  std::seed_seq seeds{seed, world.rank()};
  Random random(seeds);
  QNetwork network(random);
  Server server(world, network.parameters(), gw::Dense{}, gw::Sgd{}, {.asynchronous = true});
  if (server.is_server()) return server.serve();

  gw::AnyBackend& workers = server.world();
  gw::AnyBackend alone = workers.split(workers.rank());
  double score = 0;
  if (workers.rank() == 0) {
    Learner learner(alone, network, random);
    learn(server, learner, most_steps);
  } else if (workers.rank() <= actors) {
    act(server, Actor(network, workers.rank() - 1, actors, random));
  } else {
    score = evaluate(server, network, random);
  }

  // The best of many scores is a lucky one, so those weights are scored again.
  std::array<double, 1 + actors + evaluators> scores{};
  workers.all_gather(std::array{score}, scores);
  if (std::ranges::max_element(scores) - scores.begin() != workers.rank()) return;
  std::cout << "mean return over " << episodes << " new episodes = " << mean_return(network, episodes, random)
            << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  std::array numbers{0, 100'000};
  for (int i = 1; i < argc; ++i) {
    std::istringstream word(argv[i]);
    if (i <= 2 && word >> numbers[static_cast<std::size_t>(i - 1)] && word.eof()) continue;
    std::cerr << "usage: apex [SEED [MOST_STEPS]]\n";
    return 2;
  }
  gw::run_threads(2 + actors + evaluators,
                  [&](gw::Threads& world) { run_rank(world, numbers[0], numbers[1]); });
}
