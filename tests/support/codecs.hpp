#pragma once

#include <array>

namespace test {

/// Every built-in codec, and chains of each shape.
inline constexpr std::array all_codecs{"none",
                                       "fp16",
                                       "bf16",
                                       "quantize:8",
                                       "quantize:4",
                                       "quantize:2",
                                       "topk:0.1",
                                       "threshold:0.5",
                                       "topk:0.1+fp16",
                                       "topk:0.5+quantize:8",
                                       "threshold:0.5+bf16",
                                       "topk:0.5+threshold:0.5+fp16"};

}  // namespace test
