// The kernels' side of the transport, on host threads.
#include <gtest/gtest.h>
#include <infiniband/mlx5dv.h>

#include <cstring>
#include <future>

#include "kernels/cpu/team.h"
#include "kernels/net/mlx5_port.h"
#include "tests/mlx5/loopback.h"

namespace expertd::test::mlx5 {
namespace {

using expertd::mlx5::Address;
using expertd::mlx5::Completion;
using expertd::mlx5::Opcode;
using expertd::mlx5::SendQueue;
using expertd::mlx5::Work;
using Bytes = std::array<uint8_t, MLX5_SEND_WQE_BB>;

constexpr uint32_t kDepth = 64;

/// The request as rdma-core builds it. It has no helper for the remote and the atomic segment.
Bytes ByRdmaCore(const Work& work, uint32_t pair, uint64_t ticket, bool completes) {
  alignas(16) Bytes slot{};
  uint8_t* at = slot.data() + sizeof(mlx5_wqe_ctrl_seg);
  const auto append = [&](const auto& segment) {
    std::memcpy(at, &segment, sizeof segment);
    at += sizeof segment;
  };
  const bool adds = work.opcode == Opcode::kFetchAdd;
  uint8_t opcode = MLX5_OPCODE_NOP;
  if (work.opcode != Opcode::kNop) {
    opcode = adds ? MLX5_OPCODE_ATOMIC_FA : MLX5_OPCODE_RDMA_WRITE;
    append(mlx5_wqe_raddr_seg{htobe64(work.remote.address), htobe32(work.remote.key)});
    if (adds) append(mlx5_wqe_atomic_seg{.swap_add = htobe64(work.amount)});
    mlx5_wqe_data_seg data{};
    mlx5dv_set_data_seg(&data, adds ? 8 : work.amount, work.local.key, work.local.address);
    append(data);
  }
  mlx5_wqe_ctrl_seg control{};
  mlx5dv_set_ctrl_seg(&control, ticket, opcode, 0, pair, completes ? MLX5_WQE_CTRL_CQ_UPDATE : 0,
                      (at - slot.data()) / 16, 0, 0);
  std::memcpy(slot.data(), &control, sizeof control);
  return slot;
}

TEST(Mlx5Format, RequestsEqualThoseOfRdmaCore) {
  std::mt19937_64 random(1);
  const auto address = [&] { return Address{random(), static_cast<uint32_t>(random())}; };
  for (int i = 0; i < 100'000; ++i) {
    const Opcode opcode = std::array{Opcode::kNop, Opcode::kWrite, Opcode::kFetchAdd}[i % 3];
    const uint64_t amount = opcode == Opcode::kWrite ? 1 + random() % kMaxPutBytes : random();
    const Work work{opcode, address(), address(), amount};
    const uint32_t pair = random() % (1 << 24);
    const uint64_t ticket = random();
    const bool completes = i % 2 == 0;
    ASSERT_EQ(std::bit_cast<Bytes>(expertd::mlx5::Encode(work, pair, ticket, completes)),
              ByRdmaCore(work, pair, ticket, completes));
  }
}

TEST(Mlx5Format, CompletionsAreReadAsRdmaCoreDefinesThem) {
  static_assert(sizeof(Completion) == sizeof(mlx5_cqe64));
  static_assert(offsetof(Completion, syndrome) == offsetof(mlx5_err_cqe, syndrome));
  static_assert(offsetof(Completion, vendor_syndrome) == offsetof(mlx5_err_cqe, vendor_err_synd));
  const auto tail = [](uint64_t last, int kind) {
    mlx5_cqe64 entry{};
    entry.sop_drop_qpn = 0xffffffff;
    entry.wqe_counter = htobe16(static_cast<uint16_t>(last));
    entry.signature = 0xff;
    entry.op_own = kind << 4 | 0xf;
    return std::bit_cast<Completion>(entry).tail;
  };
  for (int kind = 0; kind < 16; ++kind) {
    EXPECT_EQ(expertd::mlx5::IsError(tail(7, kind)),
              kind == MLX5_CQE_REQ_ERR || kind == MLX5_CQE_RESP_ERR);
  }
  EXPECT_EQ(expertd::mlx5::Widen(0, ~uint64_t{0}), 0);
  for (const uint64_t known : {1UL, 65535UL, 65536UL, (1UL << 32) - 3, 1UL << 47}) {
    for (const uint64_t ahead : {0, 1, 1024, 65535, 65536, 70000}) {
      EXPECT_EQ(expertd::mlx5::Widen(known, tail(known + ahead - 1, MLX5_CQE_REQ)),
                known + ahead % 65536);
    }
  }
}

constexpr auto kPatiently = [](auto done) {
  const uint64_t start = cpu::Team::Now();
  for (uint64_t waited = 0; !done(); waited = cpu::Team::Now() - start) {
    ASSERT_LT(waited, 60'000'000'000);
    cpu::Team::Pause(waited);
  }
};
constexpr auto kNotAtAll = [](auto) {};

bool Quiet(SendQueue& queue) {
  queue.BeginQuiet(kPatiently);
  return queue.EndQuiet(kPatiently);
}

class Mlx5Queue : public testing::Test {
 protected:
  SendQueue& Open(const Behaviour& behaviour = {}) {
    loopback_ = Loopback::Open(*backend_, kDepth, behaviour).value();
    counter_ = loopback_->Register(words_);
    return loopback_->queue();
  }
  Work AddOne() const { return {Opcode::kFetchAdd, counter_, counter_ + 8, 1}; }

  const std::unique_ptr<Backend> backend_ = Backend::Open(BackendKind::kCpu).value();
  std::array<uint64_t, 2> words_{};
  std::unique_ptr<Loopback> loopback_;
  Address counter_{};
};

// The counter wraps 15 times. Each thread counts its writes with additions, and checks both after
// quiets of its own, while the others go on posting.
TEST_F(Mlx5Queue, PassesAMillionRequestsThrough64Slots) {
  constexpr uint64_t kThreads = 8;
  constexpr uint64_t kWrites = 62'500;
  std::vector<uint64_t> from(kThreads * kWrites), to(from.size()), counts(kThreads);
  SendQueue& queue = Open({.seed = 8});
  const Address source = loopback_->Register(from);
  const Address target = loopback_->Register(to);
  const Address count = loopback_->Register(counts);
  const auto post = [&](uint64_t thread) {
    std::mt19937_64 random(thread);
    for (uint64_t i = 0; i < kWrites; ++i) {
      const uint64_t word = thread * kWrites + i;
      from[word] = word + 1;
      ASSERT_TRUE(
          queue.Post({Opcode::kWrite, target + 8 * word, source + 8 * word, 8}, kPatiently));
      ASSERT_TRUE(queue.Post({Opcode::kFetchAdd, count + 8 * thread, counter_, 1}, kPatiently));
      if (random() % 512 != 0 && i + 1 < kWrites) continue;
      ASSERT_TRUE(Quiet(queue));
      ASSERT_EQ(counts[thread], i + 1);
      ASSERT_EQ(to[word], word + 1);
    }
  };
  std::vector<std::jthread> threads;
  for (uint64_t thread = 0; thread < kThreads; ++thread) threads.emplace_back(post, thread);
  threads.clear();
  EXPECT_TRUE(to == from);
  EXPECT_EQ(counts, std::vector(kThreads, kWrites));
}

TEST_F(Mlx5Queue, AsksForACompletionEveryHalfQueueAndOnQuiet) {
  SendQueue& queue = Open();
  loopback_->nic().Hold(true);
  for (uint32_t i = 0; i < kDepth - 3; ++i) ASSERT_TRUE(queue.Post(AddOne(), kNotAtAll));
  queue.BeginQuiet(kNotAtAll);
  for (uint32_t i = 0; i < 2; ++i) ASSERT_TRUE(queue.Post(AddOne(), kNotAtAll));
  for (uint32_t i = 0; i < kDepth; ++i) {
    const bool quiet = i == kDepth - 3;
    EXPECT_EQ(std::bit_cast<Bytes>(queue.rings().slots[i]),
              ByRdmaCore(quiet ? Work{Opcode::kNop} : AddOne(), queue.rings().pair, i,
                         quiet || i % 32 == 31))
        << i;
  }
  EXPECT_EQ(*queue.rings().doorbell, queue.rings().slots[kDepth - 1].words[0]);
}

TEST_F(Mlx5Queue, ASlowThreadHoldsUpOnlyTheNic) {
  SendQueue& queue = Open();
  const uint64_t slow = queue.Reserve();
  for (int i = 0; i < 5; ++i) ASSERT_TRUE(queue.Post(AddOne(), kNotAtAll));
  EXPECT_EQ(*queue.rings().record, 0);
  ASSERT_TRUE(queue.PostAs(slow, AddOne(), false, kNotAtAll));
  EXPECT_EQ(*queue.rings().record, expertd::mlx5::DoorbellRecord(6));
  ASSERT_TRUE(Quiet(queue));
  EXPECT_EQ(words_[0], 6);
}

TEST_F(Mlx5Queue, AnErrorEndsEveryWait) {
  for (const uint64_t failing : {0, 31, 32, 100, 999}) {
    words_ = {};
    SendQueue& queue = Open({failing + 1, failing, MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR});
    std::vector<std::jthread> threads(4);
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        for (int i = 0; i < 250; ++i) queue.Post(AddOne(), kPatiently);
      });
    }
    threads.clear();
    EXPECT_FALSE(Quiet(queue));
    EXPECT_EQ(LoadAcquire(words_[0]), failing);
    loopback_.reset();
  }
}

