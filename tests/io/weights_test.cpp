#include <deque>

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
  check_error<gw::InvalidArgument>([&] { gw::load_weights(folder / "w", params, {.strict = false}); },
                                   {R"("flag" as [])", "option ignore"});
  const gw::LoadReport report = gw::load_weights(folder / "w", params, {.strict = false, .ignore = {"f*"}});
  CHECK((float{a[0]} == 1.5f && float{a[1]} == -2 && b == Floats{3, 9, 9} && n[0] == -5));
  CHECK((report.missing == std::vector<std::string>{"flag"} &&
         report.unexpected == std::vector<std::string>{"flag", "none"}));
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

TEST_CASE("all format versions have the documented checksum of their header, and a later one is refused") {
  const Folder folder;
  Model model({2});
  std::array<std::int8_t, 3> values{};
  model.params.add_buffer("A \"b\"\\\n\xc3\xa9", values);
  gw::save_weights(folder / "w", model.params);
  const std::string file = text_of(folder / "w"), data = file.substr(file.size() - 11);
  nlohmann::json header = nlohmann::json::parse(file.substr(8, file.size() - 19));
  nlohmann::json& metadata = header["__metadata__"];
  CHECK(metadata["gradwire.version"] == "3");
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
  for (const char* version : {"1", "2", "3"}) {
    check_error<gw::DamagedFile>([&] { load_as(version, false); }, {"header does not match"});
    CHECK_NOTHROW(load_as(version, true));
  }
  check_error<gw::DamagedFile>([&] { load_as("4", false); }, {"header does not match"});
  check_error([&] { load_as("4", true); }, {R"(format version "4")"});
}

namespace {

nlohmann::json header_of(const fs::path& path) {
  const std::string bytes = text_of(path);
  std::uint64_t length = 0;
  std::memcpy(&length, bytes.data(), sizeof length);
  return nlohmann::json::parse(bytes.substr(8, length));
}

/// Tensors of floats that count up from `first`.
struct Named {
  std::deque<Floats> values;
  gw::Parameters<> params;

  Named(std::initializer_list<std::pair<const char*, gw::Shape>> tensors, float first = 0) {
    for (const auto& [name, shape] : tensors) {
      params.add(name, values.emplace_back(counting(gw::detail::element_count(shape).value(), first)), {},
                 shape);
      first += static_cast<float>(values.back().size());
    }
  }
};

}  // namespace

TEST_CASE("tied weights load from a file with either name or both, and are saved under both") {
  const Folder folder;
  const auto tied = [] {
    Named model({{"wte", {2, 2}}}, 9);
    model.params.add_alias({0}, "head");
    return model;
  };
  gw::save_weights(folder / "first", Named({{"wte", {2, 2}}}).params);
  gw::save_weights(folder / "second", Named({{"head", {2, 2}}}).params);
  for (const char* name : {"first", "second", "both"}) {
    const Named model = tied();
    const gw::LoadReport report = gw::load_weights(folder / name, model.params);
    CHECK((model.values[0] == counting(4) && report.missing.empty() && report.unexpected.empty()));
    gw::save_weights(folder / "both", model.params);
    CHECK((header_of(folder / "both").contains("wte") && header_of(folder / "both").contains("head")));
  }
  CHECK_NOTHROW(gw::load_weights(folder / "both", Named({{"wte", {2, 2}}}).params));
  gw::save_weights(folder / "untied", Named({{"wte", {2, 2}}, {"head", {2, 2}}}).params);
  check_error<gw::InvalidArgument>([&] { gw::load_weights(folder / "untied", tied().params); },
                                   {"which the model ties"});
  check_error<gw::InvalidArgument>(
      [&] {
        gw::load_weights(folder / "untied", Named({{"wte", {2, 2}}}).params);
      },
      {R"("head" that the model lacks)"});

  // As Python's save_model writes them.
  write_text(folder / "noted",
             safetensors(
                 R"({"__metadata__":{"wte":"head"},"head":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}})",
                 bytes_of(Floats{5})));
  const Named model({{"wte", {1}}});
  gw::load_weights(folder / "noted", model.params);
  CHECK(model.values[0] == Floats{5});
}

