#include "daemon/supervisor/engines/checkpoint.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <fstream>
#include <map>
#include <random>

#include "absl/strings/str_cat.h"
#include "daemon/supervisor/engines/rank_memory.h"
#include "kernels/abi/command.h"
#include "tests/daemon/fixture.h"

namespace expertd::test {
namespace {

/// The bytes that this thread has read and written so far, or -1 where the kernel does not count.
int64_t BytesMoved() {
  std::ifstream counts("/proc/thread-self/io");
  std::string name;
  int64_t read = 0, written = 0;
  return counts >> name >> read >> name >> written ? read + written : -1;
}

class CheckpointTest : public testing::Test {
 protected:
  CheckpointTest() { memory_.Open(uint64_t{1} << 30); }

  /// What a successor would find now.
  wire::SavedMember Inherit() const {
    return Checkpoint(CheckpointFile(Fd(fcntl(checkpoint_.fd(), F_DUPFD_CLOEXEC, 0))))
        .Read()
        .value();
  }

  Checkpoint checkpoint_{CheckpointFile::Create().value()};
  RankMemory memory_{checkpoint_};
};

TEST_F(CheckpointTest, ASuccessorFindsAllThatLivesAfterEveryChange) {
  ASSERT_OK(checkpoint_.SetTerms(With<wire::SavedMember>("session: 's'")));
  std::map<uint64_t, uint64_t> buffers, regions;
  std::mt19937 random(1);
  for (int change = 0; change < 1500; ++change) {
    const uint64_t bytes = 256 * (1 + random() % 9);
    const uint32_t number = random() % 8;
    if (random() % 4 == 0 && regions.erase(number) != 0) {
      ASSERT_OK(memory_.RemoveRegion(number));
    } else if (random() % 4 == 0) {
      RankMemory::Region region;
      region.memory.set_bytes(regions[number] = bytes);
      ASSERT_OK(memory_.AddRegion(number, region));
    } else if (random() % 40 < buffers.size()) {
      const auto buffer = std::next(buffers.begin(), random() % buffers.size());
      ASSERT_OK(memory_.Free(buffers.extract(buffer).key()));
    } else {
      ASSERT_OK_AND_ASSIGN(const uint64_t offset, memory_.Allocate(bytes));
      buffers[offset] = bytes;
    }

    const wire::SavedMember saved = Inherit();
    std::map<uint64_t, uint64_t> found_buffers, found_regions;
    for (int i = 0; i < saved.buffers_size(); i += 2) {
      found_buffers[saved.buffers(i)] = saved.buffers(i + 1);
    }
    for (const auto& one : saved.regions()) found_regions[one.number()] = one.memory().bytes();
    ASSERT_EQ(found_buffers, buffers);
    ASSERT_EQ(found_regions, regions);
    ASSERT_EQ(saved.session(), "s");
  }
}

TEST_F(CheckpointTest, AChangeCostsTheSameHoweverManyBuffersLive) {
  if (BytesMoved() < 0) GTEST_SKIP() << "this kernel does not count a thread's bytes";
  int live = 0;
  for (const int goal : {1000, 16'000}) {
    const int64_t before = BytesMoved();
    const int changes = goal - live;
    for (; live < goal; ++live) ASSERT_OK(memory_.Allocate(1));
    // To write all buffers each time would take several bytes for each.
    EXPECT_LT((BytesMoved() - before) / changes, 100) << live;
  }
}

TEST_F(CheckpointTest, BuffersThatComeAndGoDoNotGrowTheCheckpointFile) {
  for (int round = 0; round < 10'000; ++round) ASSERT_OK(memory_.Free(memory_.Allocate(1).value()));
  struct stat file {};
  ASSERT_EQ(fstat(checkpoint_.fd(), &file), 0);
  EXPECT_LT(file.st_size, 16 << 10);
}

TEST_F(CheckpointTest, AChangeThatCannotBeSavedIsNotMade) {
  ASSERT_OK_AND_ASSIGN(const uint64_t kept, memory_.Allocate(1));
  const std::string path = "/proc/self/fd/" + std::to_string(checkpoint_.fd());
  const Fd read_only(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  ASSERT_GE(dup2(read_only.get(), checkpoint_.fd()), 0);
  EXPECT_TRUE(Fails(memory_.Allocate(1), Code::kResourceExhausted));
  EXPECT_TRUE(Fails(memory_.Free(kept), Code::kResourceExhausted));
  v1::RankStatus status;
  memory_.Describe(status);
  EXPECT_EQ(status.heap_used_bytes(), 256);
  EXPECT_EQ(Inherit().buffers_size(), 2);
}

using SuccessorTest = DaemonTest;

TEST_F(SuccessorTest, KeepsEveryBufferThatWasGrantedBeforeAKill) {
  ASSERT_OK_AND_ASSIGN(const Rank rank, Join(JoinOf("g", 0, 1)));
  std::vector<uint64_t> granted;
  std::atomic<bool> many = false;
  std::thread worker([&] {
    for (;; many = granted.size() > 600) {
      const auto answer = rank.Call<v1::AllocateRequest>("bytes: 256");
      if (!answer.ok()) return;
      granted.push_back(answer->buffer().offset());
    }
  });
  EXPECT_TRUE(Eventually([&] { return many.load(); }));
  daemon_->Kill();
  worker.join();
  ASSERT_OK(daemon_->Restart({}));

  for (const uint64_t offset : granted) {
    const std::string buffer = absl::StrCat("region: ", kHeapRegion, " offset: ", offset);
    ASSERT_OK(rank.Call<v1::FreeRequest>("buffer { " + buffer + " }"));
  }
  // The answer to one more may have been lost.
  EXPECT_LE(StatusOfRank("g", 0).heap_used_bytes(), 256);
  EXPECT_OK(rank.Call<v1::LeaveRequest>());
}

}  // namespace
}  // namespace expertd::test
