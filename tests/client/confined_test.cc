// Ranks that each see only their own GPU, as in a pod for each. The program is the client library
// on a CPU backend that refuses to map other ranks' windows. The engines have the usual one.

#include <sys/mman.h>

#include <algorithm>
#include <barrier>
#include <cstring>
#include <future>

#include "absl/strings/str_cat.h"
#include "expertd/client.h"
#include "kernels/host/backend.h"
#include "tests/support/daemon.h"
#include "tests/support/eventually.h"
#include "tests/support/status.h"

namespace expertd::test {
namespace {

/// The rank whose window alone this thread's next join can map, or -1 for one that can map all.
thread_local int confined_to = -1;
/// Whether a touch of a stand-in kills the test.
thread_local bool guards_stand_ins = true;
thread_local int stagings = 0;
thread_local int signalled_sends = 0;

class ConfinedBackend final : public Backend {
 public:
  explicit ConfinedBackend(std::unique_ptr<Backend> cpu) : cpu_(std::move(cpu)) {}

  absl::StatusOr<Mapping> MapShared(std::span<const int> fds, uint64_t bytes_each) override {
    if (own_ < 0 || fds.size() == 1) return cpu_->MapShared(fds, bytes_each);
    for (int rank = 0; rank < std::ssize(fds); ++rank) {
      if (rank != own_ && fds[rank] != kStandIn) return Refusal();
    }
    EXPERTD_ASSIGN_OR_RETURN(Mapping windows, cpu_->MapShared(fds, bytes_each));
    for (int rank = 0; rank < std::ssize(fds) && guards_stand_ins; ++rank) {
      if (rank != own_) mprotect(windows.get() + rank * bytes_each, bytes_each, PROT_NONE);
    }
    return windows;
  }
  absl::Status Remap(std::byte* at, int fd, uint64_t bytes) override {
    return own_ < 0 ? cpu_->Remap(at, fd, bytes) : Refusal();
  }
  absl::Status Stage(const StagePlan& plan, Stream stream) override {
    ++stagings;
    return cpu_->Stage(plan, stream);
  }
  absl::Status RunSignalled(const View& view, const Command& command, const RowSignals& signals,
                            Stream stream) override {
    ++signalled_sends;
    return cpu_->RunSignalled(view, command, signals, stream);
  }

  // The rest is the CPU's.
  std::string device() const override { return cpu_->device(); }
  std::string name() const override { return cpu_->name(); }
  int max_sms() const override { return cpu_->max_sms(); }
  absl::StatusOr<Mapping> Allocate(uint64_t bytes) override { return cpu_->Allocate(bytes); }
  absl::StatusOr<Fd> CreateShared(uint64_t bytes) override { return cpu_->CreateShared(bytes); }
  absl::StatusOr<IpcHandle> ExportIpc(void* buffer, uint64_t bytes) override {
    return cpu_->ExportIpc(buffer, bytes);
  }
  absl::StatusOr<Mapping> OpenIpc(const IpcHandle& handle) override {
    return cpu_->OpenIpc(handle);
  }
  absl::StatusOr<Mapping> Pin(void* host, uint64_t bytes) override {
    return cpu_->Pin(host, bytes);
  }
  absl::StatusOr<std::shared_ptr<void>> CreateStream() override { return cpu_->CreateStream(); }
  absl::Status Copy(void* to, const void* from, uint64_t bytes, Stream stream) override {
    return cpu_->Copy(to, from, bytes, stream);
  }
  absl::Status Fill(void* to, uint8_t value, uint64_t bytes, Stream stream) override {
    return cpu_->Fill(to, value, bytes, stream);
  }
  absl::Status Synchronize(Stream stream) override { return cpu_->Synchronize(stream); }
  absl::Status LoadKernels(const WindowLayout& layout) override {
    return cpu_->LoadKernels(layout);
  }
  absl::Status RunPrepared(const View& view, const Command& command, const Prepared& prepared,
                           Stream stream) override {
    return cpu_->RunPrepared(view, command, prepared, stream);
  }
  absl::Status Gate(const View& view, const Command& command, const RowSignals& signals,
                    Stream stream) override {
    return cpu_->Gate(view, command, signals, stream);
  }
  absl::Status Ring(const View& view, const Ringing& ringing, Stream stream) override {
    return cpu_->Ring(view, ringing, stream);
  }
  absl::Status Tally(const TallyJob& job, Stream stream) override {
    return cpu_->Tally(job, stream);
  }
  absl::StatusOr<std::unique_ptr<Server>> Serve(const View& view, Board& board,
                                                std::span<const Region> regions,
                                                const ServeOptions& options) override {
    return cpu_->Serve(view, board, regions, options);
  }

