#include "kernels/cuda/memory.h"

#include <bit>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace expertd::gpu {
namespace {

/// Owns `memory`. No kernel may still use what is freed, so this first waits for the device.
template <class Free>
Mapping Own(const DevicePtr& device, void* memory, Free free) {
  return Mapping(static_cast<std::byte*>(memory), [device, free](std::byte*) {
    const Device::Scope scope(*device);
    cudaDeviceSynchronize();
    free();
    cudaGetLastError();
  });
}

/// The offset of a buffer in its allocation, which must hold all of it.
absl::StatusOr<uint64_t> OffsetInAllocation(const Device& device, const void* start,
                                            uint64_t bytes) {
  const auto address = reinterpret_cast<CUdeviceptr>(start);
  CUdeviceptr base = 0;
  size_t size = 0;
  if (device.driver().cuMemGetAddressRange(&base, &size, address) != CUDA_SUCCESS) {
    return absl::InvalidArgumentError("the buffer is not device memory");
  }
  if (bytes > base + size - address) {
    return absl::InvalidArgumentError(
        absl::StrCat("the buffer of ", bytes, " bytes passes the end of its allocation of ", size));
  }
  return address - base;
}

/// Ranks raise flags in one another's windows by atomics, which need NVLink and not PCIe.
absl::Status CheckReach(const Device& device, CUmemGenericAllocationHandle handle) {
  CUmemAllocationProp properties{};
  // The driver may not name an owner that is hidden from this process. The engine sees all of the
  // node's GPUs, and has made the same check.
  if (device.driver().cuMemGetAllocationPropertiesFromHandle(&properties, handle) != CUDA_SUCCESS) {
    return absl::OkStatus();
  }
  const int owner = properties.location.id;
  int atomics = 1;
  if (owner != device.ordinal() &&
      cudaDeviceGetP2PAttribute(&atomics, cudaDevP2PAttrNativeAtomicSupported, device.ordinal(),
                                owner) != cudaSuccess) {
    cudaGetLastError();  // This process cannot see that GPU; mapping its memory will tell.
  }
  if (atomics != 0) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("GPU ", device.ordinal(), " has no atomic access to GPU ", owner,
                   "; the GPUs of a node must be joined by NVLink"));
}

CUmemAllocationProp MemoryOn(const Device& device) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, device.ordinal()};
  return properties;
}

absl::Status MapStandIn(const Device& device, CUdeviceptr at, uint64_t bytes) {
  const Driver& driver = device.driver();
  const CUmemAllocationProp properties = MemoryOn(device);
  CUmemGenericAllocationHandle page = 0;
  EXPERTD_RETURN_IF_ERROR(device.Check(driver.cuMemCreate(&page, kWindowAlignment, &properties, 0),
                                       "allocate a stand-in for a window"));
  const absl::Cleanup release = [&] { driver.cuMemRelease(page); };
  for (uint64_t done = 0; done < bytes; done += kWindowAlignment) {
    const CUresult result = driver.cuMemMap(at + done, kWindowAlignment, 0, page, 0);
    if (result == CUDA_SUCCESS) continue;
    if (done != 0) driver.cuMemUnmap(at, done);
    return device.Check(result, "map a stand-in for a window");
  }
  return absl::OkStatus();
}

absl::Status GrantAccess(const Device& device, CUdeviceptr at, uint64_t bytes) {
  const CUmemAccessDesc access{MemoryOn(device).location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  return device.Check(device.driver().cuMemSetAccess(at, bytes, &access, 1),
                      "reach shared memory from this GPU");
}

absl::Status MapOne(const Device& device, int fd, CUdeviceptr at, uint64_t bytes) {
  if (fd == Backend::kStandIn) return MapStandIn(device, at, bytes);
  const Driver& driver = device.driver();
  CUmemGenericAllocationHandle handle = 0;
  void* shareable = std::bit_cast<void*>(static_cast<intptr_t>(fd));
  absl::Status imported =
      device.Check(driver.cuMemImportFromShareableHandle(&handle, shareable,
                                                         CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR),
                   "import the descriptor as a VMM allocation on a GPU that this process can open");
  if (absl::IsResourceExhausted(imported)) return imported;
  if (!imported.ok()) return absl::InvalidArgumentError(imported.message());
  const absl::Cleanup release = [&] { driver.cuMemRelease(handle); };
  EXPERTD_RETURN_IF_ERROR(CheckReach(device, handle));
  absl::Status mapped =
      device.Check(driver.cuMemMap(at, bytes, 0, handle, 0),
                   absl::StrCat("map the VMM allocation as ", bytes, " bytes").c_str());
  if (mapped.ok() || absl::IsResourceExhausted(mapped)) return mapped;
  return absl::InvalidArgumentError(absl::StrCat(mapped.message(), "; give its whole size"));
}

}  // namespace

