#include "kernels/cpu/backend.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "kernels/cpu/relay.h"
#include "kernels/cpu/run.h"
#include "kernels/cpu/server.h"
#include "kernels/cpu/stage.h"
#include "kernels/cpu/tally.h"
#include "kernels/cpu/thread_memory.h"
#include "kernels/host/prepared.h"
#include "kernels/low_latency/signalled_send.h"
#include "kernels/protocol/doorbell_kernel.h"
#include "kernels/protocol/signal_gate.h"

namespace expertd::cpu {
namespace {

absl::Status NoIpc() {
  return absl::InvalidArgumentError(
      "the CPU backend has no CUDA IPC handles; register a memfd, or allocate in the window");
}

absl::Status MapFile(std::byte* at, int fd, uint64_t bytes) {
  struct stat file {};
  if (fstat(fd, &file) != 0) return absl::ErrnoToStatus(errno, "cannot inspect shared memory");
  if (static_cast<uint64_t>(file.st_size) < bytes) {
    return absl::InvalidArgumentError(absl::StrCat("the descriptor holds ", file.st_size,
                                                   " bytes, fewer than the ", bytes, " asked"));
  }
  if (mmap(at, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) == MAP_FAILED)
    return absl::ErrnoToStatus(errno, "cannot map shared memory");
  return absl::OkStatus();
}

class CpuBackend : public Backend {
 public:
  std::string device() const override { return "cpu"; }
  std::string name() const override { return "CPU"; }
  int max_sms() const override { return kMaxSms; }

  absl::StatusOr<Mapping> Allocate(uint64_t bytes) override {
    void* memory = std::aligned_alloc(kHeapAlignment, AlignUp(bytes + 1, kHeapAlignment));
    if (memory == nullptr) {
      return absl::ResourceExhaustedError(absl::StrCat("cannot allocate ", bytes, " bytes"));
    }
    return Mapping(static_cast<std::byte*>(memory), std::free);
  }

  absl::StatusOr<Fd> CreateShared(uint64_t bytes) override {
    Fd fd(memfd_create("expertd-window", MFD_CLOEXEC | MFD_ALLOW_SEALING));
    if (!fd.valid() || ftruncate(fd.get(), static_cast<off_t>(bytes)) != 0 ||
        fcntl(fd.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
      return absl::ErrnoToStatus(errno, absl::StrCat("cannot create ", bytes, " shared bytes"));
    }
    return fd;
  }

  absl::StatusOr<Mapping> MapShared(std::span<const int> fds, uint64_t bytes_each) override {
    const uint64_t bytes = fds.size() * bytes_each;
    void* base =
        mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (base == MAP_FAILED) {
      return absl::ErrnoToStatus(errno, absl::StrCat("cannot reserve ", bytes, " bytes"));
    }
    Mapping mapping(static_cast<std::byte*>(base), [bytes](std::byte* at) { munmap(at, bytes); });
    for (size_t i = 0; i < fds.size(); ++i)
      EXPERTD_RETURN_IF_ERROR(Remap(mapping.get() + i * bytes_each, fds[i], bytes_each));
    return mapping;
  }

  absl::Status Remap(std::byte* at, int fd, uint64_t bytes) override {
    if (fd != kStandIn) return MapFile(at, fd, bytes);
    EXPERTD_ASSIGN_OR_RETURN(const Fd page, CreateShared(kWindowAlignment));
    for (uint64_t done = 0; done < bytes; done += kWindowAlignment)
      EXPERTD_RETURN_IF_ERROR(MapFile(at + done, page.get(), kWindowAlignment));
    return absl::OkStatus();
  }

  absl::StatusOr<IpcHandle> ExportIpc(void*, uint64_t) override { return NoIpc(); }
  absl::StatusOr<Mapping> OpenIpc(const IpcHandle&) override { return NoIpc(); }

  absl::StatusOr<Mapping> Pin(void* host, uint64_t) override {
    return Mapping(static_cast<std::byte*>(host), [](std::byte*) {});
  }

  absl::StatusOr<std::shared_ptr<void>> CreateStream() override { return std::shared_ptr<void>(); }

  absl::Status Copy(void* to, const void* from, uint64_t bytes, Stream) override {
    if (bytes != 0) std::memcpy(to, from, bytes);
    return absl::OkStatus();
  }

  absl::Status Fill(void* to, uint8_t value, uint64_t bytes, Stream) override {
    if (bytes != 0) std::memset(to, value, bytes);
    return absl::OkStatus();
  }

  absl::Status Synchronize(Stream) override { return absl::OkStatus(); }

  absl::Status LoadKernels(const WindowLayout&) override {
    has_kernels_ = true;
    return absl::OkStatus();
  }

  absl::Status RunPrepared(const View& view, const Command& command, const Prepared& prepared,
                           Stream) override {
    // A GPU would load the kernel now, which can deadlock. This shows that without one.
    if (!has_kernels_) return absl::InternalError("the inline kernels have not been loaded");
    if (view.layout.relayed()) {
      RunOverRings(view, command, prepared.geometry);
      return absl::OkStatus();
    }
    auto& memory = ThreadMemory<BlockState>::Own();
    Team team(&memory.scratch);
    expertd::Run(team, view, command, prepared.geometry, memory.block);
    return absl::OkStatus();
  }

  absl::Status RunSignalled(const View& view, const Command& command, const RowSignals& signals,
                            Stream) override {
    auto& memory = ThreadMemory<low_latency::RowList>::Own();
    Team team(&memory.scratch);
    const Geometry geometry = GeometryToRun(view, command, 1);
    const low_latency::Call call{view, command, geometry};
    low_latency::Prepare(team, call, team.low_latency_memory());
    low_latency::ExecuteSignalled(team, call, signals, team.low_latency_memory(), memory.block);
    return absl::OkStatus();
  }

  absl::Status Gate(const View& view, const Command& command, const RowSignals& signals,
                    Stream) override {
    Team team(nullptr);
    RunGate(team, view, command, Geometry::For(view, command), signals,
            ThreadMemory<GateState>::Own().block);
    return absl::OkStatus();
  }

  absl::Status Ring(const View& view, const Ringing& ringing, Stream) override {
    Team team(nullptr);
    RingState state{};
    DoorbellKernel(team, view, ringing, state).Run();
    return absl::OkStatus();
  }

  absl::Status Stage(const StagePlan& plan, Stream) override {
    cpu::Stage(plan);
    return absl::OkStatus();
  }

  absl::Status Tally(const TallyJob& job, Stream) override {
    cpu::Tally(job);
    return absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<Server>> Serve(const View& view, Board&,
                                                std::span<const Region> regions,
                                                const ServeOptions& options) override {
    return StartServer(view, regions, options);
  }

 private:
  bool has_kernels_ = false;
};

}  // namespace

std::unique_ptr<Backend> OpenBackend() { return std::make_unique<CpuBackend>(); }

}  // namespace expertd::cpu
