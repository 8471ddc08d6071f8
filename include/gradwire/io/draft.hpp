#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <filesystem>
#include <list>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "gradwire/io/contents.hpp"
#include "gradwire/io/folder.hpp"
#include "gradwire/io/parcels.hpp"
#include "gradwire/io/tenure.hpp"

namespace gradwire::detail {

/// One rank's part in the next checkpoint, from its first file to the point where all are durable on all
/// sites. Keepers may then commit their folders. All ranks make the same calls.
class Draft {
 public:
  /// `folder` returns where the checkpoint is to be, and is called only on a rank that can write. With
  /// `whole_on_rank_0`, that rank's folder gets a copy of all files.
  Draft(JointIo& io, const Sites& sites, FunctionRef<CheckpointFolder()> folder, bool whole_on_rank_0,
        Tenure tenure)
      : io_(&io), sites_(&sites), whole_on_rank_0_(whole_on_rank_0), tenure_(std::move(tenure)) {
    if (sites.can_write(io.rank())) io.attempt([&, this] { folders_.push_back(folder()); });
  }

  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;

  /// A draft stays if another site may have committed its own, since a load then needs both. Before
  /// `write` its name may be that of such a draft, and after the tenure that of the next keeper's.
  GRADWIRE_COLD ~Draft() {
    if (!sites_->keeps() || !started_ || durable_ || (sealed_ && !io_->in_touch())) return;
    try {
      tenure_.require();
      for (const CheckpointFolder& folder : folders_) folder.drop_draft();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the next save drops it
    }
  }

  /// Writes this rank's files, without a sync. Afterwards nothing reads `contents`.
  GRADWIRE_COLD void write(Contents& contents) {
    start(contents);
    io_->run([&, this] { contents.require_agreement(io_->world().channel()); });
    io_->attempt([&, this] { write_files(contents); });
    share_sizes();
  }

  /// Sends and receives the copies of files, and syncs.
  GRADWIRE_COLD void complete() {
    send_copies();
    io_->attempt([this] {
      std::uint64_t bytes = 0;
      for (const Output& output : outputs_) bytes += output.size;
      io_->block_on(bytes, [this] {
        for (const Output& output : outputs_) {
          if (output.file) output.file->sync();
        }
        if (!folders_.empty()) sync_draft(folders_[0]);
      });
    });
    outputs_.clear();
  }

  /// After `complete`: keepers make the same draft for a second folder.
  GRADWIRE_COLD void copy_to(FunctionRef<CheckpointFolder()> folder) {
    io_->share();
    if (!sites_->keeps()) return;
    io_->attempt([&, this] {
      const CheckpointFolder& twin = folders_.emplace_back(folder());
      start_draft(twin);
      for (const Path& from : entries_of(folders_[0].draft())) {
        const Path to = twin.draft() / from.filename();
        io_->block_on(File::to_read(from).size(), [&] {
          std::error_code error;
          std::filesystem::copy_file(from, to, error);
          if (error) refuse_path("write", to, error);
          File::to_read(to).sync();
        });
      }
      sync_draft(twin);
    });
  }

  /// Waits until all ranks' files are durable, or throws the error that one has met.
  void seal() {
    sealed_ = true;
    io_->attempt([this] { tenure_.require(); });
    io_->share();
    durable_ = true;
  }

 private:
  /// A rank's shard or own file.
  struct RankFile {
    int rank;
    Part part;
    std::uint64_t size = 0;

    [[nodiscard]] std::string name() const {
      return part_file(part == Part::shard ? shard_prefix : own_prefix, rank);
    }
  };

  /// A file that is being written. A rank that cannot write holds it in memory until it has been sent.
  struct Output {
    std::string name;
    std::optional<File> file{};
    std::vector<std::byte> image{};
    std::uint64_t size = 0;

    void write(std::uint64_t offset, std::span<const std::byte> bytes) {
      file ? file->write(offset, bytes) : copy_into(bytes, std::span(image).subspan(offset, bytes.size()));
    }
    void read(std::uint64_t offset, std::span<std::byte> bytes) const {
      file ? file->read(offset, bytes) : copy_into(std::span(image).subspan(offset, bytes.size()), bytes);
    }
  };

