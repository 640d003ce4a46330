// The order of streams and the wait for counts, against a device that a script plays.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <deque>
#include <map>
#include <set>

#include "client/landing.h"
#include "client/stream_order.h"
#include "tests/support/status.h"

namespace expertd::client {
namespace {

using testing::ElementsAre;

class ScriptedStreams : public Streams {
 public:
  absl::StatusOr<Event> CreateEvent() override { return std::make_shared<std::string>(); }
  absl::Status Record(const Event& event, Stream stream) override {
    *static_cast<std::string*>(event.get()) = *static_cast<char*>(stream) + queued[stream];
    ++records;
    return absl::OkStatus();
  }
  absl::Status Await(Stream stream, const Event& event) override {
    waits.push_back(*static_cast<char*>(stream) + *static_cast<std::string*>(event.get()));
    return absl::OkStatus();
  }
  std::optional<uint64_t> CaptureOf(Stream stream) override {
    return captured.contains(stream) ? std::optional(capture) : std::nullopt;
  }

  /// Each question lets the count write its next words. The stream is idle one question later.
  absl::StatusOr<bool> IsIdle(Stream /*stream*/) override {
    if (writes.empty()) return seen_idle = ends;
    for (const auto& [index, count] : writes.front()) words[index] = count;
    writes.pop_front();
    return false;
  }

  /// Each character is a piece of work.
  std::map<Stream, std::string> queued;
  int records = 0;
  uint64_t capture = 0;
  /// "ab12" says that the stream a has waited for b, which had the work 1 and 2 by then.
  std::vector<std::string> waits;
  std::set<Stream> captured;
  int32_t* words = nullptr;
  std::deque<std::map<int, int>> writes;
  bool ends = true;
  bool seen_idle = false;
};

class OrderOfStreams : public testing::Test {
 protected:
  std::vector<std::string> TakeWaits() { return std::exchange(streams_->waits, {}); }
  auto Queue(char& stream, char work) {
    return [this, &stream, work] {
      streams_->queued[&stream] += work;
      return absl::OkStatus();
    };
  }

  char a_ = 'a', b_ = 'b', c_ = 'c';
  const std::shared_ptr<ScriptedStreams> streams_ = std::make_shared<ScriptedStreams>();
  const std::shared_ptr<StreamOrder> order_ = StreamOrder::Create(streams_).value();
};

TEST_F(OrderOfStreams, OnlyAChangeOfStreamWaits) {
  for (char* stream : {&a_, &a_, &b_, &b_, &a_}) ASSERT_OK(order_->Follow(stream));
  EXPECT_THAT(TakeWaits(), ElementsAre("ba", "ab"));
}

TEST_F(OrderOfStreams, AForkWaitsForItsOriginAndForTheLastCallOnceEach) {
  ASSERT_OK(order_->Follow(&a_));
  ASSERT_OK(order_->Fork(&b_, &a_));
  EXPECT_THAT(TakeWaits(), ElementsAre("ba"));
  ASSERT_OK(order_->Fork(&b_, &a_));
  EXPECT_THAT(TakeWaits(), ElementsAre("ba"));
  ASSERT_OK(order_->Fork(&c_, &a_));
  EXPECT_THAT(TakeWaits(), ElementsAre("ca", "cb"));
}

TEST_F(OrderOfStreams, NoWaitCrossesTheEdgeOfACapture) {
  ASSERT_OK(order_->Follow(&a_));
  streams_->captured = {&b_, &c_};
  ASSERT_OK(order_->Follow(&b_));
  EXPECT_TRUE(TakeWaits().empty());
  ASSERT_OK(order_->Follow(&c_));
  ASSERT_OK(order_->Follow(&a_));
  EXPECT_THAT(TakeWaits(), ElementsAre("cb"));
}

TEST_F(OrderOfStreams, AnOvertakingCallWaitsForEarlierCallsButNotForWhatFollowsThem) {
  ASSERT_OK(order_->Follow(&a_, Queue(a_, '1')));
  EXPECT_EQ(streams_->records, 0);
  ASSERT_OK(order_->Overtake(&b_, Queue(b_, '2')));
  EXPECT_THAT(TakeWaits(), ElementsAre("ba1"));
  ASSERT_OK(order_->Follow(&a_, Queue(a_, '3')));
  EXPECT_THAT(TakeWaits(), ElementsAre("ab2"));
  streams_->queued[&a_] += 'x';
  ASSERT_OK(order_->Overtake(&b_, [&] {
    EXPECT_THAT(TakeWaits(), ElementsAre("ba13"));
    return Queue(b_, '4')();
  }));
  EXPECT_THAT(TakeWaits(), ElementsAre("ba13x"));
}

TEST_F(OrderOfStreams, ACallOvertakesOnlyWithinTheCaptureOfTheCallBeforeIt) {
  streams_->captured = {&a_, &b_};
  ASSERT_OK(order_->Overtake(&a_, Queue(a_, '1')));
  ++streams_->capture;
  streams_->queued[&a_] += 'x';
  ASSERT_OK(order_->Overtake(&b_, Queue(b_, '2')));
  EXPECT_THAT(TakeWaits(), ElementsAre("ba1x"));
  ASSERT_OK(order_->Overtake(&c_, Queue(c_, '3')));
  EXPECT_TRUE(TakeWaits().empty());
}

class WaitForCounts : public testing::Test {
 protected:
  /// Two sources and three experts, in memory that holds an earlier count.
  void SetUp() override {
    streams_.words = room_.data();
    landing_.Clear(room_, 2, 3);
  }

  bool Await(absl::Duration limit = absl::Hours(1)) {
    return landing_.Await(streams_, nullptr, limit).value();
  }
  std::vector<int32_t> words() const { return {streams_.words, streams_.words + 5}; }

  ScriptedStreams streams_;
  std::vector<int32_t> room_ = std::vector<int32_t>(5, 9);
  Landing landing_;
};

TEST_F(WaitForCounts, TakesEveryWordAndDoesNotWaitForTheStream) {
  streams_.writes = {{}, {{0, 4}}, {{4, 5}, {3, 0}}, {{2, 1}, {1, 2}}};
  EXPECT_TRUE(Await());
  EXPECT_THAT(words(), ElementsAre(4, 2, 1, 0, 5));
  EXPECT_FALSE(streams_.seen_idle);
}

TEST_F(WaitForCounts, ZerosMayBeAFailureAndSoWaitForTheKernelsEnd) {
  streams_.writes = {{{0, 0}, {1, 0}, {2, 0}, {3, 0}, {4, 0}}};
  EXPECT_TRUE(Await());
  EXPECT_TRUE(streams_.seen_idle);
}

TEST_F(WaitForCounts, ACountThatIsLateCanBeAwaitedAgainAndOneThatNeverRanGivesZeros) {
  streams_.ends = false;
  EXPECT_FALSE(Await(absl::ZeroDuration()));
  streams_.ends = true;
  EXPECT_TRUE(Await());
  EXPECT_THAT(words(), ElementsAre(0, 0, 0, 0, 0));
}

}  // namespace
}  // namespace expertd::client
