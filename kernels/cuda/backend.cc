#include "kernels/cuda/backend.h"

#include <algorithm>

#include "kernels/abi/ringing.h"
#include "kernels/cuda/allocations.h"
#include "kernels/cuda/capture.h"
#include "kernels/cuda/server.h"
#include "kernels/host/prepared.h"
#include "kernels/host/tally.h"
#include "kernels/protocol/signals.h"
#include "kernels/staging/plan.h"

namespace expertd::gpu {
namespace {

cudaStream_t Native(Stream stream) { return static_cast<cudaStream_t>(stream); }

Kernel InlineKernelFor(const View& view, const Command& command, const Geometry& geometry) {
  const bool spans_nodes = view.layout.relayed();
  if (!geometry.low_latency) return spans_nodes ? RelayInlineKernel() : InlineKernel();
  return (spans_nodes ? LowLatencyRingKernel : LowLatencyKernel)(view, command, geometry);
}

class CudaBackend : public Backend {
 public:
  explicit CudaBackend(DevicePtr device) : device_(std::move(device)) {}

  std::string device() const override { return device_->uuid(); }
  std::string name() const override { return device_->name(); }
  int max_sms() const override { return Min(device_->sms(), kMaxSms); }

  absl::StatusOr<Mapping> Allocate(uint64_t bytes) override {
    return gpu::Allocate(device_, bytes);
  }
  absl::StatusOr<Fd> CreateShared(uint64_t bytes) override {
    return gpu::CreateShared(device_, bytes);
  }
  absl::StatusOr<Mapping> MapShared(std::span<const int> fds, uint64_t bytes_each) override {
    return gpu::MapShared(device_, fds, bytes_each);
  }
  absl::Status Remap(std::byte* at, int fd, uint64_t bytes) override {
    return gpu::Remap(device_, at, fd, bytes);
  }
  absl::StatusOr<IpcHandle> ExportIpc(void* buffer, uint64_t bytes) override {
    return gpu::ExportIpc(device_, buffer, bytes);
  }
  absl::StatusOr<Mapping> OpenIpc(const IpcHandle& handle) override {
    return gpu::OpenIpc(device_, handle);
  }
  absl::StatusOr<Mapping> Pin(void* host, uint64_t bytes) override {
    return gpu::Pin(device_, host, bytes);
  }
  AllocationId Identify(uint64_t address) const override {
    return gpu::Identify(*device_, address);
  }
  Allocation Describe(uint64_t address) const override { return gpu::Describe(*device_, address); }
  absl::StatusOr<Fd> ExportDescriptor(uint64_t address) override {
    return gpu::ExportDescriptor(*device_, address);
  }
  absl::StatusOr<bool> IsCapturing(Stream stream) override {
    const Device::Scope scope(*device_);
    cudaStreamCaptureStatus capture{};
    EXPERTD_RETURN_IF_ERROR(
        Device::Check(cudaStreamIsCapturing(Native(stream), &capture), "inspect the stream"));
    return capture != cudaStreamCaptureStatusNone;
  }
  bool is_time_sliced() const override {
    return device_->attribute(CU_DEVICE_ATTRIBUTE_MPS_ENABLED) == 0;
  }
  NicAccess nic_access() const override { return NicAccessOf(*device_); }
  std::shared_ptr<void> BindThread() override { return std::make_shared<Device::Scope>(*device_); }
  absl::StatusOr<Fd> ExportDmaBuf(void* start, uint64_t bytes) override {
    return gpu::ExportDmaBuf(*device_, start, bytes);
  }
  absl::Status FlushNicWrites() override { return gpu::FlushNicWrites(*device_); }
  absl::StatusOr<std::shared_ptr<void>> CreateStream() override {
    return gpu::CreateStream(device_);
  }

  absl::Status Copy(void* to, const void* from, uint64_t bytes, Stream stream) override {
    const Device::Scope scope(*device_);
    return Device::Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, Native(stream)),
                         "copy memory");
  }

  absl::Status Fill(void* to, uint8_t value, uint64_t bytes, Stream stream) override {
    const Device::Scope scope(*device_);
    return Device::Check(cudaMemsetAsync(to, value, bytes, Native(stream)), "fill memory");
  }

  absl::Status Synchronize(Stream stream) override {
    const Device::Scope scope(*device_);
    EXPERTD_ASSIGN_OR_RETURN(const bool capturing, IsCapturing(stream));
    if (capturing) {
      return absl::FailedPreconditionError(
          "cannot wait for a stream that is being captured; a graph takes only doorbell calls");
    }
    return Device::Check(cudaStreamSynchronize(Native(stream)), "wait for the stream");
  }

  absl::Status LoadKernels(const WindowLayout& layout) override {
    const Device::Scope scope(*device_);
    const bool spans_nodes = layout.relayed();
    for (const Kernel& kernel : spans_nodes ? LowLatencyRingKernels() : LowLatencyKernels()) {
      EXPERTD_RETURN_IF_ERROR(Device::Load(kernel));
    }
    return Device::Load(spans_nodes ? RelayInlineKernel() : InlineKernel());
  }

