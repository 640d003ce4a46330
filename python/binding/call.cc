#include "python/binding/call.h"

namespace expertd::binding {
namespace {

/// What the Python function for a receive half knows.
struct Half {
  MemberPtr member;
  /// Empty once it has run.
  Call::Submit submit;
  expertd_launch launch;
  int resets;
  /// The Group, which would close when its last reference went.
  Object owner;
  /// The call's tensors, if the receive half has run on another stream than the send half.
  Object held;
};

void Receive(Half& half, Arg stream) {
  Member& member = *half.member;
  expertd_launch launch = half.launch;
  void* const callers = member.device.StreamOf(stream);
  if (!member.options.hooks) launch.stream = callers;
  launch.phase = EXPERTD_PHASE_RECEIVE;
  const Member::Turn turn(member, launch.lane);
  if (!half.submit) {
    throw Failure{EXPERTD_FAILED_PRECONDITION, "the receive half of this call has run already"};
  }
  if (half.resets != member.resets) {
    throw Failure{EXPERTD_FAILED_PRECONDITION,
                  "the group has been reset since the send half of this call"};
  }
  member.RequireOpen();
  member.Queue([&] { return half.submit(launch); });
  half.submit = nullptr;
  Object held = std::move(member.lanes[launch.lane].held);
  if (launch.stream != half.launch.stream) half.held = std::move(held);
  if (callers != launch.stream) {
    Succeed(WithoutGil([&] { return expertd_follow(member.order.get(), callers); }));
  }
  if (!member.device.is_gpu()) Succeed(expertd_check_lane(member.group, launch.lane));
}

PyObject* ReceiveFromPython(PyObject* box, PyObject* const* arguments, Py_ssize_t count,
                            PyObject* keywords) {
  if (keywords != nullptr) count += PyTuple_Size(keywords);
  if (count > 1 ||
      (keywords != nullptr && PyTuple_Size(keywords) == 1 &&
       PyUnicode_CompareWithASCIIString(PyTuple_GetItem(keywords, 0), "stream") != 0)) {
    return PyErr_Format(PyExc_TypeError, "receive() takes only `stream`");
  }
  const Arg stream = count == 0 ? Py_None : arguments[0];
  Half& half = Unbox<Half>(box);
  return ForPython(half.member.get(), [&] {
    Receive(half, stream);
    return Object();
  });
}

}  // namespace

Call::Call(Member& member, Arg lane, Arg sms, Arg stream)
    : member(member),
      device(member.device),
      stream(stream),
      launch{.stream = device.StreamOf(stream),
             .lane = member.PickLane(lane),
             .sms = ReadCount("sms", sms)},
      turn_(member, launch.lane),
      refuses_gradients_(!member.options.detach && RecordsGradients()) {}

Tensor Call::WithoutGradients(const Tensor& tensor) const {
  if (refuses_gradients_ && !tensor.absent() && IsTrue(Get<"requires_grad">(tensor.object).get())) {
    throw Failure{EXPERTD_INVALID_ARGUMENT,
                  "`" + std::string(tensor.name) +
                      "` requires gradients, which this call would drop; use "
                      "expertd.training.Exchange, or else torch.no_grad() or detach()"};
  }
  return tensor;
}

void Call::AddMissing(Allocation& allocation, Output& missing) const {
  if (member.info.policy != EXPERTD_POLICY_MASK) return;
  allocation.Add(missing, Type::kInt32, {member.info.ranks});
}

void Call::RecordUse(const Object& tensor) const {
  if (stream != Py_None && device.is_gpu()) CallMethod<"record_stream">(tensor.get(), stream);
}

void Call::CheckOnCpu() const {
  if (!device.is_gpu()) Succeed(expertd_check_lane(member.group, launch.lane));
}

Object Call::Split(Submit submit, Object tensors, bool may_start) {
  static PyMethodDef function{
      "receive", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(ReceiveFromPython)),
      METH_FASTCALL | METH_KEYWORDS,
      "Runs the receive half, for `stream` or for the current stream."};
  const Object box = Box(Half{member.shared_from_this(),
                              std::move(submit),
                              launch,
                              member.resets,
                              member.options.owner(),
                              {}});
  Object receive = Object::Own(PyCFunction_New(&function, box.get()));
  expertd_launch first = launch;
  first.phase = may_start && member.options.hooks ? EXPERTD_PHASE_START : EXPERTD_PHASE_SEND;
  const Submit& send = Unbox<Half>(box.get()).submit;
  member.Queue([&] { return send(first); });
  member.lanes[launch.lane].held = std::move(tensors);
  return receive;
}

}  // namespace expertd::binding
