#include "text.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <gradwire/core/random.hpp>
#include <limits>
#include <nlohmann/json.hpp>
#include <string_view>

#include "../common/data_file.hpp"

namespace lm {
namespace {

using Bytes = std::vector<std::uint8_t>;

/// Keeps the bytes that `skipped(rest, last kept)` does not skip. It returns how many to skip.
template <class Skipped>
void filter(Bytes& text, const Skipped& skipped) {
  std::size_t kept = 0;
  for (std::string_view rest(reinterpret_cast<const char*>(text.data()), text.size()); !rest.empty();) {
    const std::size_t count = skipped(rest, kept == 0 ? '\n' : static_cast<char>(text[kept - 1]));
    if (count == 0) text[kept++] = static_cast<std::uint8_t>(rest.front());
    rest.remove_prefix(std::max<std::size_t>(count, 1));
  }
  text.resize(kept);
}

/// With plain line ends, and without a byte order mark.
Bytes read_text(const std::filesystem::path& path) {
  Bytes text = train::DataFile(path).read_up_to(std::numeric_limits<std::size_t>::max());
  const std::string_view start(reinterpret_cast<const char*>(text.data()), text.size());
  if (start.starts_with("\xff\xfe") || start.starts_with("\xfe\xff"))
    train::refuse(path, "is UTF-16. Save it as UTF-8.");
  if (start.starts_with("\xef\xbb\xbf")) text.erase(text.begin(), text.begin() + 3);
  filter(text, [](std::string_view rest, char /*last*/) { return rest.starts_with("\r\n") ? 1U : 0U; });
  std::ranges::replace(text, '\r', '\n');
  return text;
}

/// A dictionary of dictd is a third indentation, empty lines and one credit, which any model would learn at
/// once.
void tidy_dictionary(Bytes& text) {
  filter(text, [](std::string_view rest, char last) -> std::size_t {
    constexpr std::string_view credit = "[1913 Webster]";
    if (rest.starts_with(credit)) return credit.size();
    return last == '\n' && (rest.front() == ' ' || rest.front() == '\n') ? 1 : 0;
  });
}

/// Bare ids, as nanoGPT writes them, or with the header of llm.c, which says how wide they are.
Windows read_ids(const std::filesystem::path& path, const Settings& settings) {
  Windows ids{train::DataFile(path).read_up_to(std::numeric_limits<std::size_t>::max()),
              sizeof(std::uint32_t)};
  constexpr std::size_t header_bytes = 1024;
  constexpr std::int64_t magic_of_16_bits = 20240520, magic_of_32_bits = 20240801;
  const std::int64_t magic = ids.bytes.size() >= header_bytes ? ids.token(0) : 0;
  if (magic == magic_of_16_bits || magic == magic_of_32_bits) {
    const auto count = static_cast<std::size_t>(ids.token(2));
    ids.bytes.erase(ids.bytes.begin(), ids.bytes.begin() + header_bytes);
    ids.width = magic == magic_of_16_bits ? 2 : 4;
    if (ids.bytes.size() != count * ids.width)
      train::refuse(path, "has " + std::to_string(ids.tokens()) + " ids, and its header says " +
                              std::to_string(count) + ".");
  } else if (settings.data_format == "uint16") {
    ids.width = 2;
  }
  if (std::string_view(reinterpret_cast<const char*>(ids.bytes.data()), ids.bytes.size())
          .starts_with("\x93NUMPY"))
    train::refuse(path, "has the header of NumPy. Write the ids with tofile.");
  if (ids.bytes.size() % ids.width != 0)
    train::refuse(path, "ends within an id, so it is cut off or not of " + settings.data_format + ".");
  bool upper_halves_are_0 = ids.width == 2 && ids.tokens() > 64, lower_halves_are_0 = true;
  for (std::size_t i = 0; i < ids.tokens(); ++i) {
    const std::int64_t id = ids.token(i);
    (i % 2 == 1 ? upper_halves_are_0 : lower_halves_are_0) &= id == 0;
    if (id < settings.vocabulary) continue;
    train::refuse(path, "has the id " + std::to_string(id) + " at place " + std::to_string(i) +
                            ", and --vocabulary is " + std::to_string(settings.vocabulary) +
                            ". Raise that, or correct --data-format.");
  }
  if (upper_halves_are_0 && !lower_halves_are_0)
    train::refuse(path, "has 0 for every second id. Give --data-format uint32.");
  return ids;
}

}  // namespace

std::int64_t Windows::token(std::size_t index) const {
  std::uint32_t id = 0;
  std::memcpy(&id, &bytes[index * width], width);
  return id;
}

std::vector<std::int64_t> Windows::load(gradwire::Batch batch, std::uint64_t seed) const {
  std::vector<std::int64_t> rows;
  for (const std::size_t index : batch) {
    const std::size_t first = index * stride + (shifts ? gradwire::detail::derive(seed, index) % stride : 0);
    for (std::size_t i = first; i <= first + context; ++i) rows.push_back(token(i));
  }
  return rows;
}

Corpus read_corpus(const std::filesystem::path& path, const Settings& settings) {
  constexpr std::size_t one_in = 20;
  const auto context = static_cast<std::size_t>(settings.context);
  Windows all = settings.reads_text() ? Windows{read_text(path)} : read_ids(path, settings);
  if (settings.reads_text() && path.string().ends_with(".dict.dz")) tidy_dictionary(all.bytes);
  const std::size_t block = std::min(std::max<std::size_t>(4096, 2 * context), all.tokens() / one_in);
  if (block <= context) {
    train::refuse(path, "has " + std::to_string(all.tokens()) +
                            (settings.reads_text() ? " bytes of text" : " ids") + ", and --context " +
                            std::to_string(context) + " needs " + std::to_string(one_in * (context + 1)) +
                            ".");
  }
  Corpus corpus{{{}, all.width, context, context, true}, {{}, all.width, context}};
  for (std::size_t number = 0; number * block < all.tokens(); ++number) {
    const auto part = gradwire::detail::Range{0, all.bytes.size()}
                          .chunk(number, block * all.width)
                          .of(std::span(all.bytes));
    Bytes& to = (number % one_in == 0 ? corpus.validation : corpus.train).bytes;
    to.insert(to.end(), part.begin(), part.end());
  }
  // One or two thousand windows, however long the text is.
  corpus.validation.stride = std::max(context, std::bit_floor(corpus.validation.tokens() / 1024));
  return corpus;
}

std::string printable(const std::string& bytes) {
  using Json = nlohmann::json;
  auto text =
      Json::parse(Json(bytes).dump(-1, ' ', false, Json::error_handler_t::replace)).get<std::string>();
  for (std::size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<unsigned char>(text[i]);
    const bool second_set =
        i > 0 && text[i - 1] == '\xc2' && byte >= 0x80 && byte < 0xa0;  // U+0080 to U+009F
    if (second_set) text[i - 1] = '?';
    if (second_set || byte == 0x7f || (byte < ' ' && byte != '\n' && byte != '\t')) text[i] = '?';
  }
  return text;
}

}  // namespace lm
