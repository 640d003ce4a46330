#include "daemon/transport/mlx5/poster.h"
#include "kernels/cuda/device.h"
#include "kernels/cuda/mlx5_kernels.h"
#include "kernels/protocol/admit.h"

namespace expertd::mlx5 {
namespace {

using gpu::Device;

class Kernels : public Poster {
 public:
  Kernels(Backend& backend, std::shared_ptr<Device> device)
      : backend_(backend), device_(std::move(device)) {}

  absl::StatusOr<Mapping> MapRegisters(void* page, uint64_t bytes) override {
    const Device::Scope scope(*device_);
    const absl::Status status = Device::Check(
        cudaHostRegister(page, bytes, cudaHostRegisterMapped | cudaHostRegisterIoMemory),
        "map the NIC's doorbell for the GPU, for which the nvidia module needs "
        "NVreg_RegistryDwords=\"PeerMappingOverride=1;\"");
    if (!status.ok()) {
      // CUDA refuses that flag for a page that is ordinary memory.
      absl::StatusOr<Mapping> pinned = backend_.Pin(page, bytes);
      return pinned.ok() ? std::move(pinned) : status;
    }
    void* address = nullptr;
    const cudaError_t error = cudaHostGetDevicePointer(&address, page, 0);
    Mapping mapping(static_cast<std::byte*>(address), [device = device_, page](std::byte*) {
      const Device::Scope inner(*device);
      cudaHostUnregister(page);
    });
    EXPERTD_RETURN_IF_ERROR(Device::Check(error, "find the NIC's doorbell on the GPU"));
    return mapping;
  }

  absl::Status Launch(const Port& port, const View& view, const Service& service, int sms,
                      Stream stream) override {
    const gpu::Kernel kernel = service.protocol == kLowLatency
                                   ? gpu::LowLatencyMlx5Kernel(view.ranks())
                                   : gpu::Mlx5Kernel();
    return Device::Launch(kernel, sms, static_cast<cudaStream_t>(stream), false,
                          {&view, &service, &port});
  }

  absl::Status Flush(const Port& port, int ranks, uint64_t limit_ns, int* late,
                     Stream stream) override {
    const Device::Scope scope(*device_);
    return Device::Launch(gpu::Mlx5FlushKernel(), 1, static_cast<cudaStream_t>(stream), false,
                          {&port, &ranks, &limit_ns, &late});
  }

  absl::Status Greet(const Port& port, int ranks, const Greeting& greeting,
                     Stream stream) override {
    const Device::Scope scope(*device_);
    return Device::Launch(gpu::Mlx5GreetingKernel(), 1, static_cast<cudaStream_t>(stream), false,
                          {&port, &ranks, &greeting});
  }

 private:
  Backend& backend_;
  const std::shared_ptr<Device> device_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Poster>> GpuPoster(Backend& backend) {
  EXPERTD_ASSIGN_OR_RETURN(auto device, Device::Open(backend.device()));
  const Device::Scope scope(*device);
  EXPERTD_RETURN_IF_ERROR(Device::Load(gpu::Mlx5Kernel()));
  EXPERTD_RETURN_IF_ERROR(Device::Load(gpu::LowLatencyMlx5Kernel(1)));
  EXPERTD_RETURN_IF_ERROR(Device::Load(gpu::Mlx5FlushKernel()));
  EXPERTD_RETURN_IF_ERROR(Device::Load(gpu::Mlx5GreetingKernel()));
  return std::make_unique<Kernels>(backend, device);
}

}  // namespace expertd::mlx5
