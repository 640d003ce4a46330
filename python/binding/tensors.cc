#include "python/binding/tensors.h"

namespace expertd::binding {
namespace {

struct KnownType {
  const char* name;
  DLDataType dlpack;
};

/// In the order of Type.
constexpr std::array kTypes{KnownType{"bool", {kDLBool, 8, 1}},
                            KnownType{"uint8", {kDLUInt, 8, 1}},
                            KnownType{"int32", {kDLInt, 32, 1}},
                            KnownType{"int64", {kDLInt, 64, 1}},
                            KnownType{"float32", {kDLFloat, 32, 1}},
                            KnownType{"bfloat16", {kDLBfloat, 16, 1}},
                            KnownType{"float8_e4m3fn", {kDLFloat8_e4m3fn, 8, 1}}};

struct Torch {
  const DLPackExchangeAPI* exchange;
  Object tensor_type;
  Object cuda;
  Object is_grad_enabled;
  Object is_deterministic;
  std::array<Object, kTypes.size()> dtypes;
};

/// It is never destroyed, since the interpreter ends before this library's statics do.
const Torch* torch = nullptr;

Type FromDlpack(DLDataType type) {
  const auto* found = std::ranges::find_if(kTypes, [&](const KnownType& known) {
    return known.dlpack.code == type.code && known.dlpack.bits == type.bits && type.lanes == 1;
  });
  return static_cast<Type>(found - kTypes.begin());
}

std::string ListText(const Object& sequence) {
  return Text(Object::Own(PySequence_List(sequence.get())));
}

std::byte* DataOf(const DLTensor& view) {
  return static_cast<std::byte*>(view.data) + view.byte_offset;
}

/// Trainers free a tensor by resizing its storage to nothing. The address of each tensor in that
/// storage is then its mere offset, which this tells from a real one up to 4 MiB.
bool IsFreed(const Tensor& tensor) {
  constexpr uintptr_t kLowestAddress = 4 << 20;
  return tensor.elements != 0 && reinterpret_cast<uintptr_t>(tensor.data) < kLowestAddress;
}

/// What a tensor over foreign memory keeps.
struct Foreign {
  static void Release(DLManagedTensorVersioned* managed) {
    if (Py_IsInitialized() == 0) return;
    const PyGILState_STATE state = PyGILState_Ensure();
    delete static_cast<Foreign*>(managed->manager_ctx);
    PyGILState_Release(state);
  }

  Object owner;
  int64_t count;
  int64_t stride = 1;
  DLManagedTensorVersioned managed{};
};

}  // namespace

void ImportTorch() {
  const Object module = Object::Own(PyImport_ImportModule("torch"));
  Torch found{.tensor_type = Get<"Tensor">(module),
              .cuda = Get<"cuda">(module),
              .is_grad_enabled = Get<"is_grad_enabled">(module),
              .is_deterministic = Get<"are_deterministic_algorithms_enabled">(module)};
  const Object capsule = Get<"__dlpack_c_exchange_api__">(found.tensor_type);
  found.exchange =
      static_cast<DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule.get(), "dlpack_exchange_api"));
  if (found.exchange == nullptr) throw Raised();
  if (found.exchange->header.version.major != DLPACK_MAJOR_VERSION) {
    PyErr_SetString(PyExc_ImportError, "PyTorch has another major version of DLPack");
    throw Raised();
  }
  std::ranges::transform(kTypes, found.dtypes.begin(),
                         [&](const KnownType& type) { return Get(module, type.name); });
  torch = new Torch(std::move(found));
}

const Object& DtypeOf(Type type) { return torch->dtypes[static_cast<int>(type)]; }

const char* NameOf(Type type) { return kTypes[static_cast<int>(type)].name; }

Type TypeOf(Arg dtype) {
  return static_cast<Type>(std::ranges::find(torch->dtypes, dtype, &Object::get) -
                           torch->dtypes.begin());
}

std::byte* AddressOf(const Object& tensor) {
  DLTensor view{};
  if (torch->exchange->dltensor_from_py_object_no_sync(tensor.get(), &view) != 0) throw Raised();
  return DataOf(view);
}

bool RecordsGradients() { return torch->is_grad_enabled().get() == Py_True; }

bool Tensor::Has(Extents extents) const {
  return dims == std::ssize(extents) && std::equal(extents.begin(), extents.end(), shape.begin());
}

void Tensor::Refuse(const std::string& wanted) const {
  if (absent()) binding::Refuse(name, object, wanted);
  std::string found = Text(Get<"dtype">(object)) + " " + ListText(Get<"shape">(object)) + " on " +
                      Text(Get<"device">(object));
  if (!contiguous) found += " with strides " + ListText(Get<"stride">(object)());
  binding::Refuse(name, found, wanted);
}

