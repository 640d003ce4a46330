#include "client/group_table.h"

#include <pthread.h>

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"

namespace expertd::client {
namespace {

std::atomic<uintptr_t> joins = 0;
/// Whether an ancestor had begun a join when it forked.
std::atomic<bool> forked = false;

uintptr_t NumberOf(const expertd_group* group) { return reinterpret_cast<uintptr_t>(group); }

}  // namespace

std::array<GroupTable::Entry, GroupTable::kMaxGroups> GroupTable::entries_{};

GroupTable::Use::Use(const expertd_group* group) {
  // The first check keeps late callers from delaying Remove(). The check after the increment is the
  // one that excludes a race with it.
  Entry* entry = EntryOf(group);
  if (entry == nullptr || entry->number != NumberOf(group)) return;
  ++entry->uses;
  if (entry->number == NumberOf(group)) {
    entry_ = entry;
  } else {
    --entry->uses;
  }
}

absl::StatusOr<expertd_group*> GroupTable::Add(
    absl::FunctionRef<absl::StatusOr<std::unique_ptr<Member>>()> join) {
  if (forked) {
    return absl::FailedPreconditionError(
        "this process was forked from one that had used expertd, and neither gRPC nor CUDA "
        "survives a fork; fork before the first join, or start the process with exec, as Python's "
        "\"spawn\" does");
  }
  const uintptr_t serial = ++joins;
  if (serial == 1) pthread_atfork(nullptr, nullptr, ForgetParentsGroups);
  Entry* entry = std::ranges::find_if(entries_, [](Entry& each) {
    uintptr_t expected = kFree;
    return each.number.compare_exchange_strong(expected, kBusy);
  });
  if (entry == entries_.end()) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "this process is in %d groups, which is the most; leave one first", kMaxGroups));
  }
  uintptr_t number = kFree;
  const absl::Cleanup publish = [&] { entry->number = number; };
  EXPERTD_ASSIGN_OR_RETURN(std::unique_ptr<Member> member, join());
  entry->member = member.release();
  number = serial * kMaxGroups + (entry - entries_.begin());
  return reinterpret_cast<expertd_group*>(number);
}

absl::StatusOr<std::unique_ptr<Member>> GroupTable::Remove(const expertd_group* group) {
  Entry* entry = EntryOf(group);
  uintptr_t expected = NumberOf(group);
  if (entry == nullptr || !entry->number.compare_exchange_strong(expected, kBusy)) return Gone();
  std::unique_ptr<Member> member(entry->member);
  member->Interrupt();
  // Every wait that a call can be in sees the interruption or has a deadline.
  while (entry->uses > 0) absl::SleepFor(absl::Milliseconds(1));
  entry->number = kFree;
  return member;
}

absl::Status GroupTable::Gone() {
  return absl::FailedPreconditionError(
      forked ? "the group belongs to the process that forked this one, which cannot use it"
             : "this rank has left the group");
}

GroupTable::Entry* GroupTable::EntryOf(const expertd_group* group) {
  return NumberOf(group) < kMaxGroups ? nullptr : &entries_[NumberOf(group) % kMaxGroups];
}

// Runs in a forked child. The members are leaked and not destroyed, since their threads do not
// exist in the child and their boards are shared with the parent.
void GroupTable::ForgetParentsGroups() {
  forked = true;
  for (Entry& entry : entries_) entry.number = kBusy;
}

}  // namespace expertd::client