 private:
  static absl::Status Refusal() { return absl::InvalidArgumentError("invalid device ordinal"); }

  const std::unique_ptr<Backend> cpu_;
  const int own_ = confined_to;
};

constexpr int kRanks = 2;
constexpr int kTokens = 4;
constexpr int kHidden = 128;
constexpr int kRows = kRanks * kTokens;

/// A layer in which every token goes to the other rank's one expert, which returns it unchanged.
class Layer {
 public:
  /// The rows lie in the window, where the engine needs no copy of them.
  Layer(Group& group, expertd_layout layout)
      : group_(group),
        shape_{.layout = layout,
               .hidden = kHidden,
               .experts = kRanks,
               .topk = 1,
               .max_tokens = layout == EXPERTD_LAYOUT_EXPERT ? kTokens : 0},
        capacity_(layout == EXPERTD_LAYOUT_EXPERT ? 0 : kRows),
        handle_(
            Allocate<std::byte>(Group::HandleBytes(shape_, kRanks, kTokens, capacity_).value())) {
    const int rank = group.info().rank;
    std::ranges::fill(ids_, 1 - rank);
    // As BF16, these are numbers a little above 1.
    for (size_t i = 0; i < x_.size(); ++i) x_[i] = 0x3f80 + (7 * rank + i) % 101;
  }

  absl::Status Dispatch() {
    EXPERTD_RETURN_IF_ERROR(group_.Dispatch({.shape = shape_,
                                             .tokens = kTokens,
                                             .capacity = capacity_,
                                             .x = x_.data(),
                                             .ids = ids_.data(),
                                             .handle = handle_.data(),
                                             .out = rows_.data()}));
    return group_.Quiet();
  }

  absl::Status Combine(const int32_t* signal = nullptr, expertd_phase phase = {}) {
    EXPERTD_RETURN_IF_ERROR(group_.Combine({.shape = shape_,
                                            .launch = {.phase = phase},
                                            .tokens = kTokens,
                                            .capacity = capacity_,
                                            .handle = handle_.data(),
                                            .x = rows_.data(),
                                            .out = y_.data(),
                                            .signals = signal,
                                            .signal_value = signal == nullptr ? 0 : 1}));
    return group_.Quiet();
  }

  /// Returns whether the tokens have come back, and forgets them.
  bool TakeResult() {
    const bool right = std::ranges::equal(x_, y_);
    std::ranges::fill(y_, 0);
    return right;
  }

  void ExpectRoundTrip(const int32_t* signal = nullptr) {
    EXPECT_OK(Dispatch());
    EXPECT_OK(Combine(signal));
    EXPECT_TRUE(TakeResult());
  }

 private:
  template <class T>
  std::span<T> Allocate(size_t count) {
    return {static_cast<T*>(group_.Allocate(count * sizeof(T)).value()), count};
  }