  /// Keepers make their folders, and ranks tell each other which files they have.
  void start(Contents& contents) {
    if (sites_->keeps()) io_->attempt([this] { start_draft(folders_[0]); });
    Packet own;
    for (const Part part : {Part::shard, Part::own}) own.put(!contents.listing(part).arrays.empty());
    if (io_->rank() == 0) {
      own.put(draw_id());
      own.put(std::chrono::duration_cast<std::chrono::milliseconds>(
          std::chrono::system_clock::now().time_since_epoch()));
    }
    std::vector<Packet> packets = io_->share(std::move(own));
    for (int rank = 0; rank < io_->size(); ++rank) {
      for (const Part part : {Part::shard, Part::own}) {
        if (packets[static_cast<std::size_t>(rank)].take<bool>()) rank_files_.push_back({rank, part});
      }
    }
    const std::string id = text(packets[0].take<std::uint64_t>());
    for (const Part part : {Part::state, Part::shard, Part::own})
      contents.listing(part).metadata[id_key] = id;
    Metadata& metadata = contents.listing(Part::state).metadata;
    metadata[time_key] = text(packets[0].take<std::chrono::milliseconds>().count());
    metadata[ranks_key] = text(io_->size());
    metadata[model_key] = checksum_text(0);
    for (const RankFile& file : rank_files_) {
      const auto add_to = [&](std::string& list) { list += text(list.empty() ? "" : " ", file.name()); };
      add_to(metadata[parts_key]);
      if (keepers_of(file).contains(io_->rank())) add_to(metadata[here_key]);
    }
  }

  /// Those whose folders are to hold the file.
  [[nodiscard]] std::set<int> keepers_of(const RankFile& file) const {
    std::set<int> keepers{sites_->keeper_of(file.rank)};
    if (whole_on_rank_0_) keepers.insert(0);
    if (file.part == Part::shard && keepers.size() == 1)
      keepers.insert(sites_->keeper_after(*keepers.begin()));
    return keepers;
  }

  Output& open(const std::string& name) {
    Output& output = outputs_.emplace_back(Output{name});
    if (!folders_.empty()) output.file.emplace(File::to_write(folders_[0].draft() / name));
    return output;
  }

  [[nodiscard]] Output* find(const std::string& name) {
    const auto found = std::ranges::find(outputs_, name, &Output::name);
    return found == outputs_.end() ? nullptr : &*found;
  }

  void write_files(Contents& contents) {
    ByPart<std::optional<SafetensorsWriter>> writers;
    for (const Part part : all_parts) {
      Contents::Listing& listing = contents.listing(part);
      const bool common = part == Part::model || part == Part::state;
      if (common ? !sites_->keeps() : listing.arrays.empty()) continue;
      Output& output = open(common ? std::string(part == Part::model ? model_file : state_file)
                                   : RankFile{io_->rank(), part}.name());
      const auto write = [&output](std::uint64_t at, std::span<const std::byte> bytes) {
        output.write(at, bytes);
      };
      output.size =
          writers[part].emplace(write, std::move(listing.arrays), std::move(listing.metadata)).size();
      if (!output.file) output.image.resize(output.size);
    }
    contents.read([&, this](Part part, std::span<const std::byte> chunk) {
      writers[part].value().append(chunk);
      io_->show_progress();
    });
    for (const Part part : all_parts) {
      std::optional<SafetensorsWriter>& writer = writers[part];
      if (!writer) continue;
      const SafetensorsHeader& header = writer->finish();
      if (part == Part::model) writers[Part::state].value().fill_in(model_key, checksum_of_arrays(header));
      writer.reset();
    }
  }

  void share_sizes() {
    Packet own;
    for (const RankFile& file : rank_files_) {
      const Output* output = file.rank == io_->rank() ? find(file.name()) : nullptr;
      if (output != nullptr) own.put(output->size);
    }
    std::vector<Packet> packets = io_->share(std::move(own));
    for (RankFile& file : rank_files_)
      file.size = packets[static_cast<std::size_t>(file.rank)].take<std::uint64_t>();
  }

  void send_copies() {
    Parcels outgoing, incoming;
    bool any = false;
    for (const RankFile& file : rank_files_) {
      for (const int keeper : keepers_of(file)) {
        if (sites_->can_write(file.rank) && keeper == sites_->keeper_of(file.rank)) continue;
        any = true;
        if (file.rank == io_->rank()) {
          outgoing[keeper].add(file.size,
                               [from = find(file.name())](std::uint64_t at, std::span<std::byte> bytes) {
                                 from->read(at, bytes);
                               });
        } else if (keeper == io_->rank()) {
          incoming[file.rank].add(file.size, [this, file](std::uint64_t at, std::span<std::byte> bytes) {
            Output& to = at == 0 ? open(file.name()) : *find(file.name());
            to.size = file.size;
            to.write(at, bytes);
          });
        }
      }
    }
    if (any) exchange(*io_, outgoing, incoming);
  }

  void start_draft(const CheckpointFolder& folder) {
    tenure_.require();
    started_ = true;
    folder.start_draft();
  }

  static void sync_draft(const CheckpointFolder& folder) {
    for (const Path& each : {folder.draft(), folder.draft().parent_path()}) File::to_read(each).sync();
  }

  JointIo* io_;
  const Sites* sites_;
  bool whole_on_rank_0_;
  Tenure tenure_;
  std::vector<CheckpointFolder> folders_;  ///< Is empty on a rank that cannot write.
  std::vector<RankFile> rank_files_;       ///< Of all ranks.
  std::list<Output> outputs_;
  bool started_ = false, sealed_ = false, durable_ = false;
};

}  // namespace gradwire::detail
