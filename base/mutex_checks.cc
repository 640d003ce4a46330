// Turns off Abseil's detector of deadlocks where it would report ones that do not exist.
//
// Debian 13 builds Abseil without NDEBUG, so the library records the order in which mutexes are
// taken, by their addresses. But under NDEBUG its header gives our code a destructor that does not
// take a mutex out of that record. A later mutex at the same address then closes a cycle, and the
// process aborts. Debian 12's release has no such destructor.

#include "absl/base/config.h"
#include "absl/synchronization/mutex.h"

#if defined(NDEBUG) && (!defined(ABSL_LTS_RELEASE_VERSION) || ABSL_LTS_RELEASE_VERSION > 20220623)
namespace {

[[gnu::constructor]] void IgnoreLockOrder() {
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
}

}  // namespace
#endif
