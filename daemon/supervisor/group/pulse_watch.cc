#include "daemon/supervisor/group/pulse_watch.h"

#include <algorithm>
#include <utility>

#include "daemon/common/process.h"
#include "proto/lifeline.h"

namespace expertd {
namespace {

/// /proc is read once a beat is overdue. After four missed beats the pulse alone is proof.
constexpr absl::Duration kOverdue = absl::Milliseconds(375);
constexpr absl::Duration kCertain = absl::Seconds(1);
static_assert(kOverdue > kPulseInterval);
constexpr absl::Duration kLookInterval = absl::Milliseconds(40);
/// A longer gap between two looks means that the supervisor was stalled, perhaps together with the
/// worker, so only this much of it counts.
constexpr absl::Duration kLongestGap = kPulseInterval;

}  // namespace

std::optional<absl::Duration> PulseWatch::Look(uint64_t pulse, pid_t pid, absl::Time now) {
  if (now - looked_at_ < kLookInterval) return std::nullopt;
  const absl::Duration gap = now - std::exchange(looked_at_, now);
  const std::optional<uint64_t> last = std::exchange(pulse_, pulse);
  if (!last) return std::nullopt;
  if (*last != pulse) return still_ = absl::ZeroDuration();
  still_ += std::min(gap, kLongestGap);
  if (still_ < kOverdue) return std::nullopt;
  if ((pulse != 0 && still_ >= kCertain) || (pid != 0 && IsStopped(pid))) return still_;
  if (pulse != 0) return std::nullopt;
  return still_ = absl::ZeroDuration();
}

}  // namespace expertd
