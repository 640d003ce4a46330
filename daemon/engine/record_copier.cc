#include "daemon/engine/record_copier.h"

#include <algorithm>
#include <utility>

#include "absl/base/dynamic_annotations.h"
#include "daemon/common/records_copy.h"
#include "kernels/abi/atomics.h"

namespace expertd {

uint64_t RecordCopier::Sum::Update(uint64_t counter) {
  total += counter >= last ? counter - last : counter;
  last = counter;
  return total;
}

RecordCopier::RecordCopier(Backend& backend, const View& view, RecordsCopy& copy, Links links)
    : backend_(backend), view_(view), copy_(copy), links_(std::move(links)) {
  // An earlier engine of the same worker may have left sums.
  for (int peer = 0; peer < view.ranks(); ++peer) {
    const RecordsCopy::Link& link = copy.links[peer];
    peers_.push_back({{copy.waited_ns[peer]}, {link.put_bytes}, {link.puts}, {link.signals}});
  }
}

absl::StatusOr<std::unique_ptr<RecordCopier>> RecordCopier::Start(Backend& backend,
                                                                  const View& view, Board& board,
                                                                  bool record, Links links) {
  std::unique_ptr<RecordCopier> copier(
      new RecordCopier(backend, view, board.copy, std::move(links)));
  EXPERTD_ASSIGN_OR_RETURN(copier->stream_, backend.CreateStream());
  // A new board means a new worker, so erase the records that an earlier one left in the window.
  if (Records& fresh = board.copy.records; LoadRelaxed(board.copy.version) == 0) {
    std::ranges::fill(fresh.next, record ? 1 : 0);
    const Stream stream = copier->stream_.get();
    EXPERTD_RETURN_IF_ERROR(backend.Copy(&view.records(), &fresh, sizeof fresh, stream));
    EXPERTD_RETURN_IF_ERROR(backend.Synchronize(stream));
  }
  copier->thread_ = std::thread(&RecordCopier::Run, copier.get());
  return copier;
}

RecordCopier::~RecordCopier() {
  if (!thread_.joinable()) return;
  stopping_ = true;
  AskForCopy(copy_);
  thread_.join();
}

void RecordCopier::Run() {
  for (;;) {
    const uint64_t asked = LoadAcquire(copy_.asked);
    const bool last = stopping_;
    const uint64_t writing = LoadRelaxed(copy_.version) | 1;
    AddAcquireRelease(copy_.version, writing - LoadRelaxed(copy_.version));
    // Kernels keep writing the records during the copy, so ThreadSanitizer must ignore these reads.
    ABSL_ANNOTATE_IGNORE_READS_BEGIN();
    const bool copied = CopyWindow().ok();
    ABSL_ANNOTATE_IGNORE_READS_END();
    CopyLinks();
    StoreRelease(copy_.version, writing + 1);
    // The rank's operations report a failed device. Here a failure only leaves the copy stale.
    if (copied) StoreRelease(copy_.answered, asked);
    if (last) return;
    if (!stopping_) AwaitAsking(copy_, asked, absl::Seconds(1));
  }
}

absl::Status RecordCopier::CopyWindow() {
  // Copy to the pinned board: a copy to pageable memory would block in the driver and stall lanes.
  EXPERTD_RETURN_IF_ERROR(
      backend_.Copy(&copy_.records, &view_.records(), sizeof(Records), stream_.get()));
  EXPERTD_RETURN_IF_ERROR(backend_.Copy(copy_.waited_ns, view_.control(view_.rank).waited_ns,
                                        peers_.size() * sizeof(uint64_t), stream_.get()));
  EXPERTD_RETURN_IF_ERROR(backend_.Synchronize(stream_.get()));
  for (size_t peer = 0; peer < peers_.size(); ++peer) {
    copy_.waited_ns[peer] = peers_[peer].waited_ns.Update(copy_.waited_ns[peer]);
  }
  return absl::OkStatus();
}

void RecordCopier::CopyLinks() {
  std::vector<LinkCounters> links = links_();
  links.resize(peers_.size());
  for (size_t peer = 0; peer < peers_.size(); ++peer) {
    PeerSums& sums = peers_[peer];
    copy_.links[peer] = {sums.put_bytes.Update(links[peer].put_bytes),
                         sums.puts.Update(links[peer].puts),
                         sums.signals.Update(links[peer].signals)};
  }
}

}  // namespace expertd
