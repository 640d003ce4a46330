// Python types whose instances are C++ values. They cost one allocation, where a box and a function
// over it cost three.
#pragma once

#include <type_traits>
#include <vector>

#include "python/binding/call.h"

namespace expertd::binding {

/// The type for `Value`, which has `kTypeName` and `Slots()`. If it also has `member()`, errors are
/// worded as that member's. Python cannot instantiate the type, and its collector does not look in.
template <class Value>
class NativeType {
 public:
  template <class... Arguments>
  static Object New(Arguments&&... arguments) {
    static_assert(std::is_nothrow_constructible_v<Value, Arguments...>);
    PyTypeObject* const type = Type();
    auto* const self = static_cast<Instance*>(PyObject_Malloc(sizeof(Instance)));
    if (self == nullptr) throw std::bad_alloc();
    new (&self->value) Value(std::forward<Arguments>(arguments)...);
    return Object::Own(PyObject_Init(&self->head, type));
  }

  static Value& Of(PyObject* self) { return reinterpret_cast<Instance*>(self)->value; }

  /// Runs `body` on the value for Python, which gets None if that returns nothing.
  template <class Body>
  static PyObject* Run(PyObject* self, Body body) {
    Value& value = Of(self);
    Member* member = nullptr;
    if constexpr (requires { value.member(); }) member = &value.member();
    return ForPython(member, [&] { return body(value); });
  }

  /// Python's method for one of the value's, whose arguments are all positional.
  template <auto kMethod>
  static PyMethodDef Method(const char* name) {
    const auto run = reinterpret_cast<void (*)()>(Invoker<kMethod>(kMethod));
    return {name, reinterpret_cast<PyCFunction>(run), METH_FASTCALL};
  }

 private:
  struct Instance {
    PyObject head;
    Value value;
  };

  template <auto kMethod, class Result, class... Arguments>
  static auto Invoker(Result (Value::* /*method*/)(Arguments...)) {
    return Invoker<kMethod>(std::index_sequence_for<Arguments...>());
  }

  template <auto kMethod, size_t... kIndices>
  static auto Invoker(std::index_sequence<kIndices...> /*indices*/) {
    return +[](PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
      if (count != sizeof...(kIndices)) return RefuseCount(sizeof...(kIndices));
      return Run(self, [&](Value& value) { return (value.*kMethod)(arguments[kIndices]...); });
    };
  }

  static void Destroy(PyObject* self) {
    PyTypeObject* const type = Py_TYPE(self);
    Of(self).~Value();
    PyObject_Free(self);
    Py_DECREF(type);
  }

  static PyTypeObject* Type() {
    // The GIL guards it. A static's own guard could deadlock, since making a type may release that.
    static PyObject* type = nullptr;
    if (type == nullptr) {
      std::vector<PyType_Slot> slots = Value::Slots();
      slots.insert(slots.end(), {{Py_tp_dealloc, reinterpret_cast<void*>(Destroy)}, {}});
      PyType_Spec spec{Value::kTypeName, sizeof(Instance), 0,
                       Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots.data()};
      type = Object::Own(PyType_FromSpec(&spec)).release();
    }
    return reinterpret_cast<PyTypeObject*>(type);
  }
};

}  // namespace expertd::binding
