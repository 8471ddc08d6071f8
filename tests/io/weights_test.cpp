#include "support/files.hpp"

using namespace test;

namespace {

std::string safetensors(const std::string& header, const std::string& data) {
  return gw::detail::raw_bytes(std::uint64_t{header.size()}) + header + data;
}

template <class T>
std::string bytes_of(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

}  // namespace

TEST_CASE("weights load by name from another program's file, and change their type") {
  const Folder folder;
  write_text(
      folder / "w",
      safetensors(R"({"__metadata__":{"format":"pt"},"flag":{"dtype":"BOOL","shape":[],"data_offsets":[0,1]},
      "a":{"dtype":"F64","shape":[2,1],"data_offsets":[1,17]}, "b":{"dtype":"BF16","shape":[1],"data_offsets":[17,19]},
      "n":{"dtype":"I64","shape":[],"data_offsets":[19,27]}, "none":{"dtype":"F8_E4M3","shape":[0,3],"data_offsets":[27,27]}}  )",
                  "\1" + bytes_of(Doubles{1.5, -2}) + bytes_of(std::vector{gw::BFloat16(3)}) +
                      bytes_of(std::vector<std::int64_t>{-5})));
  std::vector<gw::Half> a(2);
  Floats b{9, 9, 9};
  std::array<std::int16_t, 1> n{};
  gw::Parameters params;
  params.add("a", a, {});
  params.add("b", std::span(b).first(1), {});
  params.add("flag", std::span(b).last(2), {});
  params.add_buffer("n", n);
  check_error<gw::InvalidArgument>([&] { gw::load_weights(folder / "w", params); },
                                   {R"("flag" as [], and the model as [2])"});
  CHECK(b == Floats{9, 9, 9});
  const gw::LoadReport report = gw::load_weights(folder / "w", params, {.strict = false});
  CHECK((float{a[0]} == 1.5f && float{a[1]} == -2 && b == Floats{3, 9, 9} && n[0] == -5));
  CHECK((report.missing == std::vector<std::string>{"flag"} &&
         report.unexpected == std::vector<std::string>{"none"}));
  Model other({2});
  check_error<gw::InvalidArgument>([&] { gw::load_weights(folder / "w", other.params, {.strict = false}); },
                                   {"none of the model's tensors"});
}

