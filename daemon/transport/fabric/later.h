// What releases of libfabric have added since 1.17, whose headers may be the ones installed.
#pragma once

#include <rdma/fabric.h>

#include <cstddef>
#include <cstdint>

namespace expertd::fabric {

/// The newest interface that this code asks for. It is the first with dma-buf.
constexpr uint32_t kInterface = FI_VERSION(1, 20);

/// A struct with zeroed room after it. Under kInterface the library reads `hmem_data` past the old
/// fi_mr_attr, and writes `src_addr` past the old fi_cq_err_entry.
template <class Struct>
struct Grown {
  Struct known{};
  uint64_t later[4]{};
};

/// FI_MR_DMABUF, with which `mr_iov` points to a fi_mr_dmabuf.
constexpr uint64_t kRegistersDmaBuf = uint64_t{1} << 40;
struct DmaBufRange {
  int fd;
  uint64_t offset;
  size_t bytes;
  void* base;
};

/// FI_OPT_CUDA_API_PERMITTED and FI_OPT_SHARED_MEMORY_PERMITTED, which take a bool.
constexpr int kCudaCallsPermitted = 10;
constexpr int kSharedMemoryPermitted = 11;

/// The start of fi_cxi_dom_ops, and a name by which fi_open_ops() gives it.
constexpr char kCxiExtensionsName[] = "dom_ops_v3";
struct CxiExtensions {
  void (*unused[2])();
  int (*use_descriptors)(fid* domain, bool enable);
};
/// The first release in which FI_CXI_ENABLE_WRITEDATA gives CXI's writes completion data.
constexpr uint32_t kCxiWriteDataRelease = FI_VERSION(2, 5);

}  // namespace expertd::fabric
