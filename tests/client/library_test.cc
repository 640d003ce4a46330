// libexpertd against a real daemon. This program links the full messages too, as a user's may.

#include <sys/mman.h>

#include <bit>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <future>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "base/fd.h"
#include "kernels/abi/limits.h"
#include "tests/client/allocations.h"
#include "tests/client/library.h"
#include "tests/support/eventually.h"
#include "tests/support/status.h"
#include "tests/support/stranger.h"

namespace expertd::test {
namespace {

using absl::StatusCode;

constexpr expertd_shape kShape = {.hidden = 8, .experts = 2, .topk = 1};

TEST_F(ClientLibrary, MissingDaemonIsReportedByPathAfterTheTimeout) {
  ASSERT_OK(daemon_->Stop());
  options_.timeout_ms = 200;
  const absl::Time start = absl::Now();
  EXPECT_TRUE(Fails(Group::Join(options_), StatusCode::kUnavailable, {daemon_->socket(), "200ms"}));
  EXPECT_GE(absl::Now() - start, absl::Milliseconds(200));
}

TEST_F(ClientLibrary, PathThatCannotBecomeASocketFailsAtOnce) {
  const std::string path = daemon_->socket() + "/below";
  options_.socket = path.c_str();
  EXPECT_TRUE(Fails(Group::Join(options_), {"cannot connect", path}));
}

TEST_F(ClientLibrary, JoinWaitsForALateDaemon) {
  const std::string late = daemon_->socket() + ".late";
  options_.socket = late.c_str();
  auto joined = std::async(std::launch::async, Group::Join, options_);
  ASSERT_EQ(joined.wait_for(std::chrono::milliseconds(200)), std::future_status::timeout);
  std::filesystem::create_symlink(daemon_->socket() + ".fd", late + ".fd");
  std::filesystem::create_symlink(daemon_->socket(), late);
  EXPECT_OK(joined.get());
}

/// The daemon's folder is open to all, as /tmp is, and another user takes a socket's place.
class ClientAndStranger : public ClientLibrary {
 protected:
  void SetUp() override {
    if (geteuid() != 0) GTEST_SKIP() << "only root can listen as another user";
    ClientLibrary::SetUp();
    std::filesystem::permissions(std::filesystem::path(daemon_->socket()).parent_path(),
                                 std::filesystem::perms::all | std::filesystem::perms::sticky_bit);
  }
  void TearDown() override { EXPECT_FALSE(HasHeardAnything(stranger_)); }

  static testing::AssertionResult IsRefusal(const absl::Status& status) {
    return Fails(status, StatusCode::kPermissionDenied, {"uid 41000", "mode 1777", "/run/expertd"});
  }

