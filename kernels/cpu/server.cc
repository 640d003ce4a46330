#include "kernels/cpu/server.h"

#include <atomic>
#include <thread>
#include <vector>

#include "kernels/cpu/abandon_watch.h"
#include "kernels/cpu/relay.h"
#include "kernels/cpu/thread_memory.h"
#include "kernels/protocol/doorbell.h"

namespace expertd::cpu {
namespace {

class ThreadServer : public Server {
 public:
  ThreadServer(const View& view, std::span<const Region> regions, const ServeOptions& options)
      : view_(view),
        regions_(regions.begin(), regions.end()),
        park_after_ns_(absl::ToInt64Nanoseconds(options.park_after)),
        launch_(options.launch) {
    for (int lane = 0; lane < kLanes; ++lane) {
      const uint64_t generation = GenerationOf(LoadRelaxed(doorbell(lane).bell));
      StoreRelaxed(doorbell(lane).wake, generation);
      threads_.emplace_back([this, lane, generation] { ServeLane(lane, generation); });
    }
  }

  ~ThreadServer() override {
    stopping_ = true;
    StoreRelaxed(view_.board->draining, 1);
    for (int lane = 0; lane < kLanes; ++lane) {
      Team::Wake(doorbell(lane).wake, LoadRelaxed(doorbell(lane).wake) + kMaxSms);
    }
    for (std::thread& thread : threads_) thread.join();
    StoreRelaxed(view_.board->draining, 0);
  }

 private:
  Doorbell& doorbell(int lane) const { return view_.control(view_.rank).lanes[lane].doorbell; }

  void ServeLane(int lane, uint64_t generation) {
    auto& memory = ThreadMemory<BlockState>::Own();
    Team team(&memory.scratch);
    AbandonWatch watch(doorbell(lane).abandoned);
    uint64_t& wake = doorbell(lane).wake;
    for (uint64_t seen = LoadAcquire(wake); !stopping_; seen = LoadAcquire(wake)) {
      if (seen < generation) {
        Team::Sleep(wake, seen);
        continue;
      }
      const Service service{lane, generation++, park_after_ns_, regions_.data(), regions_.size()};
      if (launch_) {
        launch_(view_, service, 1, nullptr).IgnoreError();
      } else if (view_.layout.relayed()) {
        watch.Run([&] { ServeOverRings(view_, service); });
      } else {
        watch.Run([&] { expertd::Serve(team, view_, service, memory.serve, memory.block); });
      }
    }
  }

  const View view_;
  const std::vector<Region> regions_;
  const uint64_t park_after_ns_;
  const decltype(ServeOptions::launch) launch_;
  std::atomic<bool> stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace

std::unique_ptr<Server> StartServer(const View& view, std::span<const Region> regions,
                                    const ServeOptions& options) {
  return std::make_unique<ThreadServer>(view, regions, options);
}

}  // namespace expertd::cpu
