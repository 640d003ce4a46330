// The functions of PyTorch's stable C ABI that the binding calls. It looks them up at run time, so
// the wheel links no library of PyTorch's. torch/csrc/inductor/aoti_torch/c/shim.h and
// torch/csrc/stable/c/shim.h declare them. Those that can fail return 0 unless they do.
#pragma once

#include <dlfcn.h>

#include "python/binding/objects.h"

namespace expertd::binding {

constexpr char kCpuLibrary[] = "libtorch_cpu.so";
constexpr char kCudaLibrary[] = "libtorch_cuda.so";
constexpr char kPythonLibrary[] = "libtorch_python.so";

/// Null unless PyTorch has loaded that library, and it has that function.
inline void* FindStable(const std::string& name, const char* library = kCpuLibrary) {
  void* const loaded = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  return loaded == nullptr ? nullptr : dlsym(loaded, name.c_str());
}

/// A function that every supported PyTorch has.
template <class Signature>
class StableFunction;

template <class Result, class... Values>
class StableFunction<Result(Values...)> {
 public:
  explicit StableFunction(const std::string& name, const char* library = kCpuLibrary)
      : function_(reinterpret_cast<Pointer>(FindStable(name, library))) {
    if (function_ != nullptr) return;
    PyErr_Format(PyExc_ImportError, "PyTorch has no %s with %s", library, name.c_str());
    throw Raised();
  }

  Result operator()(Values... values) const { return function_(values...); }

 private:
  using Pointer = Result (*)(Values...);
  Pointer function_;
};

}  // namespace expertd::binding