absl::StatusOr<Mapping> Allocate(const DevicePtr& device, uint64_t bytes) {
  const Device::Scope scope(*device);
  void* memory = nullptr;
  EXPERTD_RETURN_IF_ERROR(
      Device::Check(cudaMalloc(&memory, Max<uint64_t>(bytes, 1)), "allocate GPU memory"));
  return Own(device, memory, [memory] { cudaFree(memory); });
}

absl::StatusOr<Fd> CreateShared(const DevicePtr& device, uint64_t bytes) {
  const Device::Scope scope(*device);
  const Device::OutsideCapture outside(*device);
  const Driver& driver = device->driver();
  CUmemAllocationProp properties = MemoryOn(*device);
  properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  properties.allocFlags.gpuDirectRDMACapable = NicAccessOf(*device).direct ? 1 : 0;
  CUmemGenericAllocationHandle handle = 0;
  EXPERTD_RETURN_IF_ERROR(
      device->Check(driver.cuMemCreate(&handle, bytes, &properties, 0),
                    absl::StrCat("allocate ", bytes, " bytes of GPU memory").c_str()));
  const absl::Cleanup release = [&] { driver.cuMemRelease(handle); };
  int fd = -1;
  EXPERTD_RETURN_IF_ERROR(device->Check(
      driver.cuMemExportToShareableHandle(&fd, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0),
      "export GPU memory"));
  return Fd(fd);
}

absl::StatusOr<Mapping> MapShared(const DevicePtr& device, std::span<const int> fds,
                                  uint64_t bytes_each) {
  if (bytes_each == 0 || bytes_each % kWindowAlignment != 0) {
    return absl::InvalidArgumentError(absl::StrCat("a VMM allocation is a multiple of ",
                                                   kWindowAlignment, " bytes, not ", bytes_each));
  }
  const Device::Scope scope(*device);
  const Device::OutsideCapture outside(*device);
  const Driver& driver = device->driver();
  const uint64_t bytes = fds.size() * bytes_each;
  CUdeviceptr base = 0;
  EXPERTD_RETURN_IF_ERROR(device->Check(
      driver.cuMemAddressReserve(&base, bytes, kWindowAlignment, 0, 0), "reserve GPU addresses"));
  uint64_t mapped = 0;
  absl::Status status;
  for (const int fd : fds) {
    status = MapOne(*device, fd, base + mapped, bytes_each);
    if (!status.ok()) break;
    mapped += bytes_each;
  }
  if (status.ok()) status = GrantAccess(*device, base, bytes);
  const auto unmap = [&driver, base, bytes, bytes_each, mapped] {
    for (uint64_t at = 0; at < mapped; at += bytes_each) driver.cuMemUnmap(base + at, bytes_each);
    driver.cuMemAddressFree(base, bytes);
  };
  if (status.ok()) return Own(device, std::bit_cast<void*>(base), unmap);
  unmap();
  return status;
}