TEST_CASE("a file's tensors are renamed, transposed, padded or ignored, and all else stays strict") {
  const Folder folder;
  gw::save_weights(folder / "w",
                   Named({{"net.fc.weight", {2, 3}}, {"net.wte", {2, 2}}, {"net.attn.bias", {1}}}).params);
  const Named model({{"fc.weight", {3, 2}}, {"wte", {3, 3}}, {"head", {1}}}, 100);
  gw::LoadOptions options;
  const auto refuses = [&](std::initializer_list<std::string> words) {
    try {
      gw::load_weights(folder / "w", model.params, options);
      FAIL("it has loaded");
    } catch (const gw::InvalidArgument& error) {
      const std::string message = error.what();
      for (const std::string& word : words) CHECK_MESSAGE(message.find(word) != std::string::npos, message);
      CHECK(message.find("strict") == std::string::npos);
    }
    CHECK(model.values[0] == counting(6, 100));
  };
  refuses({R"(in the file: "net.fc.weight", )", "option rename"});
  options.rename = [](const std::string& /*name*/) { return "same"; };
  refuses({R"(which both become "same")"});
  options.rename = [](const std::string& name) { return name.substr(4); };
  refuses({R"("net.fc.weight" as [2, 3], and the model as [3, 2])", "option transpose"});
  options.transpose = {"*.weight", "fc2.*"};
  refuses({R"("net.wte" as [2, 2])", "option pad"});
  options.pad = {"wte"};
  refuses({R"(has no tensor "head")"});
  options.ignore = {"head"};
  refuses({R"("attn.bias" that the model lacks)", "option ignore"});
  options.ignore.emplace_back("*.attn.bias");
  refuses({R"(pattern "fc2.*" of transpose)"});
  options.transpose.pop_back();
  const gw::LoadReport report = gw::load_weights(folder / "w", model.params, options);
  CHECK(model.values[0] == Floats{0, 3, 1, 4, 2, 5});
  CHECK(model.values[1] == Floats{6, 7, 108, 8, 9, 111, 112, 113, 114});
  CHECK((report.missing == std::vector<std::string>{"head"} &&
         report.unexpected == std::vector<std::string>{"net.attn.bias"}));
}

TEST_CASE("shapes and types survive a round trip") {
  const Folder folder;
  write_text(folder / "w", safetensors(R"({"n":{"dtype":"I64","shape":[],"data_offsets":[0,8]},
      "m":{"dtype":"BOOL","shape":[1,2],"data_offsets":[8,10]}})",
                                       bytes_of(std::vector<std::int64_t>{7}) + "\1\1"));
  std::array<std::int64_t, 1> count{};
  std::array<std::uint8_t, 2> mask{};
  gw::Parameters params;
  params.add_buffer("n", count);
  params.add_buffer("m", mask);
  gw::load_weights(folder / "w", params);
  gw::save_weights(folder / "again", params);
  nlohmann::json header = header_of(folder / "again");
  header.erase("__metadata__");
  CHECK(header == header_of(folder / "w"));
}

TEST_CASE("shards are written with their index, replace what was there, and load by folder or index") {
  const Folder folder;
  const fs::path index = folder / "s/model.safetensors.index.json",
                 second = folder / "s/model-00002-of-00002.safetensors";
  const auto model_from = [](float first) { return Named({{"a", {3}}, {"b", {1}}, {"c", {9}}}, first); };
  gw::save_weights(folder / "s/model.safetensors", model_from(50).params);
  gw::save_weights(folder / "s", model_from(60).params, {.shard_bytes = 1});
  gw::save_weights(folder / "other", model_from(70).params, {.shard_bytes = 16});
  gw::save_weights(folder / "s", model_from(0).params, {.shard_bytes = 16});
  CHECK(names_in(folder / "s") ==
        Names{"model-00001-of-00002.safetensors", second.filename(), index.filename()});
  const std::string sound = text_of(index);
  CHECK(nlohmann::json::parse(sound)["metadata"]["total_size"] == 52);
  write_text(folder / "s/SAVED.JSON", "\xef\xbb\xbf\r\n" + sound + "\r\n\r\n");
  for (const fs::path& path : {folder / "s", index, folder / "s/SAVED.JSON"}) {
    const Named model = model_from(100);
    gw::load_weights(path, model.params);
    CHECK(model.values == model_from(0).values);
  }
  const auto refuses = [&](const std::string& text, const char* words) {
    write_text(index, text);
    check_error([&] { gw::load_weights(folder / "s", model_from(0).params); }, {words});
  };
  refuses(sound.substr(0, 50), "it is not JSON");
  refuses("{}", "it has no weight_map");
  refuses(std::string(100'000, '['), "nested too deeply");
  refuses(R"({"weight_map":{"a":"../other/model-00001-of-00002.safetensors"}})", "no file beside it");
  refuses(R"({"weight_map":{"a":"gone.safetensors"}})", "gone.safetensors");
  refuses(R"({"weight_map":{"a":"model-00002-of-00002.safetensors"}})", R"(has no tensor "a")");
  fs::copy_file(folder / "other" / second.filename(), second, fs::copy_options::overwrite_existing);
  refuses(sound, "was not saved together with");
  check_error([&] { gw::load_weights(folder.path(), model_from(0).params); }, {"has no model.safetensors"});
}
