#pragma once

#include <exception>
#include <functional>
#include <utility>

#include "gradwire/step/pipeline.hpp"

namespace gradwire::detail {

/// Runs a whole step of a pipeline on a thread, and on a GPU on a second stream, while the caller goes on.
/// From `start` to `join` the pipeline, its device and its tensors belong to that thread.
template <Real T, Device D>
class BackgroundStep {
 public:
  /// `purpose` names the setting that needs a thread, for the error where MPI grants none.
  GRADWIRE_COLD BackgroundStep(Pipeline<T, D>& pipeline, std::string_view purpose, std::function<void()> step)
      : channel_(&with_threads(pipeline.lasting_channel(), purpose)),
        pipeline_(&pipeline),
        side_stream_(pipeline.device(), 0),
        thread_(*channel_, {}, 1,
                {[&pipeline, step = std::move(step)] {
                   pipeline.device().make_current();
                   step();
                 },
                 nullptr}) {}

  BackgroundStep(const BackgroundStep&) = delete;
  BackgroundStep& operator=(const BackgroundStep&) = delete;

  /// The other ranks may still need this one's part, so only an exception breaks a step off.
  GRADWIRE_COLD ~BackgroundStep() {
    if (!running_ || channel_->link().in_forked_child()) return;
    if (std::uncaught_exceptions() > exceptions_at_start_) pipeline_->cancel();
    try {
      join();
    } catch (...) {  // NOLINT(bugprone-empty-catch): nobody is left to use the result
    }
  }

  void start() {
    if (Accelerator* accelerator = channel_->accelerator()) accelerator->reserve();
    side_stream_.enter();
    thread_.begin();
    running_ = thread_.mark_ready(0);
  }

  /// Waits for the step if one is under way, and throws what it threw.
  void join() {
    if (!std::exchange(running_, false)) return;
    const std::exception_ptr error = thread_.finish();
    if (Accelerator* accelerator = channel_->accelerator()) accelerator->release();
    side_stream_.leave();
    if (error) std::rethrow_exception(error);
  }

 private:
  static Channel& with_threads(Channel& channel, std::string_view purpose) {
    channel.link().require_threads(purpose);
    return channel;
  }

  Channel* channel_;
  const Pipeline<T, D>* pipeline_;
  typename D::SideStream side_stream_;
  Overlap thread_;
  int exceptions_at_start_ = std::uncaught_exceptions();
  bool running_ = false;
};

}  // namespace gradwire::detail
