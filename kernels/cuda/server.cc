#include "kernels/cuda/server.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <deque>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "base/clock.h"
#include "base/futex.h"
#include "kernels/cuda/capture.h"
#include "kernels/cuda/server_tables.h"
#include "kernels/host/commands.h"
#include "kernels/protocol/doorbell.h"

namespace expertd::gpu {
namespace {

/// Generations are queued in batches, so the host wakes once for each batch that is used up.
/// A batch is a graph, whose kernels the GPU starts sooner than those of a stream if several wake.
constexpr int kBatches = 4;
constexpr int kGenerationsOfBatch = 16;

Kernel PersistentKernelFor(const WindowLayout& layout, Protocol protocol) {
  if (protocol != kLowLatency)
    return layout.relayed() ? RelayPersistentKernel() : PersistentKernel();
  return (layout.relayed() ? LowLatencyRingPersistentKernel
                           : LowLatencyPersistentKernel)(layout.ranks);
}

class KernelServer : public Server {
 public:
  KernelServer(DevicePtr device, const View& view, Board& board, const ServeOptions& options)
      : device_(std::move(device)), view_(view), board_(board), options_(options) {}

  absl::Status Start(std::span<const Region> regions) {
    const Device::Scope scope(*device_);
    const int chains = kLanes * view_.layout.protocols();
    EXPERTD_ASSIGN_OR_RETURN(control_, CreateStream(device_));
    void* address = nullptr;
    EXPERTD_RETURN_IF_ERROR(Device::Check(cudaGetSymbolAddress(&address, ServerTablesSymbol()),
                                          "find the persistent kernels' tables"));
    auto* const tables = static_cast<ServerTables*>(address);
    regions_ = {tables->regions, regions.size()};
    EXPERTD_RETURN_IF_ERROR(CopyNow(regions_.data(), regions.data(), regions.size_bytes()));
    for (int i = 0; i < chains; ++i) {
      Chain& chain = chains_.emplace_back();
      chain.service = {.lane = i % kLanes,
                       .protocol = static_cast<Protocol>(i / kLanes),
                       .regions = regions_.data(),
                       .region_count = regions_.size(),
                       .kept = tables->kept + i};
      EXPERTD_RETURN_IF_ERROR(
          Device::Load(PersistentKernelFor(view_.layout, chain.service.protocol)));
      EXPERTD_ASSIGN_OR_RETURN(chain.stream, CreateStream(device_));
      for (cudaEvent_t& event : chain.used_up) {
        EXPERTD_RETURN_IF_ERROR(Device::Check(
            cudaEventCreateWithFlags(&event, cudaEventBlockingSync | cudaEventDisableTiming),
            "create an event"));
      }
      chain.thread = std::thread([this, &chain] { Tend(chain); });
    }
    return absl::OkStatus();
  }

  ~KernelServer() override {
    WhileIdle(absl::InfiniteDuration(), [&] { ending_ = true; });
    AddRelease(board_.doorbells_used, DoorbellBit(0, kProtocols));
    WakeSleepers(board_.doorbells_used);
    const Device::Scope scope(*device_);
    for (Chain& chain : chains_) {
      if (chain.thread.joinable()) chain.thread.join();
      for (cudaEvent_t event : chain.used_up)
        if (event != nullptr) cudaEventDestroy(event);
    }
    chains_.clear();
  }

  absl::Status SetRegion(uint32_t number, Region region) override {
    const Device::Scope scope(*device_);
    EXPERTD_RETURN_IF_ERROR(WriteNow(regions_[number].bytes, region.bytes));
    return WriteNow(regions_[number].address, region.address);
  }

  bool WhileIdle(absl::Duration patience, absl::FunctionRef<void()> change) override {
    constexpr uint64_t kEveryGeneration = WakeOf(kOneRing);
    const Device::Scope scope(*device_);
    const absl::Time deadline = SteadyNow() + patience;
    const absl::MutexLock lock(&mutex_);
    holding_ = true;
    for (Chain& chain : chains_) chain.runs_out = true;
    StoreRelaxed(board_.draining, 1);
    const auto busy = [](const Chain& chain) { return chain.stocked; };
    while (std::ranges::any_of(chains_, busy) && SteadyNow() < deadline) {
      // A stray store of the worker's may lower `wake` again, so it is written on every pass.
      for (const Chain& chain : chains_) {
        if (chain.stocked) WriteNow(doorbell(chain).wake, kEveryGeneration).IgnoreError();
      }
      mutex_.Unlock();
      absl::SleepFor(absl::Microseconds(200));
      mutex_.Lock();
    }
    const bool idle = std::ranges::none_of(chains_, busy);
    if (idle) change();
    StoreRelaxed(board_.draining, 0);
    holding_ = false;
    return idle;
  }

 private:
  /// The generations of one persistent kernel, queued on a stream, each behind a stream wait.
  struct Chain {
    /// service.generation is the next generation to queue.
    Service service;
    std::shared_ptr<void> stream;
    std::array<Replay, kBatches> batches;
    std::array<cudaEvent_t, kBatches> used_up{};
    /// Whether to let the queued generations run out. It stays set until they have, even if
    /// WhileIdle() has timed out, since they may all have been woken.
    std::atomic<bool> runs_out = false;
    /// Whether any generation is queued. `mutex_` guards this.
    bool stocked = false;
    std::thread thread;

    cudaStream_t native() const { return static_cast<cudaStream_t>(stream.get()); }
  };

  Doorbell& doorbell(const Chain& chain) const { return DoorbellOf(view_, chain.service); }
  cudaStream_t control() const { return static_cast<cudaStream_t>(control_.get()); }

