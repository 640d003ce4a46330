// The tensors that a call allocates.
//
// In a call of torch.empty, parsing the arguments takes longer than allocating. PyTorch's stable C
// ABI allocates without that. A TorchFunctionMode would not see those tensors, so under one, a call
// of an operator of ours makes all tensors that are needed at one moment.
// DLPack's allocator will not do: its tensors ignore record_stream(), and cannot be resized.
#pragma once

#include "python/binding/tensors.h"

namespace expertd::binding {

/// A tensor that a call has allocated, or none.
struct Output {
  template <class Element>
  Element* as() const {
    return reinterpret_cast<Element*>(data);
  }

  Object tensor;
  std::byte* data = nullptr;
};

/// A list of tensors, which Make() allocates on the current stream. Their Outputs must stay where
/// they are until then.
class Allocation {
 public:
  static constexpr size_t kMostTensors = 6;
  static constexpr size_t kMostDims = 6;

  /// Registers the operators. The module calls it once, after ImportTorch().
  static void Import();

  explicit Allocation(const Device& device) : device_(device) {}
  Allocation(const Allocation&) = delete;
  ~Allocation();

  /// `dtype` is a torch.dtype that outlasts Make().
  void Add(Output& output, const Object& dtype, std::span<const int64_t> shape,
           std::span<const int64_t> strides);
  void Add(Output& output, const Object& dtype, Extents shape);
  void Add(Output& output, Type type, Extents shape) { Add(output, DtypeOf(type), shape); }
  /// Adds storage that only parts refer to.
  void AddStorage(int64_t bytes);
  /// Adds a tensor in the storage of the last one that is no part, from that one's byte `offset`
  /// on. It is no view, so autograd does not take a write to one part for a write to all.
  void AddPart(Output& output, int64_t offset, Type type, Extents shape);

  void Make();

  /// In place of Make(): allocates only the storages, for another list to take. It returns false
  /// under a TorchFunctionMode, for a type that only Python can allocate, or if memory is short.
  bool Reserve();
  /// Of the first storage that Reserve() has allocated, or null.
  const void* ReservedAddress() const;
  /// Make() will use the storages of `reserved`, which has the same list with sizes no smaller, was
  /// reserved on the same stream, and outlasts that call.
  void TakeStoragesOf(const Allocation& reserved) { reserved_ = &reserved; }

 private:
  static constexpr int64_t kWhole = -1;

  using Results = std::array<Object, kMostTensors>;

  struct Wanted {
    /// Null for mere storage.
    Output* output;
    Arg dtype;
    Type type;
    int64_t offset;
    size_t dims;
    std::array<int64_t, kMostDims> shape;
    std::array<int64_t, kMostDims> strides;
  };

  static void RunOperator(uint64_t* stack, uint64_t arguments, uint64_t results);

  Wanted& Append(Output* output, Arg dtype, int64_t offset, std::span<const int64_t> shape);
  /// The ABI's handle of each wanted tensor, or null.
  using Handles = std::array<void*, kMostTensors>;
  bool AllocateEach(Handles& tensors) const;
  /// Enters an owned handle for each output of a known type, and returns true unless it sets
  /// `failed_`.
  bool Allocate(uint64_t* handles);
  /// Each of these gives those outputs, unless it sets `failed_`.
  Results Directly();
  Results ByOperator();
  /// The ABI does not tell why it has failed. The same allocations from Python raise the reason,
  /// such as torch.OutOfMemoryError, unless memory has been freed meanwhile.
  void RaiseReason() const;
  Object EmptyStrided(const Wanted& wanted) const;

  const Device& device_;
  std::array<Wanted, kMostTensors> wanted_;
  size_t count_ = 0;
  size_t results_ = 0;
  bool failed_ = false;
  Handles storages_{};
  const Allocation* reserved_ = nullptr;
};

}  // namespace expertd::binding
