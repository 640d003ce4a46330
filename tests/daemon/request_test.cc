#include <sys/mman.h>

#include <csignal>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/abi/board.h"
#include "proto/fd_socket.h"
#include "tests/daemon/fixture.h"
#include "tests/support/eventually.h"

namespace expertd::test {
namespace {

constexpr char kPing[] = "command { operation: OPERATION_PING } wait: true ";

class RequestTest : public PlacedTest {
 protected:
  void SetUp() override {
    ASSERT_NO_FATAL_FAILURE(PlacedTest::SetUp());
    ASSERT_OK_AND_ASSIGN(
        ranks_, JoinAll("g", 2, Placed(absl::StrCat("protocol_version: ", kProtocolVersion))));
  }
  /// Whatever a test has sent, the group still works.
  void TearDown() override {
    EXPECT_TRUE(Meet(ranks_));
    PlacedTest::TearDown();
  }

  template <class Request>
  auto Call(const std::string& text = "") {
    return ranks_[0].Call<Request>(text);
  }
  absl::StatusOr<v1::LaunchResponse> Launch(const std::string& text) {
    return Call<v1::LaunchRequest>(text);
  }

  /// Returns the token against which `fd` went to the daemon.
  absl::StatusOr<std::string> Deposit(const Fd& fd) {
    EXPERTD_ASSIGN_OR_RETURN(const auto created, Call<v1::CreateFdTokenRequest>());
    EXPERTD_RETURN_IF_ERROR(DepositFds(socket(), created.fd_token(), std::array{fd.get()}));
    return created.fd_token();
  }
  static std::string ByToken(const std::string& token, int bytes = 4096) {
    return absl::StrFormat("fd_token: '%s' bytes: %d", token, bytes);
  }

  static Fd NewPage() {
    Fd file(memfd_create("buffer", MFD_CLOEXEC | MFD_ALLOW_SEALING));
    EXPECT_EQ(ftruncate(file.get(), 4096), 0);
    return file;
  }
  static std::string Peek(const Fd& file, uint64_t offset, size_t bytes) {
    std::string data(bytes, '?');
    EXPECT_EQ(pread(file.get(), data.data(), bytes, static_cast<off_t>(offset)), bytes);
    return data;
  }

