#include "daemon/supervisor/machines/board_watch.h"

#include <algorithm>
#include <utility>

#include "kernels/abi/atomics.h"

namespace expertd {
namespace {

/// If a wait counter does not advance for this long, the rank was stopped in the wait.
constexpr absl::Duration kStill = absl::Milliseconds(100);

}  // namespace

BoardSample BoardSample::Of(const Board& board) {
  BoardSample sample;
  for (int index = 0; index < kLanes; ++index) {
    const Board::Lane& lane = board.lanes[index];
    Board::Lane& copy = sample.lanes[index];
    // Read the wait before `posted`, so that it is never attributed to an earlier operation.
    copy.waiting_for = LoadAcquire(lane.waiting_for);
    copy.waited_ns = LoadAcquire(lane.waited_ns);
    copy.finished = LoadAcquire(lane.finished);
    copy.posted = LoadAcquire(lane.posted);
  }
  uint64_t lowest = UINT64_MAX;
  for (const Board::Entry& entry : board.failures) {
    const uint64_t number = LoadAcquire(entry.number);
    if (number == 0 || number >= lowest || !entry.failure.fault.breaks_group()) continue;
    lowest = number;
    sample.failure = entry.failure.fault;
  }
  return sample;
}

bool BoardWatch::Seen::Update(uint64_t fresh, absl::Time now) {
  if (std::exchange(value, fresh) == fresh) return false;
  changed = now;
  return true;
}

void BoardWatch::Take(const BoardSample& sample, int ranks, absl::Time now,
                      v1::RankReport& report) {
  report.clear_lanes();
  for (int index = 0; index < kLanes; ++index) {
    const Board::Lane& lane = sample.lanes[index];
    Lane& seen = lanes_[index];
    v1::LaneReport& out = *report.add_lanes();
    if (seen.waited.Update(lane.waited_ns, now)) last_wait_ = now;
    seen.finished.Update(lane.finished, now);
    if (seen.posted.Update(lane.posted, now)) seen.held_since = absl::InfiniteFuture();
    out.set_posted(lane.posted);
    out.set_finished(lane.finished);
    if (lane.finished != 0)
      out.set_finished_ms(absl::ToInt64Milliseconds(now - seen.finished.changed));
    const auto awaited = static_cast<int64_t>(lane.waiting_for - 1);
    if (InRange(awaited, ranks) && now - seen.waited.changed < kStill) {
      out.set_waiting_for(static_cast<int32_t>(awaited));
      out.set_waited_ms(static_cast<int64_t>(lane.waited_ns / 1'000'000));
      // A wait that is read just as its operation ends must not count for the next.
      if (seen.posted.changed == now) continue;
      seen.held_since = std::min(seen.held_since, now - absl::Milliseconds(out.waited_ms()));
      out.set_held_ms(absl::ToInt64Milliseconds(now - seen.held_since));
    }
  }
  report.set_idle_ms(absl::ToInt64Milliseconds(now - last_wait_));
  report.set_timeout_ms(absl::ToInt64Milliseconds(sample.timeout));
  report.set_engine_stopped(sample.engine_stopped);
}

}  // namespace expertd