  Fd stranger_;
};

TEST_F(ClientAndStranger, JoinIsRefused) {
  stranger_ = ListenAs(kStranger, daemon_->socket());
  EXPECT_TRUE(IsRefusal(Group::Join(options_).status()));
}

TEST_F(ClientAndStranger, NoTokenOrDescriptorGoesToItsFdSocket) {
  ASSERT_OK_AND_ASSIGN(Group group, Group::Join(options_));
  stranger_ = ListenAs(kStranger, daemon_->socket() + ".fd", SOCK_SEQPACKET);
  int buffer = 0;
  EXPECT_TRUE(IsRefusal(group.Register(&buffer, sizeof buffer, STDERR_FILENO)));
  options_.group = "second";
  EXPECT_TRUE(IsRefusal(Group::Join(options_).status()));
}

TEST_F(ClientAndStranger, ItIsNotTakenForASuccessor) {
  ASSERT_OK_AND_ASSIGN(Group group, Group::Join(options_));
  daemon_->Kill();
  stranger_ = ListenAs(kStranger, daemon_->socket());
  EXPECT_TRUE(IsRefusal(group.Allocate(1).status()));
  EXPECT_TRUE(IsRefusal(ToStatus(expertd_reset(group.get(), 0))));

  std::filesystem::remove(daemon_->socket());
  ASSERT_OK(daemon_->Restart({}));
  EXPECT_OK(group.Allocate(1));
}

TEST_F(ClientLibrary, NameMustBeUtf8) {
  options_.group = "caf\xe9";
  EXPECT_TRUE(Fails(Group::Join(options_), StatusCode::kInvalidArgument, {"`group`", "UTF-8"}));
  options_.group = "caf\xc3\xa9";
  EXPECT_OK(Group::Join(options_));
}

TEST_F(ClientLibrary, NullArgumentsAreNamed) {
  ASSERT_OK_AND_ASSIGN(const Group member, Group::Join(options_));
  expertd_group* group = member.get();
  expertd_group* joined = group;
  uint64_t bytes = 0;
  const auto names = [](expertd_code code, const std::string& name) {
    return Fails(ToStatus(code), StatusCode::kInvalidArgument, {"`" + name + "` is NULL"});
  };
  EXPECT_TRUE(names(expertd_join(nullptr, &joined), "options"));
  EXPECT_EQ(joined, nullptr);
  EXPECT_TRUE(names(expertd_join(&options_, nullptr), "group"));
  EXPECT_TRUE(names(expertd_leave(nullptr), "group"));
  EXPECT_TRUE(names(expertd_check(nullptr), "group"));
  EXPECT_TRUE(names(expertd_get_info(group, nullptr), "info"));
  EXPECT_TRUE(names(expertd_slot_bytes(nullptr, 1, &bytes), "shape"));
  EXPECT_TRUE(names(expertd_handle_bytes(&kShape, 1, 1, 1, nullptr), "bytes"));
  EXPECT_TRUE(names(expertd_staging_bytes(&kShape, 1, 1, 1, nullptr), "bytes"));
  EXPECT_TRUE(names(expertd_tally(group, nullptr), "args"));
  EXPECT_TRUE(names(expertd_alloc(group, 1, nullptr), "buffer"));
  EXPECT_TRUE(names(expertd_free(group, nullptr), "buffer"));
  EXPECT_TRUE(names(expertd_register(group, nullptr, 1), "buffer"));
  EXPECT_TRUE(names(expertd_register_fd(group, nullptr, 1, 0), "buffer"));
  EXPECT_TRUE(names(expertd_unregister(group, nullptr), "buffer"));
  EXPECT_TRUE(names(expertd_dispatch(group, nullptr), "args"));
  EXPECT_TRUE(names(expertd_count(group, nullptr), "args"));
  EXPECT_TRUE(names(expertd_combine(group, nullptr), "args"));
  EXPECT_TRUE(names(expertd_barrier(group, nullptr), "launch"));
  EXPECT_TRUE(names(expertd_ping(group, nullptr), "launch"));
}

TEST_F(ClientLibrary, ValuesOutOfRangeAreNamed) {
  ASSERT_OK_AND_ASSIGN(Group group, Group::Join(options_));
  EXPECT_TRUE(Fails(group.Ping({.sms = -1}), {"`sms` is -1"}));
  EXPECT_TRUE(Fails(group.Ping({.sms = 257}), {"`sms` is 257"}));
  EXPECT_TRUE(Fails(group.Barrier({.lane = 2}), {"lane", "2"}));
  EXPECT_TRUE(Fails(group.Barrier({.phase = std::bit_cast<expertd_phase>(4)}), {"phase", "4"}));
  expertd_shape shape = kShape;
  std::memset(&shape.layout, 0xff, sizeof shape.layout);
  EXPECT_TRUE(Fails(group.Count({.shape = shape}), {"layout", "-1"}));
  EXPECT_TRUE(Fails(Group::HandleBytes(shape, 1, 1, 1), {"layout", "-1"}));
  EXPECT_TRUE(Fails(group.Free(&shape), {"`buffer`", "expertd_alloc"}));
  EXPECT_TRUE(Fails(group.Register(&shape, sizeof shape, -1), {"`fd` is -1"}));
  EXPECT_OK(group.Quiet());
  options_.sms = -1;
  EXPECT_TRUE(Fails(Group::Join(options_), {"`sms` is -1"}));
}

TEST_F(ClientLibrary, InfoGivesWhatWasSettled) {
  options_.heap_bytes = 1000;
  options_.sms = 2;
  const auto [first, second] = JoinPair();
  const expertd_group_info info = second.info();
  EXPECT_EQ(info.rank, 1);
  EXPECT_EQ(info.ranks, 2);
  EXPECT_EQ(info.placement, EXPERTD_PLACEMENT_INLINE);
  EXPECT_STRNE(info.placement_reason, "");
  EXPECT_EQ(info.sms, 2);
  EXPECT_EQ(info.slot_bytes, options_.slot_bytes);
  EXPECT_EQ(info.heap_bytes, 1024U);
  EXPECT_GT(info.window_bytes, 8 * info.slot_bytes + info.heap_bytes);
}

TEST_F(ClientLibrary, RanksNeedNotAgreeOnStaging) {
  options_.staging_bytes = kMaxHeapBytes + 1;
  EXPECT_TRUE(Fails(Group::Join(options_), StatusCode::kInvalidArgument, {"`staging_bytes`"}));
  options_.staging_bytes = 8192;
  options_.ranks = 2;
  auto other = std::async(std::launch::async, Group::Join, options_);
  options_.rank = 1;
  options_.placement = EXPERTD_PLACEMENT_DAEMON;
  const absl::StatusOr<Group> ours = Group::Join(options_);
  EXPECT_OK(ours);
  EXPECT_OK(other.get());
}

struct Way {
  const char* name;
  expertd_placement placement;
  expertd_entry entry;
};

void PrintTo(const Way& way, std::ostream* out) { *out << way.name; }

class ClientWay : public ClientLibrary, public testing::WithParamInterface<Way> {
 protected:
  ClientWay() {
    options_.placement = GetParam().placement;
    options_.entry = GetParam().entry;
  }