  std::vector<Rank> ranks_;
};
EXPERTD_IN_BOTH_PLACEMENTS(RequestTest);

TEST_P(RequestTest, TheFdSocketGivesWindowsAndBoardOnce) {
  const v1::JoinResponse& joined = ranks_[1].joined;
  EXPECT_TRUE(Fails(FetchGroupFds(socket(), joined.session()), Code::kUnauthenticated));
  ASSERT_OK_AND_ASSIGN(const GroupFds fds, FetchGroupFds(socket(), joined.fd_token()));
  EXPECT_TRUE(Fails(FetchGroupFds(socket(), joined.fd_token()), Code::kUnauthenticated));

  ASSERT_OK(Launch(absl::StrCat(kPing, "writes { buffer { region: 1 offset: 8 } data: 'abc' }")));
  ASSERT_EQ(fds.windows.size(), 2);
  EXPECT_EQ(Peek(fds.windows[0], joined.layout().heap_offset() + 8, 3), "abc");
  EXPECT_EQ(Peek(fds.windows[1], joined.layout().heap_offset() + 8, 3), std::string(3, '\0'));
  EXPECT_NE(ftruncate(fds.board.get(), 0), 0);
  EXPECT_NE(ftruncate(fds.windows[0].get(), 0), 0);
}

TEST_P(RequestTest, AllocatesAndFrees) {
  ASSERT_OK(Call<v1::AllocateRequest>("bytes: 1"));
  ASSERT_OK_AND_ASSIGN(const auto second, Call<v1::AllocateRequest>("bytes: 1000"));
  EXPECT_EQ(StatusOfRank("g", 0).heap_used_bytes(), 256 + 1024);
  EXPECT_TRUE(Fails(Call<v1::AllocateRequest>("bytes: 8388608"), Code::kResourceExhausted));

  const std::string buffer = "buffer { " + TextOf(second.buffer()) + " }";
  EXPECT_TRUE(Fails(ranks_[1].Call<v1::FreeRequest>(buffer), Code::kNotFound));
  EXPECT_TRUE(Fails(Call<v1::FreeRequest>("buffer { region: 2 }"), {"region 2"}));
  EXPECT_OK(Call<v1::FreeRequest>(buffer));
  EXPECT_EQ(StatusOfRank("g", 0).heap_used_bytes(), 256);
}

TEST_P(RequestTest, RegisteredMemoryIsTheRanksAloneUntilUnregistered) {
  const Fd page = NewPage();
  ASSERT_OK_AND_ASSIGN(const std::string token, Deposit(page));
  ASSERT_OK_AND_ASSIGN(const auto registered, Call<v1::RegisterRequest>(ByToken(token)));
  EXPECT_EQ(StatusOfRank("g", 0).registered_bytes(), 4096);
  const std::string region = absl::StrCat("region: ", registered.region());
  const std::string write = "writes { buffer { " + region + " offset: 4093 } data: 'xyz' }";
  EXPECT_TRUE(Fails(ranks_[1].Call<v1::LaunchRequest>(kPing + write), {"does not exist"}));

  // The write is stuck behind a barrier when Unregister comes, and must still land.
  ASSERT_OK(Launch("command { operation: OPERATION_BARRIER }"));
  ASSERT_OK(Launch("command { operation: OPERATION_PING } " + write));
  auto closed = std::async(std::launch::async, [&] { return Call<v1::UnregisterRequest>(region); });
  EXPECT_EQ(closed.wait_for(std::chrono::milliseconds(100)), std::future_status::timeout);
  ASSERT_OK(ranks_[1].Call<v1::BarrierRequest>());
  ASSERT_OK(closed.get());
  EXPECT_EQ(Peek(page, 4093, 3), "xyz");

  EXPECT_TRUE(Fails(Launch(kPing + write), {"does not exist"}));
  EXPECT_TRUE(Fails(Call<v1::UnregisterRequest>(region), Code::kNotFound));
  EXPECT_EQ(StatusOfRank("g", 0).registered_buffers(), 0);
}

TEST_P(RequestTest, RefusesBadRegistrations) {
  const Fd page = NewPage();
  ASSERT_OK_AND_ASSIGN(const std::string token, Deposit(page));
  EXPECT_TRUE(Fails(DepositFds(socket(), token, std::array{page.get()}), Code::kUnauthenticated));
  EXPECT_TRUE(Fails(ranks_[1].Call<v1::RegisterRequest>(ByToken(token)), {"not this rank's"}));
  EXPECT_TRUE(Fails(Call<v1::RegisterRequest>(ByToken(token, 8192)), {"8192"}));
  EXPECT_TRUE(Fails(Call<v1::RegisterRequest>(ByToken(token)), {"has been used"}));

  ASSERT_OK_AND_ASSIGN(const auto unsent, Call<v1::CreateFdTokenRequest>());
  EXPECT_TRUE(Fails(FetchGroupFds(socket(), unsent.fd_token()), {"1 to 250 descriptors"}));
  EXPECT_TRUE(Fails(Call<v1::RegisterRequest>(ByToken(unsent.fd_token())), {"no descriptor"}));
  for (int i = 0; i < 16; ++i) ASSERT_OK(Deposit(page));
  EXPECT_TRUE(Fails(DepositFds(socket(), unsent.fd_token(), std::array{page.get()}),
                    Code::kUnauthenticated));

  EXPECT_TRUE(Fails(Call<v1::RegisterRequest>("bytes: 1"), {"`ipc` or `fd_token`"}));
  EXPECT_TRUE(Fails(Call<v1::RegisterRequest>("bytes: 1 ipc { handle: 'x' }"), {"64 bytes"}));
  for (const char* region : {"region: 0", "region: 1", "region: 4000000000"}) {
    EXPECT_TRUE(Fails(Call<v1::UnregisterRequest>(region), Code::kNotFound)) << region;
  }
}

TEST_P(RequestTest, SharingWaitsForNoCommandAndClosingGivesWayToOne) {
  const std::array pages = {NewPage(), NewPage()};
  const auto share = [&](int region, int bytes = 8192) -> absl::Status {
    EXPERTD_ASSIGN_OR_RETURN(const auto created, Call<v1::CreateFdTokenRequest>());
    EXPERTD_RETURN_IF_ERROR(DepositFds(socket(), created.fd_token(), Numbers(pages)));
    return Call<v1::ShareRequest>(
               absl::StrCat(ByToken(created.fd_token(), bytes), " region: ", region))
        .status();
  };
  const std::string write =
      "command { operation: OPERATION_PING lane: 1 } wait: true "
      "writes { buffer { region: 1024 offset: 4095 } data: 'xy' }";
  EXPECT_TRUE(Fails(share(2), {"`region`", "1024"}));
  EXPECT_TRUE(Fails(share(kEndOfSharedRegions), {"`region`"}));
  EXPECT_TRUE(Fails(share(1024, 4097), {"2 descriptors", "4097"}));

  // Lane 0 waits for the other rank throughout.
  ASSERT_OK(Launch("command { operation: OPERATION_BARRIER }"));
  ASSERT_OK(share(1024));
  ASSERT_OK(Launch(write));
  EXPECT_EQ(Peek(pages[0], 4095, 1) + Peek(pages[1], 0, 1), "xy");
  EXPECT_FALSE(Call<v1::UnshareRequest>("regions: 1024").value().closed());
  EXPECT_TRUE(Fails(Launch(write), {"does not exist"}));
  EXPECT_TRUE(Fails(share(1024), Code::kAlreadyExists));
  EXPECT_OK(Launch("command { operation: OPERATION_PING lane: 1 } wait: true"));

  ASSERT_OK(ranks_[1].Call<v1::BarrierRequest>());
  ASSERT_OK(Call<v1::QuietRequest>());
  EXPECT_TRUE(Eventually([&] { return Call<v1::UnshareRequest>().value().closed(); }));
  EXPECT_OK(share(1024));
  EXPECT_TRUE(Fails(Call<v1::UnregisterRequest>("region: 1024"), Code::kNotFound));
}

TEST_P(RequestTest, TheDaemonPlacementWarnsOfAWorkerWithoutMps) {
  EXPECT_EQ(ranks_[0].joined.warning(), "");
  const std::string terms = absl::StrCat("time_sliced: true protocol_version: ", kProtocolVersion);
  ASSERT_OK_AND_ASSIGN(const Rank rank, Join(JoinOf("sliced", 0, 1, Placed(terms))));
  EXPECT_EQ(absl::StrContains(rank.joined.warning(), "nvidia-cuda-mps-control"),
            rank.joined.placement() == v1::PLACEMENT_DAEMON);
}

TEST_P(RequestTest, MemoryOutlastsTheSupervisorAndThenTheEngine) {
  const Fd page = NewPage();
  ASSERT_OK_AND_ASSIGN(const std::string token, Deposit(page));
  ASSERT_OK_AND_ASSIGN(const auto registered, Call<v1::RegisterRequest>(ByToken(token)));
  ASSERT_OK_AND_ASSIGN(const auto first, Call<v1::AllocateRequest>("bytes: 256"));
  const auto write = [&](const char* text) {
    return Launch(absl::StrFormat("%s writes { buffer { region: %d } data: '%s' }", kPing,
                                  registered.region(), text));
  };

  daemon_->Kill();
  ASSERT_OK(daemon_->Restart({}));
  for (Rank& rank : ranks_) rank.stub = std::make_unique<Stub>(socket());
  ASSERT_OK(write("one"));
  EXPECT_EQ(Peek(page, 0, 3), "one");
  ASSERT_OK_AND_ASSIGN(const auto second, Call<v1::AllocateRequest>("bytes: 256"));
  EXPECT_NE(second.buffer().offset(), first.buffer().offset());

  const pid_t engine = StatusOfRank("g", 0).engine_pid();
  ASSERT_GT(engine, 0);
  kill(engine, SIGKILL);
  ASSERT_TRUE(Reaches("g", 0, v1::RANK_STATE_ENGINE_LOST));
  std::vector<std::future<absl::Status>> resets;
  for (const Rank& rank : ranks_) {
    resets.push_back(
        std::async(std::launch::async, [&rank] { return rank.Call<v1::ResetRequest>().status(); }));
  }
  for (auto& reset : resets) ASSERT_OK(reset.get());
  ASSERT_OK(write("two"));
  EXPECT_EQ(Peek(page, 0, 3), "two");
}

TEST_P(RequestTest, RefusesBadRecoveryCalls) {
  EXPECT_TRUE(Fails(Call<v1::ResetRequest>("wait_ms: -1"), Code::kInvalidArgument, {"`wait_ms`"}));
  EXPECT_TRUE(Fails(Call<v1::MaskRankRequest>(), Code::kFailedPrecondition, {"policy fail"}));
  ASSERT_OK_AND_ASSIGN(const Rank masking, Join(JoinOf("m", 0, 1, "policy: POLICY_MASK")));
  EXPECT_TRUE(
      Fails(masking.Call<v1::MaskRankRequest>("rank: 1"), Code::kInvalidArgument, {"`rank` is 1"}));
}

TEST_P(RequestTest, RefusesBadCommands) {
  const auto count = [&](const std::string& fields) {
    return Launch("command { operation: OPERATION_COUNT tokens: 4 " + fields +
                  " shape { hidden: 8 experts: 2 topk: 1 } source_counts { region: 1 } }");
  };
  EXPECT_TRUE(Fails(Launch(""), Code::kInvalidArgument));
  EXPECT_TRUE(Fails(Call<v1::BarrierRequest>("lane: 2"), Code::kInvalidArgument, {"lane"}));
  EXPECT_TRUE(Fails(Launch(absl::StrCat(kPing, "sms: -1")), {"`sms`"}));
  EXPECT_TRUE(Fails(count(""), {"ids"}));
  EXPECT_TRUE(Fails(count("ids { region: 7 }"), {"ids", "7"}));
  EXPECT_TRUE(Fails(count("ids { region: 65537 }"), {"ids", "65537"}));
  EXPECT_TRUE(Fails(count("ids { region: 1 offset: 8388600 }"), {"ids"}));
  EXPECT_TRUE(Fails(count("ids { region: 1 offset: 281474976710656 }"), {"ids", "offset"}));
  EXPECT_TRUE(Fails(Stub(socket()).Call(With<v1::QuietRequest>("session: 'guess'")),
                    Code::kUnauthenticated));
}

TEST_P(RequestTest, ARefusedLaunchWritesNothing) {
  const std::string good = absl::StrCat(kPing, "writes { buffer { region: 1 } data: 'no' } ");
  EXPECT_TRUE(Fails(Launch(good + "writes { buffer { region: 1 offset: 8388607 } data: 'xy' }"),
                    Code::kOutOfRange, {"`writes[1]`", "8388607"}));
  EXPECT_TRUE(
      Fails(Launch(good + "reads { buffer { region: 1 offset: 2 } bytes: 18446744073709551615 }"),
            Code::kOutOfRange, {"`reads[0]`"}));
  EXPECT_TRUE(Fails(Launch(good + "reads { buffer { region: 1 } bytes: 3145729 }"), {"3145728"}));
  EXPECT_TRUE(Fails(Launch(good + "wait: false reads { buffer { region: 1 } }"), {"`wait`"}));

  ASSERT_OK_AND_ASSIGN(
      const auto read,
      Launch(absl::StrCat(kPing, "reads { buffer { region: 1 } bytes: 3145728 }")));
  EXPECT_TRUE(read.reads(0) == std::string(3145728, '\0'));
}

TEST_P(RequestTest, ALanesQueueIsBoundedAndSparesTheOtherLane) {
  ASSERT_OK(Launch("command { operation: OPERATION_BARRIER }"));
  for (int i = 1; i < 256; ++i) ASSERT_OK(Launch("command { operation: OPERATION_PING }"));
  EXPECT_TRUE(Fails(Launch(kPing), Code::kResourceExhausted, {"lane 0", "256"}));
  EXPECT_OK(Launch("command { operation: OPERATION_PING lane: 1 } wait: true"));
  ASSERT_OK(ranks_[1].Call<v1::BarrierRequest>());
  ASSERT_OK_AND_ASSIGN(const auto quiet, Call<v1::QuietRequest>());
  EXPECT_FALSE(quiet.has_failure());
}

}  // namespace
}  // namespace expertd::test
