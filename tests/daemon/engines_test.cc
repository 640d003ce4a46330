// Members, their engines and the link between them, without a supervisor around them.

#include <sys/epoll.h>
#include <sys/timerfd.h>

#include <csignal>
#include <filesystem>
#include <thread>

#include "daemon/supervisor/engines/member.h"
#include "proto/convert.h"
#include "tests/daemon/fixture.h"

namespace expertd::test {
namespace {

class LinkTest : public testing::Test {
 protected:
  LinkTest() {
    int ends[2];
    EXPECT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends), 0);
    client_.emplace(Fd(ends[0]), "the engine");
    engine_.emplace(Fd(ends[1]));
  }

  absl::Status Call(size_t bytes, char filler, absl::Duration limit) {
    wire::Request request;
    request.mutable_connect()->add_endpoint_addresses(std::string(bytes, filler));
    return client_->Call(request, {}, limit).status();
  }
  /// Answers the next request, and returns its endpoint address.
  std::string Serve() {
    wire::Request request;
    EXPECT_OK(engine_->Receive(request));
    wire::Reply reply;
    reply.set_id(request.id());
    EXPECT_OK(engine_->Send(reply));
    return request.connect().endpoint_addresses().empty() ? ""
                                                          : request.connect().endpoint_addresses(0);
  }

  /// More than a socket's buffer holds.
  static constexpr size_t kLarge = 4 << 20;
  std::optional<EngineClient> client_;
  std::optional<Link> engine_;
};

TEST_F(LinkTest, ALimitCoversTheSendAndLeavesTheStreamWhole) {
  EXPECT_TRUE(Fails(Call(kLarge, 'a', absl::Milliseconds(20)), Code::kDeadlineExceeded));
  EXPECT_TRUE(Fails(Call(1, 'b', absl::Milliseconds(20)), Code::kDeadlineExceeded));
  auto last = std::async(std::launch::async, [&] { return Call(1, 'c', absl::Minutes(1)); });
  EXPECT_TRUE(Serve() == std::string(kLarge, 'a'));
  EXPECT_EQ(Serve(), "c");
  EXPECT_OK(last.get());
}

TEST_F(LinkTest, ACallWithoutALimitHoldsUpNoOtherAndEndsWithTheLink) {
  auto endless =
      std::async(std::launch::async, [&] { return Call(kLarge, 'a', absl::InfiniteDuration()); });
  ASSERT_EQ(endless.wait_for(std::chrono::milliseconds(100)), std::future_status::timeout);
  EXPECT_TRUE(Fails(Call(1, 'b', absl::Milliseconds(20)), Code::kDeadlineExceeded));
  client_->Close();
  EXPECT_TRUE(Fails(endless.get(), Code::kUnavailable));
}

TEST_F(LinkTest, LargeMessagesOfManyThreadsDoNotMix) {
  std::vector<std::future<absl::Status>> calls;
  for (const char filler : {'a', 'b', 'c', 'd'}) {
    calls.push_back(std::async(std::launch::async,
                               [this, filler] { return Call(1 << 20, filler, absl::Minutes(1)); }));
  }
  for (size_t i = 0; i < calls.size(); ++i) {
    const std::string endpoint_address = Serve();
    EXPECT_TRUE(endpoint_address == std::string(1 << 20, endpoint_address[0]));
  }
  for (auto& call : calls) EXPECT_OK(call.get());
}

/// Stands in for the supervisor: a thread reaps the engines, and counts them.
class MemberTest : public testing::Test {
 protected:
  void Host(const std::string& program) {
    ASSERT_NE(mkdtemp(folder_.data()), nullptr);
    ASSERT_OK_AND_ASSIGN(adoption_sockets_, AdoptionSockets::Open(folder_ + "/s"));
    children_.emplace(Fd(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC)),
                      Fd(epoll_create1(EPOLL_CLOEXEC)), LogLevel::kError, program);
    host_.emplace(EngineHost{settings_, *children_, *adoption_sockets_, "",
                             [this](Member& member, pid_t pid, const std::string&) {
                               EXPECT_GT(pid, 0);
                               ++exits_;
                               member.MarkEngineExited();
                             }});
    reaper_ = std::jthread([this](const std::stop_token& stop) {
      for (; !stop.stop_requested(); absl::SleepFor(absl::Microseconds(200))) children_->Reap();
    });
  }

  void TearDown() override {
    EXPECT_TRUE(Eventually([&] { return children_->empty(); }));
    EXPECT_TRUE(adoption_sockets_->ConnectAll().empty());
    std::filesystem::remove_all(folder_);
  }

  std::shared_ptr<Member> Create() {
    return Member::Create(PlanJoin(JoinOf("g", 0, 1), settings_).value(),
                          std::make_shared<Connection>(ucred{.pid = getpid()}), *host_)
        .value();
  }

  static void End(Member& member) {
    member.Cancel(/*by_worker=*/true);
    member.Dismiss();
    member.AwaitEngineExit();
  }

  std::string folder_ = "/tmp/expertd-XXXXXX";
  Settings settings_;
  std::unique_ptr<AdoptionSockets> adoption_sockets_;
  std::optional<Children> children_;
  std::optional<EngineHost> host_;
  std::atomic<int> exits_ = 0;
  std::jthread reaper_;
};

