#include "client/precedents.h"

#include <gtest/gtest.h>

#include <cstring>
#include <random>

#include "kernels/abi/check.h"
#include "kernels/host/commands.h"
#include "kernels/host/overlaps.h"
#include "tests/support/status.h"

namespace expertd::client {
namespace {

class Precedent : public testing::Test {
 protected:
  static constexpr int kSms = 8;
  static constexpr uint64_t kApart = uint64_t{1} << 24;

  /// Its buffers lie kApart from one another, from `start` on.
  static Command Usual(Op op, Phase phase, uint64_t start = kApart) {
    const bool combines = op == Op::kCombine;
    Command command{.op = op, .phase = phase, .tokens = 4};
    command.shape = {Layout::kExpert, combines ? Format::kBf16 : Format::kCastFp8, 256, 8, 2, 16};
    for (const Buffer buffer : {kX, kIds, kHandle, kOut, combines ? kWeights : kOutScales}) {
      command.buffers[buffer] = start += kApart;
    }
    return command;
  }

  void Add(Command command) {
    ASSERT_OK(CheckCommand(view_, command));
    ASSERT_OK(SettleOverlaps(view_, command));
    precedents_.Add(view_, command, {kSms, GeometryToRun(view_, command, kSms)});
  }

  /// Puts a buffer at or near an edge of another, takes it away, or changes a bit of a field.
  void Disturb(Command& command, std::mt19937& random) const {
    uint64_t& moved = command.buffers[random() % kBuffers];
    const auto other = static_cast<Buffer>(random() % kBuffers);
    const uint64_t bytes = BytesOfBuffer(view_, command, other);
    const uint64_t edge = command.buffers[other] + (random() % 2 == 0 ? 0 : bytes);
    const uint64_t near = (uint64_t{1} << random() % 16) * (random() % 3) - (1 << random() % 16);
    switch (random() % 8) {
      case 0: moved = 0; break;
      case 1:
        reinterpret_cast<uint8_t*>(&command)[random() % offsetof(Command, buffers)] ^=
            1 << random() % 8;
        break;
      default: moved = moved == 0 && random() % 8 != 0 ? 0 : edge + near;
    }
  }

  const View view_{.layout = MakeWindowLayout(2, 0, 0).value()};
  Precedents precedents_;
};

TEST_F(Precedent, ServesEachHalfOfALayerAtOtherAddresses) {
  const std::array ops{Op::kDispatch, Op::kCombine};
  const std::array phases{Phase::kBoth, Phase::kSend, Phase::kReceive};
  for (const Op op : ops) {
    for (const Phase phase : phases) {
      EXPECT_EQ(precedents_.Find(Usual(op, phase), kSms), nullptr);
      Add(Usual(op, phase));
    }
  }
  for (const Op op : ops) {
    for (const Phase phase : phases) {
      Command later = Usual(op, phase, 100 * kApart);
      EXPECT_NE(precedents_.Find(later, kSms), nullptr);
      EXPECT_EQ(precedents_.Find(later, kSms + 1), nullptr);
      later.lane = 1;
      EXPECT_EQ(precedents_.Find(later, kSms), nullptr);
    }
  }
}

TEST_F(Precedent, TheHighThroughputProtocolHasNone) {
  Command command = Usual(Op::kDispatch, Phase::kBoth);
  command.shape.layout = Layout::kToken;
  command.shape.max_tokens = 0;
  Add(command);
  EXPECT_EQ(precedents_.Find(command, kSms), nullptr) << "its geometry depends on the addresses";
}

TEST_F(Precedent, WhateverHasOneWouldPassTheFullChecksUnchanged) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the test must repeat.
  int found = 0;
  int refused = 0;
  for (int round = 0; round < 50'000; ++round) {
    Command command =
        Usual(round % 2 == 0 ? Op::kDispatch : Op::kCombine, static_cast<Phase>(round % 3));
    Add(command);
    Disturb(command, random);
    Command settled = command;
    const bool passes = CheckCommand(view_, command).ok() && SettleOverlaps(view_, settled).ok();
    refused += passes ? 0 : 1;
    if (precedents_.Find(command, kSms) == nullptr) continue;
    ++found;
    ASSERT_TRUE(passes) << "round " << round;
    ASSERT_EQ(std::memcmp(&settled, &command, sizeof command), 0) << "round " << round;
  }
  EXPECT_GT(found, 5000);
  EXPECT_GT(refused, 5000);
}

}  // namespace
}  // namespace expertd::client
