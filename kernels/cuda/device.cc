#include "kernels/cuda/device.h"

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace expertd::gpu {
namespace {

std::string UuidText(const cudaUUID_t& uuid) {
  std::string text = absl::BytesToHexString(absl::string_view(uuid.bytes, sizeof uuid.bytes));
  for (const size_t at : {20, 16, 12, 8}) text.insert(at, "-");
  return "GPU-" + text;
}

}  // namespace

Device::Scope::Scope(const Device& device) : device_(device) {
  device_.driver_.cuCtxPushCurrent(device_.context_);
}

Device::Scope::~Scope() {
  CUcontext popped = nullptr;
  device_.driver_.cuCtxPopCurrent(&popped);
}

absl::StatusOr<std::shared_ptr<Device>> Device::Open(std::string_view uuid) {
  auto device = std::make_shared<Device>();
  EXPERTD_RETURN_IF_ERROR(device->Select(uuid));
  EXPERTD_RETURN_IF_ERROR(device->LoadDriver());
  const Driver& driver = device->driver_;
  EXPERTD_RETURN_IF_ERROR(
      device->Check(driver.cuDeviceGet(&device->handle_, device->ordinal_), "find the GPU"));
  EXPERTD_RETURN_IF_ERROR(device->RetainContext());
  EXPERTD_RETURN_IF_ERROR(device->LoadSmallKernels());
  return device;
}

Device::~Device() {
  if (context_ != nullptr) driver_.cuDevicePrimaryCtxRelease(handle_);
}

int Device::attribute(CUdevice_attribute which) const {
  int value = 0;
  return driver_.cuDeviceGetAttribute(&value, which, handle_) == CUDA_SUCCESS ? value : 0;
}

absl::Status Device::Select(std::string_view uuid) {
  int count = 0;
  if (const cudaError_t error = cudaGetDeviceCount(&count); error != cudaSuccess) {
    return absl::FailedPreconditionError(
        absl::StrCat("no usable GPU or driver: ", cudaGetErrorString(error)));
  }
  int current = 0;
  EXPERTD_RETURN_IF_ERROR(Check(cudaGetDevice(&current), "find the current GPU"));
  for (ordinal_ = 0; ordinal_ < count; ++ordinal_) {
    if (uuid.empty() && ordinal_ != current) continue;
    cudaDeviceProp properties{};
    EXPERTD_RETURN_IF_ERROR(Check(cudaGetDeviceProperties(&properties, ordinal_), "inspect a GPU"));
    uuid_ = UuidText(properties.uuid);
    if (!uuid.empty() && uuid != uuid_) continue;
    name_ = properties.name;
    sms_ = properties.multiProcessorCount;
    memory_bytes_ = properties.totalGlobalMem;
    if (properties.sharedMemPerBlockOptin >= PersistentKernel().shared_bytes &&
        properties.major >= 9) {
      return absl::OkStatus();
    }
    return absl::FailedPreconditionError(absl::StrCat(
        name_, " is sm_", properties.major, properties.minor, "; expertd needs sm_90 or sm_100"));
  }
  return absl::NotFoundError(
      absl::StrCat("none of the ", count, " visible GPUs is ", absl::CEscape(std::string(uuid)),
                   "; CUDA_VISIBLE_DEVICES, a container or a Slurm task may hide it"));
}

absl::Status Device::RetainContext() {
  absl::Status status =
      Check(driver_.cuDevicePrimaryCtxRetain(&context_, handle_), "create a CUDA context");
  if (absl::IsResourceExhausted(status) && attribute(CU_DEVICE_ATTRIBUTE_MPS_ENABLED) != 0) {
    return absl::ResourceExhaustedError(absl::StrCat(
        status.message(),
        ". Under MPS that also happens when its clients have taken all connections; close other "
        "groups, or lower the workers' CUDA_DEVICE_MAX_CONNECTIONS"));
  }
  if (status.ok() || absl::IsResourceExhausted(status)) return status;
  const int mode = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_MODE);
  if (mode == CU_COMPUTEMODE_DEFAULT) return status;
  const std::string remedy = absl::StrCat("`nvidia-smi --id=", uuid_, " --compute-mode=DEFAULT`");
  if (mode == CU_COMPUTEMODE_PROHIBITED) {
    return absl::FailedPreconditionError(
        absl::StrCat(status.message(), ". The GPU's compute mode admits no process; run ", remedy));
  }
  return absl::FailedPreconditionError(absl::StrCat(
      status.message(),
      ". The GPU is in exclusive-process mode, but in every placement a worker and its engine are "
      "two processes. Run ",
      remedy, ", or put both under one MPS server"));
}