TEST_F(MemberTest, OneWithoutAnEngineAnswersEveryCall) {
  Host(ProgramPath("expertd"));
  const std::shared_ptr<Member> member = Create();
  EXPECT_TRUE(children_->empty());
  EXPECT_FALSE(member->engine_exited());
  EXPECT_EQ(member->engine_pid(), 0);
  EXPECT_TRUE(member->TakeLinkErrors().empty());
  EXPECT_TRUE(Fails(member->Quiet(), Code::kUnavailable));
  EXPECT_TRUE(Fails(member->Quiesce(absl::Seconds(1)), Code::kUnavailable));
  EXPECT_TRUE(Fails(member->Unregister(2), Code::kUnavailable));
  EXPECT_TRUE(Fails(member->Allocate(1), Code::kResourceExhausted));
  EXPECT_TRUE(Fails(member->Revive({}), Code::kFailedPrecondition));
  v1::RankStatus status;
  member->Describe(status);
  EXPECT_EQ(status.engine_pid(), 0);

  End(*member);
  EXPECT_TRUE(member->CannotWriteWindows());
  EXPECT_TRUE(Fails(member->Open(), Code::kCancelled));
  EXPECT_EQ(exits_, 0);
}

TEST_F(MemberTest, AProcessThatCannotStartHasNoExit) {
  Host("/nowhere/expertd");
  const std::shared_ptr<Member> member = Create();
  EXPECT_TRUE(Fails(member->Open(), {"cannot start an engine"}));
  EXPECT_TRUE(member->engine_exited());
  End(*member);
  EXPECT_EQ(exits_, 0);
}

TEST_F(MemberTest, EachProcessThatEndsAtOnceHasOneExit) {
  Host("/bin/true");
  for (int round = 1; round <= 30; ++round) {
    const std::shared_ptr<Member> member = Create();
    EXPECT_TRUE(Fails(member->Open(), Code::kUnavailable));
    member->AwaitEngineExit();
    ASSERT_EQ(exits_, round);
  }
}

TEST_F(MemberTest, OneMayEndAtAnyMomentOfItsOpen) {
  Host(ProgramPath("expertd"));
  int started = 0;
  for (int round = 0; round < 12; ++round) {
    const std::shared_ptr<Member> member = Create();
    auto opened = std::async(std::launch::async, [&] { return member->Open().status(); });
    absl::SleepFor(absl::Microseconds(20 << round));
    End(*member);
    const absl::Status status = opened.get();
    EXPECT_TRUE(status.ok() || absl::IsCancelled(status) || absl::IsUnavailable(status)) << status;
    EXPECT_TRUE(member->engine_exited());
    started += member->engine_pid() != 0;
    ASSERT_EQ(exits_, started);
  }
}

TEST_F(MemberTest, OfTwoRevivalsOneStartsAnEngineAndBothWaitForIt) {
  Host(ProgramPath("expertd"));
  const std::shared_ptr<Member> member = Create();
  ASSERT_OK(member->Open());
  auto terms = With<wire::Settle>("node_starts: [0, 1] create: true");
  *terms.mutable_layout() = ToProto(member->plan().layout);
  ASSERT_OK_AND_ASSIGN(Fd window, member->Settle(terms));
  ASSERT_OK_AND_ASSIGN(const CheckpointFile checkpoint_file, CheckpointFile::Create());
  const NodeFiles files{checkpoint_file.fd(), {{1}, {std::make_shared<Fd>(std::move(window))}}};
  ASSERT_OK(member->Map(files));
  ASSERT_OK(member->Allocate(256));
  ASSERT_EQ(kill(member->engine_pid(), SIGKILL), 0);
  member->AwaitEngineExit();

  const auto revive = [&] {
    const bool started = member->Revive(files).value();
    EXPECT_OK(member->Quiet());
    return int{started};
  };
  auto first = std::async(std::launch::async, revive);
  auto second = std::async(std::launch::async, revive);
  // A call that came between the new engine's first requests would end it.
  while (!member->Quiet().ok()) absl::SleepFor(absl::Microseconds(100));
  EXPECT_EQ(first.get() + second.get(), 1);
  EXPECT_EQ(member->Allocate(256).value(), 256);
  End(*member);
  EXPECT_EQ(exits_, 2);
}

}  // namespace
}  // namespace expertd::test
