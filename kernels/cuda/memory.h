// GPU memory that processes share. kernels/host/backend.h has each function's contract.
#pragma once

#include "kernels/cuda/device.h"
#include "kernels/host/backend.h"

namespace expertd::gpu {

absl::StatusOr<Mapping> Allocate(const DevicePtr& device, uint64_t bytes);
absl::StatusOr<Fd> CreateShared(const DevicePtr& device, uint64_t bytes);
absl::StatusOr<Mapping> MapShared(const DevicePtr& device, std::span<const int> fds,
                                  uint64_t bytes_each);
absl::Status Remap(const DevicePtr& device, std::byte* at, int fd, uint64_t bytes);
absl::StatusOr<IpcHandle> ExportIpc(const DevicePtr& device, void* buffer, uint64_t bytes);
absl::StatusOr<Mapping> OpenIpc(const DevicePtr& device, const IpcHandle& handle);
absl::StatusOr<Mapping> Pin(const DevicePtr& device, void* host, uint64_t bytes);
NicAccess NicAccessOf(const Device& device);
absl::StatusOr<Fd> ExportDmaBuf(const Device& device, void* start, uint64_t bytes);
absl::Status FlushNicWrites(const Device& device);

}  // namespace expertd::gpu
