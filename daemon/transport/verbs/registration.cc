#include "daemon/transport/verbs/registration.h"

#include "absl/strings/str_cat.h"
#include "daemon/transport/common/gpu_memory.h"

namespace expertd::verbs {
namespace {

constexpr int kWrites = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;

absl::StatusOr<Owned<ibv_mr>> ByAddress(const Adapter& adapter, std::span<std::byte> memory,
                                        int access) {
  const Library& library = *adapter.library;
  return Own(library.reg_mr_iova2(adapter.domain.get(), memory.data(), memory.size(),
                                  reinterpret_cast<uint64_t>(memory.data()), kWrites | access),
             library.dereg_mr, "register memory");
}

absl::StatusOr<Owned<ibv_mr>> ByDmaBuf(const Adapter& adapter, Backend& backend, std::byte* window,
                                       uint64_t begin, uint64_t end, int access) {
  EXPERTD_ASSIGN_OR_RETURN(const Fd buffer, ExportWindow(backend, window, end));
  const Library& library = *adapter.library;
  return Own(library.reg_dmabuf_mr(adapter.domain.get(), begin, end - begin,
                                   reinterpret_cast<uint64_t>(window + begin), buffer.get(),
                                   kWrites | access),
             library.dereg_mr, "register it");
}

}  // namespace

absl::StatusOr<Registration> Registration::OfHost(const Adapter& adapter,
                                                  std::span<std::byte> memory, int access) {
  EXPERTD_ASSIGN_OR_RETURN(auto region, ByAddress(adapter, memory, access));
  return Registration{std::move(region), "host memory"};
}

absl::StatusOr<Registration> Registration::OfWindow(const Adapter& adapter, Backend& backend,
                                                    std::byte* window, uint64_t begin, uint64_t end,
                                                    int access) {
  const std::span memory(window + begin, window + end);
  if (backend.nic_access().gpu < 0) return OfHost(adapter, memory, access);
  const auto dma_buf = ByDmaBuf(adapter, backend, window, begin, end, access);
  if (dma_buf.ok()) return Registration{*dma_buf, "GPU memory by dma-buf"};
  const std::string why_not = absl::StrCat("dma-buf: ", dma_buf.status().message());
  // The kernel takes a GPU's address only while nvidia-peermem is loaded.
  const auto peer = ByAddress(adapter, memory, access);
  if (peer.ok()) return Registration{*peer, "GPU memory by peer memory (" + why_not + ")"};
  return absl::FailedPreconditionError(
      absl::StrCat(why_not, "; peer memory: ", peer.status().message()));
}

}  // namespace expertd::verbs
