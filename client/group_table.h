#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>

#include "absl/functional/function_ref.h"
#include "base/status.h"
#include "client/member.h"
#include "expertd/expertd.h"

namespace expertd::client {

/// The groups of this process. An expertd_group* is a number that names an entry and is never given
/// out again. So a call that races with expertd_leave(), follows it, or comes from a forked child
/// gets an error, where a pointer would dangle.
class GroupTable {
  struct Entry {
    /// The group's number, kFree, or kBusy while a join or a leave has the entry.
    std::atomic<uintptr_t> number;
    std::atomic<int> uses;
    Member* member;
  };

 public:
  static constexpr int kMaxGroups = 1024;

  /// Keeps a group's member from being destroyed. It takes no lock.
  class Use {
   public:
    explicit Use(const expertd_group* group);
    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;
    ~Use() {
      if (entry_ != nullptr) --entry_->uses;
    }

    /// Null if the group is gone.
    Member* member() const { return entry_ == nullptr ? nullptr : entry_->member; }

   private:
    Entry* entry_ = nullptr;
  };

  static absl::StatusOr<expertd_group*> Add(
      absl::FunctionRef<absl::StatusOr<std::unique_ptr<Member>>()> join);
  /// Interrupts the calls that use the group, and waits for them.
  static absl::StatusOr<std::unique_ptr<Member>> Remove(const expertd_group* group);
  /// The error of a call on a group that is not in the table.
  static absl::Status Gone();

 private:
  static constexpr uintptr_t kFree = 0;
  static constexpr uintptr_t kBusy = 1;

  /// Null if `group` was never a group's number.
  static Entry* EntryOf(const expertd_group* group);
  static void ForgetParentsGroups();

  static std::array<Entry, kMaxGroups> entries_;
};

}  // namespace expertd::client
