#include <gradwire/compress/spec.hpp>

#include "support/checks.hpp"
#include "support/codecs.hpp"

using test::check_error;

TEST_CASE("a codec describes itself by its spec") {
  for (const std::string spec : test::all_codecs) CHECK(gw::parse_codec(spec).describe() == spec);
  CHECK(gw::AnyCodec(gw::TopK{.ratio = 0.01} | gw::Fp16{}).describe() == "topk:0.01+fp16");
}

TEST_CASE("letter case, spaces and the spelling of numbers do not matter") {
  for (const char* typed :
       {"TopK:0.01+FP16", " topk : .01 + fp16\r\n", "topk:1e-2+fp16", "topk:0.0001e+2+fp16"}) {
    CHECK(gw::parse_codec(typed).describe() == "topk:0.01+fp16");
  }
}

TEST_CASE("selectors and chains have feedback, and the others do not") {
  for (const std::string spec : test::all_codecs)
    CHECK(gw::parse_codec(spec).traits().feedback == spec.starts_with('t'));
  CHECK(gw::AnyCodec(gw::TopK{}).traits().feedback);
  CHECK(gw::AnyCodec(gw::Threshold{}).traits().feedback);
}

TEST_CASE("an unknown spec is quoted, with the known ones") {
  for (const std::string spec :
       {"", "zip", "topk", "topk:", "topk:abc", "topk:0,01", "topk:1%", "topk:nan", "quantize", "quantize:3",
        "fp16:1", "fp16+topk:0.1", "topk:0.1+", "topk:0.1+zip", "threshold:1e99"}) {
    check_error<gw::InvalidArgument>([&] { gw::parse_codec(spec); }, {"\"" + spec + "\"", "topk:RATIO"});
  }
}

TEST_CASE("a setting out of range is named") {
  for (const std::string ratio : {"0", "-0.5", "1.5"}) {
    check_error<gw::InvalidArgument>([&] { gw::parse_codec("topk:" + ratio + "+fp16"); },
                                     {"ratio is " + ratio, "(0, 1]"});
  }
  check_error<gw::InvalidArgument>([] { gw::TopK{.ratio = double{test::nan()}}.validate(); },
                                   {"ratio is", "(0, 1]"});
  check_error<gw::InvalidArgument>([] { gw::parse_codec("threshold:-1"); }, {"tau is -1"});
}
