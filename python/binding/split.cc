#include "python/binding/split.h"

#include "python/binding/native_type.h"

namespace expertd::binding {
namespace {

expertd_code Submit(expertd_group* group, const expertd_dispatch_args& args) {
  return expertd_dispatch(group, &args);
}
expertd_code Submit(expertd_group* group, const expertd_combine_args& args) {
  return expertd_combine(group, &args);
}

/// Python's function for a receive half.
template <class Args>
class Receive {
 public:
  static constexpr const char* kTypeName = "expertd.Receive";

  static std::vector<PyType_Slot> Slots() {
    static char text[] = "Runs the receive half, for `stream` or for the current stream.";
    return {{Py_tp_call, reinterpret_cast<void*>(FromPython)}, {Py_tp_doc, text}};
  }

  Receive(MemberPtr&& member, Object&& owner, const Args& args) noexcept
      : member_(std::move(member)),
        owner_(std::move(owner)),
        resets_(member_->resets),
        sender_(args.launch.stream),
        lane_(args.launch.lane),
        args_(args) {}

  Member& member() const { return *member_; }

 private:
  static PyObject* FromPython(PyObject* self, PyObject* arguments, PyObject* keywords) {
    PyObject* stream = Py_None;
    static char name[] = "stream";
    static char* names[] = {name, nullptr};
    if ((keywords != nullptr || Py_SIZE(arguments) != 0) &&
        PyArg_ParseTupleAndKeywords(arguments, keywords, "|O:receive", names, &stream) == 0) {
      return PyErr_Format(PyExc_TypeError, "receive() takes only `stream`");
    }
    return NativeType<Receive>::Run(self, [stream](Receive& receive) { receive.Run(stream); });
  }

  void Run(Arg stream) {
    Member& member = *member_;
    void* const callers = member.device.StreamOf(stream);
    const Member::Turn turn(member, lane_);
    if (has_run_) {
      throw Failure{EXPERTD_FAILED_PRECONDITION, "the receive half of this call has run already"};
    }
    if (resets_ != member.resets) {
      throw Failure{EXPERTD_FAILED_PRECONDITION,
                    "the group has been reset since the send half of this call"};
    }
    member.RequireOpen();
    expertd_launch& launch = args_.launch;
    launch.stream = member.options.hooks ? sender_ : callers;
    launch.phase = EXPERTD_PHASE_RECEIVE;
    member.Queue([&] { return Submit(member.group, args_); });
    has_run_ = true;
    Member::Held held = std::move(member.lanes[lane_].held);
    if (launch.stream != sender_) held_ = std::move(held);
    if (callers != launch.stream) {
      Succeed(WithoutGil([&] { return expertd_follow(member.order.get(), callers); }));
    }
    if (!member.device.is_gpu()) Succeed(expertd_check_lane(member.group, lane_));
  }

  const MemberPtr member_;
  /// The Group, which would close when its last reference went.
  const Object owner_;
  const int resets_;
  void* const sender_;
  const int lane_;
  /// Only the thread that has the lane uses these two.
  Args args_;
  bool has_run_ = false;
  /// The call's tensors, if the receive half has run on another stream than the send half.
  Member::Held held_;
};

}  // namespace

template <class Args>
Object Split(const Call& call, Args& args, std::initializer_list<Arg> tensors, bool may_start) {
  using Type = NativeType<Receive<Args>>;
  Member& member = call.member;
  args.launch = call.launch;
  args.launch.phase = may_start && member.options.hooks ? EXPERTD_PHASE_START : EXPERTD_PHASE_SEND;
  Object receive = Type::New(member.shared_from_this(), member.options.owner(), args);
  member.Queue([&] { return Submit(member.group, args); });
  std::ranges::transform(tensors, member.lanes[call.launch.lane].held.begin(), Object::Share);
  return receive;
}

template Object Split(const Call&, expertd_dispatch_args&, std::initializer_list<Arg>, bool);
template Object Split(const Call&, expertd_combine_args&, std::initializer_list<Arg>, bool);

}  // namespace expertd::binding
