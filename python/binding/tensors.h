// PyTorch's tensors and streams, through DLPack's exchange interface and public Python calls alone.
#pragma once

#include <dlpack/dlpack.h>

#include <array>
#include <initializer_list>
#include <span>
#include <string>

#include "python/binding/errors.h"

namespace expertd::binding {

/// The types that the library knows.
enum class Type { kBool, kUint8, kInt32, kInt64, kFloat32, kBfloat16, kFp8, kOther };

/// Kernels that a compiler has specialised expect each tensor to start at a multiple of this.
constexpr int64_t kTensorAlignment = 16;
constexpr int64_t kWord = sizeof(int32_t);

using Extents = std::initializer_list<int64_t>;

/// Finds PyTorch. The module calls it once, before all else.
void ImportTorch();
const Object& DtypeOf(Type type);
/// As in torch.int32.
const char* NameOf(Type type);
/// Of a torch.dtype.
Type TypeOf(Arg dtype);
/// Of the first element of a tensor that a call has allocated.
std::byte* AddressOf(const Object& tensor);

/// A caller's tensor as it is at one moment. It is `absent` for None.
struct Tensor {
  static constexpr int kDims = 3;

  bool absent() const { return object == Py_None; }
  bool Has(Extents extents) const;
  [[noreturn]] void Refuse(const std::string& wanted) const;

  const char* name;
  Arg object;
  /// False if it lies on another device, or has no memory that DLPack can describe.
  bool here = false;
  std::byte* data = nullptr;
  Type type = Type::kOther;
  int item_bytes = 0;
  int dims = 0;
  /// Of the first kDims dimensions.
  std::array<int64_t, kDims> shape{};
  std::array<int64_t, kDims> strides{};
  int64_t elements = 0;
  bool contiguous = true;
};

/// The device on which a group's tensors lie.
class Device {
 public:
  /// Takes a torch.device that has an index, unless it is the CPU.
  explicit Device(Arg device);

  bool is_gpu() const { return device_.device_type == kDLCUDA; }
  /// -1 for the CPU.
  int32_t index() const { return is_gpu() ? device_.device_id : -1; }
  /// The torch.device.
  const Object& object() const { return object_; }
  /// As the library names it. Empty for the CPU.
  std::string Uuid() const;

  /// A cudaStream_t: that of a torch.cuda.Stream, or for None the current one. The CPU has null.
  void* StreamOf(Arg stream) const;
  /// Comes between a call's allocations and its launch on `stream`, whose cudaStream_t is `raw`.
  /// That must wait for the current stream if PyTorch writes to the call's tensors there: because
  /// they are `prepared`, or because it fills all new ones, as it does in its deterministic mode.
  void AwaitTorch(Arg stream, void* raw, bool prepared = false) const;

  /// Refuses only what is neither a tensor nor None.
  Tensor Read(const char* name, Arg given) const;
  /// Refuses all but a contiguous tensor that is as described, and returns that.
  Tensor Require(const Tensor& tensor, Type type, Extents shape) const;
  /// The same, but None passes.
  Tensor ReadOptional(const char* name, Arg given, Type type, Extents shape) const;
  /// Refuses all but contiguous int32 or int64 [tokens, topk].
  Tensor ReadIds(Arg given) const;
  /// Completes "it must be ..." with the device's name.
  std::string On(const std::string& wanted) const;

  /// `count` elements of foreign memory as a tensor, whose last view releases `owner`.
  Object Wrap(const void* data, Type type, int64_t count, Object owner) const;

 private:
  Object object_;
  DLDevice device_{kDLCPU, 0};
};

inline expertd_id_type IdTypeOf(const Tensor& ids) {
  return ids.type == Type::kInt64 ? EXPERTD_IDS_INT64 : EXPERTD_IDS_INT32;
}

inline int64_t RoundUp(int64_t number, int64_t multiple) {
  return (number + multiple - 1) / multiple * multiple;
}

/// An extent as one of the library's fields, whose limit then refuses one that is too large.
inline int32_t Narrow(int64_t extent) {
  return static_cast<int32_t>(std::min<int64_t>(extent, INT32_MAX));
}

bool RecordsGradients();

/// The module torch.cuda.
const Object& TorchCuda();
/// These two give a cudaStream_t.
void* CurrentStreamOn(int32_t gpu);
void* ReadStream(Arg stream);
/// Whether it is cudaStreamPerThread, which names another stream in each thread.
inline bool IsPerThread(void* stream) { return reinterpret_cast<uintptr_t>(stream) == 2; }

}  // namespace expertd::binding