TEST_CASE("a value that its new type cannot hold is named, and nothing is loaded") {
  const Folder folder;
  Model wide({1, 200'000});
  std::array<std::int64_t, 1> count{-1};
  wide.params.add_buffer("count", count);
  wide.w.front() = 1;
  wide.w.back() = 1e6;
  gw::save_weights(folder / "w", wide.params);
  const auto refuses = [&](const char* name, gw::View values, const std::string& words) {
    Model narrow({1});
    narrow.params.add_buffer(name, values);
    check_error<gw::InvalidArgument>(
        [&] { gw::load_weights(folder / "w", narrow.params, {.strict = false}); }, {name, words});
    CHECK(narrow.w[0] == 0);
  };
  std::vector<gw::Half> halves(200'000);
  std::array<std::uint64_t, 1> natural{};
  refuses("t1", halves, "beyond the range of fp16");
  refuses("count", natural, "beyond the range of uint64");
  refuses("count", std::span(halves).first(1), "cannot become fp16");
  wide.params.add_buffer("\xff", natural);
  check_error<gw::InvalidArgument>([&] { gw::save_weights(folder / "w", wide.params); }, {"must be UTF-8"});
  CHECK(names_in(folder.path()) == Names{"w"});
}

TEST_CASE("a header is not trusted") {
  const Folder folder;
  Model model({2});
  const auto refuses = [&](const std::string& file, const std::string& words) {
    write_text(folder / "w", file);
    check_error<gw::DamagedFile>([&] { gw::load_weights(folder / "w", model.params); }, {words});
  };
  const auto with = [](const std::string& shape, const std::string& offsets, const std::string& more = "") {
    return safetensors(
        R"({"t0":{"dtype":"F32","shape":)" + shape + R"(,"data_offsets":)" + offsets + "}" + more + "}",
        "12345678");
  };
  refuses("", "only 0 bytes");
  refuses("<html>not found</html>", "claims a header");
  refuses(safetensors("[1]", ""), "not a JSON object");
  refuses(safetensors(std::string(100'000, '['), ""), "not a JSON object");
  refuses(safetensors(R"({"t0":3})", ""), R"("t0" has no shape)");
  refuses(safetensors(R"({"__metadata__":{"a":1}})", ""), "map of strings");
  refuses(with("[2]", "[0,8],\"more\":" + std::string(100'000, '[') + std::string(100'000, ']'),
               R"(,"__metadata__":{"gradwire.version":"1"})"),
          "nested too deeply");
  refuses(with("[3]", "[0,8]"), "do not fit its shape [3]");
  refuses(with("[-2]", "[0,8]"), "bad number in its shape");
  refuses(with("[4294967296,4294967296]", "[0,0]"), "do not fit");
  refuses(with("[2]", "[8,0]"), "bad data_offsets");
  refuses(with("[1000000000000]", "[0,4000000000000]"), "past the end");
  refuses(with("[1]", "[4,8]"), "after a gap");
  refuses(with("[1]", "[0,4]"), "4 bytes follow");
  refuses(with("[2]", "[0,8]", R"(,"u":{"dtype":"U8","shape":[4],"data_offsets":[4,8]})"),
          R"("u" overlaps another)");
  refuses(with("[1]", "[0,4]", R"(,"t0":{"dtype":"F32","shape":[1],"data_offsets":[4,8]})"), "after a gap");
  write_text(folder / "w", with("[2]", "[0,8]", R"(,"__metadata__":{"gradwire.version":"99"})"));
  check_error([&] { gw::load_weights(folder / "w", model.params); }, {R"(format version "99")"});
  CHECK(model.w == Floats(2));
}

TEST_CASE("a header that would take much time or memory is refused at a limit") {
  const Folder folder;
  Model model({2});
  const auto refuses = [&](std::string header, const std::string& piece, std::size_t count,
                           const char* words) {
    for (std::size_t i = 0; i < count; ++i) header += piece;
    write_text(folder / "w", safetensors(header, ""));
    check_error<gw::DamagedFile>([&] { gw::load_weights(folder / "w", model.params); }, {words});
  };
  refuses(R"({"t":[)", "{},", 100'000, "has no shape");
  refuses(R"({"t":{"more":[)", "{},", 100'000, "nested too deeply");
  refuses(R"({"t":{"shape":[)", "1,", 100'000, "more than 64 numbers");
  refuses(R"({")" + std::string(70'000, 'a'), "\":", 1, "more than 65536 bytes in one name");
  refuses("{", std::string(1000, '\n'), 1001, "control characters");
  refuses(R"({"__metadata__":{"a":")", std::string(1 << 20, 'a'), 17, "bytes in or before one value");
  refuses(R"({"__metadata__":{)", R"("":"",)", 600'001, "more than 600000 entries");
}

TEST_CASE("a tensor that no reader would take is not written") {
  const Folder folder;
  Model model({2});
  std::array<float, 1> value{};
  model.params.add_buffer(std::string(70'000, 'a'), value);
  check_error<gw::InvalidArgument>([&] { gw::save_weights(folder / "w", model.params); }, {"cannot hold"});
  CHECK(names_in(folder.path()).empty());
}

TEST_CASE(
    "format versions 1 and 2 have the documented checksum of their header, and a later one is refused") {
  const Folder folder;
  Model model({2});
  std::array<std::int8_t, 3> values{};
  model.params.add_buffer("A \"b\"\\\n\xc3\xa9", values);
  gw::save_weights(folder / "w", model.params);
  const std::string file = text_of(folder / "w"), data = file.substr(file.size() - 11);
  nlohmann::json header = nlohmann::json::parse(file.substr(8, file.size() - 19));
  nlohmann::json& metadata = header["__metadata__"];
  CHECK(metadata["gradwire.version"] == "2");
  const auto load_as = [&](const char* version, bool with_checksum) {
    metadata["gradwire.version"] = version;
    nlohmann::json summed = header;
    summed["__metadata__"].erase("gradwire.header");
    for (nlohmann::json& entry : summed) entry.erase("data_offsets");
    if (with_checksum)
      metadata["gradwire.header"] =
          gw::detail::checksum_text(gw::detail::crc32c(gw::detail::bytes_in(summed.dump())));
    write_text(folder / "w", safetensors(header.dump(1), data));
    gw::load_weights(folder / "w", model.params);
  };
  for (const char* version : {"1", "2"}) {
    check_error<gw::DamagedFile>([&] { load_as(version, false); }, {"header does not match"});
    CHECK_NOTHROW(load_as(version, true));
  }
  check_error<gw::DamagedFile>([&] { load_as("3", false); }, {"header does not match"});
  check_error([&] { load_as("3", true); }, {R"(format version "3")"});
}