absl::Status Device::LoadDriver() {
  const auto load = [](const char* name, auto& function) {
    constexpr unsigned kInterfaceVersion = 12040;
    void* address = nullptr;
    cudaGetDriverEntryPointByVersion(name, &address, kInterfaceVersion, cudaEnableLegacyStream);
    function = reinterpret_cast<std::remove_reference_t<decltype(function)>>(address);
    if (address != nullptr) return absl::OkStatus();
    return absl::FailedPreconditionError(absl::StrCat("the CUDA driver has no ", name));
  };
#define EXPERTD_LOAD(name) EXPERTD_RETURN_IF_ERROR(load(#name, driver_.name));
  EXPERTD_DRIVER_FUNCTIONS(EXPERTD_LOAD)
  EXPERTD_LOAD(cuGraphNodeGetDependentNodes)
  EXPERTD_LOAD(cuStreamGetCaptureInfo)
  EXPERTD_LOAD(cuStreamUpdateCaptureDependencies)
#undef EXPERTD_LOAD
  return absl::OkStatus();
}

/// Loads the kernels that a worker may launch in any placement.
absl::Status Device::LoadSmallKernels() const {
  const Scope scope(*this);
  for (const Kernel& kernel :
       {RingKernel(), StageKernel(), TallyKernel(), SignalledSendKernel(), SignalGateKernel()}) {
    EXPERTD_RETURN_IF_ERROR(Load(kernel));
  }
  return absl::OkStatus();
}

absl::Status Device::Load(const Kernel& kernel) {
  EXPERTD_RETURN_IF_ERROR(
      Check(cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 static_cast<int>(kernel.shared_bytes)),
            "load a kernel"));
  if (kernel.wants_cache) return absl::OkStatus();
  // An SM keeps its split of L1 and shared memory while any kernel runs on it. With the default
  // carveout, a waiting doorbell kernel would keep the persistent kernel off that SM.
  return Check(cudaFuncSetAttribute(kernel.function, cudaFuncAttributePreferredSharedMemoryCarveout,
                                    cudaSharedmemCarveoutMaxShared),
               "load a kernel");
}

/// sms() already reflects an MPS thread percentage, so only a green context needs this check.
absl::Status Device::CheckResident(int blocks, cudaStream_t stream) const {
  CUgreenCtx green = nullptr;
  EXPERTD_RETURN_IF_ERROR(Check(driver_.cuStreamGetGreenCtx(stream, &green), "inspect the stream"));
  if (green == nullptr) return absl::OkStatus();
  CUdevResource share{};
  EXPERTD_RETURN_IF_ERROR(
      Check(driver_.cuGreenCtxGetDevResource(green, &share, CU_DEV_RESOURCE_TYPE_SM),
            "inspect the stream's green context"));
  if (blocks <= static_cast<int>(share.sm.smCount)) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "the operation takes ", blocks, " SMs at once, but its stream's green context has only ",
      share.sm.smCount, "; give it fewer `sms`, or another stream"));
}

absl::Status Device::Check(CUresult result, const char* what) const {
  if (result == CUDA_SUCCESS) return absl::OkStatus();
  const char* text = nullptr;
  driver_.cuGetErrorString(result, &text);
  return {result == CUDA_ERROR_OUT_OF_MEMORY ? absl::StatusCode::kResourceExhausted
                                             : absl::StatusCode::kInternal,
          absl::StrCat("cannot ", what, ": ", text != nullptr ? text : "unknown CUDA error")};
}

absl::Status Device::Check(cudaError_t error, const char* what) {
  if (error == cudaSuccess) return absl::OkStatus();
  cudaGetLastError();  // Clear the error, or the caller's next check would find it.
  return {error == cudaErrorMemoryAllocation ? absl::StatusCode::kResourceExhausted
                                             : absl::StatusCode::kInternal,
          absl::StrCat("cannot ", what, ": ", cudaGetErrorString(error))};
}

absl::Status Device::Launch(const Kernel& kernel, int blocks, cudaStream_t stream, bool early,
                            std::initializer_list<const void*> arguments) {
  cudaLaunchAttribute attribute{};
  attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attribute.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{dim3(blocks), dim3(kernel.threads), kernel.shared_bytes,
                                  stream,       &attribute,           early ? 1U : 0U};
  return Check(cudaLaunchKernelExC(&config, kernel.function, const_cast<void**>(arguments.begin())),
               "launch a kernel");
}

absl::StatusOr<std::shared_ptr<void>> CreateStream(const DevicePtr& device) {
  const Device::Scope scope(*device);
  cudaStream_t stream = nullptr;
  EXPERTD_RETURN_IF_ERROR(
      Device::Check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream"));
  return std::shared_ptr<void>(stream, [device](cudaStream_t owned) {
    const Device::Scope inner(*device);
    cudaStreamDestroy(owned);
  });
}

}  // namespace expertd::gpu