absl::Status Remap(const DevicePtr& device, std::byte* at, int fd, uint64_t bytes) {
  const Device::Scope scope(*device);
  const Device::OutsideCapture outside(*device);
  const Driver& driver = device->driver();
  const auto place = std::bit_cast<CUdeviceptr>(at);
  const auto map = [&](int file) {
    EXPERTD_RETURN_IF_ERROR(MapOne(*device, file, place, bytes));
    absl::Status reached = GrantAccess(*device, place, bytes);
    if (!reached.ok()) driver.cuMemUnmap(place, bytes);
    return reached;
  };
  EXPERTD_RETURN_IF_ERROR(device->Check(driver.cuMemUnmap(place, bytes), "unmap a window"));
  absl::Status status = map(fd);
  if (!status.ok()) map(Backend::kStandIn).IgnoreError();
  return status;
}

absl::StatusOr<IpcHandle> ExportIpc(const DevicePtr& device, void* buffer, uint64_t bytes) {
  const Device::Scope scope(*device);
  const Device::OutsideCapture outside(*device);
  EXPERTD_ASSIGN_OR_RETURN(const uint64_t offset, OffsetInAllocation(*device, buffer, bytes));
  cudaIpcMemHandle_t handle{};
  if (cudaIpcGetMemHandle(&handle, static_cast<std::byte*>(buffer) - offset) != cudaSuccess) {
    cudaGetLastError();
    return absl::InvalidArgumentError(
        "the buffer has no CUDA IPC handle; memory that is not from cudaMalloc needs its VMM fd");
  }
  return IpcHandle{std::bit_cast<decltype(IpcHandle::handle)>(handle), offset};
}

absl::StatusOr<Mapping> OpenIpc(const DevicePtr& device, const IpcHandle& handle) {
  const Device::Scope scope(*device);
  void* base = nullptr;
  EXPERTD_RETURN_IF_ERROR(
      Device::Check(cudaIpcOpenMemHandle(&base, std::bit_cast<cudaIpcMemHandle_t>(handle.handle),
                                         cudaIpcMemLazyEnablePeerAccess),
                    "open the CUDA IPC handle"));
  return Own(device, base, [base] { cudaIpcCloseMemHandle(base); });
}

absl::StatusOr<Mapping> Pin(const DevicePtr& device, void* host, uint64_t bytes) {
  const Device::Scope scope(*device);
  EXPERTD_RETURN_IF_ERROR(
      Device::Check(cudaHostRegister(host, bytes, cudaHostRegisterMapped), "pin host memory"));
  void* address = nullptr;
  const cudaError_t error = cudaHostGetDevicePointer(&address, host, 0);
  Mapping mapping = Own(device, address, [host] { cudaHostUnregister(host); });
  EXPERTD_RETURN_IF_ERROR(Device::Check(error, "map host memory"));
  return mapping;
}

NicAccess NicAccessOf(const Device& device) {
  using enum NicAccess::Ordering;
  const int ordering = device.attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING);
  return {
      .gpu = device.ordinal(),
      .pci_address =
          absl::StrFormat("%04x:%02x:%02x.0", device.attribute(CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID),
                          device.attribute(CU_DEVICE_ATTRIBUTE_PCI_BUS_ID),
                          device.attribute(CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID)),
      .direct = device.attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) != 0,
      .dma_buf = device.attribute(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) != 0,
      .ordering = ordering >= CU_GPU_DIRECT_RDMA_WRITES_ORDERING_ALL_DEVICES ? kAllDevices
                  : ordering >= CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER     ? kOwner
                                                                             : kNobody,
      .can_flush = (device.attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS) &
                    CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST) != 0};
}

absl::StatusOr<Fd> ExportDmaBuf(const Device& device, void* start, uint64_t bytes) {
  const Device::Scope scope(device);
  int fd = -1;
  EXPERTD_RETURN_IF_ERROR(device.Check(
      device.driver().cuMemGetHandleForAddressRange(&fd, reinterpret_cast<CUdeviceptr>(start),
                                                    bytes, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0),
      "export GPU memory as a dma-buf"));
  return Fd(fd);
}

absl::Status FlushNicWrites(const Device& device) {
  const Device::Scope scope(device);
  return device.Check(
      device.driver().cuFlushGPUDirectRDMAWrites(CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
                                                 CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_ALL_DEVICES),
      "flush the NIC's writes");
}

}  // namespace expertd::gpu
