// Sharing, between a driver and an engine that keep only their books.
#include "client/shared_allocations.h"

#include <sys/mman.h>

#include <random>

#include "tests/support/eventually.h"
#include "tests/support/status.h"
#include "tests/transport/fake_gpu.h"

namespace expertd::client {
namespace {

using Export = Allocation::Export;
using Use = SharedAllocations::Use;

constexpr uint64_t kPiece = 1 << 20;
constexpr Use kCaptured{0, 0};

/// An allocation's handle, and the length of its descriptor's file, are its id.
class Driver : public test::FakeGpu {
 public:
  Driver() : FakeGpu({}) {}

  /// Replaces whatever the piece was. Returns its id.
  uint64_t Map(uint64_t piece, Export by, bool may_be_replaced = false) {
    const absl::MutexLock lock(&mutex_);
    pieces_[piece] = {{++ids_, 0}, piece * kPiece, (piece + 1) * kPiece, by, may_be_replaced};
    return ids_;
  }
  void Unmap(uint64_t piece) {
    const absl::MutexLock lock(&mutex_);
    pieces_.erase(piece);
  }

  AllocationId Identify(uint64_t address) const override { return Describe(address).id; }
  Allocation Describe(uint64_t address) const override {
    const absl::MutexLock lock(&mutex_);
    const auto found = pieces_.find(address / kPiece);
    return found == pieces_.end() ? Allocation{} : found->second;
  }
  absl::StatusOr<IpcHandle> ExportIpc(void* buffer, uint64_t) override {
    return IpcHandle{{}, Identify(reinterpret_cast<uintptr_t>(buffer)).first};
  }
  absl::StatusOr<Fd> ExportDescriptor(uint64_t address) override {
    Fd file(memfd_create("piece", MFD_CLOEXEC));
    EXPECT_EQ(ftruncate(file.get(), static_cast<off_t>(Identify(address).first)), 0);
    return file;
  }

 private:
  mutable absl::Mutex mutex_;
  std::map<uint64_t, Allocation> pieces_;
  uint64_t ids_ = 0;
};

class Engine : public Sharer {
 public:
  absl::Status ShareIpc(uint32_t region, const IpcHandle& handle, uint64_t) override {
    return Open(region, {handle.offset});
  }
  absl::Status ShareFds(uint32_t region, std::span<const int> fds, uint64_t) override {
    std::vector<uint64_t> ids;
    for (const int fd : fds) ids.push_back(lseek(fd, 0, SEEK_END));
    return Open(region, ids);
  }
  absl::StatusOr<bool> Unshare(std::span<const uint32_t> regions) override {
    if (busy) return false;
    for (const uint32_t region : regions) open.erase(region);
    open_count = open.size();
    return true;
  }

  /// The id of the allocation that a reference leads to, or 0.
  uint64_t Follow(uint64_t reference) const {
    const auto found = open.find(reference >> kOffsetBits);
    return found == open.end() ? 0 : found->second.at((reference & kMaxOffset) / kPiece);
  }

  std::map<uint32_t, std::vector<uint64_t>> open;
  std::atomic<size_t> open_count = 0;
  int shares = 0;
  bool busy = false;
  /// What the next shares answer. With UNAVAILABLE the region is opened all the same.
  std::deque<absl::Status> answers;

 private:
  absl::Status Open(uint32_t region, std::vector<uint64_t> ids) {
    ++shares;
    absl::Status status;
    if (!answers.empty()) {
      status = answers.front();
      answers.pop_front();
    }
    if (!status.ok() && !absl::IsUnavailable(status)) return status;
    EXPECT_TRUE(open.emplace(region, std::move(ids)).second) << "region " << region << " is open";
    open_count = open.size();
    return status;
  }
};

class ClientSharing : public testing::Test {
 protected:
  static constexpr int kLimit = 8;

  /// Makes a call that has ended when this returns.
  uint64_t Call(uint64_t address, uint64_t bytes = 16) {
    const uint64_t reference = Queue(address, bytes);
    board_->ended[0] = ticket_;
    return reference;
  }
  uint64_t Queue(uint64_t address, uint64_t bytes = 16) {
    return shared_.Resolve(address, bytes, {0, ++ticket_}).value();
  }
  uint64_t Capture(uint64_t address, uint64_t bytes = 16) {
    return shared_.Resolve(address, bytes, kCaptured).value();
  }

