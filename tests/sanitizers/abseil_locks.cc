// Shows ThreadSanitizer the ordering that Abseil's locks give. The distribution's Abseil is not
// instrumented, so every access under an absl::Mutex would look like a race.
//
// A program's definitions take the place of a shared library's, also for gRPC, which uses the same
// locks. Each one here calls Abseil's own, and tells ThreadSanitizer what that has ordered.

#include <dlfcn.h>
#include <sanitizer/tsan_interface.h>

#include <cstdio>
#include <cstdlib>

#include "absl/status/status.h"
#include "absl/synchronization/blocking_counter.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"

extern "C" void AnnotateIgnoreWritesBegin(const char* file, int line);
extern "C" void AnnotateIgnoreWritesEnd(const char* file, int line);

namespace {

#define EXPERTD_TEXT_(word) #word
#define EXPERTD_TEXT(word) EXPERTD_TEXT_(word)

/// Finds Abseil's own definition. `member` is what follows the namespaces in its mangled name.
template <class Signature>
Signature* Original(const char* member, const char* qualifier = "") {
  char release[32] = "";
#if ABSL_OPTION_USE_INLINE_NAMESPACE
  constexpr char kRelease[] = EXPERTD_TEXT(ABSL_OPTION_INLINE_NAMESPACE_NAME);
  std::snprintf(release, sizeof release, "%zu%s", sizeof kRelease - 1, kRelease);
#endif
  // It lies on the stack, since tests count the allocations of calls that take locks.
  char name[160];
  std::snprintf(name, sizeof name, "_ZN%s4absl%s%s", qualifier, release, member);
  void* function = dlsym(RTLD_NEXT, name);
  if (function == nullptr) {
    std::fprintf(stderr, "this release of Abseil has no %s; adapt %s\n", name, __FILE__);
    std::abort();
  }
  return reinterpret_cast<Signature*>(function);
}

void Acquire(const void* object) { __tsan_acquire(const_cast<void*>(object)); }
void Release(const void* object) { __tsan_release(const_cast<void*>(object)); }

bool AcquireIf(bool acquired, const void* object) {
  if (acquired) Acquire(object);
  return acquired;
}

/// Spans a wait, which gives up a mutex and takes it again.
class Unlocked {
 public:
  explicit Unlocked(const absl::Mutex* mutex) : mutex_(mutex) { Release(mutex_); }
  ~Unlocked() { Acquire(mutex_); }

 private:
  const absl::Mutex* const mutex_;
};

}  // namespace

namespace absl {
ABSL_NAMESPACE_BEGIN

void Mutex::Lock() ABSL_NO_THREAD_SAFETY_ANALYSIS {
  static const auto original = Original<void(Mutex*)>("5Mutex4LockEv");
  original(this);
  Acquire(this);
}

bool Mutex::TryLock() ABSL_NO_THREAD_SAFETY_ANALYSIS {
  static const auto original = Original<bool(Mutex*)>("5Mutex7TryLockEv");
  return AcquireIf(original(this), this);
}

void Mutex::Unlock() ABSL_NO_THREAD_SAFETY_ANALYSIS {
  static const auto original = Original<void(Mutex*)>("5Mutex6UnlockEv");
  Release(this);
  original(this);
}

void Mutex::ReaderLock() ABSL_NO_THREAD_SAFETY_ANALYSIS {
  static const auto original = Original<void(Mutex*)>("5Mutex10ReaderLockEv");
  original(this);
  Acquire(this);
}

void Mutex::ReaderUnlock() ABSL_NO_THREAD_SAFETY_ANALYSIS {
  static const auto original = Original<void(Mutex*)>("5Mutex12ReaderUnlockEv");
  Release(this);
  original(this);
}

void Mutex::LockWhen(const Condition& condition) ABSL_NO_THREAD_SAFETY_ANALYSIS {
  static const auto original =
      Original<void(Mutex*, const Condition&)>("5Mutex8LockWhenERKNS0_9ConditionE");
  // Abseil evaluates the condition with the mutex held, in this thread or in one that unlocks.
  const auto holds = [&] {
    Acquire(this);
    const bool result = condition.Eval();
    Release(this);
    return result;
  };
  Release(this);
  original(this, Condition(&holds));
  Acquire(this);
}

void CondVar::Wait(Mutex* mutex) {
  static const auto original = Original<void(CondVar*, Mutex*)>("7CondVar4WaitEPNS0_5MutexE");
  const Unlocked unlocked(mutex);
  original(this, mutex);
}

bool CondVar::WaitWithTimeout(Mutex* mutex, Duration timeout) {
  return WaitWithDeadline(mutex, Now() + timeout);
}

bool CondVar::WaitWithDeadline(Mutex* mutex, Time deadline) {
  static const auto original =
      Original<bool(CondVar*, Mutex*, Time)>("7CondVar16WaitWithDeadlineEPNS0_5MutexENS0_4TimeE");
  const Unlocked unlocked(mutex);
  return original(this, mutex, deadline);
}

void Notification::Notify() {
  static const auto original = Original<void(Notification*)>("12Notification6NotifyEv");
  // HasBeenNotified() is inline, and loads this flag.
  Release(&notified_yet_);
  original(this);
}

void Notification::WaitForNotification() const {
  static const auto original =
      Original<void(const Notification*)>("12Notification19WaitForNotificationEv", "K");
  original(this);
  Acquire(&notified_yet_);
}

bool Notification::WaitForNotificationWithTimeout(Duration timeout) const {
  return WaitForNotificationWithDeadline(Now() + timeout);
}

bool Notification::WaitForNotificationWithDeadline(Time deadline) const {
  static const auto original = Original<bool(const Notification*, Time)>(
      "12Notification31WaitForNotificationWithDeadlineENS0_4TimeE", "K");
  return AcquireIf(original(this, deadline), &notified_yet_);
}

bool BlockingCounter::DecrementCount() {
  static const auto original =
      Original<bool(BlockingCounter*)>("15BlockingCounter14DecrementCountEv");
  Release(&count_);
  return original(this);
}

void BlockingCounter::Wait() {
  static const auto original = Original<void(BlockingCounter*)>("15BlockingCounter4WaitEv");
  original(this);
  Acquire(&count_);
}

/// The copies of a Status share a count, and whichever is the last frees what the others have read.
void Status::UnrefNonInlined(uintptr_t rep) {
  static const auto original = Original<void(uintptr_t)>("6Status15UnrefNonInlinedEm");
  AnnotateIgnoreWritesBegin(__FILE__, __LINE__);
  original(rep);
  AnnotateIgnoreWritesEnd(__FILE__, __LINE__);
}

ABSL_NAMESPACE_END
}  // namespace absl