/// Rank 0 of two, with lane 0's queue to rank 1 full and its NIC held.
class Mlx5FullPort : public Mlx5Queue {
 protected:
  void SetUp() override {
    peers_[1] = {{Open()}, {}, counter_, true};
    port_ = {peers_.data(), traffic_.data(), counter_, counter_ + 8};
    board_->timeout_ns = 60'000'000'000;
    loopback_->nic().Hold(true);
    for (uint32_t i = 0; i < kDepth; ++i) ASSERT_FALSE(Raise());
  }
  Revocation Raise() { return port_.Raise(team_, view_, {.peer = 1, .rise = 1}); }

  const std::unique_ptr<Control> control_ = std::make_unique<Control>();
  const std::unique_ptr<Board> board_ = std::make_unique<Board>();
  View view_{.windows = reinterpret_cast<std::byte*>(control_.get()),
             .layout = {.ranks = 2, .nodes = 2},
             .board = board_.get(),
             .ranks_behind = 1};
  cpu::Team team_{nullptr};
  std::array<expertd::mlx5::Peer, 2> peers_{};
  std::array<expertd::mlx5::Traffic, 2> traffic_{};
  expertd::mlx5::Port port_{};
};

TEST_F(Mlx5FullPort, WaitsForRoom) {
  auto waiter = std::async(std::launch::async, [&] { return Raise(); });
  kPatiently([&] { return LoadRelaxed(board_->lanes[0].waiting_for) == 2; });
  loopback_->nic().Hold(false);
  EXPECT_FALSE(waiter.get());
  EXPECT_FALSE(port_.Quiet(team_, view_, 1));
  EXPECT_EQ(words_[0], kDepth + 1);
  EXPECT_EQ(traffic_[1].signals, kDepth + 1);
}

TEST_F(Mlx5FullPort, GivesUpAtTheDeadlineAndOverwritesNothing) {
  board_->timeout_ns = 5'000'000;
  const Fault fault = Raise().fault();
  EXPECT_EQ(fault.cause, Cause::kTimeout);
  EXPECT_EQ(fault.rank, 1);
  // Enough for the tickets to come round to the NIC's counter.
  for (int i = 0; i < 70'000; ++i) Raise();
  loopback_->nic().Hold(false);
  kPatiently([&] { return LoadAcquire(words_[0]) == kDepth; });
  EXPECT_EQ(port_.Flush(team_, 2, 60'000'000'000), -1);
}

TEST_F(Mlx5FullPort, DropsWhatIsForAMaskedPeer) {
  view_.layout.policy = Policy::kMask;
  board_->gone[0] = 0b10;
  EXPECT_FALSE(Raise());
  EXPECT_FALSE(port_.Quiet(team_, view_, 0));
  EXPECT_FALSE(LoadRevocation(view_));
}

TEST_F(Mlx5FullPort, AFlushNamesTheLatePeer) { EXPECT_EQ(port_.Flush(team_, 2, 1'000'000), 1); }

}  // namespace
}  // namespace expertd::test::mlx5
