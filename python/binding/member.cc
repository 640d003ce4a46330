#include "python/binding/member.h"

#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <map>
#include <thread>

namespace expertd::binding {
namespace {

constexpr int kWatcherExitStatus = 70;

/// The members whose watcher runs. Like them, it is guarded by the GIL.
std::map<expertd_group*, Member*>& Watched() {
  static auto* const watched = new std::map<expertd_group*, Member*>;
  return *watched;
}

/// A Python object whose end calls `action`.
template <class Action>
Object AtEnd(Action action) {
  return Box(std::shared_ptr<void>(nullptr, [action](void* /*null*/) { action(); }));
}

Object CurrentThread() {
  return Get<"current_thread">(Object::Own(PyImport_ImportModule("threading")))();
}

int ReadLane(Arg lane) {
  return static_cast<int>(ReadInteger("lane", lane, 0, Member::kLanes - 1));
}

}  // namespace

Member::Turn::Turn(Member& member, int lane) : Turn(member, lane, std::try_to_lock) {
  if (taken()) return;
  if (lane_.holder == PyThread_get_thread_ident()) {
    throw Failure{EXPERTD_FAILED_PRECONDITION,
                  "a signal handler cannot use the lane whose call it has interrupted"};
  }
  while (!WithoutGil([this] { return lock_.try_lock_for(kSignalCheck); })) {
    if (PyErr_CheckSignals() != 0) throw Raised();
    // In a forked child nobody will release the lane, and there this call fails.
    int32_t ranks = 0;
    Succeed(expertd_waiting(member.group, &ranks));
  }
  lane_.holder = PyThread_get_thread_ident();
}

Member::Turn::Turn(Member& member, int lane, std::try_to_lock_t /*tag*/)
    : lane_(member.lanes[lane]), lock_(lane_.mutex, std::defer_lock) {
  if (lane_.holder == 0 && lock_.try_lock()) lane_.holder = PyThread_get_thread_ident();
}

Member::Turn::~Turn() {
  if (taken()) lane_.holder = 0;
}

Member::~Member() { Watched().erase(group); }

void Member::Join(expertd_join_options given, Object daemon, OrderPtr shared, bool watches) {
  const std::string uuid = device.Uuid();
  given.backend = device.is_gpu() ? EXPERTD_BACKEND_CUDA : EXPERTD_BACKEND_CPU;
  given.device = uuid.c_str();
  given.interrupt = interrupt_.get();
  name_ = given.group == nullptr ? "" : given.group;
  pid_ = getpid();
  daemon_ = std::move(daemon);

  // A join may succeed in the very moment in which it is interrupted, so the owner comes first.
  const auto joined = std::make_shared<expertd_group*>();
  window_ = AtEnd([joined, interrupt = interrupt_] {
    if (*joined != nullptr) WithoutGil([&] { return expertd_leave(*joined); });
  });
  Wait([&] { return expertd_join(&given, joined.get()); });
  group = *joined;
  Succeed(expertd_get_info(group, &info));
  order = std::move(shared);
  Succeed(expertd_order_lanes(group, order.get()));
  if (watches && device.is_gpu()) {
    Watched()[group] = this;
    Succeed(expertd_watch(group, EndProcess));
  }
}

// The process exits with no kernel running, since under MPS one would fault every other client of
// the GPU. While this thread keeps the GIL no other can start a launch, and the pause lets one
// under way finish. Leaving then cancels the group's waits, and waits for the device.
void Member::EndProcess(expertd_group* group) {
  const Failure failure = Failure::Last();
  PyGILState_Ensure();
  std::string message = failure.message;
  try {
    const auto found = Watched().find(group);
    message = Text(
        failure.ToException(found == Watched().end() ? Object() : found->second->options.reword));
  } catch (const Raised&) {
    // The library's own words will do.
  }
  std::fprintf(stderr, "expertd: %s\nexpertd: ending the process; EXPERTD_WATCH=0 prevents this\n",
               message.c_str());
  std::this_thread::sleep_for(std::chrono::milliseconds(100));
  expertd_leave(group);
  _exit(kWatcherExitStatus);
}

void Member::Close() {
  if (getpid() != pid_) return;
  if (std::exchange(closing_, true)) {
    // The process may exit next, before the first caller is done.
    if (const Object window = window_) AwaitDevice();
    return;
  }
  closed_ = true;
  expertd_watch(group, nullptr);
  std::exception_ptr failed;
  try {
    if (std::atomic_ref(*interrupt_) == 0) {
      AwaitDevice();
      CheckLanes(std::nullopt);
    }
  } catch (const Failure& failure) {
    // A lost daemon alone spoils no result.
    if (!failure.operation.empty() || failure.code == EXPERTD_INTERNAL) {
      failed = std::current_exception();
    }
  } catch (const Raised&) {
    failed = std::current_exception();
  }
  Leave();
  if (failed) std::rethrow_exception(failed);
}

void Member::Leave() {
  const auto leave = [group = group, interrupt = interrupt_] {
    expertd_cancel(group);
    // Under MPS, a process that exits beside its running kernels faults all other clients.
    if (std::atomic_ref(*interrupt) != 0) expertd_await_device(group);
    return EXPERTD_OK;
  };
  Wait(leave, Unfinished::kLeft);
  window_ = {};
  daemon_ = {};
  slab = {};
  for (Lane& lane : lanes) lane.held = {};
}

void Member::Abandon() {
  closed_ = true;
  std::atomic_ref(*interrupt_).store(1);
  if (group != nullptr) WithoutGil([this] { return expertd_cancel(group); });
}

void Member::RequireOpen() const {
  if (!closed_) return;
  throw Failure{EXPERTD_FAILED_PRECONDITION,
                "group \"" + name_ + "\" is closed: this rank has left it"};
}

void Member::Wait(LibraryCall call, Unfinished unfinished) {
  RunInterruptibly(
      std::move(call), [this] { Abandon(); }, unfinished);
}

void Member::AwaitDevice() {
  if (!device.is_gpu()) return;
  Wait([group = group] { return expertd_await_device(group); }, Unfinished::kLeft);
}

int Member::PickLane(Arg lane) {
  RequireOpen();
  int32_t number = 0;
  if (lane == Py_None) {
    // Calls with hooks have one order. Which lane is free shows only once the last has returned.
    if (options.hooks && lanes[0].holder != 0) const Turn awaited(*this, 0);
    Succeed(expertd_free_lane(group, &number));
  } else {
    number = ReadLane(lane);
    lanes[number].named_by = Object::Own(PyWeakref_NewRef(CurrentThread().get(), nullptr));
  }
  return number;
}

std::optional<int> Member::LaneToCheck(Arg lane) const {
  RequireOpen();
  if (lane != Py_None) return ReadLane(lane);
  if (!lanes[0].named_by || !lanes[1].named_by) return std::nullopt;
  const std::array threads{lanes[0].named_by(), lanes[1].named_by()};
  if (threads[0].get() == Py_None || threads[1].get() == Py_None ||
      threads[0].get() == threads[1].get())
    return std::nullopt;
  // Two threads that each name a lane ask only for their own.
  const Object caller = CurrentThread();
  for (int own = 0; own < kLanes; ++own) {
    if (caller.get() == threads[own].get() && IsTrue(Get<"is_alive">(threads[1 - own])().get())) {
      return own;
    }
  }
  return std::nullopt;
}

void Member::CheckLanes(std::optional<int> lane) {
  if (device.is_gpu())
    return Succeed(lane ? expertd_check_lane(group, *lane) : expertd_check(group));
  // On the CPU a call that is under way raises its own failure.
  for (int each = 0; each < kLanes; ++each) {
    if (lane.value_or(each) != each) continue;
    if (const Turn turn(*this, each, std::try_to_lock); turn.taken()) {
      Succeed(expertd_check_lane(group, each));
    }
  }
}

void Member::Check(Arg lane) { CheckLanes(LaneToCheck(lane)); }

void Member::Synchronize(Arg stream, Arg lane) {
  const std::optional<int> own = LaneToCheck(lane);
  if (!device.is_gpu()) return CheckLanes(own);
  Quiet(device.StreamOf(stream), own);
}

void Member::Quiet(void* stream, std::optional<int> lane) {
  const auto quiet = [group = group, lane, stream] {
    return lane ? expertd_quiet_lane(group, *lane, stream) : expertd_quiet(group, stream);
  };
  if (IsPerThread(stream)) return Succeed(WithoutGil(quiet));
  Wait(quiet, Unfinished::kLeft);
}

void Member::Reset(LibraryCall reset) {
  const Turn first(*this, 0);
  const Turn second(*this, 1);
  RequireOpen();
  ++resets;
  found_masked = false;
  AwaitDevice();
  Wait(std::move(reset));
  for (Lane& lane : lanes) lane.held = {};
}

Object Member::Allocate(int64_t bytes) {
  RequireOpen();
  const Object window = window_;
  if (const std::vector<void*> dropped = std::exchange(*dropped_, {}); !dropped.empty()) {
    AwaitDevice();
    for (void* buffer : dropped) Wait([&] { return expertd_free(group, buffer); });
  }
  void* buffer = nullptr;
  Wait([&] { return expertd_alloc(group, bytes, &buffer); });
  // A tensor may be dropped inside a capture, where nothing can wait for the device.
  const auto drop = [window, buffer, dropped = dropped_] { dropped->push_back(buffer); };
  return device.Wrap(buffer, Type::kUint8, bytes, AtEnd(drop));
}

Object Member::ViewOf(const void* array, Type type) {
  RequireOpen();
  int32_t ranks = 0;
  Succeed(expertd_waiting(group, &ranks));  // It fails in a forked child.
  return device.Wrap(array, type, info.ranks, window_);
}

}  // namespace expertd::binding
