// Turns off Abseil's detector of deadlocks, which Debian's builds of it leave on. It takes a global
// lock at each use of a mutex, so only a build with the tests keeps it, and only on Debian 12.
//
// The detector records the order in which mutexes are taken, by their addresses. Under NDEBUG the
// header of later releases gives our code a destructor that does not take a mutex out of that
// record. A later mutex at the same address then closes a cycle, and the process aborts.

#include "absl/base/config.h"
#include "absl/synchronization/mutex.h"

#if defined(NDEBUG) && \
    (!EXPERTD_TESTS || !defined(ABSL_LTS_RELEASE_VERSION) || ABSL_LTS_RELEASE_VERSION > 20220623)
namespace {

[[gnu::constructor]] void IgnoreLockOrder() {
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
}

}  // namespace
#endif
