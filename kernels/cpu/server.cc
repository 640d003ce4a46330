#include "kernels/cpu/server.h"

#include <array>
#include <atomic>
#include <thread>
#include <vector>

#include "base/clock.h"
#include "kernels/cpu/abandon_watch.h"
#include "kernels/cpu/relay.h"
#include "kernels/cpu/run.h"
#include "kernels/cpu/thread_memory.h"

namespace expertd::cpu {
namespace {

class ThreadServer : public Server {
 public:
  ThreadServer(const View& view, std::span<const Region> regions, const ServeOptions& options)
      : view_(view), regions_(regions.begin(), regions.end()), launch_(options.launch) {
    for (int i = 0; i < kLanes * view.layout.protocols(); ++i) {
      Service service{
          .lane = i % kLanes,
          .protocol = static_cast<Protocol>(i / kLanes),
          .park_after_ns = static_cast<uint64_t>(ToInt64Nanoseconds(options.park_after)),
          .regions = regions_.data(),
          .region_count = regions_.size(),
          .kept = &kept_[i]};
      Doorbell& doorbell = DoorbellOf(view_, service);
      service.generation = GenerationOf(LoadRelaxed(doorbell.bell));
      StoreRelaxed(doorbell.wake, WakeOf(service.generation));
      threads_.emplace_back([this, service] { ServeDoorbell(service); });
    }
  }

  ~ThreadServer() override {
    WhileIdle(absl::InfiniteDuration(), [&] { ending_ = true; });
    for (LaneControl& lane : view_.control(view_.rank).lanes) {
      for (Doorbell& doorbell : lane.doorbells) {
        Team::Wake(doorbell.wake, LoadRelaxed(doorbell.wake) + kMaxSms);
      }
    }
    for (std::thread& thread : threads_) thread.join();
  }

  absl::Status SetRegion(uint32_t number, Region region) override {
    StoreRelaxed(regions_[number].bytes, region.bytes);
    StoreRelease(regions_[number].address, region.address);
    return absl::OkStatus();
  }

  bool WhileIdle(absl::Duration patience, absl::FunctionRef<void()> change) override {
    const absl::Time deadline = SteadyNow() + patience;
    const absl::MutexLock lock(&mutex_);
    holding_ = true;
    StoreRelaxed(view_.board->draining, 1);
    while (running_ != 0 && SteadyNow() < deadline)
      changed_.WaitFor(mutex_, deadline - SteadyNow());
    const bool idle = running_ == 0;
    if (idle) {
      change();
      kept_ = {};
    }
    StoreRelaxed(view_.board->draining, 0);
    holding_ = false;
    changed_.SignalAll();
    return idle;
  }

 private:
  void ServeDoorbell(Service service) {
    auto& memory = ThreadMemory<BlockState>::Own();
    Team team(&memory.scratch);
    AbandonWatch watch(view_.control(view_.rank).lanes[service.lane].abandoned);
    uint64_t& wake = DoorbellOf(view_, service).wake;
    for (uint64_t seen = LoadAcquire(wake); !ending_; seen = LoadAcquire(wake)) {
      if (seen < WakeOf(service.generation)) {
        Team::Sleep(wake, seen);
        continue;
      }
      if (!BeginGeneration()) return;
      if (launch_) {
        launch_(view_, service, 1, nullptr).IgnoreError();
      } else if (view_.layout.relayed()) {
        watch.Run([&] { ServeOverRings(view_, service); });
      } else {
        watch.Run([&] { expertd::Serve(team, view_, service, memory.serve, memory.block); });
      }
      ++service.generation;
      const absl::MutexLock lock(&mutex_);
      --running_;
      changed_.SignalAll();
    }
  }

  /// Returns false if the server is ending.
  bool BeginGeneration() {
    const absl::MutexLock lock(&mutex_);
    while (holding_) changed_.WaitFor(mutex_, absl::InfiniteDuration());
    if (ending_) return false;
    ++running_;
    return true;
  }

  const View view_;
  std::vector<Region> regions_;
  std::array<Admissions, kLanes * kProtocols> kept_{};
  const decltype(ServeOptions::launch) launch_;
  absl::Mutex mutex_;
  Condition changed_;
  /// Whether generations are to wait before they begin.
  bool holding_ ABSL_GUARDED_BY(mutex_) = false;
  int running_ ABSL_GUARDED_BY(mutex_) = 0;
  std::atomic<bool> ending_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace

std::unique_ptr<Server> StartServer(const View& view, std::span<const Region> regions,
                                    const ServeOptions& options) {
  return std::make_unique<ThreadServer>(view, regions, options);
}

}  // namespace expertd::cpu
