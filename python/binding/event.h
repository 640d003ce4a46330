#pragma once

#include "python/binding/tensors.h"

namespace expertd::binding {

/// A point in a stream. Its torch.Event comes from a pool and returns there, which spares the
/// driver's calls to create and destroy one. A wait that is queued outlasts the next record.
class Event {
 public:
  /// Marks the work queued so far on a torch.cuda.Stream, or for None on the current stream, of the
  /// GPU `device`. `raw` is that stream's cudaStream_t.
  Event(int32_t device, Arg stream, void* raw);
  Event(Event&&) = default;
  ~Event();

  /// The box in an expertd.Event, which is none if that marks nothing. It refuses other objects.
  static Object BoxOf(const char* name, Arg given);
  /// An expertd.Event.
  Object ToPython() &&;

  /// Makes a stream, which is given as to the constructor, wait for this point.
  void Block(int32_t device, Arg stream, void* raw);
  /// The torch.Event, which then never returns to the pool.
  const Object& Lend() {
    lent_ = true;
    return event_;
  }

 private:
  Object event_;
  int32_t device_;
  /// A stream of the device that is behind this point already, and need not wait again.
  void* behind_;
  bool lent_ = false;
};

Object RecordEvent(Arg stream);
/// The current stream waits.
void AwaitEvent(Arg box);
Object LendEvent(Arg box);

}  // namespace expertd::binding
