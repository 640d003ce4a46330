#pragma once

#include <type_traits>

#include "python/binding/allocation.h"
#include "python/binding/member.h"

namespace expertd::binding {

/// One operation from Python: its lane, which it holds while it lives, its stream and its outputs.
class Call {
 public:
  Call(Member& member, Arg lane, Arg sms, Arg stream);

  /// Refuses a tensor whose gradients the operation would drop, and otherwise returns it.
  Tensor WithoutGradients(const Tensor& tensor) const;
  /// Adds the output `missing`, which only a group that masks has.
  void AddMissing(Allocation& allocation, Output& missing) const;
  void AwaitTorch(bool prepared = false) const {
    device.AwaitTorch(stream, launch.stream, prepared);
  }

  /// Queues the whole operation. On the CPU it also throws the operation's failure.
  template <class Args>
  void Run(expertd_code (*operation)(expertd_group*, const Args*), Args& args) {
    args.launch = launch;
    member.Queue([&] { return operation(member.group, &args); });
    CheckOnCpu();
  }

  /// Keeps PyTorch from reusing a tensor that the call's stream uses, and the caller never sees.
  void RecordUse(const Object& tensor) const;
  void CheckOnCpu() const;

  Member& member;
  const Device& device;
  /// The caller's torch.cuda.Stream, or None.
  const Arg stream;
  const expertd_launch launch;

 private:
  const Member::Turn turn_;
  const bool refuses_gradients_;
};

inline PyObject* RefuseCount(size_t needed) {
  return PyErr_Format(PyExc_TypeError, "%zu arguments are needed", needed);
}

/// Runs the body of a function that Python has called, which returns an Object or nothing. `member`
/// may be null, or be set by it.
template <class Body>
PyObject* ForPython(Member* const& member, Body body) {
  const auto raise = [&member](const Failure& failure) {
    if (member == nullptr) return failure.Raise({});
    member->found_masked |= failure.code == EXPERTD_ABORTED && failure.operation.empty() &&
                            member->info.policy == EXPERTD_POLICY_MASK;
    failure.Raise(member->options.reword);
  };
  try {
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
      return Py_NewRef(Py_None);
    } else {
      return body().release();
    }
  } catch (const Raised& raised) {
    raised.Restore();
  } catch (const Failure& failure) {
    raise(failure);
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::system_error& error) {
    raise({EXPERTD_RESOURCE_EXHAUSTED, std::string("cannot start a thread: ") + error.what()});
  }
  return nullptr;
}

}  // namespace expertd::binding
