#include "python/binding/allocation.h"

#include <stdexcept>

#include "python/binding/stable_abi.h"

namespace expertd::binding {
namespace {

/// PyTorch 2.11, as TORCH_ABI_VERSION has it. It tells how the operators' stack is to be read.
constexpr uint64_t kAbiVersion = uint64_t{2} << 56 | uint64_t{11} << 48;
constexpr char kNamespace[] = "expertd_binding";

using Kernel = void (*)(uint64_t* stack, uint64_t arguments, uint64_t results);

using ToPythonFunction = int32_t (*)(void* tensor, void* type, void** object);

/// The stable ABI has this function from PyTorch 2.14 on. The three releases before it export the
/// same as THPVariable_Wrap(), whose `const at::TensorBase&` is what their handles point to.
ToPythonFunction FindToPython() {
  if (void* const stable = FindStable("torch_tensor_to_pyobject")) {
    return reinterpret_cast<ToPythonFunction>(stable);
  }
  static const StableFunction<PyObject*(void* tensor)> wrap(
      "_Z16THPVariable_WrapRKN2at10TensorBaseE", kPythonLibrary);
  return [](void* tensor, void* /*type*/, void** object) -> int32_t {
    try {
      return (*object = wrap(tensor)) == nullptr ? 1 : 0;
    } catch (const std::exception&) {
      return 1;
    }
  };
}

struct Torch {
  StableFunction<int32_t(int64_t dims, const int64_t* shape, const int64_t* strides, int32_t dtype,
                         int32_t device_type, int32_t device_index, void** tensor)>
      allocate{"aoti_torch_empty_strided"};
  StableFunction<int32_t(void* whole, int64_t offset, int32_t dtype, int64_t dims,
                         const int64_t* shape, const int64_t* strides, void** tensor)>
      part_of{"aoti_torch__alloc_from_pool"};
  StableFunction<int32_t(void* tensor, void** data)> address_of{"aoti_torch_get_data_ptr"};
  StableFunction<int32_t(void* tensor)> release{"aoti_torch_delete_tensor_object"};
  int32_t cpu = StableFunction<int32_t()>("aoti_torch_device_type_cpu")();
  int32_t cuda = StableFunction<int32_t()>("aoti_torch_device_type_cuda")();
  std::array<int32_t, static_cast<size_t>(Type::kOther)> dtypes{};
  /// By their number of results, from one on. A list would take longer to convert than a tuple.
  std::array<Object, Allocation::kMostTensors> operators;
  Object empty_strided;
  Object has_torch_function;
  ToPythonFunction to_python = FindToPython();
};

/// It is never destroyed, since the interpreter ends before this library's statics do.
const Torch* torch = nullptr;

/// The list whose operator this thread is calling.
thread_local Allocation* current = nullptr;

/// A TorchFunctionMode sees only the calls that go through Python.
bool HasFunctionMode() { return torch->has_torch_function(Py_None).get() == Py_True; }

Object DefineOperator(const Object& module, size_t results, Kernel kernel) {
  const StableFunction<int32_t(const char* space, const char* file, uint32_t line, void** library)>
      open("aoti_torch_library_init_fragment");
  const StableFunction<int32_t(void* library, const char* schema)> define("aoti_torch_library_def");
  const StableFunction<int32_t(void* library, const char* name, Kernel, uint64_t version)>
      implement("torch_library_impl");
  const std::string name = "allocate" + std::to_string(results);
  std::string schema = name + "() -> (Tensor";
  for (size_t result = 1; result < results; ++result) schema += ", Tensor";
  void* library = nullptr;
  if (open(kNamespace, "allocation.cc", __LINE__, &library) != 0 ||
      define(library, (schema + ")").c_str()) != 0 ||
      implement(library, name.c_str(), kernel, kAbiVersion) != 0) {
    PyErr_Format(PyExc_ImportError, "PyTorch refuses the operator %s", name.c_str());
    throw Raised();
  }
  return Get<"default">(Get(Get(Get<"ops">(module), kNamespace), name.c_str()));
}

}  // namespace

void Allocation::Import() {
  const Object module = Object::Own(PyImport_ImportModule("torch"));
  Torch found{.empty_strided = Get<"empty_strided">(module),
              .has_torch_function = Get<"has_torch_function_unary">(Get<"overrides">(module))};
  for (size_t type = 0; type < found.dtypes.size(); ++type) {
    const std::string name = NameOf(static_cast<Type>(type));
    found.dtypes[type] = StableFunction<int32_t()>("aoti_torch_dtype_" + name)();
  }
  for (size_t index = 0; index < found.operators.size(); ++index) {
    found.operators[index] = DefineOperator(module, index + 1, RunOperator);
  }
  torch = new Torch(std::move(found));
}

Allocation::Wanted& Allocation::Append(Output* output, Arg dtype, int64_t offset,
                                       std::span<const int64_t> shape) {
  Wanted& wanted = wanted_.at(count_++) = {output, dtype, TypeOf(dtype), offset, shape.size()};
  int64_t stride = 1;
  for (size_t dim = shape.size(); dim-- > 0; stride *= shape[dim]) {
    wanted.shape[dim] = shape[dim];
    wanted.strides[dim] = stride;
  }
  if (output != nullptr && wanted.type != Type::kOther) ++results_;
  return wanted;
}

void Allocation::Add(Output& output, const Object& dtype, std::span<const int64_t> shape,
                     std::span<const int64_t> strides) {
  std::ranges::copy(strides, Append(&output, dtype.get(), kWhole, shape).strides.begin());
}

void Allocation::Add(Output& output, const Object& dtype, Extents shape) {
  Append(&output, dtype.get(), kWhole, shape);
}

void Allocation::AddStorage(int64_t bytes) {
  Append(nullptr, DtypeOf(Type::kUint8).get(), kWhole, {&bytes, 1});
}

void Allocation::AddPart(Output& output, int64_t offset, Type type, Extents shape) {
  Append(&output, DtypeOf(type).get(), offset, shape);
}

Allocation::~Allocation() {
  for (void* const storage : storages_) {
    if (storage != nullptr) torch->release(storage);
  }
}

bool Allocation::Reserve() {
  const auto is_other = [](const Wanted& wanted) { return wanted.type == Type::kOther; };
  if (std::ranges::any_of(std::span(wanted_).first(count_), is_other)) return false;
  return !HasFunctionMode() && WithoutGil([this] { return AllocateEach(storages_); });
}

const void* Allocation::ReservedAddress() const {
  void* address = nullptr;
  if (storages_[0] != nullptr) torch->address_of(storages_[0], &address);
  return address;
}

void Allocation::Make() {
  if (count_ == 0) return;
  const bool direct = !HasFunctionMode();
  Results results;
  for (int attempts = 3; results_ != 0; --attempts) {
    if (attempts == 0) {
      PyErr_SetString(PyExc_MemoryError, "PyTorch cannot allocate the outputs of a call");
      throw Raised();
    }
    results = direct ? Directly() : ByOperator();
    if (!std::exchange(failed_, false)) break;
    RaiseReason();
  }
  auto* result = results.begin();
  for (const Wanted& wanted : std::span(wanted_).first(count_)) {
    if (wanted.output == nullptr) continue;
    Output& output = *wanted.output;
    output.tensor = wanted.type == Type::kOther ? EmptyStrided(wanted) : std::move(*result++);
    // A mode may have put another tensor in the place of ours.
    if (!direct || wanted.type == Type::kOther) output.data = AddressOf(output.tensor);
  }
}

Allocation::Results Allocation::Directly() {
  std::array<uint64_t, kMostTensors> handles{};
  // The allocator may wait for the device.
  if (!WithoutGil([&] { return Allocate(handles.data()); })) return {};
  Results results;
  for (size_t index = 0; index < results_; ++index) {
    void* const handle = reinterpret_cast<void*>(handles[index]);
    void* object = nullptr;
    failed_ = failed_ || torch->to_python(handle, nullptr, &object) != 0;
    torch->release(handle);
    if (!failed_) results[index] = Object::Own(static_cast<PyObject*>(object));
  }
  if (failed_) PyErr_Clear();
  return results;
}

Allocation::Results Allocation::ByOperator() {
  // A signal handler may make a call of its own in here.
  struct Current {
    ~Current() { current = outer; }
    Allocation* outer;
  } const scope{std::exchange(current, this)};
  Object returned;
  try {
    returned = torch->operators[results_ - 1]();
  } catch (const Raised& raised) {
    if (!failed_ || !raised.Is(PyExc_RuntimeError)) throw;
    return {};
  }
  if (results_ == 1) return {returned};
  Results results;
  for (size_t index = 0; index < results_; ++index) {
    results[index] =
        Object::Own(PySequence_GetItem(returned.get(), static_cast<Py_ssize_t>(index)));
  }
  return results;
}

void Allocation::RaiseReason() const {
  Results tensors;
  for (size_t index = 0; index < count_; ++index) {
    if (wanted_[index].offset == kWhole) tensors[index] = EmptyStrided(wanted_[index]);
  }
}

// PyTorch calls it without the GIL, and turns its exceptions into Python's.
void Allocation::RunOperator(uint64_t* stack, uint64_t /*arguments*/, uint64_t results) {
  if (current == nullptr || current->results_ != results) {
    throw std::runtime_error("only expertd itself can call this operator");
  }
  if (!current->Allocate(stack)) throw std::runtime_error("PyTorch cannot allocate the outputs");
}

bool Allocation::AllocateEach(Handles& tensors) const {
  const int32_t device_type = device_.is_gpu() ? torch->cuda : torch->cpu;
  void* whole = nullptr;
  for (size_t index = 0; index < count_; ++index) {
    const auto& [output, dtype, type, offset, dims, shape, strides] = wanted_[index];
    if (type == Type::kOther) continue;
    const int32_t code = torch->dtypes[static_cast<size_t>(type)];
    const auto rank = static_cast<int64_t>(dims);
    void** const tensor = &tensors[index];
    const bool is_part = offset != kWhole;
    void* const storage = is_part ? whole : reserved_ ? reserved_->storages_[index] : nullptr;
    const int32_t error = storage != nullptr
                              ? torch->part_of(storage, is_part ? offset : 0, code, rank,
                                               shape.data(), strides.data(), tensor)
                              : torch->allocate(rank, shape.data(), strides.data(), code,
                                                device_type, device_.index(), tensor);
    if (error != 0) return false;
    if (!is_part) whole = *tensor;
  }
  return true;
}

bool Allocation::Allocate(uint64_t* handles) {
  Handles tensors{};
  const bool succeeded = AllocateEach(tensors);
  for (size_t index = 0; index < count_; ++index) {
    if (tensors[index] == nullptr) continue;
    if (succeeded && wanted_[index].output != nullptr) {
      torch->address_of(tensors[index], reinterpret_cast<void**>(&wanted_[index].output->data));
      *handles++ = reinterpret_cast<uintptr_t>(tensors[index]);
    } else {
      torch->release(tensors[index]);
    }
  }
  failed_ = !succeeded;
  return succeeded;
}

Object Allocation::EmptyStrided(const Wanted& wanted) const {
  const Object keywords = Object::Own(PyDict_New());
  if (PyDict_SetItem(keywords.get(), Interned<"dtype">(), wanted.dtype) != 0 ||
      PyDict_SetItem(keywords.get(), Interned<"device">(), device_.object().get()) != 0) {
    throw Raised();
  }
  const Object sizes = Tuple(std::span(wanted.shape).first(wanted.dims),
                             std::span(wanted.strides).first(wanted.dims));
  return Object::Own(PyObject_Call(torch->empty_strided.get(), sizes.get(), keywords.get()));
}

}  // namespace expertd::binding
