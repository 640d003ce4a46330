#pragma once

#include <utility>
#include <vector>

#include "daemon/transport/proxy/mail.h"
#include "kernels/host/backend.h"

namespace expertd::proxy {

/// How the NIC's bytes get into the window and out of it.
enum class Path {
  kDirect,
  /// Direct, but the GPUs see them only after a flush.
  kFlushed,
  kBounced,
};

/// One proxy thread's access to its rank's memory. It holds signals back until the GPUs can see
/// what came before them. A GPU's copies run on its copy engines, so they need no free SM.
class WindowAccess {
 public:
  WindowAccess(Backend& backend, const View& view, Board& board, std::byte* mail, Path path,
               std::shared_ptr<void> stream)
      : backend_(backend),
        view_(view),
        board_(board),
        mail_(mail),
        path_(path),
        stream_(std::move(stream)) {}

  const View& view() const { return view_; }
  Board& board() const { return board_; }
  bool bounces() const { return path_ == Path::kBounced; }
  Note& note(uint64_t offset) const { return *At<Note>(mail_, offset); }

  // These take effect by the end of the next Settle().
  void CopyOut(uint64_t to_mail, uint64_t from_window, uint64_t bytes);
  void CopyIn(uint64_t to_window, uint64_t from_mail, uint64_t bytes);
  void Raise(int index, uint64_t value) { signals_.emplace_back(index, value); }
  /// Makes the NIC's writes visible although no signal follows them.
  void Reveal() { revealing_ = true; }

  /// Notes that the NIC has written payload, which may need a flush.
  void Written() { unflushed_ = path_ == Path::kFlushed; }
  bool unflushed() const { return unflushed_; }

  /// Completes pending copies and flushes, then raises the held signals. After an error it always
  /// fails, and raises no more signals.
  const absl::Status& Settle();

 private:
  Backend& backend_;
  const View view_;
  Board& board_;
  std::byte* const mail_;
  const Path path_;
  const std::shared_ptr<void> stream_;

  bool copying_ = false;
  bool unflushed_ = false;
  bool revealing_ = false;
  std::vector<std::pair<int, uint64_t>> signals_;
  absl::Status status_;
};

}  // namespace expertd::proxy
