#include "text.hpp"

#include <algorithm>
#include <bit>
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

}  // namespace

Bytes Windows::load(gradwire::Batch batch, std::uint64_t seed) const {
  Bytes rows;
  for (const std::size_t index : batch) {
    const std::size_t shift = shifts ? gradwire::detail::derive(seed, index) % stride : 0;
    const auto window = std::span(text).subspan(index * stride + shift, context + 1);
    rows.insert(rows.end(), window.begin(), window.end());
  }
  return rows;
}

Corpus read_corpus(const std::filesystem::path& path, std::size_t context) {
  constexpr std::size_t one_in = 20;
  Bytes text = read_text(path);
  if (path.string().ends_with(".dict.dz")) tidy_dictionary(text);
  const std::size_t block = std::min(std::max<std::size_t>(4096, 2 * context), text.size() / one_in);
  if (block <= context) {
    train::refuse(path, "has " + std::to_string(text.size()) + " bytes of text, and --context " +
                            std::to_string(context) + " needs " + std::to_string(one_in * (context + 1)) +
                            ".");
  }
  Corpus corpus{{{}, context, context, true}, {{}, context}};
  for (std::size_t number = 0; number * block < text.size(); ++number) {
    const auto part = gradwire::detail::Range{0, text.size()}.chunk(number, block).of(std::span(text));
    Bytes& to = (number % one_in == 0 ? corpus.validation : corpus.train).text;
    to.insert(to.end(), part.begin(), part.end());
  }
  // One or two thousand windows, however long the text is.
  corpus.validation.stride = std::max(context, std::bit_floor(corpus.validation.text.size() / 1024));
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