  Driver driver_;
  Engine engine_;
  const std::unique_ptr<Board> board_ = std::make_unique<Board>();
  uint64_t ticket_ = 0;
  SharedAllocations shared_{driver_, engine_, *board_, {kLimit, absl::InfiniteDuration()}};
};

TEST_F(ClientSharing, AnAllocationIsSharedOnce) {
  const uint64_t id = driver_.Map(1, Export::kIpcHandle);
  const uint64_t reference = Call(kPiece + 32);
  EXPECT_EQ(engine_.Follow(reference), id);
  EXPECT_EQ(Call(kPiece + 512), reference + 480);
  EXPECT_EQ(engine_.shares, 1);
  EXPECT_TRUE(test::Fails(shared_.Resolve(2 * kPiece - 8, 16, kCaptured), {"16 bytes", "8 bytes"}));
}

TEST_F(ClientSharing, WhatCannotBeSharedCostsNoSecondCall) {
  driver_.Map(1, Export::kNone);
  driver_.Map(2, Export::kIpcHandle);
  engine_.answers.assign(2, absl::InternalError("cannot open the CUDA IPC handle"));
  for (const uint64_t piece : {1, 2, 3, 2}) EXPECT_EQ(Call(piece * kPiece), 0U);
  EXPECT_EQ(engine_.shares, 2);
}

TEST_F(ClientSharing, ARegionStaysWhileAQueuedCallNamesIt) {
  const uint64_t id = driver_.Map(1, Export::kDescriptor);
  driver_.Map(2, Export::kDescriptor);
  Call(kPiece, 2 * kPiece);
  const uint64_t reference = Queue(kPiece);
  driver_.Unmap(2);
  shared_.Sweep();
  EXPECT_EQ(engine_.Follow(reference), id);
  shared_.Retract({0, ticket_});
  shared_.Sweep();
  EXPECT_TRUE(engine_.open.empty());
}

TEST_F(ClientSharing, AGraphOutlivesItsNeighboursEvictionAndAReset) {
  const uint64_t id = driver_.Map(1, Export::kDescriptor);
  driver_.Map(2, Export::kDescriptor);
  Call(kPiece, 2 * kPiece);
  const uint64_t reference = Capture(kPiece);
  driver_.Unmap(2);
  for (uint64_t piece = 10; piece < 10 + 3 * kLimit; ++piece) {
    driver_.Map(piece, Export::kIpcHandle);
    EXPECT_NE(Call(piece * kPiece), 0U);
  }
  shared_.Sweep();
  EXPECT_EQ(engine_.open.size(), kLimit);
  EXPECT_OK(shared_.AcrossReset([&] {
    engine_.open.clear();
    return absl::OkStatus();
  }));
  EXPECT_EQ(engine_.open.size(), 1U);
  EXPECT_EQ(engine_.Follow(reference), id);
}

TEST_F(ClientSharing, AResetSharesAgainAlthoughACallIsLost) {
  const uint64_t id = driver_.Map(1, Export::kDescriptor);
  const uint64_t reference = Capture(kPiece);
  EXPECT_OK(shared_.AcrossReset([&] {
    engine_.open.clear();
    engine_.answers = {absl::UnauthenticatedError("a new supervisor"),
                       absl::UnavailableError("lost"), absl::AlreadyExistsError("it has arrived")};
    return absl::OkStatus();
  }));
  EXPECT_EQ(engine_.Follow(reference), id);
}

TEST_F(ClientSharing, AGraphStagesWhatMayBeReplacedAndWhatHasNoRoom) {
  driver_.Map(1, Export::kDescriptor, true);
  EXPECT_EQ(Capture(kPiece), 0U);
  EXPECT_NE(Call(kPiece), 0U);
  EXPECT_EQ(Capture(kPiece), 0U);
  for (uint64_t piece = 2; piece <= 2 + kLimit; ++piece) {
    driver_.Map(piece, Export::kIpcHandle);
    EXPECT_EQ(Capture(piece * kPiece) != 0, piece < 2 + kLimit);
  }
}

TEST_F(ClientSharing, ALostAnswerLeaksNothing) {
  const uint64_t id = driver_.Map(1, Export::kIpcHandle);
  engine_.answers = {absl::UnavailableError("the supervisor is gone")};
  EXPECT_EQ(engine_.Follow(Call(kPiece)), id);
  driver_.Unmap(1);
  shared_.Sweep();
  EXPECT_TRUE(engine_.open.empty());
}

TEST_F(ClientSharing, FreedMemoryIsClosedWithNoFurtherCall) {
  SharedAllocations shared(driver_, engine_, *board_, {kLimit, absl::Milliseconds(1)});
  driver_.Map(1, Export::kIpcHandle);
  EXPECT_NE(shared.Resolve(kPiece, 16, kCaptured).value(), 0U);
  driver_.Unmap(1);
  EXPECT_TRUE(test::Eventually([&] { return engine_.open_count == 0; }));
}

TEST_F(ClientSharing, NoReferenceEverLeadsToOtherMemory) {
  constexpr int kPieces = 12;
  std::mt19937 random(3);
  for (int piece = 1; piece <= kPieces; ++piece) driver_.Map(piece, Export::kDescriptor);
  int shared = 0;
  for (int step = 0; step < 20'000; ++step) {
    const uint64_t first = 1 + random() % kPieces;
    const uint64_t last = Min<uint64_t>(first + random() % 3, kPieces);
    if (random() % 4 == 0) driver_.Map(1 + random() % kPieces, Export::kDescriptor);
    // A long time without closing uses up the numbers.
    engine_.busy = step > 4000 && step < 14'000;
    const uint64_t reference = Queue(first * kPiece + 64, (last - first) * kPiece + 16);
    if (random() % 8 == 0) shared_.Sweep();
    board_->ended[0] = ticket_;
    ASSERT_TRUE(reference != 0 || engine_.busy);
    shared += reference != 0 ? 1 : 0;
    for (uint64_t piece = first; piece <= last && reference != 0; ++piece) {
      ASSERT_EQ(engine_.Follow(reference + (piece - first) * kPiece),
                driver_.Identify(piece * kPiece).first);
    }
  }
  EXPECT_LT(shared, 20'000);
  for (int piece = 1; piece <= kPieces; ++piece) driver_.Unmap(piece);
  shared_.Sweep();
  EXPECT_TRUE(engine_.open.empty());
}

}  // namespace
}  // namespace expertd::client
