#include "client/fusion.h"

#include <gtest/gtest.h>

#include "kernels/host/commands.h"
#include "tests/transport/fake_gpu.h"

namespace expertd::client {
namespace {

class CapturingGpu : public test::FakeGpu {
 public:
  CapturingGpu() : FakeGpu({}) {}

  std::optional<GraphNode> LastCaptured(Stream stream) override {
    if (node == nullptr) return std::nullopt;
    return GraphNode{stream, capture, node};
  }

  uint64_t capture = 1;
  void* node = this;
};

class Fusing : public testing::Test {
 protected:
  void SetUp() override {
    uint64_t address = 0;
    for (const Buffer buffer : {kX, kIds, kWeights, kHandle, kOut}) {
      send_.buffers[buffer] = address += uint64_t{1} << 30;
    }
  }

  Command Receive() const {
    Command receive = send_;
    receive.phase = Phase::kReceive;
    return receive;
  }
  void Offer() { fusion_.Offer(gpu_, send_, &stream_); }
  std::optional<Fusion::Fused> Take(const Command& command) {
    return fusion_.Take(gpu_, view_, command, &stream_);
  }

  const View view_{.layout = MakeWindowLayout(2, 0, 0).value()};
  Command send_{.op = Op::kCombine,
                .phase = Phase::kSend,
                .shape = {Layout::kExpert, Format::kBf16, 256, 8, 2, 16},
                .tokens = 4};
  int stream_ = 0;
  CapturingGpu gpu_;
  Fusion fusion_;
};

TEST_F(Fusing, AReceiveHalfThatFollowsAtOnceTakesThePlaceOfItsSendHalf) {
  Offer();
  const Fusion::Fused fused = Take(Receive()).value_or(Fusion::Fused{});
  EXPECT_EQ(fused.node, gpu_.LastCaptured(&stream_));
  EXPECT_EQ(fused.whole.op, Op::kCombine);
  EXPECT_EQ(fused.whole.phase, Phase::kBoth);
  EXPECT_EQ(fused.whole.buffers[kOut], send_.buffers[kOut]);
  EXPECT_FALSE(Take(Receive())) << "a second receive half is the caller's mistake, and must fail";
}

TEST_F(Fusing, NeedsACapture) {
  gpu_.node = nullptr;
  Offer();
  EXPECT_FALSE(Take(Receive()));
}

TEST_F(Fusing, NeedsTheSameNodeOfTheSameCaptureAndStream) {
  Offer();
  gpu_.node = &stream_;
  EXPECT_FALSE(Take(Receive()));
  Offer();
  ++gpu_.capture;
  EXPECT_FALSE(Take(Receive())) << "a later graph may have a node at the same address";
  Offer();
  EXPECT_FALSE(fusion_.Take(gpu_, view_, Receive(), &gpu_));
}

TEST_F(Fusing, NeedsTheSameArguments) {
  Command other = Receive();
  other.buffers[kOut] += 256;
  Offer();
  EXPECT_FALSE(Take(other));
  EXPECT_FALSE(Take(Receive()));
}

TEST_F(Fusing, LeavesACallWhoseOutputOverwritesItsInput) {
  send_.buffers[kOut] = send_.buffers[kX];
  Offer();
  EXPECT_FALSE(Take(Receive()));
}

TEST_F(Fusing, LeavesTheHighThroughputProtocol) {
  send_.shape.max_tokens = kMaxTokens;
  Offer();
  EXPECT_FALSE(Take(Receive()));
}

}  // namespace
}  // namespace expertd::client