  Group& group_;
  const expertd_shape shape_;
  const int capacity_;
  const std::span<std::byte> handle_;
  const std::span<int32_t> ids_ = Allocate<int32_t>(kTokens);
  const std::span<uint16_t> x_ = Allocate<uint16_t>(size_t{kTokens} * kHidden);
  const std::span<uint16_t> rows_ = Allocate<uint16_t>(size_t{kRows} * kHidden);
  const std::span<uint16_t> y_ = Allocate<uint16_t>(size_t{kTokens} * kHidden);
};

constexpr int32_t kRaised = 1;

class ConfinedRanks : public testing::Test {
 protected:
  void SetUp() override {
    unsetenv("EXPERTD_PLACEMENT");
    guards_stand_ins = true;
    ASSERT_OK_AND_ASSIGN(daemon_, Daemon::Start());
    options_.socket = daemon_->socket().c_str();
  }

  absl::StatusOr<Group> Join(int rank, bool confined = true) const {
    confined_to = confined ? rank : -1;
    expertd_join_options options = options_;
    options.rank = rank;
    return Group::Join(options);
  }

  /// A timeout this short could not be given to the join, on a busy machine.
  void ShortenTimeout() const {
    const std::string command =
        absl::StrCat(ProgramPath("expertctl"), " --socket=", daemon_->socket(),
                     " timeout set pods 300ms --wait=60s");
    EXPECT_EQ(std::system(command.c_str()), 0);  // NOLINT(bugprone-command-processor)
  }

  /// Runs each rank on a new thread, and returns when both have ended.
  static void OnBothRanks(const std::function<void(int rank)>& body) {
    const auto first = std::async(std::launch::async, body, 0);
    const auto second = std::async(std::launch::async, body, 1);
  }

