#pragma once

#include <array>
#include <string>
#include <vector>

namespace test {

/// Every built-in codec that maps values to bytes, and chains of each shape.
inline constexpr std::array all_codecs{"none",
                                       "fp16",
                                       "bf16",
                                       "quantize:8",
                                       "quantize:4",
                                       "quantize:2",
                                       "two-bit",
                                       "sign",
                                       "topk:0.1",
                                       "tile-topk:0.1+two-bit",
                                       "threshold:0.5",
                                       "topk:0.1+fp16",
                                       "topk:0.5+quantize:8",
                                       "threshold:0.5+bf16",
                                       "topk:0.5+threshold:0.5+fp16"};

/// Those, and the codecs whose means are not the plain gradients' or need shapes.
inline std::vector<std::string> codecs_of_syncs() {
  std::vector<std::string> specs(all_codecs.begin(), all_codecs.end());
  specs.insert(specs.end(), {"powersgd:2", "dgc:0.1:0.9", "dgc:0.1:0.9+fp16", "owner-topk:0.1+fp16"});
  return specs;
}

}  // namespace test
