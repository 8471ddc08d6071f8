#pragma once

#include <algorithm>
#include <cstddef>
#include <exception>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "gradwire/io/joint_io.hpp"
#include "gradwire/io/stamps.hpp"

namespace gradwire::detail {

/// The files in which this rank has found damage, and the error of each.
using Damage = std::map<Path, std::string>;

/// The files of one checkpoint, as the ranks find them together. Every rank knows each file's header, and who
/// can read it. The `leader`'s folder decides which checkpoint that is.
class Inventory {
 public:
  struct Entry {
    std::string name;
    std::vector<int> holders{};                  ///< The ranks that can read it. The leader is first.
    std::unique_ptr<SafetensorsReader> local{};  ///< This rank's copy, if it has one.
    std::optional<SafetensorsHeader> sent{};     ///< The first holder's header, unless `local` has the same.

    [[nodiscard]] const SafetensorsHeader& header() const { return sent ? *sent : local->header(); }

    /// The common files of two sites may differ in some arrays, such as buffers.
    [[nodiscard]] const StoredArray* find_local(const StoredArray& array) const {
      if (!sent) return &array;
      const StoredArray* own = local ? local->find(array.name) : nullptr;
      const std::string key = checksum_key(array.name);
      const bool same = own != nullptr && own->bytes.size() == array.bytes.size() &&
                        local->metadata(key) == sent->find_metadata(key);
      return same ? own : nullptr;
    }
  };

  static constexpr std::size_t model = 0, state = 1;  ///< Their places among the files.

  /// All ranks call this together. The leader is the `preferred` rank if its folder opens, and else the one
  /// whose folder was saved last. A folder gives way to one that has committed its draft. Files with `damage`
  /// count as missing.
  GRADWIRE_COLD Inventory(JointIo& io, Path path, int preferred, Damage damage)
      : io_(&io), path_(std::move(path)), damage_(std::move(damage)) {
    files_.push_back({std::string(model_file)});
    files_.push_back({std::string(state_file)});
    choose_leader(preferred);
    find_files();
    share_headers();
  }

  [[nodiscard]] int leader() const { return leader_; }
  /// The number of ranks that saved it.
  [[nodiscard]] int ranks() const { return ranks_; }
  [[nodiscard]] const std::vector<Entry>& files() const { return files_; }
  /// The ranks whose own files are on no host.
  [[nodiscard]] const std::vector<int>& lost() const { return lost_; }
  /// What is wrong with copies for which others stand in. All ranks have the same list.
  [[nodiscard]] const std::vector<std::string>& complaints() const { return complaints_; }
  [[nodiscard]] Path path_of(std::size_t file) const { return path_ / files_[file].name; }

 private:
  enum class Finding : std::uint8_t { nothing, damaged, sound };

  /// What one rank has found at its path.
  struct Report {
    Finding finding;
    std::size_t time;
    std::string words;  ///< The id of a sound checkpoint, and else the cause.
    std::string draft;  ///< The id of a draft beside a sound checkpoint, if there is one.
  };

  [[nodiscard]] std::unique_ptr<SafetensorsReader> open(const Path& path) const {
    if (const auto known = damage_.find(path); known != damage_.end()) throw DamagedFile(known->second);
    if (!is_there(path)) {
      throw DamagedFile(text(quoted_path(path.parent_path()),
                             " is no whole checkpoint: it is not a folder with a ", path.filename().string(),
                             ". For a file of weights, use load_weights."));
    }
    return std::make_unique<SafetensorsReader>(path);
  }

  void open_common(const Path& folder) {
    auto weights = open(folder / model_file), common = open(folder / state_file);
    const std::size_t ranks = natural_in(common->metadata(ranks_key).value_or("")).value_or(0);
    if (common->version() == 0 || ranks < 1 || ranks > 1'000'000)
      common->refuse("it lacks gradwire's metadata");
    if (weights->version() == 0 || common->metadata(model_key) != checksum_of_arrays(weights->header())) {
      throw DamagedFile(text(quoted_path(weights->path()), " does not belong to the ", state_file,
                             " beside it. For the weights alone, use load_weights."));
    }
    files_[model].local = std::move(weights);
    files_[state].local = std::move(common);
  }

