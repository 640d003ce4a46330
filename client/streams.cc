#include "client/streams.h"

#include <cstring>

#if EXPERTD_CUDA
#include "absl/cleanup/cleanup.h"
#include "kernels/cuda/device.h"
#endif

namespace expertd::client {

absl::Status Streams::Copy(void* to, const void* from, uint64_t bytes, Stream /*stream*/) {
  std::memcpy(to, from, bytes);
  return absl::OkStatus();
}

#if EXPERTD_CUDA
namespace {

using gpu::Device;

class CudaStreams final : public Streams {
 public:
  explicit CudaStreams(gpu::DevicePtr device) : device_(std::move(device)) {}

  absl::StatusOr<Event> CreateEvent() override {
    const Device::Scope scope(*device_);
    cudaEvent_t event = nullptr;
    EXPERTD_RETURN_IF_ERROR(
        Device::Check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event"));
    return Event(event, [device = device_](cudaEvent_t owned) {
      const Device::Scope inner(*device);
      cudaEventDestroy(owned);
    });
  }

  absl::Status Record(const Event& event, Stream stream) override {
    const Device::Scope scope(*device_);
    return Device::Check(cudaEventRecord(Native(event), Native(stream)), "record an event");
  }

  absl::Status Await(Stream stream, const Event& event) override {
    const Device::Scope scope(*device_);
    return Device::Check(cudaStreamWaitEvent(Native(stream), Native(event)), "order two streams");
  }

  // The default stream cannot be captured, and querying it could invalidate other captures.
  std::optional<uint64_t> CaptureOf(Stream stream) override {
    if (stream == nullptr) return std::nullopt;
    const Device::Scope scope(*device_);
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    unsigned long long id = 0;  // NOLINT(google-runtime-int): CUDA's type
    Device::Check(cudaStreamGetCaptureInfo(Native(stream), &capture, &id), "inspect").IgnoreError();
    if (capture == cudaStreamCaptureStatusNone) return std::nullopt;
    return id;
  }

  absl::StatusOr<bool> IsIdle(Stream stream) override {
    const Device::Scope scope(*device_);
    const cudaError_t state = cudaStreamQuery(Native(stream));
    if (state == cudaErrorNotReady) return false;
    EXPERTD_RETURN_IF_ERROR(Device::Check(state, "wait for the stream"));
    return true;
  }

  absl::Status AwaitDevice() override {
    const Device::Scope scope(*device_);
    return Device::Check(cudaDeviceSynchronize(), "wait for the device");
  }

  absl::Status Copy(void* to, const void* from, uint64_t bytes, Stream stream) override {
    const Device::Scope scope(*device_);
    return Device::Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, Native(stream)),
                         "copy a handle");
  }

  void BesideCaptures(absl::FunctionRef<void()> work) override {
    const Device::Scope scope(*device_);
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    const absl::Cleanup restore = [&mode] { cudaThreadExchangeStreamCaptureMode(&mode); };
    work();
  }

 private:
  static cudaStream_t Native(Stream stream) { return static_cast<cudaStream_t>(stream); }
  static cudaEvent_t Native(const Event& event) { return static_cast<cudaEvent_t>(event.get()); }

  const gpu::DevicePtr device_;
};

}  // namespace
#endif

absl::StatusOr<std::shared_ptr<Streams>> Streams::Open(BackendKind kind, std::string_view device) {
  if (kind == BackendKind::kCpu) return std::make_shared<Streams>();
#if EXPERTD_CUDA
  EXPERTD_ASSIGN_OR_RETURN(gpu::DevicePtr opened, Device::Open(device));
  return std::make_shared<CudaStreams>(std::move(opened));
#else
  return Backend::Open(kind, device).status();
#endif
}

}  // namespace expertd::client
