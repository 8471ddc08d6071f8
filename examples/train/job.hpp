#pragma once

#include <vector>

#include "../common/job.hpp"
#include "images.hpp"
#include "settings.hpp"
#include "worker.hpp"

namespace train {

/// The images, and what each mode does with them.
class ImageJob final : public Job {
 public:
  ImageJob(Settings settings, ImageSettings images);

  [[nodiscard]] const ImageSettings& image_settings() const { return images_; }
  [[nodiscard]] const Images& test_images() const { return test_; }

  void work_on_host(gradwire::AnyBackend& world) const override;
  /// One rank's part, on any device.
  void run(Worker& worker) const;

 private:
  void predict(Worker& worker) const;
  [[nodiscard]] gradwire::NamedValues time_input(gradwire::AnyBackend& world) const;

  ImageSettings images_;
  Images train_;
  Images test_;
  std::vector<Images> inputs_;
};

}  // namespace train
