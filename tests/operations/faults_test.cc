// Faults that break a group. No process is killed: every kernel ends by itself.
#include "tests/operations/cluster_options.h"
#include "tests/operations/suite.h"

namespace expertd::test {
namespace {

constexpr int kCulprit = 1;
/// It also bounds the join, in which engines start and create their CUDA contexts or load their
/// transports.
absl::Duration TimeoutFor(Mode mode) {
  return absl::Seconds((mode.cuda() ? 4 : 2) + (TestNodes() > 1 ? 3 : 0));
}

void ExpectWorkingDevice(Rank& rank) {
  std::vector<uint8_t> bytes(4096);
  ASSERT_OK_AND_ASSIGN(const Mapping memory, rank.device().Allocate(bytes.size()));
  EXPECT_OK(rank.device().Fill(memory.get(), 7, bytes.size(), rank.stream()));
  EXPECT_OK(rank.Copy(bytes.data(), memory.get(), bytes.size()));
  EXPECT_EQ(bytes, std::vector<uint8_t>(4096, 7));
}

/// On a broken group, either the call or the wait for it may bring the error.
absl::Status Outcome(Rank& rank, absl::Status accepted, int lane = 0) {
  accepted.Update(rank.Quiet(lane));
  return accepted;
}

void MissADispatch(Rank& rank, expertd_layout layout) {
  Dispatch earlier(rank, SmallBatch(rank, layout), {.memory = Memory::kHeap});
  EXPECT_OK(earlier.Run());
  EXPECT_TRUE(rank.worker().Meet());
  Dispatch dispatch(rank, SmallBatch(rank, layout, 2), {.memory = Memory::kHeap});
  Combine combine(earlier);
  if (rank.id() != kCulprit) {
    EXPECT_TRUE(Fails(dispatch.Complete(), absl::StatusCode::kDeadlineExceeded,
                      {"dispatch", RankName(kCulprit)}));
    EXPECT_EQ(expertd_last_error()->rank, kCulprit);
    EXPECT_EQ(expertd_last_error()->sequence, 1);
    EXPECT_OK(dispatch.VerifyFailed());
  }
  EXPECT_TRUE(rank.worker().Meet());

  // All ranks are here now, so these would succeed if they waited for their peers.
  EXPECT_TRUE(Fails(Outcome(rank, rank.group().Barrier(rank.launch(1)), 1), {RankName(kCulprit)}));
  EXPECT_TRUE(Fails(Outcome(rank, combine.Issue()), {RankName(kCulprit)}));
  EXPECT_OK(combine.VerifyFailed());
  ExpectWorkingDevice(rank);
}

/// The first group times out in the token layout, and the second, on the same contexts, works at
/// first and then times out in the expert layout.
TEST_P(Faults, APeerThatNeverArrives) {
  const GroupOptions group = {.timeout = TimeoutFor(GetParam())};
  int joins = 0;
  RunGroups(GetParam(), {group, group},
            [&](Rank& rank) { MissADispatch(rank, kLayouts[joins++]); });
}

/// The culprit alone fails its dispatch, and goes on to the next step while its peers combine.
void GiveUpAStepAfterAnOverflow(Rank& rank) {
  const auto step = [&](uint64_t number) { return SmallBatch(rank, EXPERTD_LAYOUT_TOKEN, number); };
  const bool culprit = rank.id() == kCulprit;
  Dispatch first(rank, step(1), {.spare_rows = culprit ? -1 : 0});
  EXPECT_EQ(first.Complete().ok(), !culprit);
  Dispatch second(rank, step(2));
  EXPECT_TRUE(Fails(culprit ? second.Complete() : Combine(first).Complete(), {RankName(kCulprit)}));
  Dispatch third(rank, step(3));
  Dispatch& next = culprit ? third : second;
  EXPECT_TRUE(Fails(Outcome(rank, next.Issue()), {"out of step", RankName(kCulprit)}));
  EXPECT_OK(next.VerifyFailed());
}

TEST_P(Faults, ARankThatSkipsItsCombineAfterAnOverflow) {
  RunGroups(GetParam(), {{.ranks = 3}}, GiveUpAStepAfterAnOverflow);
}

/// The handle's header is sound, and the routing behind it points anywhere.
void CorruptAHandle(Rank& rank, expertd_layout layout) {
  Dispatch dispatch(rank, SmallBatch(rank, layout, 1, 200));
  EXPECT_OK(dispatch.Run());
  // Breaking the group would also fail a peer that is still in the dispatch.
  EXPECT_TRUE(rank.worker().Meet());
  if (rank.id() == kCulprit) {
    const uint64_t sound = dispatch.handle_bytes() / 16;
    EXPECT_OK(rank.device().Fill(static_cast<std::byte*>(dispatch.args().handle) + sound, 0x7e,
                                 dispatch.handle_bytes() - sound, rank.stream()));
  }
  Combine combine(dispatch);
  const absl::Status status = combine.Complete();
  if (rank.id() == kCulprit || !status.ok()) {
    EXPECT_TRUE(Fails(status, {"combine", RankName(kCulprit)}));
    EXPECT_OK(combine.VerifyFailed());
  } else {
    EXPECT_OK(combine.Verify()) << "a peer gets an error or the right result";
  }
  ExpectWorkingDevice(rank);
}

TEST_P(Faults, AHandleWithCorruptRouting) {
  int joins = 0;
  RunGroups(GetParam(), {{.ranks = 2}, {.ranks = 2}},
            [&](Rank& rank) { CorruptAHandle(rank, kLayouts[joins++]); });
}

}  // namespace
}  // namespace expertd::test
