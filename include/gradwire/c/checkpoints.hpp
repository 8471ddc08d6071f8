#pragma once

// The calls of the C interface that save and load.

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "gradwire/c/handles.hpp"
#include "gradwire/c/memory.hpp"
#include "gradwire/c/settings.hpp"

#ifdef GRADWIRE_WITH_IO
struct gradwire_checkpoints final : gradwire::detail::c::Handle {  // NOLINT(readability-identifier-naming)
  /// It borrows the strategy's state, and so also saves what is added to that later.
  gradwire_checkpoints(gradwire_strategy& saved, std::string_view folder,
                       const gradwire::CheckpointOptions& options)
      : strategy(saved), store(folder, options, gradwire::UserState().add("", saved.state)) {}

  void finish() override { store.wait(); }

  gradwire_strategy& strategy;
  gradwire::Checkpoints store;
};
#endif

namespace gradwire::detail::c {

// NOLINTBEGIN(misc-definitions-in-headers): only the file with GRADWIRE_IMPLEMENTATION includes this
extern "C" {

gradwire_status gradwire_add_state(gradwire_strategy* strategy, const char* name, void* values, size_t count,
                                   gradwire_type type, gradwire_spread spread, gradwire_error* error) {
  const Entry call(__func__, error);
  return call.run([&] {
    gradwire_strategy& owner = call.required(strategy, "the strategy");
    const std::string key(call.string(name, "the name"));
    if (key.empty() || owner.state_names.contains(key))
      call.refuse(text("got the name ", in_quotes(key), ". Each state needs one of its own."));
    call.require_among(spread, GRADWIRE_OWN, GRADWIRE_SUMMED, "gradwire_spread");
    const std::array spreads{Spread::own, Spread::same, Spread::averaged, Spread::summed};
    with_elements([&](auto span) { owner.state.add(key, span, spreads[static_cast<std::size_t>(spread)]); },
                  view_from(call, "the values", values, count, dtype_from(call, type)));
    owner.state_names.insert(key);
  });
}

gradwire_status gradwire_carry_state([[maybe_unused]] gradwire_strategy* strategy, gradwire_error* error) {
  const Entry call(__func__, error);
  return call.run([&] {
    AnyBackend& world = call.required(strategy, "the strategy").replica().world;
    if (!world.swarm()) return;  // Nobody can come late.
#ifdef GRADWIRE_WITH_TCP
    static_cast<Swarm&>(world).carry(strategy->state);
#endif
  });
}

#ifdef GRADWIRE_WITH_IO

gradwire_status gradwire_save(gradwire_strategy* strategy, const char* path, gradwire_error* error) {
  const Entry call(__func__, error);
  return call.run([&] {
    const gradwire_strategy& saved = call.required(strategy, "the strategy");
    gradwire::save(call.string(path, "the path"), saved.replica(), saved.state);
  });
}

gradwire_status gradwire_load(gradwire_strategy* strategy, const char* path, gradwire_error* error) {
  const Entry call(__func__, error);
  return call.run([&] {
    const gradwire_strategy& loaded = call.required(strategy, "the strategy");
    gradwire::load(call.string(path, "the path"), loaded.replica(), loaded.state);
  });
}

gradwire_checkpoints* gradwire_checkpoints_in(gradwire_strategy* strategy, const char* folder,
                                              const char* options, gradwire_error* error) {
  const Entry call(__func__, error);
  return call.make<gradwire_checkpoints>([&] {
    gradwire_strategy& owner = call.required(strategy, "the strategy");
    CheckpointOptions given;
    Settings settings(call.name(), or_empty(options));
    settings.read("keep", given.keep).read("copy_in_memory", given.copy_in_memory).finish();
    return owner.adopt(
        std::make_unique<gradwire_checkpoints>(owner, call.string(folder, "the folder"), given));
  });
}

gradwire_status gradwire_resume(gradwire_checkpoints* checkpoints, bool* found, gradwire_error* error) {
  const Entry call(__func__, error);
  bool resumed = false;
  const gradwire_status status = call.run([&] {
    const gradwire_checkpoints& run = call.required(checkpoints, "the checkpoints");
    resumed = run.store.resume(run.strategy.replica()).has_value();
  });
  if (found != nullptr) *found = resumed;
  return status;
}

gradwire_status gradwire_start_save(gradwire_checkpoints* checkpoints, int64_t step, gradwire_error* error) {
  const Entry call(__func__, error);
  return call.run([&] {
    gradwire_checkpoints& run = call.required(checkpoints, "the checkpoints");
    run.store.start_save(run.strategy.replica(), step);
  });
}

gradwire_status gradwire_wait_for_save(gradwire_checkpoints* checkpoints, gradwire_error* error) {
  const Entry call(__func__, error);
  return call.run([&] { call.required(checkpoints, "the checkpoints").store.wait(); });
}

gradwire_status gradwire_save_weights(const gradwire_parameters* parameters, const char* path,
                                      const char* options, gradwire_error* error) {
  const Entry call(__func__, error);
  return call.run([&] {
    SaveOptions given;
    Settings(call.name(), or_empty(options)).read("shard_bytes", given.shard_bytes).finish();
    const gradwire_parameters& model = call.required(parameters, "the parameters");
    gradwire::save_weights(call.string(path, "the path"), model.erased, given);
  });
}

gradwire_status gradwire_load_weights(gradwire_parameters* parameters, const char* path, const char* options,
                                      gradwire_error* error) {
  const Entry call(__func__, error);
  return call.run([&] {
    LoadOptions given;
    Settings settings(call.name(), or_empty(options));
    settings.read("strict", given.strict).read("ignore", given.ignore);
    settings.read("transpose", given.transpose).read("pad", given.pad).finish();
    const gradwire_parameters& model = call.required(parameters, "the parameters");
    gradwire::load_weights(call.string(path, "the path"), model.erased, given);
  });
}

#else

// NOLINTBEGIN(readability-named-parameter)
static gradwire_status lacks_io(const Entry& call) {
  return call.run([&] { call.lacks("GRADWIRE_WITH_IO"); });
}
gradwire_status gradwire_save(gradwire_strategy*, const char*, gradwire_error* error) {
  return lacks_io({__func__, error});
}
gradwire_status gradwire_load(gradwire_strategy*, const char*, gradwire_error* error) {
  return lacks_io({__func__, error});
}
gradwire_checkpoints* gradwire_checkpoints_in(gradwire_strategy*, const char*, const char*,
                                              gradwire_error* error) {
  lacks_io({__func__, error});
  return nullptr;
}
gradwire_status gradwire_resume(gradwire_checkpoints*, bool* found, gradwire_error* error) {
  if (found != nullptr) *found = false;
  return lacks_io({__func__, error});
}
gradwire_status gradwire_start_save(gradwire_checkpoints*, int64_t, gradwire_error* error) {
  return lacks_io({__func__, error});
}
gradwire_status gradwire_wait_for_save(gradwire_checkpoints*, gradwire_error* error) {
  return lacks_io({__func__, error});
}
gradwire_status gradwire_save_weights(const gradwire_parameters*, const char*, const char*,
                                      gradwire_error* error) {
  return lacks_io({__func__, error});
}
gradwire_status gradwire_load_weights(gradwire_parameters*, const char*, const char*, gradwire_error* error) {
  return lacks_io({__func__, error});
}
// NOLINTEND(readability-named-parameter)

#endif

}  // extern "C"
// NOLINTEND(misc-definitions-in-headers)

}  // namespace gradwire::detail::c
