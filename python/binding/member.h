#pragma once

#include <sys/types.h>

#include <array>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "python/binding/order.h"
#include "python/binding/slab.h"
#include "python/binding/waits.h"

namespace expertd::binding {

/// A rank in its group, as Python's threads and signal handlers see it. The GIL guards all fields.
/// Any method may race with Close(), which therefore waits for no lock that a call holds.
class Member : public std::enable_shared_from_this<Member> {
 public:
  static constexpr int kLanes = 2;

  /// The options of a Group that the library does not know.
  struct Options {
    /// A weak reference to the Group.
    Object owner;
    Object reword;
    bool detach;
    bool whole_weights;
    bool hooks;
  };

  /// As many tensors as a split call can have.
  using Held = std::array<Object, 8>;

  struct Lane {
    /// A call holds it until it has taken its own failure, where it waits for one.
    std::timed_mutex mutex;
    /// Python's identifier of the thread that holds `mutex`, or 0.
    unsigned long holder = 0;
    /// A weak reference to the threading.Thread of the last call that asked for this lane.
    Object named_by;
    /// The tensors of a split call, which stay although the caller may drop its receive half.
    Held held;
  };

  /// Holds a lane for the calling thread.
  class Turn {
   public:
    /// Waits for the lane, and refuses a handler whose own thread is in a call on it.
    Turn(Member& member, int lane);
    /// Takes the lane only if no call has it.
    Turn(Member& member, int lane, std::try_to_lock_t);
    Turn(const Turn&) = delete;
    ~Turn();

    bool taken() const { return lock_.owns_lock(); }

   private:
    Lane& lane_;
    std::unique_lock<std::timed_mutex> lock_;
  };

  Member(Device device, Options options) : device(std::move(device)), options(std::move(options)) {}
  ~Member();

  /// `daemon` is kept until the rank has left. `shared` may be null.
  void Join(expertd_join_options given, Object daemon, OrderPtr shared, bool watches);
  void Close();
  /// Ends this rank's waits and tells its peers, in well under a second.
  void Abandon();
  void RequireOpen() const;

  /// Runs a call that may wait. If a signal handler raises meanwhile, the rank leaves.
  void Wait(LibraryCall call, Unfinished unfinished = Unfinished::kAwaited);
  /// Runs a call that queues a command. On the CPU that lasts as long as the operation.
  template <class Call>
  void Queue(Call call) {
    device.is_gpu() ? Succeed(WithoutGil(call)) : Wait(std::ref(call));
    // A Close() in another thread may have cancelled the command, or taken its failure.
    RequireOpen();
  }

  /// The lane of a call that gives `lane`, which may be None.
  int PickLane(Arg lane);
  /// Throws the first failure since the last report: of `lane`, or else of the calling thread's.
  void Check(Arg lane);
  void Synchronize(Arg stream, Arg lane);
  /// Waits for a cudaStream_t, and throws the first failure of `lane`, or of either.
  void Quiet(void* stream, std::optional<int> lane);
  /// Runs expertd_reset() or expertd_admit().
  void Reset(LibraryCall reset);

  /// `bytes` of the heap, which return to it when the last view of them is dropped.
  Object Allocate(int64_t bytes);
  /// One element for each rank, of an array that `info` points to.
  Object ViewOf(const void* array, Type type);

  const Device device;
  const Options options;
  expertd_group* group = nullptr;
  /// The order that both lanes follow, if the caller has given one.
  OrderPtr order;
  expertd_group_info info{.size = sizeof info};
  std::array<Lane, kLanes> lanes;
  /// For the outputs of tallies that run on another stream than their users.
  Slab slab;
  int resets = 0;
  /// The tokens that the last exact dispatch has received, from which the next one sizes its
  /// handle.
  int64_t last_received = 0;
  /// Whether a call has been refused because the others have masked this rank.
  bool found_masked = false;

 private:
  static void EndProcess(expertd_group* group);

  void AwaitDevice();
  void CheckLanes(std::optional<int> lane);
  std::optional<int> LaneToCheck(Arg lane) const;
  void Leave();

  std::string name_;
  pid_t pid_ = 0;
  /// The library reads it until the window is unmapped.
  const std::shared_ptr<int32_t> interrupt_ = std::make_shared<int32_t>(0);
  bool closed_ = false;
  bool closing_ = false;
  /// Its end unmaps the window. Each tensor in the window refers to it.
  Object window_;
  Object daemon_;
  /// Buffers of the heap that have no tensor any more, but that kernels may still use.
  const std::shared_ptr<std::vector<void*>> dropped_ = std::make_shared<std::vector<void*>>();
};

using MemberPtr = std::shared_ptr<Member>;

}  // namespace expertd::binding
