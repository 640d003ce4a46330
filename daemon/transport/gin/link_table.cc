#include "daemon/transport/gin/link_table.h"

#include <algorithm>

#include "base/clock.h"
#include "kernels/cuda/gin_kernels.h"

namespace expertd::gin {

using gpu::Device;

absl::StatusOr<std::unique_ptr<LinkTable>> LinkTable::Create(Backend& backend,
                                                             std::shared_ptr<Device> device,
                                                             const NcclNet& net, GinCredits credits,
                                                             int ranks,
                                                             const std::vector<int>& members) {
  const int contexts = static_cast<int>(net.comm.ginContextCount);
  if (contexts < 1) return absl::FailedPreconditionError("NCCL made no GIN context");
  const Device::Scope scope(*device);
  std::unique_ptr<LinkTable> table(new LinkTable(backend, device, ranks));
  table->links_ = ranks * contexts;
  const uint64_t bytes = table->links_ * sizeof(GinLink);
  EXPERTD_ASSIGN_OR_RETURN(table->memory_, backend.Allocate(bytes));
  EXPERTD_ASSIGN_OR_RETURN(table->stream_, backend.CreateStream());
  GinLink* links = nullptr;
  EXPERTD_RETURN_IF_ERROR(
      Device::Check(cudaMallocHost(reinterpret_cast<void**>(&links), bytes), "pin host memory"));
  table->copy_.reset(links, [device](GinLink* owned) {
    const Device::Scope inner(*device);
    cudaFreeHost(owned);
  });
  table->port_ = {net, At<GinLink>(table->memory_.get(), 0), contexts, credits};

  std::fill_n(links, table->links_, GinLink{});
  for (size_t member = 0; member < members.size(); ++member) {
    std::fill_n(links + members[member] * contexts, contexts, GinLink{.member = member + 1});
  }
  EXPERTD_RETURN_IF_ERROR(backend.Copy(table->port_.links, links, bytes, table->stream()));
  EXPERTD_RETURN_IF_ERROR(backend.Synchronize(table->stream()));
  EXPERTD_RETURN_IF_ERROR(Device::Load(gpu::GinSurveyKernel()));
  EXPERTD_RETURN_IF_ERROR(Device::Load(gpu::GinGreetingKernel()));
  return table;
}

std::vector<LinkCounters> LinkTable::Counters() {
  const absl::MutexLock lock(&mutex_);
  Read(SteadyNow() + absl::Milliseconds(500)).IgnoreError();
  std::vector<LinkCounters> counters;
  for (const Peer& peer : peers_) counters.push_back(peer.counters);
  return counters;
}

absl::StatusOr<std::vector<LinkTable::Peer>> LinkTable::Survey(absl::Time deadline) {
  const absl::MutexLock lock(&mutex_);
  const Device::Scope scope(*device_);
  EXPERTD_RETURN_IF_ERROR(
      Device::Launch(gpu::GinSurveyKernel(), 1, stream(), false, {&port_, &links_}));
  EXPERTD_RETURN_IF_ERROR(Read(deadline));
  return peers_;
}

absl::StatusOr<std::vector<std::vector<int>>> LinkTable::Greet(const GinGreeting& greeting,
                                                               bool post, absl::Time deadline) {
  const absl::MutexLock lock(&mutex_);
  const Device::Scope scope(*device_);
  EXPERTD_RETURN_IF_ERROR(Device::Launch(gpu::GinGreetingKernel(), 1, stream(), false,
                                         {&port_, &links_, &greeting, &post}));
  EXPERTD_RETURN_IF_ERROR(Read(deadline));
  std::vector<std::vector<int>> unanswered(peers_.size());
  for (int index = 0; index < links_; ++index) {
    if (copy_[index].finished != 0) continue;
    unanswered[index / port_.contexts].push_back(index % port_.contexts);
  }
  return unanswered;
}

absl::Status LinkTable::Read(absl::Time deadline) {
  const Device::Scope scope(*device_);
  EXPERTD_RETURN_IF_ERROR(
      backend_.Copy(copy_.get(), port_.links, links_ * sizeof(GinLink), stream()));
  cudaError_t state = cudaSuccess;
  while ((state = cudaStreamQuery(stream())) == cudaErrorNotReady) {
    if (SteadyNow() > deadline) return absl::DeadlineExceededError("the GPU does not answer");
    absl::SleepFor(absl::Microseconds(100));
  }
  EXPERTD_RETURN_IF_ERROR(Device::Check(state, "read GIN's counters"));
  std::ranges::fill(peers_, Peer{});
  for (int index = 0; index < links_; ++index) {
    const GinLink& link = copy_[index];
    Peer& peer = peers_[index / port_.contexts];
    peer.counters.put_bytes += link.put_bytes;
    peer.counters.puts += link.puts;
    peer.counters.signals += link.signals;
    if (link.member == 0 || link.broken != 0) continue;
    peer.posted += link.tickets;
    peer.finished += link.finished;
  }
  return absl::OkStatus();
}

}  // namespace expertd::gin