Device::Device(Arg device) : object_(Object::Share(device)) {
  if (Text(Get<"type">(device)) == "cuda") {
    device_ = {kDLCUDA, ReadCount("device", Get<"index">(device).get())};
  }
}

std::string Device::Uuid() const {
  if (!is_gpu()) return "";
  return "GPU-" + Text(Get<"uuid">(Get<"get_device_properties">(torch->cuda)(object_)));
}

void* Device::StreamOf(Arg stream) const {
  if (!is_gpu()) return nullptr;
  return stream == Py_None ? CurrentStreamOn(device_.device_id) : ReadStream(stream);
}

const Object& TorchCuda() { return torch->cuda; }

void* CurrentStreamOn(int32_t gpu) {
  void* raw = nullptr;
  if (torch->exchange->current_work_stream(kDLCUDA, gpu, &raw) != 0) throw Raised();
  return raw;
}

void* ReadStream(Arg stream) {
  PyObject* number = PyObject_GetAttr(stream, Interned<"cuda_stream">());
  if (number == nullptr) {
    PyErr_Clear();
    Refuse("stream", stream, "a torch.cuda.Stream");
  }
  return reinterpret_cast<void*>(ReadBytes("stream", Object::Own(number).get()));
}

void Device::AwaitTorch(Arg stream, void* raw, bool prepared) const {
  if (stream == Py_None || raw == StreamOf(Py_None)) return;
  if (!prepared && torch->is_deterministic().get() != Py_True) return;
  Get<"wait_stream">(stream)(Get<"current_stream">(torch->cuda)(object_));
}

Tensor Device::Read(const char* name, Arg given) const {
  Tensor tensor{name, given};
  if (tensor.absent()) return tensor;
  if (!PyObject_TypeCheck(given, torch->tensor_type.as_type())) {
    Refuse(name, given, "a tensor");
  }
  DLTensor view{};
  if (torch->exchange->dltensor_from_py_object_no_sync(given, &view) != 0) {
    PyErr_Clear();
    return tensor;
  }
  tensor.here = view.device.device_type == device_.device_type &&
                (!is_gpu() || view.device.device_id == device_.device_id);
  tensor.data = DataOf(view);
  tensor.type = FromDlpack(view.dtype);
  tensor.item_bytes = view.dtype.bits * view.dtype.lanes / 8;
  tensor.dims = view.ndim;
  tensor.elements = 1;
  for (int dim = view.ndim - 1; dim >= 0; --dim) {
    tensor.contiguous &= view.shape[dim] == 1 || view.strides[dim] == tensor.elements;
    tensor.elements *= view.shape[dim];
    if (dim >= Tensor::kDims) continue;
    tensor.shape[dim] = view.shape[dim];
    tensor.strides[dim] = view.strides[dim];
  }
  tensor.contiguous |= tensor.elements == 0;
  if (tensor.here && IsFreed(tensor)) {
    Refuse(name, "a tensor whose storage has been freed", "one that still has its memory");
  }
  return tensor;
}

Tensor Device::ReadOptional(const char* name, Arg given, Type type, Extents shape) const {
  return given == Py_None ? Tensor{name, given} : Require(Read(name, given), type, shape);
}

Tensor Device::Require(const Tensor& tensor, Type type, Extents shape) const {
  if (!tensor.here || tensor.type != type || !tensor.Has(shape) || !tensor.contiguous) {
    const Object extents = ToPython(std::span(shape.begin(), shape.end()));
    tensor.Refuse(On("contiguous " + Text(DtypeOf(type)) + " " + ListText(extents)));
  }
  return tensor;
}

Tensor Device::ReadIds(Arg given) const {
  const Tensor ids = Read("ids", given);
  const bool typed = ids.type == Type::kInt32 || ids.type == Type::kInt64;
  if (!ids.here || !typed || ids.dims != 2 || !ids.contiguous) {
    ids.Refuse(On("contiguous int32 or int64 [tokens, topk]"));
  }
  return ids;
}

std::string Device::On(const std::string& wanted) const { return wanted + " on " + Text(object_); }

Object Device::Wrap(const void* data, Type type, int64_t count, Object owner) const {
  auto* foreign = new Foreign{std::move(owner), count};
  foreign->managed = {.version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION},
                      .manager_ctx = foreign,
                      .deleter = Foreign::Release,
                      .dl_tensor = {.data = const_cast<void*>(data),
                                    .device = device_,
                                    .ndim = 1,
                                    .dtype = kTypes[static_cast<int>(type)].dlpack,
                                    .shape = &foreign->count,
                                    .strides = &foreign->stride}};
  void* tensor = nullptr;
  torch->exchange->managed_tensor_to_py_object_no_sync(&foreign->managed, &tensor);
  return Object::Own(static_cast<PyObject*>(tensor));
}

}  // namespace expertd::binding