  /// Only on rank 0 is a path that cannot be read an error. Other ranks need not have one.
  Packet look_for_common() {
    Finding finding = Finding::nothing;
    std::string cause = text("there is no checkpoint ", quoted_path(path_), ".");
    io_->attempt([&, this] {
      try {
        folder_.emplace(path_);
        if (!is_there(folder_->current())) return;
        open_common(folder_->current());
        finding = Finding::sound;
      } catch (const DamagedFile&) {
        finding = Finding::damaged;
        cause = cause_of(std::current_exception());
      } catch (const Error&) {
        if (io_->rank() == 0) throw;
        folder_.reset();
      }
    });
    Packet own;
    own.put(finding);
    own.put(finding == Finding::sound ? time_of(*files_[state].local) : 0);
    own.put_all(finding == Finding::sound ? id_of(*files_[state].local) : cause);
    own.put_all(finding == Finding::sound ? id_in(folder_->draft()) : "");
    return own;
  }

  void choose_leader(int preferred) {
    std::vector<Report> reports;
    for (Packet& packet : io_->share(look_for_common()))
      reports.push_back(
          {packet.take<Finding>(), packet.take<std::size_t>(), packet.take_all(), packet.take_all()});
    const auto at = [&](int rank) -> const Report& { return reports[static_cast<std::size_t>(rank)]; };
    const auto standing = [&](int rank) {
      return std::tuple(at(rank).finding == Finding::sound, rank == preferred, at(rank).time);
    };
    for (int rank = 1; rank < io_->size(); ++rank) {
      if (standing(rank) > standing(leader_)) leader_ = rank;
    }
    const auto damaged = std::ranges::find(reports, Finding::damaged, &Report::finding);
    if (at(leader_).finding != Finding::sound)
      damaged != reports.end() ? throw DamagedFile(damaged->words) : throw Error(at(0).words);
    if (damaged != reports.end()) complaints_.push_back(damaged->words);

    const Report& chosen = at(leader_);
    const auto ahead = std::ranges::find(reports, chosen.draft, &Report::words);
    if (ahead != reports.end() && chosen.draft != chosen.words)
      leader_ = static_cast<int>(ahead - reports.begin());
    id_ = at(leader_).words;
  }

  /// Where this rank has the files of the leader's checkpoint.
  [[nodiscard]] std::optional<Path> find_folder() {
    if (files_[state].local && id_of(*files_[state].local) == id_)
      return files_[state].local->path().parent_path();
    files_[model].local = nullptr;
    files_[state].local = nullptr;
    for (const Path& folder : folder_ ? folder_->places() : std::vector<Path>()) {
      if (id_in(folder) != id_) continue;
      try {
        open_common(folder);
      } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the leader has these two files
      }
      return folder;
    }
    return folder_ ? std::optional(folder_->current()) : std::nullopt;
  }

