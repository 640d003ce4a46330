// Posts a second from GPU threads to one send queue, against the model NIC, beside two uses of a
// lock. The model performs every request, an 8-byte write in host memory, and all are checked.
#include <algorithm>
#include <cstdio>
#include <numeric>

#include "absl/time/clock.h"
#include "kernels/cuda/ptx.cuh"
#include "tests/mlx5/loopback.h"

namespace expertd::test::mlx5 {
namespace {

using expertd::mlx5::Address;
using expertd::mlx5::Opcode;
using expertd::mlx5::SendQueue;

constexpr uint32_t kDepth = 256;
constexpr uint64_t kPosts = 8192;
constexpr int kRuns = 5;
constexpr uint64_t kLimitNs = 2'000'000'000;

enum Scheme {
  kTickets,
  /// Only the reservation is under the lock; the rest is as with tickets.
  kLockedReservation,
  /// The whole post is, as in libmlx5.
  kLockedPost,
};

struct Run {
  alignas(128) uint64_t lock;
  alignas(128) uint64_t next;
};

template <Scheme kScheme>
__global__ void Post(SendQueue& queue, Run& run, Address from, Address to) {
  const uint64_t start = ptx::NowNs();
  const auto wait = [&](auto done) {
    while (!done() && ptx::NowNs() - start < kLimitNs) {
    }
  };
  const uint64_t threads = gridDim.x * blockDim.x;
  for (uint64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < kPosts; i += threads) {
    const expertd::mlx5::Work work{Opcode::kWrite, to + 8 * i, from + 8 * i, 8};
    bool posted = false;
    if constexpr (kScheme == kTickets) {
      posted = queue.Post(work, wait);
    } else {
      uint64_t ticket = 0;
      wait([&] {
        if (LoadRelaxed<Scope::kGpu>(run.lock) != 0 || !Replace<Scope::kGpu>(run.lock, 0, 1)) {
          return false;
        }
        ticket = run.next++;
        posted = kScheme == kLockedReservation || queue.Fill(ticket, work, false, wait);
        if (kScheme == kLockedPost && posted) queue.Ring(ticket + 1);
        StoreRelease<Scope::kGpu>(run.lock, 0);
        return true;
      });
      if constexpr (kScheme == kLockedReservation) {
        posted = posted && queue.PostAs(ticket, work, false, wait);
        // The lock is unfair, and would spread a warp's tickets further than PostAs() allows.
        __syncthreads();
      }
    }
    if (!posted) return;
  }
}

/// The median of kRuns, each from the launch until the NIC has performed the last write.
template <Scheme kScheme>
absl::StatusOr<double> PostsASecond(Backend& gpu, int blocks, int threads) {
  std::vector<uint64_t> from(kPosts), to(kPosts);
  std::iota(from.begin(), from.end(), 1);
  EXPERTD_ASSIGN_OR_RETURN(const Mapping run, gpu.Allocate(sizeof(Run)));
  EXPERTD_RETURN_IF_ERROR(gpu.Fill(run.get(), 0, sizeof(Run), nullptr));
  EXPERTD_ASSIGN_OR_RETURN(const auto loopback, Loopback::Open(gpu, kDepth));
  const Address source = loopback->Register(from);
  const Address target = loopback->Register(to);
  std::vector<double> rates;
  for (int repeat = 0; repeat <= kRuns; ++repeat) {
    std::ranges::fill(to, 0);
    const absl::Time start = absl::Now();
    Post<kScheme><<<blocks, threads>>>(loopback->queue(), *At<Run>(run.get(), 0), source, target);
    EXPERTD_RETURN_IF_ERROR(gpu.Synchronize(nullptr));
    for (uint64_t i = 0; i < kPosts;) {
      if (LoadAcquire(to[i]) == from[i]) {
        ++i;
      } else if (absl::Now() - start > absl::Nanoseconds(2 * kLimitNs)) {
        return absl::DataLossError("a write is missing or wrong");
      }
    }
    // The first run loads the kernel.
    if (repeat > 0) rates.push_back(kPosts / absl::ToDoubleSeconds(absl::Now() - start));
  }
  std::ranges::sort(rates);
  return rates[kRuns / 2];
}

/// Returns whether all writes arrived.
bool Measure(Backend& gpu) {
  bool sound = true;
  const auto print = [&](int width, const absl::StatusOr<double>& rate) {
    if (rate.ok()) return void(std::printf(" %*.0f", width, *rate));
    std::printf(" (%s)", rate.status().ToString().c_str());
    sound = false;
  };
  std::printf("%s, %u slots; posts a second\n%8s %7s %12s %19s %12s\n", gpu.name().c_str(), kDepth,
              "threads", "blocks", "tickets", "locked reservation", "locked post");
  const std::pair<int, int> grids[] = {{1, 1}, {1, 32}, {1, 128}, {32, 1}, {128, 1}};
  for (const auto& [blocks, threads] : grids) {
    std::printf("%8d %7d", blocks * threads, blocks);
    print(12, PostsASecond<kTickets>(gpu, blocks, threads));
    print(19, PostsASecond<kLockedReservation>(gpu, blocks, threads));
    print(12, PostsASecond<kLockedPost>(gpu, blocks, threads));
    std::printf("\n");
    std::fflush(stdout);
  }
  return sound;
}

}  // namespace
}  // namespace expertd::test::mlx5

int main() {
  const auto gpu = expertd::Backend::Open(expertd::BackendKind::kCuda);
  if (!gpu.ok()) {
    std::printf("skipped: no GPU: %s\n", gpu.status().ToString().c_str());
    return 0;
  }
  return expertd::test::mlx5::Measure(**gpu) ? 0 : 1;
}
