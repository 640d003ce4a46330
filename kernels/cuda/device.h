// One GPU, and the parts of CUDA's driver interface that the backend needs. The driver is loaded at
// run time, so programs start where there is none.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>
#include <cuda_runtime_api.h>

#include <memory>
#include <string>
#include <string_view>

#include "base/status.h"
#include "kernels/cuda/kernels.h"

#define EXPERTD_DRIVER_FUNCTIONS(F)         \
  F(cuCtxPopCurrent)                        \
  F(cuCtxPushCurrent)                       \
  F(cuDeviceGet)                            \
  F(cuDeviceGetAttribute)                   \
  F(cuDevicePrimaryCtxRelease)              \
  F(cuDevicePrimaryCtxRetain)               \
  F(cuFlushGPUDirectRDMAWrites)             \
  F(cuGetErrorString)                       \
  F(cuGraphKernelNodeGetParams)             \
  F(cuGraphNodeGetType)                     \
  F(cuGreenCtxGetDevResource)               \
  F(cuLaunchKernelEx)                       \
  F(cuMemAddressFree)                       \
  F(cuMemAddressReserve)                    \
  F(cuMemCreate)                            \
  F(cuMemExportToShareableHandle)           \
  F(cuMemGetAddressRange)                   \
  F(cuMemGetAllocationPropertiesFromHandle) \
  F(cuMemGetHandleForAddressRange)          \
  F(cuMemImportFromShareableHandle)         \
  F(cuMemMap)                               \
  F(cuMemRelease)                           \
  F(cuMemRetainAllocationHandle)            \
  F(cuMemSetAccess)                         \
  F(cuMemUnmap)                             \
  F(cuPointerGetAttributes)                 \
  F(cuStreamGetGreenCtx)                    \
  F(cuStreamWaitValue64)                    \
  F(cuStreamWriteValue64)                   \
  F(cuThreadExchangeStreamCaptureMode)

namespace expertd::gpu {

struct Driver {
#define EXPERTD_DECLARE(name) decltype(&::name) name = nullptr;  // NOLINT
  EXPERTD_DRIVER_FUNCTIONS(EXPERTD_DECLARE)
#undef EXPERTD_DECLARE
  // The headers of CUDA 12 give these names to older versions than the driver is asked for.
  PFN_cuGraphNodeGetDependentNodes_v12030 cuGraphNodeGetDependentNodes = nullptr;  // NOLINT
  PFN_cuStreamGetCaptureInfo_v12030 cuStreamGetCaptureInfo = nullptr;              // NOLINT
  PFN_cuStreamUpdateCaptureDependencies_v12030 cuStreamUpdateCaptureDependencies =
      nullptr;  // NOLINT
};

/// Holds a GPU's primary context, the one that the CUDA runtime and PyTorch use too.
class Device {
 public:
  /// Makes the device current on this thread while it lives.
  class Scope {
   public:
    explicit Scope(const Device& device);
    Scope(const Scope&) = delete;
    ~Scope();

   private:
    const Device& device_;
  };

  /// While it lives, this thread may manage memory although a stream is being captured.
  class OutsideCapture {
   public:
    explicit OutsideCapture(const Device& device) : device_(device) { Exchange(); }
    OutsideCapture(const OutsideCapture&) = delete;
    ~OutsideCapture() { Exchange(); }

   private:
    void Exchange() { device_.driver_.cuThreadExchangeStreamCaptureMode(&mode_); }

    const Device& device_;
    CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  };

  /// `uuid` is empty for the calling thread's current device.
  static absl::StatusOr<std::shared_ptr<Device>> Open(std::string_view uuid);

  Device() = default;
  Device(const Device&) = delete;
  ~Device();

  const Driver& driver() const { return driver_; }
  int ordinal() const { return ordinal_; }
  const std::string& uuid() const { return uuid_; }
  const std::string& name() const { return name_; }
  int sms() const { return sms_; }
  uint64_t memory_bytes() const { return memory_bytes_; }
  /// Returns 0 for an attribute that the driver does not know.
  int attribute(CUdevice_attribute which) const;

  /// Refuses a grid whose blocks wait for one another, unless the stream has an SM for each.
  absl::Status CheckResident(int blocks, cudaStream_t stream) const;

  /// `what` completes "cannot ...".
  absl::Status Check(CUresult result, const char* what) const;
  static absl::Status Check(cudaError_t error, const char* what);

  /// Prepares a kernel for its first launch. Lazy loading can wait for running kernels, which may
  /// in turn be waiting for the kernel being loaded. The device is current.
  static absl::Status Load(const Kernel& kernel);
  /// `early` is programmatic dependent launch: the kernel may start before the stream's previous
  /// kernel ends, and must call ptx::AwaitEarlierKernel(). The device is current.
  static absl::Status Launch(const Kernel& kernel, int blocks, cudaStream_t stream, bool early,
                             std::initializer_list<const void*> arguments);

 private:
  absl::Status LoadDriver();
  absl::Status Select(std::string_view uuid);
  absl::Status RetainContext();
  absl::Status LoadSmallKernels() const;

  Driver driver_;
  int ordinal_ = 0;
  CUdevice handle_ = 0;
  CUcontext context_ = nullptr;
  std::string uuid_;
  std::string name_;
  int sms_ = 0;
  uint64_t memory_bytes_ = 0;
};

using DevicePtr = std::shared_ptr<const Device>;

/// As Backend::CreateStream().
absl::StatusOr<std::shared_ptr<void>> CreateStream(const DevicePtr& device);

}  // namespace expertd::gpu