  /// Each rank tries all files that the leader's state file lists. It says which it has, and what is wrong
  /// with those that its folder should have.
  void find_files() {
    Packet lists;
    if (io_->rank() == leader_) {
      lists.put(natural_in(files_[state].local->metadata(ranks_key).value_or("")).value_or(0));
      lists.put_all(files_[state].local->metadata(parts_key).value_or(""));
    }
    lists = std::move(io_->share(std::move(lists))[static_cast<std::size_t>(leader_)]);
    ranks_ = static_cast<int>(lists.take<std::size_t>());
    for (std::string& name : words_in(lists.take_all())) {
      if (rank_in(name, shard_prefix).value_or(rank_in(name, own_prefix).value_or(ranks_)) >= ranks_)
        refuse_file(path_of(state), text("it lists ", in_quotes(name), " as one of its parts"));
      files_.push_back({std::move(name)});
    }

    const std::optional<Path> folder = find_folder();
    const std::vector<std::string> here =
        words_in(files_[state].local ? files_[state].local->metadata(here_key).value_or("") : "");
    Packet own;
    for (Entry& file : files_) {
      std::string cause;
      if (folder && &file > &files_[state])
        cause = open_part(file, *folder, std::ranges::count(here, file.name) > 0);
      own.put(file.local != nullptr);
      own.put_all(file.local ? file.local->metadata(header_key).value_or("") : cause);
    }
    std::vector<Packet> packets = io_->share(std::move(own));
    for (Entry& file : files_) note_holders(file, packets);
    std::erase_if(files_, [](const Entry& file) { return file.holders.empty(); });
  }

  /// Returns what is wrong with a file that is `expected` in the folder.
  std::string open_part(Entry& file, const Path& folder, bool expected) const try {
    const Path path = folder / file.name;
    auto reader = open(path);
    if (reader->version() == 0 || id_of(*reader) != id_)
      throw DamagedFile(text(quoted_path(path), " belongs to another checkpoint."));
    reader->close();
    file.local = std::move(reader);
    return "";
  } catch (const Error&) {
    return expected ? cause_of(std::current_exception()) : "";
  }

  /// Takes the next entry of each rank's packet.
  void note_holders(Entry& file, std::span<Packet> packets) {
    std::vector<std::optional<std::string>> checksums(packets.size());
    std::string cause;
    for (std::size_t rank = 0; rank < packets.size(); ++rank) {
      const bool has = packets[rank].take<bool>();
      const std::string words = packets[rank].take_all();
      if (has) checksums[rank] = words;
      if (!has && cause.empty()) cause = words;
    }
    const std::string* first = nullptr;
    for (int distance = 0; distance < io_->size(); ++distance) {
      const int rank = (leader_ + distance) % io_->size();
      const std::optional<std::string>& checksum = checksums[static_cast<std::size_t>(rank)];
      if (checksum && first == nullptr) first = &*checksum;
      if (checksum && *checksum == *first) file.holders.push_back(rank);
    }
    if (!file.holders.empty()) return cause.empty() ? void() : complaints_.push_back(cause);
    if (!cause.empty()) throw DamagedFile(cause);
    if (const std::optional<int> rank = rank_in(file.name, own_prefix)) return lost_.push_back(*rank);
    throw DamagedFile(text(quoted_path(path_), " is not whole: no host of this job has its ", file.name,
                           ". Copy that file from the host that wrote it, or from the next."));
  }

  void share_headers() {
    const auto is_sent = [this](const Entry& file) { return std::ssize(file.holders) < io_->size(); };
    if (std::ranges::none_of(files_, is_sent)) return;
    Packet own;
    for (const Entry& file : files_) {
      if (!is_sent(file) || file.holders[0] != io_->rank()) continue;
      std::string header;
      spell_header(file.header(), false, [&](std::string_view words) { header += words; });
      own.put_all(header);
    }
    std::vector<Packet> packets = io_->share(std::move(own));
    for (Entry& file : files_) {
      if (!is_sent(file)) continue;
      const std::string header = packets[static_cast<std::size_t>(file.holders[0])].take_all();
      if (std::ranges::count(file.holders, io_->rank()) == 0)
        file.sent = HeaderParser::parse(path_ / file.name, header);
    }
  }

  JointIo* io_;
  Path path_;
  Damage damage_;
  std::optional<CheckpointFolder> folder_;  ///< Is unset where this rank's path leads nowhere.
  int leader_ = 0, ranks_ = 0;
  std::string id_;
  std::vector<Entry> files_;
  std::vector<int> lost_;
  std::vector<std::string> complaints_;
};

}  // namespace gradwire::detail