  std::unique_ptr<Daemon> daemon_;
  expertd_join_options options_{.group = "pods",
                                .ranks = kRanks,
                                .placement = EXPERTD_PLACEMENT_DAEMON,
                                .slot_bytes = 1 << 16,
                                .heap_bytes = 1 << 16,
                                .timeout_ms = 60'000};
};

TEST_F(ConfinedRanks, RunBothProtocolsAndAResetWithoutTouchingAPeersWindow) {
  for (const expertd_entry entry : {EXPERTD_ENTRY_DOORBELL, EXPERTD_ENTRY_GRPC}) {
    options_.entry = entry;
    options_.group = entry == EXPERTD_ENTRY_GRPC ? "grpc" : "doorbell";
    OnBothRanks([&](int rank) {
      ASSERT_OK_AND_ASSIGN(Group group, Join(rank));
      EXPECT_TRUE(std::strstr(group.info().placement_reason, "maps only its own window"));
      Layer decode(group, EXPERTD_LAYOUT_EXPERT);
      decode.ExpectRoundTrip();
      Layer(group, EXPERTD_LAYOUT_TOKEN).ExpectRoundTrip();
      EXPECT_OK(group.Reset());
      EXPECT_OK(decode.Dispatch());
      EXPECT_OK(decode.Combine(nullptr, EXPERTD_PHASE_START));
      EXPECT_OK(decode.Combine(nullptr, EXPERTD_PHASE_RECEIVE));
      EXPECT_TRUE(decode.TakeResult());
    });
  }
}

TEST_F(ConfinedRanks, LeaveSignalledRowsToTheEngineWhileOthersSendTheirOwn) {
  OnBothRanks([&](int rank) {
    ASSERT_OK_AND_ASSIGN(Group group, Join(rank, rank == 0));
    Layer(group, EXPERTD_LAYOUT_EXPERT).ExpectRoundTrip(&kRaised);
    EXPECT_EQ(signalled_sends, rank == 0 ? 0 : 1);
  });
}

TEST_F(ConfinedRanks, StageTheRowsThatOthersSendByZeroCopy) {
  OnBothRanks([&](int rank) {
    ASSERT_OK_AND_ASSIGN(Group group, Join(rank, rank == 0));
    Layer(group, EXPERTD_LAYOUT_EXPERT).ExpectRoundTrip();
    EXPECT_EQ(stagings, 0);
    Layer prefill(group, EXPERTD_LAYOUT_TOKEN);
    EXPECT_OK(prefill.Dispatch());
    EXPECT_EQ(std::exchange(stagings, 0) != 0, rank == 0);
    EXPECT_OK(prefill.Combine());
    EXPECT_EQ(stagings != 0, rank == 0);
    EXPECT_TRUE(prefill.TakeResult());
  });
}

TEST_F(ConfinedRanks, TellPeersOfAFailureByWayOfTheDaemon) {
  std::barrier both(kRanks);
  OnBothRanks([&](int rank) {
    guards_stand_ins = false;
    Group group = Join(rank).value();
    Layer decode(group, EXPERTD_LAYOUT_EXPERT);
    EXPECT_OK(decode.Dispatch());
    both.arrive_and_wait();
    if (rank == 0) ShortenTimeout();
    const int32_t signal = rank == 0 ? 0 : kRaised;
    EXPECT_TRUE(Fails(decode.Combine(&signal), {"rank 0"}));
    both.arrive_and_wait();
  });
}

TEST_F(ConfinedRanks, AdmitARankWhoseWindowComesLater) {
  options_.policy = EXPERTD_POLICY_MASK;
  options_.initial_ranks = 1;
  ASSERT_OK_AND_ASSIGN(Group first, Join(0));
  OnBothRanks([&](int rank) {
    if (rank == 0) {
      ASSERT_TRUE(Eventually([&] { return first.Waiting() == 1; }));
      ASSERT_OK(first.Admit({1}, 60'000));
      return Layer(first, EXPERTD_LAYOUT_EXPERT).ExpectRoundTrip(&kRaised);
    }
    ASSERT_OK_AND_ASSIGN(Group second, Join(1));
    Layer(second, EXPERTD_LAYOUT_EXPERT).ExpectRoundTrip(&kRaised);
  });
}

TEST_F(ConfinedRanks, RefuseToGoWithoutALaterWindowOnceTheyHaveSentRowsThemselves) {
  options_.policy = EXPERTD_POLICY_MASK;
  options_.initial_ranks = 1;
  guards_stand_ins = false;  // A signalled send writes to the absent rank's stand-in.
  ASSERT_OK_AND_ASSIGN(Group first, Join(0));
  Layer alone(first, EXPERTD_LAYOUT_EXPERT);
  ASSERT_OK(alone.Dispatch());
  ASSERT_OK(alone.Combine(&kRaised));
  const auto second = std::async(std::launch::async, [&] { return Join(1); });
  ASSERT_TRUE(Eventually([&] { return first.Waiting() == 1; }));
  EXPECT_TRUE(Fails(first.Admit({1}, 60'000), {"invalid device ordinal", "leave and join again"}));
}

TEST_F(ConfinedRanks, AreToldTheCauseAndTheRemedyInTheInlinePlacement) {
  options_.placement = EXPERTD_PLACEMENT_AUTO;
  std::barrier both(kRanks);
  OnBothRanks([&](int rank) {
    const absl::StatusOr<Group> group = Join(rank, rank == 1);
    both.arrive_and_wait();
    if (rank == 0) return;
    EXPECT_TRUE(Fails(group, absl::StatusCode::kFailedPrecondition,
                      {"rank 1 of group \"pods\"", "invalid device ordinal",
                       "EXPERTD_PLACEMENT=daemon", "ResourceClaim", "--gpus-per-node"}));
  });
}

}  // namespace

// The linker's --wrap sends the library's calls of cpu::OpenBackend() here.
std::unique_ptr<Backend> OpenCpu() asm("__real__ZN7expertd3cpu11OpenBackendEv");
std::unique_ptr<Backend> OpenConfined() asm("__wrap__ZN7expertd3cpu11OpenBackendEv");
std::unique_ptr<Backend> OpenConfined() { return std::make_unique<ConfinedBackend>(OpenCpu()); }

}  // namespace expertd::test