  absl::Status CopyNow(void* to, const void* from, uint64_t bytes) const {
    EXPERTD_RETURN_IF_ERROR(Device::Check(
        cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, control()), "reach GPU memory"));
    return Device::Check(cudaStreamSynchronize(control()), "reach GPU memory");
  }

  absl::Status WriteNow(uint64_t& word, uint64_t value) const {
    const auto address = reinterpret_cast<CUdeviceptr>(&word);
    EXPERTD_RETURN_IF_ERROR(device_->Check(
        device_->driver().cuStreamWriteValue64(control(), address, value, 0), "reach GPU memory"));
    return Device::Check(cudaStreamSynchronize(control()), "reach GPU memory");
  }

  absl::Status Arm(Chain& chain, absl::Duration park_after) {
    Service service = chain.service;
    ++chain.service.generation;
    service.park_after_ns = absl::ToInt64Nanoseconds(park_after);
    const auto wake = reinterpret_cast<CUdeviceptr>(&doorbell(chain).wake);
    EXPERTD_RETURN_IF_ERROR(device_->Check(
        device_->driver().cuStreamWaitValue64(chain.native(), wake, WakeOf(service.generation),
                                              CU_STREAM_WAIT_VALUE_GEQ),
        "queue a stream wait"));
    if (options_.launch) return options_.launch(view_, service, options_.sms, chain.native());
    return Device::Launch(PersistentKernelFor(view_.layout, service.protocol), options_.sms,
                          chain.native(), false, {&view_, &service});
  }

  absl::Status ArmBatch(Chain& chain, int batch) {
    EXPERTD_RETURN_IF_ERROR(chain.batches[batch].Launch(chain.native(), [&] {
      for (int i = 0; i < kGenerationsOfBatch; ++i)
        EXPERTD_RETURN_IF_ERROR(Arm(chain, options_.park_after));
      return absl::OkStatus();
    }));
    return Device::Check(cudaEventRecord(chain.used_up[batch], chain.native()), "queue an event");
  }

  /// Queues the first batches of an empty chain, under the mutex. If two threads stock their chains
  /// at once, one chain occasionally never runs. The likely cause is that both streams get the same
  /// hardware queue, where the idle stream's wait blocks the other.
  absl::Status Stock(Chain& chain) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    static const Admissions none{};
    uint64_t bell = 0;
    EXPERTD_RETURN_IF_ERROR(CopyNow(chain.service.kept, &none, sizeof none));
    EXPERTD_RETURN_IF_ERROR(CopyNow(&bell, &doorbell(chain).bell, sizeof bell));
    chain.service.generation = GenerationOf(bell);
    chain.runs_out = false;
    chain.stocked = true;
    // The first kernel starts at once, in case a command was rung while the chain was empty. If
    // none was, it must not linger on SMs that another chain may need.
    EXPERTD_RETURN_IF_ERROR(WriteNow(doorbell(chain).wake, WakeOf(chain.service.generation)));
    EXPERTD_RETURN_IF_ERROR(Arm(chain, absl::ZeroDuration()));
    for (int batch = 0; batch < kBatches; ++batch) EXPERTD_RETURN_IF_ERROR(ArmBatch(chain, batch));
    return absl::OkStatus();
  }

  /// Replaces the batches that are used up, until the chain is to run out and has.
  absl::Status KeepStocked(Chain& chain) {
    const auto await = [&](int batch) {
      return Device::Check(cudaEventSynchronize(chain.used_up[batch % kBatches]), "run a kernel");
    };
    for (int batch = 0;; batch = (batch + 1) % kBatches) {
      EXPERTD_RETURN_IF_ERROR(await(batch));
      if (chain.runs_out) return await(batch + kBatches - 1);
      EXPERTD_RETURN_IF_ERROR(ArmBatch(chain, batch));
    }
  }

  /// The GPU polls all waiting streams in turn, so each one slows the waking of the others. A chain
  /// therefore stays empty until its doorbell is first used. Most workers use one doorbell.
  void AwaitFirstUse(const Chain& chain) const {
    // The sleep has a limit, since the worker could overwrite the destructor's change to the word.
    const timespec limit{.tv_sec = 1};
    const uint64_t bit = DoorbellBit(chain.service.lane, chain.service.protocol);
    for (uint64_t used = LoadAcquire(board_.doorbells_used); (used & bit) == 0 && !ending_;
         used = LoadAcquire(board_.doorbells_used)) {
      SleepOn(board_.doorbells_used, used, &limit);
    }
  }

  void Tend(Chain& chain) {
    AwaitFirstUse(chain);
    const Device::Scope scope(*device_);
    const absl::MutexLock lock(&mutex_);
    for (absl::Status status; status.ok();) {
      mutex_.Await(absl::Condition(
          +[](bool* holding) { return !*holding; }, &holding_));
      if (ending_) return;
      status = Stock(chain);
      mutex_.Unlock();
      if (status.ok()) status = KeepStocked(chain);
      mutex_.Lock();
      chain.stocked = false;
    }
    // With no kernel to come, a doorbell kernel must not wait for one.
    StoreRelaxed(board_.abort, static_cast<uint64_t>(Abort::kEngineLost));
  }

  const DevicePtr device_;
  const View view_;
  Board& board_;
  const ServeOptions options_;
  std::shared_ptr<void> control_;
  std::span<Region> regions_;
  absl::Mutex mutex_;
  /// Whether empty chains are to stay so.
  bool holding_ ABSL_GUARDED_BY(mutex_) = false;
  std::atomic<bool> ending_ = false;
  std::deque<Chain> chains_;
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
