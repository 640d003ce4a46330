// What the transports ask of a real GPU, as far as that needs no NIC.
#include <dlfcn.h>
#include <linux/magic.h>
#include <sys/vfs.h>

#include <cstdio>

#include "base/clock.h"
#include "daemon/transport/common/gpu_memory.h"
#include "tests/transport/checks.h"

namespace expertd::test {
namespace {

class Gpu : public testing::Test {
 protected:
  void SetUp() override {
    auto opened = Backend::Open(BackendKind::kCuda);
    if (!opened.ok()) GTEST_SKIP() << "skipped: no GPU: " << opened.status().message();
    gpu_ = *std::move(opened);
  }

  /// Prints the median and the longest time of `call`.
  static void Time(const char* what, int count, const std::function<absl::Status()>& call) {
    std::vector<double> times;
    while (std::ssize(times) < count) {
      const absl::Time start = SteadyNow();
      ASSERT_EQ(call(), absl::OkStatus());
      times.push_back(absl::ToDoubleMicroseconds(SteadyNow() - start));
    }
    std::ranges::sort(times);
    std::printf("%s on %d calls: median %.2f us, longest %.2f us\n", what, count, times[count / 2],
                times.back());
  }

  std::unique_ptr<Backend> gpu_;
};

/// As in an engine, the window has been imported from its descriptor, and lies behind another.
TEST_F(Gpu, AMappedWindowIsExportedAsADmaBuf) {
  constexpr uint64_t kWindowBytes = uint64_t{1} << 30;
  constexpr uint64_t kEnd = kWindowBytes / 2 + 4096;
  const Fd windows[] = {gpu_->CreateShared(kWindowBytes).value(),
                        gpu_->CreateShared(kWindowBytes).value()};
  const Mapping mapped =
      gpu_->MapShared(std::array{windows[0].get(), windows[1].get()}, kWindowBytes).value();
  std::byte* window = mapped.get() + kWindowBytes;
  const NicAccess access = gpu_->nic_access();
  std::printf("%s at %s: GPUDirect RDMA %d, dma-buf %d\n", gpu_->name().c_str(),
              access.pci_address.c_str(), access.direct, access.dma_buf);
  if (!access.dma_buf) GTEST_SKIP() << "skipped: the driver offers no dma-buf";

  const absl::StatusOr<Fd> buffer = ExportWindow(*gpu_, window, kEnd);
  ASSERT_EQ(buffer.status(), absl::OkStatus());
  struct statfs kind {};
  ASSERT_EQ(fstatfs(buffer->get(), &kind), 0);
  EXPECT_EQ(kind.f_type, DMA_BUF_MAGIC);
  EXPECT_EQ(lseek(buffer->get(), 0, SEEK_END), AlignUp(kEnd, kWindowAlignment));
  Time("dma-buf export of 0.5 GiB", 21, [&] { return ExportWindow(*gpu_, window, kEnd).status(); });
}

TEST_F(Gpu, ANicsWritesAreOrderedOrCanBeFlushed) {
  const NicAccess access = gpu_->nic_access();
  constexpr std::array kOrderings = {"nobody", "the owner", "all devices"};
  std::printf("writes are ordered for %s; flush %d\n",
              kOrderings[static_cast<int>(access.ordering)], access.can_flush);
  if (!access.direct) GTEST_SKIP() << "skipped: the GPU has no GPUDirect RDMA";
  EXPECT_NE(VisibilityOf(access, {.layout = {.ranks = 16}, .ranks_behind = 8}), Visibility::kNever);
  if (!access.can_flush) return;
  InParallel(1, [&](int) {
    const auto binding = gpu_->BindThread();
    Time("flush", 10'001, [&] { return gpu_->FlushNicWrites(); });
  });
}

TEST_F(Gpu, ABoundThreadHasAContextForThatLong) {
  const auto get_current =
      reinterpret_cast<int (*)(void**)>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuCtxGetCurrent"));
  ASSERT_NE(get_current, nullptr);
  const auto has_context = [&] {
    void* context = nullptr;
    return get_current(&context) == 0 && context != nullptr;
  };
  InParallel(1, [&](int) {
    EXPECT_FALSE(has_context());
    auto binding = gpu_->BindThread();
    EXPECT_TRUE(has_context());
    binding.reset();
    EXPECT_FALSE(has_context());
  });
}

}  // namespace
}  // namespace expertd::test
