#include "python/binding/turn.h"

#include "python/binding/event.h"
#include "python/binding/native_type.h"
#include "python/binding/package.h"
#include "python/binding/stable_abi.h"

namespace expertd::binding {
namespace {

/// While it lives, a stream is the calling thread's current one.
using StreamGuard = std::unique_ptr<void, void (*)(void*)>;

StreamGuard MakeCurrent(const Device& device, void* stream) {
  static const StableFunction<int32_t(void* stream, int32_t device, void** guard)> create(
      "aoti_torch_create_cuda_stream_guard", kCudaLibrary);
  static const StableFunction<int32_t(void* guard)> destroy("aoti_torch_delete_cuda_stream_guard",
                                                            kCudaLibrary);
  void* guard = nullptr;
  if (create(stream, device.index(), &guard) != 0) {
    throw Failure{EXPERTD_INTERNAL, "PyTorch cannot change the current stream"};
  }
  return {guard, [](void* ending) { destroy(ending); }};
}

void RecordUses(Arg tensors, const Object& stream) {
  const Object tuple = Object::Own(PySequence_Tuple(tensors));
  for (Py_ssize_t index = 0; index < PyTuple_Size(tuple.get()); ++index) {
    const Arg tensor = PyTuple_GetItem(tuple.get(), index);
    if (tensor != Py_None) CallMethod<"record_stream">(tensor, stream.get());
  }
}

class Turn {
 public:
  static constexpr const char* kTypeName = "expertd.Turn";
  static std::vector<PyType_Slot> Slots();

  Turn(Arg order, Arg previous_event, bool background, bool allocates_there, bool brief)
      : box_(Object::Share(order)),
        order_(order == Py_None ? nullptr : &Unbox<Order>(order)),
        previous_(previous_event == Py_None ? Object()
                                            : Event::BoxOf("previous_event", previous_event)),
        aside_(order_ != nullptr && (previous_event != Py_None || (background && !brief))),
        background_(background),
        allocates_there_(allocates_there),
        brief_(brief) {}

  void Enter() {
    if (order_ == nullptr) return;
    const Device& device = order_->device;
    caller_.raw = device.StreamOf(Py_None);
    if (aside_ || background_) caller_.object = order_->CurrentStream();
    if (!aside_) return order_->Follow(caller_.raw);
    const Object& side = order_->SideStream();
    side_ = {side, order_->raw_side()};
    if (previous_) {
      Unbox<Event>(previous_.get()).Block(device.index(), side.get(), side_.raw);
      order_->Follow(side_.raw);
    } else {
      order_->Fork(side_.raw, caller_.raw);
    }
    if (allocates_there_) Switch();
  }

  void Exit(Arg /*type*/, Arg failure, Arg /*trace*/) {
    guard_.reset();
    if (side_.object && (failure != Py_None || !finished_in_background_)) {
      Event end = EndOf(side_);
      Join(end);
    }
  }

  Object stream() const { return side_.object; }

  void Switch() {
    if (side_.object && guard_ == nullptr) guard_ = MakeCurrent(order_->device, side_.raw);
  }

  // No kernel uses the free memory of an idle stream, so the outputs can come from there. Neither
  // they nor the inputs then cost the allocator an event when they are dropped.
  // Another thread may give that stream work, so the answer holds only for what is allocated at
  // once.
  Object ChooseStream() {
    if (side_.object && background_ && brief_) {
      rejoins_ = IsTrue(CallMethod<"query">(caller_.object.get()).get());
      if (!rejoins_) {
        if (allocates_there_) Switch();
        return {};
      }
      guard_.reset();
    }
    if (order_ != nullptr && background_) RecordHeld();
    return Object::Share(Py_True);
  }

  void Hold(Arg inputs) {
    held_ = Object::Share(inputs);
    held_for_overlap_.reset();
  }

  Object Finish(Arg inputs, Arg outputs) {
    if (guard_ != nullptr) RecordUses(outputs, caller_.object);
    if (!background_) return {};
    if (order_ == nullptr) return Package::Get().event();
    if (overlaps() && guard_ == nullptr) RecordUses(outputs, side_.object);
    RecordHeld();
    RecordInputs(inputs);
    Event end = EndOf(aside_ ? side_ : caller_);
    if (rejoins_) Join(end);
    Object event = std::move(end).ToPython();
    finished_in_background_ = true;
    return event;
  }

 private:
  struct Stream {
    Object object;
    void* raw = nullptr;
  };

  bool overlaps() const { return aside_ && !rejoins_; }

  // An input may come from any stream. For its own, this costs nothing later.
  void RecordInputs(Arg inputs) const {
    if (inputs != Py_None) RecordUses(inputs, overlaps() ? side_.object : caller_.object);
  }

  void RecordHeld() {
    if (std::exchange(held_for_overlap_, overlaps()) != overlaps()) RecordInputs(held_.get());
  }

  Event EndOf(const Stream& of) const { return {order_->device.index(), of.object.get(), of.raw}; }
  void Join(Event& end) const {
    end.Block(order_->device.index(), caller_.object.get(), caller_.raw);
  }

  Object box_;
  Order* const order_;
  /// The box of an Event, or none.
  Object previous_;
  /// Whether the call runs on the order's side stream.
  const bool aside_;
  const bool background_;
  const bool allocates_there_;
  const bool brief_;
  /// What Hold() was given, and what overlaps() said when that was last recorded.
  Object held_;
  std::optional<bool> held_for_overlap_;
  Stream caller_;
  Stream side_;
  StreamGuard guard_{nullptr, nullptr};
  /// Whether the caller's stream waits for a call in the background, since it has nothing to do.
  bool rejoins_ = false;
  bool finished_in_background_ = false;
};

std::vector<PyType_Slot> Turn::Slots() {
  using Type = NativeType<Turn>;
  const auto enter = [](PyObject* self, PyObject* /*none*/) {
    return Type::Run(self, [self](Turn& turn) {
      turn.Enter();
      return Object::Share(self);
    });
  };
  const auto stream = [](PyObject* self, void* /*closure*/) {
    return Type::Of(self).stream().release();
  };
  static PyMethodDef methods[] = {{"__enter__", enter, METH_NOARGS},
                                  Type::Method<&Turn::Exit>("__exit__"),
                                  Type::Method<&Turn::Switch>("switch"),
                                  Type::Method<&Turn::ChooseStream>("choose_stream"),
                                  Type::Method<&Turn::Hold>("hold"),
                                  Type::Method<&Turn::Finish>("finish"),
                                  {}};
  static PyGetSetDef attributes[] = {{"stream", stream}, {}};
  return {{Py_tp_methods, methods}, {Py_tp_getset, attributes}};
}

}  // namespace

Object NewTurn(Arg order, Arg previous_event, Arg background, Arg allocates_there, Arg brief) {
  return NativeType<Turn>::New(
      Turn(order, previous_event, IsTrue(background), IsTrue(allocates_there), IsTrue(brief)));
}

}  // namespace expertd::binding
