// The preloaded half of WallClock. It shifts readings of the wall clock, and makes the futex waits
// on that clock, which are Abseil's and so gRPC's, follow a step as they would in the kernel.

#include <dlfcn.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdarg>
#include <cstdint>
#include <cstdlib>
#include <ctime>

namespace {

constexpr int64_t kSecond = 1'000'000'000;
/// A wait looks at the clock this often.
constexpr int64_t kSlice = kSecond / 10;

using Arguments = std::array<intptr_t, 6>;

int64_t OffsetSeconds() {
  static const void* const shared = [] {
    const int file = open(std::getenv("EXPERTD_TEST_CLOCK"), O_RDONLY | O_CLOEXEC);
    const void* mapping = mmap(nullptr, sizeof(int64_t), PROT_READ, MAP_SHARED, file, 0);
    close(file);
    return mapping;
  }();
  return *static_cast<const volatile int64_t*>(shared);
}

/// It has no guard, since a static's guard may itself call syscall().
template <class Function>
Function* Original(Function*& cache, const char* name) {
  if (cache == nullptr) cache = reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
  return cache;
}

intptr_t Enter(intptr_t number, const Arguments& a) {
  static decltype(syscall)* original = nullptr;
  return Original(original, "syscall")(number, a[0], a[1], a[2], a[3], a[4], a[5]);
}

int64_t Nanoseconds(const timespec& time) {
  return std::min<int64_t>(time.tv_sec, INT64_MAX / kSecond - 1) * kSecond + time.tv_nsec;
}

/// Turns the wait into a series of short ones on the steady clock.
intptr_t AwaitDate(Arguments arguments) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): that is how syscall() takes it.
  const int64_t date = Nanoseconds(*reinterpret_cast<const timespec*>(arguments[3]));
  timespec time{};
  arguments[1] &= ~FUTEX_CLOCK_REALTIME;
  arguments[3] = reinterpret_cast<intptr_t>(&time);
  for (;;) {
    clock_gettime(CLOCK_REALTIME, &time);
    const int64_t slice = std::clamp<int64_t>(date - Nanoseconds(time), 0, kSlice);
    clock_gettime(CLOCK_MONOTONIC, &time);
    const int64_t end = Nanoseconds(time) + slice;
    time = {end / kSecond, end % kSecond};
    const intptr_t result = Enter(SYS_futex, arguments);
    if (result >= 0 || errno != ETIMEDOUT || slice == 0) return result;
  }
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): glibc's are reserved names.
extern "C" __attribute__((visibility("default"))) int clock_gettime(clockid_t clock,
                                                                    timespec* time) noexcept {
  static decltype(clock_gettime)* original = nullptr;
  const int result = Original(original, "clock_gettime")(clock, time);
  if (result == 0 && clock == CLOCK_REALTIME) time->tv_sec += OffsetSeconds();
  return result;
}

extern "C" __attribute__((visibility("default"))) intptr_t syscall(intptr_t number, ...) noexcept {
  Arguments arguments;
  va_list list;
  va_start(list, number);
  for (intptr_t& argument : arguments) argument = va_arg(list, intptr_t);
  va_end(list);
  const bool by_date =
      number == SYS_futex && (arguments[1] & FUTEX_CLOCK_REALTIME) != 0 && arguments[3] != 0;
  return by_date ? AwaitDate(arguments) : Enter(number, arguments);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
