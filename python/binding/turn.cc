#include "python/binding/turn.h"

#include "python/binding/call.h"
#include "python/binding/event.h"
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
    side_ = {side, device.StreamOf(side.get())};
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
  void Counted() {
    if (!side_.object || !background_ || !brief_) return;
    rejoins_ = IsTrue(CallMethod<"query">(caller_.object.get()).get());
    if (rejoins_) guard_.reset();
  }

  Object Finish(Arg inputs, Arg outputs) {
    if (guard_ != nullptr) RecordUses(outputs, caller_.object);
    if (!background_) return {};
    if (order_ == nullptr) return Package::Get().event();
    const bool overlaps = aside_ && !rejoins_;
    if (overlaps && guard_ == nullptr) RecordUses(outputs, side_.object);
    // An input may come from any stream. For its own, this costs nothing later.
    RecordUses(inputs, overlaps ? side_.object : caller_.object);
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

  Event EndOf(const Stream& of) const { return {order_->device.index(), of.object.get(), of.raw}; }
  void Join(Event& end) const {
    end.Block(order_->device.index(), caller_.object.get(), caller_.raw);
  }

  const Object box_;
  Order* const order_;
  /// The box of an Event, or none.
  const Object previous_;
  /// Whether the call runs on the order's side stream.
  const bool aside_;
  const bool background_;
  const bool allocates_there_;
  const bool brief_;
  Stream caller_;
  Stream side_;
  StreamGuard guard_{nullptr, nullptr};
  /// Whether the caller's stream waits for a call in the background, since it has nothing to do.
  bool rejoins_ = false;
  bool finished_in_background_ = false;
};

struct PythonTurn {
  PyObject head;
  Turn turn;
};

Turn& TurnOf(PyObject* self) { return reinterpret_cast<PythonTurn*>(self)->turn; }

/// Python's method for one of Turn's, whose arguments are all positional.
template <auto kMethod, size_t... kIndices>
PyMethodDef Method(const char* name) {
  const auto run = +[](PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
    if (count != sizeof...(kIndices)) {
      return PyErr_Format(PyExc_TypeError, "%zu arguments are needed", sizeof...(kIndices));
    }
    return ForPython(nullptr, [&] {
      const auto invoke = [&] { return (TurnOf(self).*kMethod)(arguments[kIndices]...); };
      if constexpr (std::is_void_v<decltype(invoke())>) {
        invoke();
        return Object();
      } else {
        return invoke();
      }
    });
  };
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(run)), METH_FASTCALL};
}

PyObject* EnterTurn(PyObject* self, PyObject* /*none*/) {
  return ForPython(nullptr, [self] {
    TurnOf(self).Enter();
    return Object::Share(self);
  });
}

PyObject* StreamOfTurn(PyObject* self, void* /*closure*/) {
  return TurnOf(self).stream().release();
}

void DestroyTurn(PyObject* self) {
  PyTypeObject* const type = Py_TYPE(self);
  TurnOf(self).~Turn();
  PyObject_Free(self);
  Py_DECREF(type);
}

PyTypeObject* TurnType() {
  static PyMethodDef methods[] = {
      {"__enter__", EnterTurn, METH_NOARGS}, Method<&Turn::Exit, 0, 1, 2>("__exit__"),
      Method<&Turn::Switch>("switch"),       Method<&Turn::Counted>("counted"),
      Method<&Turn::Finish, 0, 1>("finish"), {}};
  static PyGetSetDef attributes[] = {{"stream", StreamOfTurn}, {}};
  static PyType_Slot slots[] = {{Py_tp_methods, methods},
                                {Py_tp_getset, attributes},
                                {Py_tp_dealloc, reinterpret_cast<void*>(DestroyTurn)},
                                {}};
  static PyType_Spec spec{"expertd.Turn", sizeof(PythonTurn), 0,
                          Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
  // The GIL guards it. A static's own guard could deadlock, since making a type may release that.
  static PyObject* type = nullptr;
  if (type == nullptr) type = Object::Own(PyType_FromSpec(&spec)).release();
  return reinterpret_cast<PyTypeObject*>(type);
}

}  // namespace

Object NewTurn(Arg order, Arg previous_event, Arg background, Arg allocates_there, Arg brief) {
  Turn turn(order, previous_event, IsTrue(background), IsTrue(allocates_there), IsTrue(brief));
  Object self = Object::Own(PyType_GenericAlloc(TurnType(), 0));
  new (&TurnOf(self.get())) Turn(std::move(turn));
  return self;
}

}  // namespace expertd::binding
