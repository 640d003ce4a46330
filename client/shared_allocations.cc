#include "client/shared_allocations.h"

#include <algorithm>
#include <bit>

#include "absl/strings/str_format.h"
#include "kernels/abi/atomics.h"

namespace expertd::client {
namespace {

/// Region numbers reserved for staging areas, which need a new one each time they double.
constexpr size_t kSpareNumbers = 64;

/// A supervisor's restart loses the calls under way, which may or may not have taken effect.
constexpr int kAttempts = 3;

bool WasLost(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsUnauthenticated(status);
}

/// Retries `share` under a fixed region number, which a graph or a staging area already refers to.
absl::Status Insist(absl::FunctionRef<absl::Status()> share) {
  absl::Status status = share();
  for (int attempt = 1; attempt < kAttempts && WasLost(status); ++attempt) {
    status = share();
    if (absl::IsAlreadyExists(status)) return absl::OkStatus();
  }
  return status;
}

/// Whether an error is about the memory, and not about reaching the engine.
bool IsAboutMemory(const absl::Status& status) {
  return absl::IsInvalidArgument(status) || absl::IsInternal(status) ||
         absl::IsFailedPrecondition(status) || absl::IsResourceExhausted(status);
}

}  // namespace

SharedAllocations::SharedAllocations(Backend& backend, Sharer& sharer, const Board& board,
                                     Limits limits)
    : backend_(backend), sharer_(sharer), board_(board), limits_(limits) {
  for (uint32_t region = kFirstSharedRegion; region < kEndOfSharedRegions; ++region)
    free_.push_back(region);
}

SharedAllocations::~SharedAllocations() {
  stopping_.Notify();
  if (sweeper_.joinable()) sweeper_.join();
}

absl::StatusOr<uint64_t> SharedAllocations::Resolve(uint64_t address, uint64_t bytes, Use use) {
  const AllocationId id = backend_.Identify(address);
  if (id == AllocationId{}) return 0;
  if (const std::optional<uint64_t> reference = Find(address, bytes, id, use)) return *reference;
  EXPERTD_ASSIGN_OR_RETURN(Entry entry, Survey(address, bytes));
  if (entry.ids.empty() || (use.ticket == 0 && entry.first.may_be_replaced)) return 0;
  const absl::MutexLock lock(&changing_);
  // The other lane may have shared it meanwhile.
  if (const std::optional<uint64_t> reference = Find(address, bytes, id, use)) return *reference;
  EXPERTD_ASSIGN_OR_RETURN(const bool added, Add(std::move(entry)));
  return added ? Find(address, bytes, id, use).value_or(0) : 0;
}

std::optional<uint64_t> SharedAllocations::Find(uint64_t address, uint64_t bytes, AllocationId id,
                                                Use use) {
  const bool captures = use.ticket == 0;
  const absl::MutexLock lock(&mutex_);
  for (auto [found, end] = index_.equal_range(id); found != end; ++found) {
    Entry& entry = *found->second;
    const uint64_t offset = address - entry.first.begin;
    if (offset >= entry.bytes() || bytes > entry.bytes() - offset) continue;
    const uint64_t first = offset / entry.piece_bytes();
    const uint64_t last = (offset + bytes - 1) / entry.piece_bytes();
    // A region is closed once any of its allocations is freed. So a captured call needs a region of
    // exactly the allocations that it touches, or freeing a neighbour would break the graph.
    bool serves = entry.ids[first] == id && (!captures || last - first + 1 == entry.ids.size());
    for (uint64_t piece = first + 1; serves && piece <= last; ++piece) {
      serves = backend_.Identify(entry.piece_at(piece)) == entry.ids[piece];
    }
    if (!serves) continue;
    entry.last_use = ++uses_;
    // Stage replaceable memory in a graph. A replay does not pass through the library, so the
    // engine would go on using the old memory.
    if (entry.region == 0 || (captures && entry.first.may_be_replaced)) return 0;
    entry.captured |= captures;
    entry.tickets[use.lane] = Max(entry.tickets[use.lane], use.ticket);
    return MakeReference(entry.region, offset);
  }
  return std::nullopt;
}

absl::StatusOr<SharedAllocations::Entry> SharedAllocations::Survey(uint64_t address,
                                                                   uint64_t bytes) const {
  Entry entry{backend_.Describe(address)};
  const Allocation& first = entry.first;
  if (first.by == Allocation::Export::kNone) return entry;
  if (first.by == Allocation::Export::kIpcHandle && bytes > first.end - address) {
    return absl::InvalidArgumentError(
        absl::StrFormat("needs %d bytes, but its allocation ends %d bytes behind its start", bytes,
                        first.end - address));
  }
  if (CeilDiv(address + bytes - first.begin, entry.piece_bytes()) > kMaxRegionPieces) return entry;
  entry.ids = {first.id};
  for (uint64_t next = first.end; next < address + bytes; next += entry.piece_bytes()) {
    const Allocation piece = backend_.Describe(next);
    if (piece.by != first.by || piece.begin != next || piece.end != next + entry.piece_bytes()) {
      return Entry{};
    }
    entry.ids.push_back(piece.id);
    entry.first.may_be_replaced |= piece.may_be_replaced;
  }
  return entry;
}

absl::StatusOr<bool> SharedAllocations::Add(Entry entry) {
  if (!sweeper_.joinable()) {
    sweeper_ = std::thread([this] {
      while (!stopping_.WaitFor(limits_.sweep_every)) Sweep();
    });
  }
  if (free_.size() <= kSpareNumbers) SweepNow();
  if (free_.size() <= kSpareNumbers) return false;
  if (std::ssize(entries_) >= limits_.max_shared && !EvictOne()) return false;
  const auto open = [&](uint32_t region) { return Open(region, entry); };
  absl::StatusOr<uint32_t> region = WithNumber(open);
  if (!region.ok() && IsAboutMemory(region.status())) {
    // The driver may refuse an allocation while the engine still has a freed predecessor open.
    SweepNow();
    if (!closing_.empty()) return false;
    region = WithNumber(open);
  }
  if (!region.ok() && !IsAboutMemory(region.status())) return region.status();
  entry.region = region.value_or(0);
  Entry& added = entries_.emplace_back(std::move(entry));
  const absl::MutexLock lock(&mutex_);
  for (const AllocationId& id : added.ids) index_.emplace(id, &added);
  return true;
}

absl::StatusOr<uint32_t> SharedAllocations::WithNumber(
    absl::FunctionRef<absl::Status(uint32_t)> share) {
  absl::Status status = absl::ResourceExhaustedError("the engine has no region left");
  for (int attempt = 0; attempt < kAttempts && !free_.empty(); ++attempt) {
    const uint32_t region = closing_.emplace_back(free_.front());
    free_.pop_front();
    status = share(region);
    if (status.ok()) {
      closing_.pop_back();
      return region;
    }
    if (!WasLost(status)) break;
  }
  return status;
}

absl::Status SharedAllocations::Open(uint32_t region, const Entry& entry) {
  if (entry.first.by == Allocation::Export::kIpcHandle) {
    EXPERTD_ASSIGN_OR_RETURN(
        const IpcHandle handle,
        backend_.ExportIpc(std::bit_cast<void*>(entry.first.begin), entry.bytes()));
    return sharer_.ShareIpc(region, handle, entry.bytes());
  }
  std::vector<Fd> files;
  for (size_t piece = 0; piece < entry.ids.size(); ++piece) {
    EXPERTD_ASSIGN_OR_RETURN(files.emplace_back(),
                             backend_.ExportDescriptor(entry.piece_at(piece)));
  }
  return sharer_.ShareFds(region, Numbers(files), entry.bytes());
}

absl::StatusOr<uint32_t> SharedAllocations::ShareForGood(Fd file, uint64_t bytes) {
  const absl::MutexLock lock(&changing_);
  const int fd = file.get();
  EXPERTD_ASSIGN_OR_RETURN(const uint32_t region, WithNumber([&](uint32_t number) {
                             return sharer_.ShareFds(number, {&fd, 1}, bytes);
                           }));
  permanent_.push_back({region, std::move(file), bytes});
  return region;
}

void SharedAllocations::Retract(Use use) {
  const absl::MutexLock changing(&changing_);
  const absl::MutexLock lock(&mutex_);
  for (Entries* entries : {&entries_, &withdrawn_}) {
    for (Entry& entry : *entries) {
      entry.tickets[use.lane] = Min(entry.tickets[use.lane], use.ticket - 1);
    }
  }
}

bool SharedAllocations::Lives(const Entry& entry) const {
  for (size_t piece = 0; piece < entry.ids.size(); ++piece) {
    if (backend_.Identify(entry.piece_at(piece)) != entry.ids[piece]) return false;
  }
  return true;
}

bool SharedAllocations::EvictOne() {
  const absl::MutexLock lock(&mutex_);
  const auto oldest = std::ranges::min_element(
      entries_, {}, [](const Entry& entry) { return std::pair(entry.captured, entry.last_use); });
  if (oldest == entries_.end() || oldest->captured) return false;
  Withdraw(oldest);
  return true;
}

void SharedAllocations::Withdraw(Entries::iterator entry) {
  for (const AllocationId& id : entry->ids) {
    auto [found, end] = index_.equal_range(id);
    while (found != end) found = found->second == &*entry ? index_.erase(found) : std::next(found);
  }
  withdrawn_.splice(withdrawn_.end(), entries_, entry);
}

void SharedAllocations::Sweep() {
  const absl::MutexLock lock(&changing_);
  SweepNow();
}

void SharedAllocations::SweepNow() {
  for (auto next = entries_.begin(); next != entries_.end();) {
    const auto entry = next++;
    if (Lives(*entry)) continue;
    const absl::MutexLock lock(&mutex_);
    Withdraw(entry);
  }
  std::erase_if(withdrawn_, [&](const Entry& entry) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    for (int lane = 0; lane < kLanes; ++lane) {
      if (entry.tickets[lane] > LoadRelaxed(board_.ended[lane])) return false;
    }
    if (entry.region != 0) closing_.push_back(entry.region);
    return true;
  });
  // The next sweep tries again after an error.
  if (closing_.empty() || !sharer_.Unshare(closing_).value_or(false)) return;
  free_.insert(free_.end(), closing_.begin(), closing_.end());
  closing_.clear();
}

absl::Status SharedAllocations::AcrossReset(absl::FunctionRef<absl::Status()> reset) {
  const absl::MutexLock changing(&changing_);
  EXPERTD_RETURN_IF_ERROR(reset());
  {
    const absl::MutexLock lock(&mutex_);
    for (auto next = entries_.begin(); next != entries_.end();) {
      const auto entry = next++;
      entry->tickets = {};
      if (!entry->captured || !Lives(*entry)) Withdraw(entry);
    }
  }
  for (const Entry& entry : std::exchange(withdrawn_, {})) {
    if (entry.region != 0) closing_.push_back(entry.region);
  }
  free_.insert(free_.end(), closing_.begin(), closing_.end());
  closing_.clear();
  for (const auto& room : permanent_) {
    EXPERTD_RETURN_IF_ERROR(Insist(
        [&] { return sharer_.ShareFds(room.region, std::array{room.file.get()}, room.bytes); }));
  }
  for (const Entry& entry : entries_) {
    absl::Status opened = Insist([&] { return Open(entry.region, entry); });
    // The next sweep withdraws what another thread has freed meanwhile.
    if (!opened.ok() && Lives(entry)) return opened;
  }
  return absl::OkStatus();
}

}  // namespace expertd::client