  absl::StatusOr<Prepared> Prepare(const View& view, const Command& command, int sms) override {
    const Device::Scope scope(*device_);
    const Geometry geometry = GeometryToRun(view, command, sms);
    const Kernel kernel = InlineKernelFor(view, command, geometry);
    cudaFunction_t function = nullptr;
    EXPERTD_RETURN_IF_ERROR(
        Device::Check(cudaGetFuncBySymbol(&function, kernel.function), "find a kernel"));
    const int blocks = HasShape(command.op) || IsPipe(command.op) ? sms : 1;
    return Prepared{sms, geometry, function, blocks, kernel.threads, kernel.shared_bytes};
  }

  // It calls the driver, since the runtime would look the kernel up again.
  absl::Status RunPrepared(const View& view, const Command& command, const Prepared& prepared,
                           Stream stream) override {
    const Device::Scope scope(*device_);
    EXPERTD_RETURN_IF_ERROR(device_->CheckResident(prepared.blocks, Native(stream)));
    CUlaunchAttribute early{.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                            .value = {.programmaticStreamSerializationAllowed = 1}};
    const CUlaunchConfig config{.gridDimX = static_cast<unsigned>(prepared.blocks),
                                .gridDimY = 1,
                                .gridDimZ = 1,
                                .blockDimX = static_cast<unsigned>(prepared.threads),
                                .blockDimY = 1,
                                .blockDimZ = 1,
                                .sharedMemBytes = static_cast<unsigned>(prepared.shared_bytes),
                                .hStream = Native(stream),
                                .attrs = &early,
                                .numAttrs = 1};
    const void* arguments[] = {&view, &command, &prepared.geometry};
    return device_->Check(
        device_->driver().cuLaunchKernelEx(&config, static_cast<CUfunction>(prepared.function),
                                           const_cast<void**>(arguments), nullptr),
        "launch a kernel");
  }

  absl::Status RunInstead(const View& view, const Command& command, int sms,
                          GraphNode node) override {
    const Device::Scope scope(*device_);
    const Geometry geometry = GeometryToRun(view, command, sms);
    EXPERTD_RETURN_IF_ERROR(device_->CheckResident(sms, Native(node.stream)));
    return ReplaceKernel(node, InlineKernelFor(view, command, geometry), sms,
                         {&view, &command, &geometry});
  }

  absl::Status RunSignalled(const View& view, const Command& command, const RowSignals& signals,
                            Stream stream) override {
    const Device::Scope scope(*device_);
    const Geometry geometry = GeometryToRun(view, command, signals.sms);
    EXPERTD_RETURN_IF_ERROR(device_->CheckResident(signals.sms, Native(stream)));
    return Device::Launch(SignalledSendKernel(), signals.sms, Native(stream), true,
                          {&view, &command, &geometry, &signals});
  }

  absl::Status Gate(const View& view, const Command& command, const RowSignals& signals,
                    Stream stream) override {
    const Device::Scope scope(*device_);
    const Geometry geometry = Geometry::For(view, command);
    return Device::Launch(SignalGateKernel(), 1, Native(stream), true,
                          {&view, &command, &geometry, &signals});
  }

  absl::Status Ring(const View& view, const Ringing& ringing, Stream stream) override {
    const Device::Scope scope(*device_);
    if (ringing.starts_early())
      return LaunchAhead(*device_, RingKernel(), stream, {&view, &ringing});
    return Device::Launch(RingKernel(), 1, Native(stream), true, {&view, &ringing});
  }

  absl::Status RingInstead(const View& view, const Ringing& ringing, GraphNode node) override {
    const Device::Scope scope(*device_);
    return ReplaceKernel(node, RingKernel(), 1, {&view, &ringing});
  }

  std::optional<GraphNode> LastCaptured(Stream stream) override {
    return gpu::LastCaptured(*device_, stream);
  }

  absl::Status Stage(const StagePlan& plan, Stream stream) override {
    // Each warp gets a few pieces. The grid stops at two blocks for each SM, which start at once,
    // since a second wave of blocks is slower.
    constexpr int64_t kPiecesOfBlock = 16;
    if (plan.move_count == 0) return absl::OkStatus();
    const Device::Scope scope(*device_);
    const int64_t blocks =
        std::clamp<int64_t>(CeilDiv(plan.likely_pieces, kPiecesOfBlock), 1, 2 * device_->sms());
    return Device::Launch(StageKernel(), static_cast<int>(blocks), Native(stream), true, {&plan});
  }

  absl::Status Tally(const TallyJob& job, Stream stream) override {
    const Device::Scope scope(*device_);
    const ExpertMap experts = ExpertMap::For(job.experts, job.ranks);
    const int ids = job.checked_ids != nullptr ? Max(job.tokens * job.topk, 1) : job.ranks;
    return Device::Launch(TallyKernel(), Min(job.ranks, ids), Native(stream), true,
                          {&job, &experts});
  }

  absl::StatusOr<std::unique_ptr<Server>> Serve(const View& view, Board& board,
                                                std::span<const Region> regions,
                                                const ServeOptions& options) override {
    return StartServer(device_, view, board, regions, options);
  }

 private:
  const DevicePtr device_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> OpenBackend(std::string_view device) {
  EXPERTD_ASSIGN_OR_RETURN(DevicePtr opened, Device::Open(device));
  return std::make_unique<CudaBackend>(std::move(opened));
}

}  // namespace expertd::gpu
