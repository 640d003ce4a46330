// Python's objects and exceptions in C++, over the stable ABI. All of it needs the GIL.
#pragma once

#include <Python.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <typeinfo>
#include <utility>

namespace expertd::binding {

/// A borrowed argument of a call from Python. It may be None, but never null.
using Arg = PyObject*;

/// The name of an attribute, which is interned at its first use.
template <size_t kSize>
struct Name {
  // NOLINTNEXTLINE(google-explicit-constructor): it is made from a literal in a template argument.
  constexpr Name(const char (&literal)[kSize]) { std::copy_n(literal, kSize, text); }
  char text[kSize]{};
};

template <Name kName>
PyObject* Interned() {
  static PyObject* const name = PyUnicode_InternFromString(kName.text);
  return name;
}

/// An owned reference, or none, which Python sees as None.
class Object {
 public:
  /// Takes the result of a function of Python's, and throws Raised if that is null.
  static Object Own(PyObject* result);
  static Object Share(PyObject* borrowed) { return Object(Py_XNewRef(borrowed)); }

  Object() = default;
  Object(const Object& other) : object_(Py_XNewRef(other.object_)) {}
  Object(Object&& other) noexcept : object_(std::exchange(other.object_, nullptr)) {}
  Object& operator=(Object other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Object() { Py_XDECREF(object_); }

  explicit operator bool() const { return object_ != nullptr; }
  PyObject* get() const { return object_ == nullptr ? Py_None : object_; }
  PyTypeObject* as_type() const { return reinterpret_cast<PyTypeObject*>(object_); }
  PyObject* release() { return object_ ? std::exchange(object_, nullptr) : Py_NewRef(Py_None); }

  template <class... Values>
  Object operator()(const Values&... values) const;

 private:
  friend class Raised;
  explicit Object(PyObject* object) : object_(object) {}

  PyObject* object_ = nullptr;
};

/// A Python exception on its way through C++.
class Raised {
 public:
  /// Takes the one that is pending.
  Raised() { PyErr_Fetch(&type_.object_, &value_.object_, &trace_.object_); }

  bool Is(PyObject* type) const { return PyErr_GivenExceptionMatches(type_.get(), type) != 0; }
  /// Makes it pending again.
  void Restore() const {
    PyErr_Restore(Py_XNewRef(type_.object_), Py_XNewRef(value_.object_),
                  Py_XNewRef(trace_.object_));
  }

 private:
  Object type_;
  Object value_;
  Object trace_;
};

inline Object Object::Own(PyObject* result) {
  if (result == nullptr) throw Raised();
  return Object(result);
}

inline Object ToPython(const Object& object) { return Object::Share(object.get()); }
inline Object ToPython(Arg object) { return Object::Share(object); }
inline Object ToPython(const char* text) {
  const auto size = static_cast<Py_ssize_t>(std::char_traits<char>::length(text));
  return Object::Own(PyUnicode_DecodeUTF8(text, size, "replace"));
}
template <class Integer>
requires std::is_integral_v<Integer> || std::is_enum_v<Integer> Object ToPython(Integer value) {
  return Object::Own(PyLong_FromLongLong(value));
}

template <class Integer>
Object ToPython(std::span<Integer> values) {
  Object tuple = Object::Own(PyTuple_New(std::ssize(values)));
  Py_ssize_t index = 0;
  for (const auto value : values) PyTuple_SetItem(tuple.get(), index++, ToPython(value).release());
  return tuple;
}

template <class... Values>
Object Tuple(const Values&... values) {
  return Object::Own(PyTuple_Pack(sizeof...(values), ToPython(values).get()...));
}

template <class... Values>
Object Object::operator()(const Values&... values) const {
  return Own(PyObject_CallFunctionObjArgs(get(), ToPython(values).get()..., nullptr));
}

template <Name kName>
Object Get(Arg object) {
  return Object::Own(PyObject_GetAttr(object, Interned<kName>()));
}
template <Name kName>
Object Get(const Object& object) {
  return Get<kName>(object.get());
}

inline Object Get(const Object& object, const char* name) {
  return Object::Own(PyObject_GetAttrString(object.get(), name));
}

/// It makes no bound method, as calling the result of Get() would.
template <Name kName, class... Arguments>
Object CallMethod(Arg object, Arguments... arguments) {
  return Object::Own(PyObject_CallMethodObjArgs(object, Interned<kName>(), arguments..., nullptr));
}

template <Name kName>
void Set(const Object& object, const Object& value) {
  if (PyObject_SetAttr(object.get(), Interned<kName>(), value.get()) != 0) throw Raised();
}

inline bool IsTrue(Arg object) {
  const int truth = PyObject_IsTrue(object);
  if (truth < 0) throw Raised();
  return truth != 0;
}

/// Hands a C++ value to Python, which destroys it with the last reference.
template <class Value>
Object Box(Value value) {
  auto owned = std::make_unique<Value>(std::move(value));
  Object box = Object::Own(PyCapsule_New(owned.get(), typeid(Value).name(), [](PyObject* dying) {
    // Python may have an exception pending, and the value's end may run Python code.
    const Raised pending;
    delete static_cast<Value*>(PyCapsule_GetPointer(dying, typeid(Value).name()));
    pending.Restore();
  }));
  static_cast<void>(owned.release());
  return box;
}

template <class Value>
Value& Unbox(Arg box) {
  void* value = PyCapsule_GetPointer(box, typeid(Value).name());
  if (value == nullptr) throw Raised();
  return *static_cast<Value*>(value);
}

/// Returns what `work` does, which must not throw, and lets other Python threads run meanwhile.
template <class Work>
auto WithoutGil(Work&& work) {
  PyThreadState* state = PyEval_SaveThread();
  auto result = work();
  try {
    PyEval_RestoreThread(state);
  } catch (...) {
    // An interpreter that exits ends its daemon threads here, by unwinding them. That would release
    // Python's objects without the GIL, so the thread stays as it is.
    for (;;) pause();
  }
  return result;
}

}  // namespace expertd::binding
