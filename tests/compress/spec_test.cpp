#include <gradwire/compress/spec.hpp>

#include "support/checks.hpp"
#include "support/codecs.hpp"

using test::check_error;

TEST_CASE("a codec describes itself by its spec") {
  for (const std::string& spec : test::codecs_of_syncs()) CHECK(gw::parse_codec(spec).describe() == spec);
  CHECK(gw::AnyCodec(gw::TopK{.ratio = 0.01} | gw::Fp16{}).describe() == "topk:0.01+fp16");
}

TEST_CASE("letter case, spaces and the spelling of numbers do not matter") {
  for (const char* typed :
       {"TopK:0.01+FP16", " topk : .01 + fp16\r\n", "topk:1e-2+fp16", "topk:0.0001e+2+fp16"}) {
    CHECK(gw::parse_codec(typed).describe() == "topk:0.01+fp16");
  }
}

TEST_CASE("codecs that drop much have feedback, and those that only round do not") {
  for (const std::string& spec : test::codecs_of_syncs()) {
    const bool rounds = spec == "none" || spec == "fp16" || spec == "bf16" || spec.starts_with("quantize");
    CHECK(gw::parse_codec(spec).traits().feedback == !rounds);
  }
  CHECK(gw::AnyCodec(gw::TopK{}).traits().feedback);
  CHECK(gw::AnyCodec(gw::Threshold{}).traits().feedback);
}

TEST_CASE("a chain knows what share it keeps, unless that changes by step") {
  const auto share = [](const gw::AnyCodec& codec) { return codec.traits().kept_share; };
  CHECK(share(gw::parse_codec("topk:0.25+topk:0.5")) == 0.125);
  CHECK(share(gw::TopK{.ratio = 0.25, .by_owner = true} | gw::TopK{0.5}) == 0.125);
  CHECK(share(gw::Dgc{.ratio = 0.125}) == 0.125);
  CHECK(share(gw::Dgc{.ratio = 0.001, .warm_up_steps = 100}) == 0);
}

TEST_CASE("a selector that derives from Dgc keeps its members through the warm-up") {
  struct Mine : gw::Dgc {
    int own = 7;
  };
  const Mine first = gw::detail::as_codec(Mine{{.ratio = 0.001, .warm_up_steps = 100}}).at_step(0).selector;
  CHECK((first.own == 7 && first.ratio > 0.1));
}

TEST_CASE("a codec that derives from Dense has its own traits") {
  struct Mine : gw::Dense {
    bool feedback = true;
  };
  const gw::detail::CodecTraits traits = gw::AnyCodec(Mine{}).traits();
  CHECK((traits.feedback && !traits.identity));
}

TEST_CASE("an unknown spec is quoted, with the known ones") {
  for (const std::string spec : {"",
                                 "zip",
                                 "topk",
                                 "topk:",
                                 "topk:abc",
                                 "topk:0,01",
                                 "topk:1%",
                                 "topk:nan",
                                 "quantize",
                                 "quantize:3",
                                 "fp16:1",
                                 "fp16+topk:0.1",
                                 "topk:0.1+",
                                 "topk:0.1+zip",
                                 "threshold:1e99",
                                 "sign:1",
                                 "powersgd",
                                 "powersgd:1.5",
                                 "powersgd:4+fp16",
                                 "dgc",
                                 "threshold:inf",
                                 "topk:0x1"}) {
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
  check_error<gw::InvalidArgument>([] { gw::parse_codec("powersgd:0"); }, {"rank is 0"});
  check_error<gw::InvalidArgument>([] { gw::parse_codec("dgc:2"); }, {"Dgc ratio is 2"});
  check_error<gw::InvalidArgument>([] { gw::AnyCodec{gw::Dgc{.momentum = 1}}; }, {"momentum is 1"});
  check_error<gw::InvalidArgument>([] { gw::AnyCodec{gw::Dgc{.warm_up_steps = -1}}; },
                                   {"warm_up_steps is -1"});
  check_error<gw::InvalidArgument>([] { gw::AnyCodec{gw::PowerSgd{.dense_steps = -1}}; },
                                   {"dense_steps is -1"});
  for (const std::string second : {"powersgd:4", "dgc:0.1"})
    check_error<gw::InvalidArgument>([&] { gw::parse_codec("topk:0.1+" + second); },
                                     {second, "cannot follow"});
}
