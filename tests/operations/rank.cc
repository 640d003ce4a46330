#include "tests/operations/rank.h"

#if EXPERTD_CUDA
#include <cuda_runtime_api.h>
#endif

namespace expertd::test {
namespace {

/// The default pool's memory has neither an IPC handle nor a descriptor.
absl::StatusOr<Mapping> AllocateFromPool([[maybe_unused]] uint64_t bytes,
                                         [[maybe_unused]] Stream stream) {
#if EXPERTD_CUDA
  void* memory = nullptr;
  auto* const native = static_cast<cudaStream_t>(stream);
  if (cudaMallocAsync(&memory, bytes, native) == cudaSuccess &&
      cudaStreamSynchronize(native) == cudaSuccess) {
    return Mapping(static_cast<std::byte*>(memory), [](std::byte* owned) {
      cudaDeviceSynchronize();
      cudaFree(owned);
    });
  }
#endif
  return absl::ResourceExhaustedError("cannot allocate from CUDA's pool");
}

}  // namespace

absl::StatusOr<std::unique_ptr<Rank>> Rank::Join(Worker& worker, Backend& device, Mode mode,
                                                 const expertd_join_options& options) {
  EXPERTD_ASSIGN_OR_RETURN(Group group, Group::Join(options));
  std::unique_ptr<Rank> rank(new Rank(worker, device, mode, std::move(group)));
  for (std::shared_ptr<void>& stream : rank->streams_) {
    EXPERTD_ASSIGN_OR_RETURN(stream, device.CreateStream());
  }
  return rank;
}

absl::StatusOr<Mapping> Rank::Take(Memory memory, uint64_t bytes) {
  if (memory == Memory::kOutside && !mode_.cuda() && mode_.in_engine() && !mode_.staged) {
    memory = Memory::kSharedFd;
  }
  absl::MutexLock lock(&mutex_);
  if (!arenas_.contains(memory)) {
    const uint64_t arena_bytes = info_.heap_bytes;
    EXPERTD_ASSIGN_OR_RETURN(Mapping provided, Provide(memory, arena_bytes));
    arenas_.try_emplace(memory, std::move(provided), arena_bytes);
  }
  return arenas_.at(memory).Take(bytes);
}

absl::StatusOr<std::pair<Mapping, Fd>> Rank::MapNewShared(uint64_t bytes) {
  EXPERTD_ASSIGN_OR_RETURN(Fd fd, device_.CreateShared(bytes));
  EXPERTD_ASSIGN_OR_RETURN(Mapping mapping, device_.MapShared(std::array{fd.get()}, bytes));
  return std::pair(std::move(mapping), std::move(fd));
}

absl::Status Rank::Copy(void* to, const void* from, uint64_t bytes, int lane) {
  if (bytes == 0) return absl::OkStatus();
  EXPERTD_RETURN_IF_ERROR(device_.Copy(to, from, bytes, stream(lane)));
  return device_.Synchronize(stream(lane));
}

absl::Status Rank::Leave() {
  absl::Status status;
  for (int lane = 0; lane < kLanes; ++lane) status.Update(Quiet(lane));
  worker_.Meet();
  status.Update(group_.Leave());
  return status;
}

absl::StatusOr<Mapping> Rank::Provide(Memory memory, uint64_t bytes) {
  if (memory == Memory::kOutside) {
    return mode_.cuda() && mode_.staged ? AllocateFromPool(bytes, stream())
                                        : device_.Allocate(bytes);
  }
  if (memory == Memory::kHeap) {
    EXPERTD_ASSIGN_OR_RETURN(void* heap, group_.Allocate(bytes));
    // The heap goes with the group.
    return Mapping(static_cast<std::byte*>(heap), [](std::byte*) {});
  }
  if (memory == Memory::kIpc && mode_.cuda()) {
    EXPERTD_ASSIGN_OR_RETURN(Mapping mapping, device_.Allocate(bytes));
    EXPERTD_RETURN_IF_ERROR(group_.Register(mapping.get(), bytes));
    return mapping;
  }
  EXPERTD_ASSIGN_OR_RETURN(auto shared, MapNewShared(bytes));
  EXPERTD_RETURN_IF_ERROR(group_.Register(shared.first.get(), bytes, shared.second.get()));
  return std::move(shared.first);
}

}  // namespace expertd::test
