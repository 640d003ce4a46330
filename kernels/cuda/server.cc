#include "kernels/cuda/server.h"

#include <array>
#include <atomic>
#include <thread>

#include "absl/time/clock.h"
#include "kernels/protocol/doorbell.h"

namespace expertd::gpu {
namespace {

/// Generations are queued in batches, so the host wakes once for each batch that is used up.
constexpr int kBatches = 4;
constexpr int kGenerationsOfBatch = 16;

class KernelServer : public Server {
 public:
  KernelServer(DevicePtr device, const View& view, Board& board, const ServeOptions& options)
      : device_(std::move(device)), view_(view), board_(board), options_(options) {}

  absl::Status Start(std::span<const Region> regions) {
    const Device::Scope scope(*device_);
    EXPERTD_ASSIGN_OR_RETURN(control_, CreateStream(device_));
    EXPERTD_ASSIGN_OR_RETURN(regions_, Allocate(device_, regions.size_bytes()));
    region_count_ = regions.size();
    EXPERTD_RETURN_IF_ERROR(CopyNow(regions_.get(), regions.data(), regions.size_bytes()));
    // One lane after the other: when two threads stock them at once, a lane now and then never runs
    // its kernels. The likely cause is that both streams get one hardware queue, where the idle
    // lane's wait blocks the other.
    for (int lane = 0; lane < kLanes; ++lane) EXPERTD_RETURN_IF_ERROR(Stock(lane));
    for (int lane = 0; lane < kLanes; ++lane) {
      ++running_;
      lanes_[lane].thread = std::thread([this, lane] {
        // With no kernel to come, a ringer must not wait for one.
        if (!KeepStocked(lane).ok()) {
          StoreRelaxed(board_.abort, static_cast<uint64_t>(Abort::kEngineLost));
        }
        --running_;
      });
    }
    return absl::OkStatus();
  }

  ~KernelServer() override {
    constexpr uint64_t kEveryGeneration = kOneRing;
    const Device::Scope scope(*device_);
    stopping_ = true;
    StoreRelaxed(board_.draining, 1);
    // A ringer may lower the word again, so once is not enough.
    do {
      for (int lane = 0; lane < kLanes; ++lane) Wake(lane, kEveryGeneration).IgnoreError();
      absl::SleepFor(absl::Microseconds(500));
    } while (running_ != 0);
    for (Lane& lane : lanes_) {
      if (lane.thread.joinable()) lane.thread.join();
      for (cudaEvent_t event : lane.used_up)
        if (event != nullptr) cudaEventDestroy(event);
    }
    StoreRelaxed(board_.draining, 0);
  }

 private:
  struct Lane {
    std::shared_ptr<void> stream;
    /// The next one to queue.
    uint64_t generation = 0;
    std::array<cudaEvent_t, kBatches> used_up{};
    std::thread thread;

    cudaStream_t native() const { return static_cast<cudaStream_t>(stream.get()); }
  };

  Doorbell& doorbell(int lane) const { return view_.control(view_.rank).lanes[lane].doorbell; }
  CUdeviceptr wake_word(int lane) const {
    return reinterpret_cast<CUdeviceptr>(&doorbell(lane).wake);
  }
  cudaStream_t control() const { return static_cast<cudaStream_t>(control_.get()); }

  absl::Status CopyNow(void* to, const void* from, uint64_t bytes) const {
    EXPERTD_RETURN_IF_ERROR(Device::Check(
        cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, control()), "reach GPU memory"));
    return Device::Check(cudaStreamSynchronize(control()), "reach GPU memory");
  }

  absl::Status Wake(int lane, uint64_t generation) const {
    EXPERTD_RETURN_IF_ERROR(device_->Check(
        device_->driver().cuStreamWriteValue64(control(), wake_word(lane), generation, 0),
        "wake a kernel"));
    return Device::Check(cudaStreamSynchronize(control()), "wake a kernel");
  }

  absl::Status Arm(int lane, absl::Duration park_after) {
    auto* const stream = lanes_[lane].native();
    const uint64_t generation = lanes_[lane].generation++;
    EXPERTD_RETURN_IF_ERROR(
        device_->Check(device_->driver().cuStreamWaitValue64(stream, wake_word(lane), generation,
                                                             CU_STREAM_WAIT_VALUE_GEQ),
                       "queue a stream wait"));
    const Service service{lane, generation,
                          static_cast<uint64_t>(absl::ToInt64Nanoseconds(park_after)),
                          reinterpret_cast<const Region*>(regions_.get()), region_count_};
    if (options_.launch) return options_.launch(view_, service, options_.sms, stream);
    return Device::Launch(view_.layout.relayed() ? RelayPersistentKernel() : PersistentKernel(),
                          options_.sms, stream, false, {&view_, &service});
  }

  absl::Status ArmBatch(int lane, cudaEvent_t used_up) {
    for (int i = 0; i < kGenerationsOfBatch; ++i)
      EXPERTD_RETURN_IF_ERROR(Arm(lane, options_.park_after));
    return Device::Check(cudaEventRecord(used_up, lanes_[lane].native()), "queue an event");
  }

  /// Queues a lane's first batches.
  absl::Status Stock(int index) {
    Lane& lane = lanes_[index];
    EXPERTD_ASSIGN_OR_RETURN(lane.stream, CreateStream(device_));
    uint64_t bell = 0;
    EXPERTD_RETURN_IF_ERROR(CopyNow(&bell, &doorbell(index).bell, sizeof bell));
    lane.generation = GenerationOf(bell);
    // The first kernel starts at once, in case a command was rung while there was no server. If
    // none was, it must not linger on SMs that the other lane may need.
    EXPERTD_RETURN_IF_ERROR(Wake(index, lane.generation));
    EXPERTD_RETURN_IF_ERROR(Arm(index, absl::ZeroDuration()));
    for (cudaEvent_t& event : lane.used_up) {
      EXPERTD_RETURN_IF_ERROR(Device::Check(
          cudaEventCreateWithFlags(&event, cudaEventBlockingSync | cudaEventDisableTiming),
          "create an event"));
      EXPERTD_RETURN_IF_ERROR(ArmBatch(index, event));
    }
    return absl::OkStatus();
  }

  absl::Status KeepStocked(int index) {
    const Device::Scope scope(*device_);
    const Lane& lane = lanes_[index];
    for (int batch = 0;; batch = (batch + 1) % kBatches) {
      EXPERTD_RETURN_IF_ERROR(
          Device::Check(cudaEventSynchronize(lane.used_up[batch]), "run a kernel"));
      if (stopping_) return Device::Check(cudaStreamSynchronize(lane.native()), "run a kernel");
      EXPERTD_RETURN_IF_ERROR(ArmBatch(index, lane.used_up[batch]));
    }
  }

  const DevicePtr device_;
  const View view_;
  Board& board_;
  const ServeOptions options_;
  std::shared_ptr<void> control_;
  Mapping regions_;
  uint64_t region_count_ = 0;
  std::atomic<bool> stopping_ = false;
  std::atomic<int> running_ = 0;
  std::array<Lane, kLanes> lanes_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> StartServer(const DevicePtr& device, const View& view,
                                                    Board& board, std::span<const Region> regions,
                                                    const ServeOptions& options) {
  auto server = std::make_unique<KernelServer>(device, view, board, options);
  EXPERTD_RETURN_IF_ERROR(server->Start(regions));
  return server;
}

}  // namespace expertd::gpu