  bool by_doorbell() const { return options_.entry == EXPERTD_ENTRY_DOORBELL; }
};

INSTANTIATE_TEST_SUITE_P(
    All, ClientWay,
    testing::Values(Way{"Inline", EXPERTD_PLACEMENT_INLINE, EXPERTD_ENTRY_DOORBELL},
                    Way{"Daemon", EXPERTD_PLACEMENT_DAEMON, EXPERTD_ENTRY_DOORBELL},
                    Way{"Grpc", EXPERTD_PLACEMENT_AUTO, EXPERTD_ENTRY_GRPC}));

TEST_P(ClientWay, OnlyTheGrpcEntryAllocatesOrNeedsTheSupervisor) {
  ASSERT_OK_AND_ASSIGN(Group group, Group::Join(options_));
  const Fd file(memfd_create("ids", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  ASSERT_EQ(ftruncate(file.get(), 4096), 0);
  void* ids = mmap(nullptr, 4096, PROT_READ, MAP_SHARED, file.get(), 0);
  const absl::Cleanup unmap = [ids] { munmap(ids, 4096); };
  ASSERT_OK(group.Register(ids, 4096, file.get()));
  ASSERT_OK_AND_ASSIGN(void* memory, group.Allocate(8));
  auto* counts = static_cast<int32_t*>(memory);
  expertd_dispatch_args args = {.shape = kShape, .tokens = 3, .ids = ids, .expert_counts = counts};
  ASSERT_OK(group.Count(args));

  if (by_doorbell()) {
    ASSERT_EQ(kill(daemon_->pid(), SIGSTOP), 0);
  }
  args.tokens = 5;
  const uint64_t before = AllocationsOfThisThread();
  absl::Status status = group.Count(args);
  status.Update(group.Quiet());
  const uint64_t allocations = AllocationsOfThisThread() - before;
  kill(daemon_->pid(), SIGCONT);
  EXPECT_OK(status);
  EXPECT_EQ(counts[0], 5);
  EXPECT_EQ(allocations == 0, by_doorbell()) << allocations;
}

TEST_P(ClientWay, StagingGrowsByItselfAndOutlastsAReset) {
  ASSERT_OK_AND_ASSIGN(Group group, Group::Join(options_));
  for (const int tokens : {3, kMaxTokens, 5}) {
    const std::vector<int64_t> ids(tokens, 1);
    std::array<int32_t, 2> counts{};
    expertd_dispatch_args args = {.shape = kShape, .tokens = tokens, .ids = ids.data()};
    args.shape.max_tokens = 0;
    args.id_type = EXPERTD_IDS_INT64;
    args.expert_counts = counts.data();
    EXPECT_OK(group.Count(args));
    EXPECT_OK(group.Quiet());
    EXPECT_EQ(counts, (std::array{0, tokens}));
    if (tokens == kMaxTokens) {
      EXPECT_OK(group.Reset());
    }
  }
}

/// The counts and the handle lie in the heap, and the rest on the stack.
TEST_P(ClientWay, StagedCallsMixMemoriesAndSpareUnusedRows) {
  using Rows = std::array<std::array<uint16_t, 8>, 3>;
  ASSERT_OK_AND_ASSIGN(options_.staging_bytes, Group::StagingBytes(kShape, 1, 3, 3));
  ASSERT_OK_AND_ASSIGN(Group group, Group::Join(options_));
  alignas(16) const Rows x = {{{0x3f80}, {0x4000}, {0x4040}}};
  alignas(16) Rows out = {{{7}, {7}, {7}}};
  alignas(16) Rows back = out;
  std::array<int32_t, 3> ids = {1, -1, 0};
  expertd_dispatch_args args = {.shape = kShape, .tokens = 3, .capacity = 3, .x = &x, .ids = &ids};
  args.out = &out;
  ASSERT_OK_AND_ASSIGN(args.handle, group.Allocate(Group::HandleBytes(kShape, 1, 3, 3).value()));
  args.source_counts = static_cast<int32_t*>(group.Allocate(4).value());
  ASSERT_OK(group.Barrier());

  const uint64_t before = AllocationsOfThisThread();
  absl::Status status = group.Dispatch(args);
  status.Update(group.Combine({.shape = kShape,
                               .tokens = 3,
                               .capacity = 3,
                               .handle = args.handle,
                               .x = &out,
                               .out = &back}));
  status.Update(group.Quiet());
  EXPECT_EQ(AllocationsOfThisThread() == before, by_doorbell());
  EXPECT_OK(status);
  EXPECT_EQ(*args.source_counts, 2);
  EXPECT_EQ(out, (Rows{x[0], x[2], {7}}));
  EXPECT_EQ(back, (Rows{x[0], {}, x[2]}));

  out = {};
  ids[1] = 2;
  EXPECT_OK(group.Dispatch(args));
  EXPECT_TRUE(Fails(group.Quiet(), {"dispatch", "token 1"}));
  EXPECT_EQ(out, Rows{});
}

TEST_P(ClientWay, FailureComesOnceAndFromQuiet) {
  options_.timeout_ms = 2000;
  options_.first_sequence = 41;
  auto [group, absent] = JoinPair();
  EXPECT_OK(group.Barrier({.lane = 1}));
  EXPECT_TRUE(Fails(group.Quiet(), StatusCode::kDeadlineExceeded,
                    {"\"test\"", "rank 1", "pid " + std::to_string(getpid())}));
  const expertd_error& error = *expertd_last_error();
  EXPECT_STREQ(error.operation, "barrier");
  EXPECT_EQ(error.lane, 1);
  EXPECT_EQ(error.rank, 1);
  EXPECT_EQ(error.sequence, 41);
  EXPECT_OK(group.Check());
}

TEST_P(ClientWay, LaneDoesNotWaitForTheOther) {
  auto pair = JoinPair();
  auto waiting = std::async(std::launch::async, [&] { return pair.first.Barrier({.lane = 1}); });
  ASSERT_TRUE(Eventually([&] { return StatusOfRank(0).lanes(1).has_waiting_for(); }));
  EXPECT_OK(pair.first.Ping());
  EXPECT_OK(pair.first.Quiet());
  EXPECT_OK(pair.second.Barrier({.lane = 1}));
  EXPECT_OK(waiting.get());
  EXPECT_OK(pair.first.Quiet());
}

TEST_P(ClientWay, LeaveCancelsAnotherThreadsWait) {
  auto [group, absent] = JoinPair();
  const expertd_launch launch{};
  auto waiting = std::async(std::launch::async, expertd_barrier, group.get(), &launch);
  ASSERT_TRUE(Eventually([&] { return StatusOfRank(0).lanes(0).has_waiting_for(); }));
  const absl::Time start = absl::Now();
  EXPECT_OK(group.Leave());
  EXPECT_EQ(waiting.get(), EXPERTD_OK);
  EXPECT_LT(absl::Now() - start, absl::Milliseconds(options_.timeout_ms) / 2);
  EXPECT_EQ(StatusOfRank(0).state(), v1::RANK_STATE_LEFT);
}

TEST_P(ClientWay, CallsFailOnceTheEngineIsLost) {
  ASSERT_OK_AND_ASSIGN(Group group, Group::Join(options_));
  const pid_t engine = StatusOfRank(0).engine_pid();
  ASSERT_GT(engine, 0);
  ASSERT_EQ(kill(engine, SIGKILL), 0);
  ASSERT_TRUE(Eventually([&] { return !group.Check().ok(); }));
  EXPECT_TRUE(Fails(group.Ping(), StatusCode::kUnavailable, {"engine", "rank 0", "\"test\""}));
  EXPECT_TRUE(Fails(group.Quiet(), StatusCode::kUnavailable, {"engine"}));
  EXPECT_OK(group.Leave());
}

TEST_P(ClientWay, CallsFailOnceTheDaemonHasStopped) {
  ASSERT_OK_AND_ASSIGN(Group group, Group::Join(options_));
  ASSERT_OK(daemon_->Stop());
  EXPECT_TRUE(Fails(group.Ping(), {"daemon"}));
  EXPECT_TRUE(Fails(group.Allocate(1), StatusCode::kUnavailable, {daemon_->socket()}));
  EXPECT_TRUE(Fails(group.Leave(), StatusCode::kUnavailable, {daemon_->socket()}));
}

}  // namespace
}  // namespace expertd::test
