#include "kernels/cuda/allocations.h"

#include <array>
#include <bit>

#include "absl/cleanup/cleanup.h"

namespace expertd::gpu {
namespace {

/// Reads attributes of up to eight bytes each. CUDA gives zeros for an address that it does not
/// know, and so does this if the call fails.
template <size_t kCount>
std::array<uint64_t, kCount> Attributes(const Device& device, uint64_t address,
                                        std::array<CUpointer_attribute, kCount> which) {
  std::array<uint64_t, kCount> values{};
  std::array<void*, kCount> places;
  for (size_t i = 0; i < kCount; ++i) places[i] = &values[i];
  if (device.driver().cuPointerGetAttributes(kCount, which.data(), places.data(), address) !=
      CUDA_SUCCESS) {
    return {};
  }
  return values;
}

}  // namespace

AllocationId Identify(const Device& device, uint64_t address) {
  const auto [buffer, block] =
      Attributes(device, address,
                 std::array{CU_POINTER_ATTRIBUTE_BUFFER_ID, CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID});
  return {buffer, block};
}

Allocation Describe(const Device& device, uint64_t address) {
  const Device::Scope scope(device);
  const auto [type, ordinal, managed, has_ipc, handle_types, reserved] = Attributes(
      device, address,
      std::array{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                 CU_POINTER_ATTRIBUTE_IS_MANAGED, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
                 CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES, CU_POINTER_ATTRIBUTE_RANGE_SIZE});
  CUdeviceptr begin = 0;
  size_t bytes = 0;
  if (type != CU_MEMORYTYPE_DEVICE || managed != 0 ||
      device.driver().cuMemGetAddressRange(&begin, &bytes, address) != 0) {
    return {};
  }
  Allocation allocation{Identify(device, address), begin, begin + bytes};
  if (static_cast<int>(ordinal) != device.ordinal()) return allocation;
  if (has_ipc != 0) {
    allocation.by = Allocation::Export::kIpcHandle;
  } else if ((handle_types & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) != 0) {
    allocation.by = Allocation::Export::kDescriptor;
    // PyTorch's expandable segments reserve more addresses than the GPU has memory, and unmap only
    // what is free. Nothing is known of other users of VMM.
    allocation.may_be_replaced = reserved < device.memory_bytes();
  }
  return allocation;
}

absl::StatusOr<Fd> ExportDescriptor(const Device& device, uint64_t address) {
  const Device::Scope scope(device);
  const Device::OutsideCapture outside(device);
  const Driver& driver = device.driver();
  CUmemGenericAllocationHandle handle = 0;
  EXPERTD_RETURN_IF_ERROR(
      device.Check(driver.cuMemRetainAllocationHandle(&handle, std::bit_cast<void*>(address)),
                   "find a VMM allocation"));
  const absl::Cleanup release = [&] { driver.cuMemRelease(handle); };
  int fd = -1;
  EXPERTD_RETURN_IF_ERROR(device.Check(
      driver.cuMemExportToShareableHandle(&fd, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0),
      "export GPU memory"));
  return Fd(fd);
}

}  // namespace expertd::gpu
