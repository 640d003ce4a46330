// The C++ interface of libexpertd. It is inline over the C interface, whose header has each call's
// contract, so it works with whichever Abseil the program uses.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "expertd/expertd.h"

namespace expertd {

/// One rank's membership of a group. Destroying it leaves the group. Calls set `size` themselves.
class Group {
 public:
  static absl::StatusOr<Group> Join(expertd_join_options options) {
    options.size = sizeof options;
    expertd_group* group = nullptr;
    if (auto status = ToStatus(expertd_join(&options, &group)); !status.ok()) return status;
    return Group(group);
  }

  static absl::StatusOr<uint64_t> SlotBytes(const expertd_shape& shape, int ranks) {
    uint64_t bytes = 0;
    if (auto status = ToStatus(expertd_slot_bytes(&shape, ranks, &bytes)); !status.ok())
      return status;
    return bytes;
  }

  static absl::StatusOr<uint64_t> HandleBytes(const expertd_shape& shape, int ranks, int tokens,
                                              int capacity) {
    uint64_t bytes = 0;
    auto status = ToStatus(expertd_handle_bytes(&shape, ranks, tokens, capacity, &bytes));
    if (!status.ok()) return status;
    return bytes;
  }

  static absl::StatusOr<uint64_t> StagingBytes(const expertd_shape& shape, int ranks, int tokens,
                                               int capacity) {
    uint64_t bytes = 0;
    auto status = ToStatus(expertd_staging_bytes(&shape, ranks, tokens, capacity, &bytes));
    if (!status.ok()) return status;
    return bytes;
  }

  absl::Status Leave() { return ToStatus(expertd_leave(group_.release())); }
  absl::Status Cancel() { return ToStatus(expertd_cancel(get())); }

  expertd_group_info info() const {
    expertd_group_info info{};
    info.size = sizeof info;
    expertd_get_info(get(), &info);
    return info;
  }

  absl::StatusOr<void*> Allocate(uint64_t bytes) {
    void* buffer = nullptr;
    if (auto status = ToStatus(expertd_alloc(get(), bytes, &buffer)); !status.ok()) return status;
    return buffer;
  }
  absl::Status Free(void* buffer) { return ToStatus(expertd_free(get(), buffer)); }

  absl::Status Register(void* buffer, uint64_t bytes) {
    return ToStatus(expertd_register(get(), buffer, bytes));
  }
  absl::Status Register(void* buffer, uint64_t bytes, int fd) {
    return ToStatus(expertd_register_fd(get(), buffer, bytes, fd));
  }
  absl::Status Unregister(void* buffer) { return ToStatus(expertd_unregister(get(), buffer)); }

  absl::Status Tally(expertd_tally_args args) {
    args.size = sizeof args;
    return ToStatus(expertd_tally(get(), &args));
  }

  absl::Status Dispatch(expertd_dispatch_args args) {
    args.size = sizeof args;
    return ToStatus(expertd_dispatch(get(), &args));
  }
  absl::Status Count(expertd_dispatch_args args) {
    args.size = sizeof args;
    return ToStatus(expertd_count(get(), &args));
  }
  absl::Status Combine(expertd_combine_args args) {
    args.size = sizeof args;
    return ToStatus(expertd_combine(get(), &args));
  }
  absl::Status Barrier(const expertd_launch& launch = {}) {
    return ToStatus(expertd_barrier(get(), &launch));
  }
  absl::Status Ping(const expertd_launch& launch = {}) {
    return ToStatus(expertd_ping(get(), &launch));
  }
  absl::Status Send(expertd_pipe_args args) {
    args.size = sizeof args;
    return ToStatus(expertd_send(get(), &args));
  }
  absl::Status Receive(expertd_pipe_args args) {
    args.size = sizeof args;
    return ToStatus(expertd_receive(get(), &args));
  }

  absl::Status Quiet(void* stream = nullptr) { return ToStatus(expertd_quiet(get(), stream)); }
  absl::Status Check() { return ToStatus(expertd_check(get())); }
  absl::Status QuietLane(int lane, void* stream = nullptr) {
    return ToStatus(expertd_quiet_lane(get(), lane, stream));
  }
  absl::Status CheckLane(int lane) { return ToStatus(expertd_check_lane(get(), lane)); }

  absl::Status Reset(int64_t wait_ms = 0) { return ToStatus(expertd_reset(get(), wait_ms)); }
  absl::Status Admit(absl::Span<const int32_t> ranks, int64_t wait_ms = 0) {
    return ToStatus(
        expertd_admit(get(), ranks.data(), static_cast<int32_t>(ranks.size()), wait_ms));
  }
  absl::Status Mask(int rank) { return ToStatus(expertd_mask(get(), rank)); }
  int Waiting() const {
    int32_t ranks = 0;
    expertd_waiting(get(), &ranks);
    return ranks;
  }

  expertd_group* get() const { return group_.get(); }

 private:
  struct Leaver {
    void operator()(expertd_group* group) const { expertd_leave(group); }
  };

  explicit Group(expertd_group* group) : group_(group) {}

  static absl::Status ToStatus(expertd_code code) {
    if (code == EXPERTD_OK) return absl::OkStatus();
    return {static_cast<absl::StatusCode>(code), expertd_last_error()->message};
  }

  std::unique_ptr<expertd_group, Leaver> group_;
};

}  // namespace expertd
