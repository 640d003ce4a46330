#pragma once

#include <sys/mman.h>

#include <atomic>
#include <cstring>
#include <vector>

#include "kernels/host/backend.h"

namespace expertd::test {

/// What a transport sees of a GPU, over host memory. A copy happens as late as CUDA allows: when
/// its stream is synchronised.
class FakeGpu : public Backend {
 public:
  explicit FakeGpu(NicAccess access) : access_(std::move(access)) {}

  /// Runs in each Synchronize() and FlushNicWrites(), before they take effect.
  std::function<absl::Status()> on_wait = absl::OkStatus;
  std::atomic<int> flushes = 0;
  /// Whether the calling thread has a fake GPU's context.
  static bool IsCurrent() { return bindings_ != 0; }

  NicAccess nic_access() const override { return access_; }
  std::shared_ptr<void> BindThread() override {
    ++bindings_;
    return {nullptr, [](void*) { --bindings_; }};
  }
  absl::StatusOr<Fd> ExportDmaBuf(void*, uint64_t) override {
    return Fd(memfd_create("dma-buf", MFD_CLOEXEC));
  }
  absl::Status FlushNicWrites() override {
    ++flushes;
    return on_wait();
  }
  absl::StatusOr<Mapping> Pin(void* host, uint64_t) override {
    return Mapping(static_cast<std::byte*>(host), [](std::byte*) {});
  }
  absl::StatusOr<std::shared_ptr<void>> CreateStream() override {
    return std::make_shared<Copies>();
  }
  absl::Status Copy(void* to, const void* from, uint64_t bytes, Stream stream) override {
    static_cast<Copies*>(stream)->emplace_back(to, from, bytes);
    return absl::OkStatus();
  }
  absl::Status Synchronize(Stream stream) override {
    const Copies copies = std::exchange(*static_cast<Copies*>(stream), {});
    EXPERTD_RETURN_IF_ERROR(on_wait());
    for (const auto& [to, from, bytes] : copies) std::memcpy(to, from, bytes);
    return absl::OkStatus();
  }

  // A transport needs none of these: above all, it runs no kernel.
  std::string device() const override { return "fake"; }
  std::string name() const override { return "fake"; }
  int max_sms() const override { return 0; }
  absl::StatusOr<Mapping> Allocate(uint64_t) override { return No(); }
  absl::StatusOr<Fd> CreateShared(uint64_t) override { return No(); }
  absl::StatusOr<Mapping> MapShared(std::span<const int>, uint64_t) override { return No(); }
  absl::Status Remap(std::byte*, int, uint64_t) override { return No(); }
  absl::StatusOr<IpcHandle> ExportIpc(void*, uint64_t) override { return No(); }
  absl::StatusOr<Mapping> OpenIpc(const IpcHandle&) override { return No(); }
  absl::Status Fill(void*, uint8_t, uint64_t, Stream) override { return No(); }
  absl::Status RunPrepared(const View&, const Command&, const Prepared&, Stream) override {
    return No();
  }
  absl::Status RunSignalled(const View&, const Command&, const RowSignals&, Stream) override {
    return No();
  }
  absl::Status Gate(const View&, const Command&, const RowSignals&, Stream) override {
    return No();
  }
  absl::Status Ring(const View&, const Ringing&, Stream) override { return No(); }
  absl::Status Stage(const StagePlan&, Stream) override { return No(); }
  absl::Status Tally(const TallyJob&, Stream) override { return No(); }
  absl::StatusOr<std::unique_ptr<Server>> Serve(const View&, Board&, std::span<const Region>,
                                                const ServeOptions&) override {
    return No();
  }

 private:
  using Copies = std::vector<std::tuple<void*, const void*, uint64_t>>;

  static absl::Status No() { return absl::UnimplementedError("a fake GPU only copies"); }

  static inline thread_local int bindings_ = 0;
  const NicAccess access_;
};

}  // namespace expertd::test
