#pragma once

#include <mpi.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <memory>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "gradwire/comm/link.hpp"
#include "gradwire/comm/transport/mpi/session.hpp"
#include "gradwire/comm/transport/never_free.hpp"

namespace gradwire::detail {

/// The messages to one peer if `Byte` is const, and else those from it. MPI cannot give back the memory of a
/// message that is under way, and may use it whenever a frozen peer goes on. So it never sees the caller's:
/// messages pass in pieces through a few buffers here, which can be left to it for good.
template <class Byte>
class MessageQueue {
 public:
  MessageQueue(int peer, std::size_t buffer_bytes) : peer_(peer), buffer_bytes_(buffer_bytes) {}

  [[nodiscard]] int peer() const { return peer_; }

  /// Whether a message of that transfer, or of one before it, is not done.
  [[nodiscard]] bool owes(Ticket ticket) const {
    return done_ < pieces_.size() && pieces_[done_].ticket <= ticket;
  }

  /// Both ends must give the same `piece_bytes`, which must fit a buffer.
  void add(std::span<Byte> message, std::size_t piece_bytes, int tag, Ticket ticket, MPI_Comm comm) {
    provide_buffers();
    pieces_.erase(pieces_.begin(), pieces_.begin() + static_cast<std::ptrdiff_t>(done_));
    done_ = 0;
    for (std::size_t at = 0; at < message.size(); at += piece_bytes)
      pieces_.push_back({message.subspan(at, std::min(piece_bytes, message.size() - at)), tag, ticket});
    post(comm);
    if (sends && posted_ == window) advance(comm);  // Short pieces end at once, and make way for the next.
  }

  /// Returns whether a piece has ended.
  bool advance(MPI_Comm comm) {
    const std::size_t before = done_;
    while (posted_ > 0 && ended(requests_[oldest_])) {
      const std::span<Byte> bytes = pieces_[done_++].bytes;
      if constexpr (!sends) std::memcpy(bytes.data(), buffer(oldest_), bytes.size());
      // An empty queue starts over at the first buffer, which is still in the cache.
      oldest_ = --posted_ == 0 ? 0 : (oldest_ + 1) % window;
      post(comm);
    }
    return done_ > before;
  }

  /// Forgets the caller's memory, and cancels the receives. MPI cannot cancel a send.
  GRADWIRE_COLD void cancel() {
    pieces_.clear();
    done_ = posted_ = oldest_ = 0;
    for (MPI_Request& request : requests_) {
      if (!sends && request != MPI_REQUEST_NULL) MPI_Cancel(&request);
    }
  }

  /// After `cancel`: whether MPI is done with the buffers.
  GRADWIRE_COLD [[nodiscard]] bool drained() {
    return std::ranges::all_of(requests_, [](MPI_Request& request) {
      int done = 0;
      if (request != MPI_REQUEST_NULL) MPI_Test(&request, &done, MPI_STATUS_IGNORE);
      return request == MPI_REQUEST_NULL;
    });
  }

  /// If MPI may still use the buffers, they are never freed. Requests are freed only if MPI `may_be_called`.
  GRADWIRE_COLD void abandon(bool may_be_called) {
    for (MPI_Request& request : requests_) {
      if (request == MPI_REQUEST_NULL) continue;
      if (may_be_called) MPI_Request_free(&request);
      request = MPI_REQUEST_NULL;
      if (buffers_) never_free(std::move(buffers_));
    }
    pieces_.clear();
    done_ = posted_ = oldest_ = 0;
  }

 private:
  static constexpr bool sends = std::is_const_v<Byte>;
  /// So many pieces are under way at once, so that the network stays busy while one is copied.
  static constexpr std::size_t window = 4;

  struct Piece {
    std::span<Byte> bytes;
    int tag;
    Ticket ticket;
  };

  [[nodiscard]] std::byte* buffer(std::size_t slot) const { return buffers_->data() + slot * buffer_bytes_; }

  /// Pages that stay unused cost nothing.
  void provide_buffers() {
    if (buffers_) return;
    buffers_ = std::make_unique<Buffer<std::byte>>(allocate_on_host<std::byte>(window * buffer_bytes_));
    pieces_.reserve(4 * window);
  }

  void post(MPI_Comm comm) {
    for (; posted_ < window && done_ + posted_ < pieces_.size(); ++posted_) {
      const Piece& piece = pieces_[done_ + posted_];
      const std::size_t slot = (oldest_ + posted_) % window;
      const auto length = static_cast<int>(piece.bytes.size());
      if constexpr (sends) {
        std::memcpy(buffer(slot), piece.bytes.data(), piece.bytes.size());
        check(MPI_Isend(buffer(slot), length, MPI_BYTE, peer_, piece.tag, comm, &requests_[slot]));
      } else {
        check(MPI_Irecv(buffer(slot), length, MPI_BYTE, peer_, piece.tag, comm, &requests_[slot]));
      }
    }
  }

  bool ended(MPI_Request& request) const {
    int done = 0;
    check(MPI_Test(&request, &done, MPI_STATUS_IGNORE));
    return done != 0;
  }

  void check(int code) const {
    if (code != MPI_SUCCESS) check_mpi(code, text("a message to or from rank ", peer_));
  }

  int peer_;
  std::size_t buffer_bytes_;
  std::unique_ptr<Buffer<std::byte>> buffers_;
  std::array<MPI_Request, window> requests_{MPI_REQUEST_NULL, MPI_REQUEST_NULL, MPI_REQUEST_NULL,
                                            MPI_REQUEST_NULL};
  std::vector<Piece> pieces_;  ///< First `done_` that have ended, then `posted_` that MPI has, then the rest.
  std::size_t done_ = 0, posted_ = 0;
  std::size_t oldest_ = 0;  ///< The slot of the first piece that MPI has.
};

}  // namespace gradwire::detail
