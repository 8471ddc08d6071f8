#pragma once

// The ways in which members of the tests train.

#include "support/strategies.hpp"
#include "swarm/members.hpp"

namespace test {

using AnySync = gw::GradientSync<gw::AnyBackend, gw::AnyCodec>;

struct Course {
  const char* strategy;  ///< "sync", "dp" or "local".
  const char* codec = "none";
  gw::AnyOptimizer optimizer = gw::AdamW{.lr = 0.01f};
  bool overlap = false;
  gw::LocalOptions local{.period = 4};

  [[nodiscard]] std::string name() const {
    return gw::detail::text(strategy, " ", codec, overlap ? " with overlap" : "", ", delay ",
                            std::int64_t{local.delay});
  }
};

inline std::vector<Course> all_courses() {
  return {{"sync"},
          {"sync", "topk:0.1", gw::Sgd{}, true},
          {"dp"},
          {"dp", "none", gw::Lamb{.lr = 0.01f}, true},
          {"dp", "topk:0.1+fp16"},
          {"dp", "owner-topk:0.1"},
          {"dp", "quantize:4"},
          {"dp", "powersgd:2"},
          {"local"},
          {"local", "two-bit", gw::AdamW{.lr = 0.01f}, false, {.period = 4, .warm_up_steps = 30, .delay = 2}},
          {"local", "topk:0.2", gw::Sgd{.lr = 0.1f}, false, {.period = 4, .delay = 2, .fragments = 2}}};
}

/// Runs them side by side, since each spends most of its time waiting.
inline void for_all_courses(const std::function<void(const Course&)>& body) {
  std::vector<std::future<void>> ends;
  for (const Course& course : all_courses()) {
    ends.push_back(std::async(std::launch::async, [=] {
      INFO(course.name());
      body(course);
    }));
  }
  for (std::future<void>& end : ends) end.get();
}

inline std::uint64_t hash_of(const Floats& values) {
  return gw::detail::hash_bytes(std::as_bytes(std::span(values)));
}

/// A run of some course, which goes on until it is `over`.
struct Voyage {
  Course course;
  Ledger ledger{};
  std::atomic<bool> over = false;
  bool founder_may_lag = false;
  std::atomic<int> size = 0;  ///< That some member has seen last.
  std::atomic<int> finished = 0;
  std::atomic<int> to_leave = -1;  ///< The number of a member that is to return.
  Members members{};

  static float rate_at(std::int64_t step) { return 0.01f / static_cast<float>(1 + step % 3); }

  Members::Work work() {
    return [this](gw::AnyBackend& world, Member& member) {
      Bowl model(static_cast<std::size_t>(member.number));
      const gw::AnyCodec codec = gw::parse_codec(course.codec);
      if (course.strategy == std::string("sync")) {
        AnySync sync(world, model.params, codec);
        train(sync, model, member);
      } else if (course.strategy == std::string("dp")) {
        AnyStep dp(world, model.params, codec, course.optimizer);
        train(dp, model, member);
      } else {
        AnyLocal local(world, model.params, codec, course.optimizer, gw::Sgd{.lr = 1, .momentum = 0.5f},
                       course.local);
        train(local, model, member);
      }
    };
  }

  /// Waits until the run has gone on for a while with so many members.
  void await_size(int count) {
    wait_until([&, this] { return size == count; });
    REQUIRE_MESSAGE(size == count, members.warnings());
    ledger.await_more(10);
  }

  /// Returns how many members have come to the end.
  int finish() {
    over = true;
    members.finish();
    return finished;
  }

  ~Voyage() { over = true; }

 private:
  void note(auto& strategy, Bowl& model, const Member& /*member*/) {
    ledger.note(strategy.steps(), hash_of(model.w));
  }

  /// One that has been left behind in the background has an older anchor.
  void note(AnyLocal& local, Bowl& model, const Member& member) {
    if (local.steps() % 4 != 2) return;
    const Floats anchor = model.state(local, "anchor");
    if (member.number != 0 || !founder_may_lag) ledger.note(local.steps(), hash_of(anchor));
  }

  template <class S>
  void train(S& strategy, Bowl& model, const Member& member) {
    for (; !strategy.stopping(); sleep_ms(2)) {
      if (to_leave == member.number) return;
      const gw::StepOptions options{.samples = 1 + member.number, .stop = over};
      if constexpr (!std::same_as<S, AnyLocal>) {
        if (course.overlap) strategy.begin(options);
      }
      model.backward(static_cast<std::size_t>(member.number), static_cast<std::size_t>(strategy.steps()));
      if constexpr (std::same_as<S, AnySync>) {
        const bool applied = strategy.average(options).applied;
        CHECK((applied || founder_may_lag));
        for (std::size_t i = 0; i < model.w.size(); ++i) model.w[i] -= 0.1f * model.g[i];
      } else {
        if constexpr (std::same_as<S, AnyStep>) strategy.optimizer().lr = rate_at(strategy.steps());
        strategy.step(options);
      }
      note(strategy, model, member);
      size = strategy.world().size();
    }
    ++finished;
  }
};

}  // namespace test
