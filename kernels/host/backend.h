// What the host needs of a device, the same for a GPU and for the CPU.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "base/fd.h"
#include "base/status.h"
#include "kernels/abi/window.h"
#include "kernels/host/allocation.h"

namespace expertd {

struct Prepared;
struct Ringing;
struct RowSignals;
struct Service;
struct StagePlan;
struct TallyJob;

enum class BackendKind { kCpu, kCuda };

/// Memory at an address that the backend's kernels can use. The last owner unmaps or frees it.
using Mapping = std::shared_ptr<std::byte>;

/// A cudaStream_t. The CPU backend ignores streams: its calls end before they return.
using Stream = void*;

/// A kernel in a CUDA graph that a stream is capturing.
struct GraphNode {
  Stream stream;
  uint64_t capture;
  void* node;

  bool operator==(const GraphNode&) const = default;
};

/// cudaMalloc memory, as another process can open it.
struct IpcHandle {
  std::array<char, 64> handle;
  /// From the start of the allocation to the buffer.
  uint64_t offset;
};

/// How a NIC can reach the backend's shared memory. The defaults are the CPU's.
struct NicAccess {
  /// Who sees a NIC's writes in their order without a flush.
  enum class Ordering { kNobody, kOwner, kAllDevices };

  /// CUDA's ordinal, or -1 for host memory.
  int gpu = -1;
  /// As sysfs spells it: "0000:1b:00.0". Empty for host memory.
  std::string pci_address;
  /// Whether a NIC may register it at all: on a GPU, GPUDirect RDMA.
  bool direct = true;
  bool dma_buf = false;
  Ordering ordering = Ordering::kAllDevices;
  bool can_flush = false;
};

struct ServeOptions {
  int sms;
  /// Zero parks the kernel after every command.
  absl::Duration park_after;
  /// Set by a transport that kernels drive themselves, to run one generation of its own persistent
  /// kernel. On a GPU it queues the kernel on the stream, whose device is current. On the CPU it
  /// runs the generation at once.
  std::function<absl::Status(const View&, const Service&, int sms, Stream)> launch;
};

/// The persistent kernels of a rank, one for each lane and protocol. The destructor lets running
/// commands end and leaves nothing queued on the device. A command rung meanwhile waits for the
/// next Server.
class Server {
 public:
  virtual ~Server() = default;

  /// Changes an entry of the kernels' region table. A kernel may go on using the entry's old value
  /// until WhileIdle() has succeeded.
  virtual absl::Status SetRegion(uint32_t number, Region region) = 0;
  /// Runs `change` with no kernel running or queued, which the driver needs to close a mapping. New
  /// commands wait meanwhile. A running command may depend on them through a peer, so after
  /// `patience` this resumes serving and returns false. One thread at a time calls this.
  virtual bool WhileIdle(absl::Duration patience, absl::FunctionRef<void()> change) = 0;
};

/// Any thread may call any method, and each method restores the thread's current device. Whatever a
/// backend returns must be destroyed before the backend.
class Backend {
 public:
  /// `device` is a GPU's UUID as device() gives it; empty means the calling thread's current one.
  /// Fails with the reason where there is no driver, no such GPU, or no CUDA in this build.
  static absl::StatusOr<std::unique_ptr<Backend>> Open(BackendKind kind,
                                                       std::string_view device = {});

  /// In place of a descriptor: memory that takes writes and keeps nothing of use. It is one page of
  /// kWindowAlignment bytes, mapped again and again.
  static constexpr int kStandIn = -1;

  virtual ~Backend() = default;

  /// "cpu", or a UUID as in "GPU-8f6c0e1a-...".
  virtual std::string device() const = 0;
  /// For people: "CPU", or a model name.
  virtual std::string name() const = 0;
  /// The most SMs that a kernel can have.
  virtual int max_sms() const = 0;

  /// Private memory: cudaMalloc, or the C heap. Aligned to 256 bytes.
  virtual absl::StatusOr<Mapping> Allocate(uint64_t bytes) = 0;
  /// Memory that lives while a descriptor or a mapping does: a VMM allocation, or a sealed memfd.
  /// `bytes` is a multiple of kWindowAlignment.
  virtual absl::StatusOr<Fd> CreateShared(uint64_t bytes) = 0;
  /// Maps `bytes_each` of each descriptor, side by side. Fails if one is smaller.
  virtual absl::StatusOr<Mapping> MapShared(std::span<const int> fds, uint64_t bytes_each) = 0;
  /// Maps `fd` in the place of one descriptor of MapShared(), which no kernel may be using. After
  /// an error the place has its old memory or a stand-in.
  virtual absl::Status Remap(std::byte* at, int fd, uint64_t bytes) = 0;
  virtual absl::StatusOr<IpcHandle> ExportIpc(void* buffer, uint64_t bytes) = 0;
  /// Maps the whole allocation, whose size Describe() tells, and returns its start.
  virtual absl::StatusOr<Mapping> OpenIpc(const IpcHandle& handle) = 0;
  /// Makes page-aligned host memory, such as a board, visible to kernels.
  virtual absl::StatusOr<Mapping> Pin(void* host, uint64_t bytes) = 0;

  // The defaults below suit the CPU, where no other process can open ordinary memory.

  virtual AllocationId Identify(uint64_t /*address*/) const { return {}; }
  /// Describes the allocation at `address`; in a VMM range, only the one mapping there. Only memory
  /// of this device can be exported.
  virtual Allocation Describe(uint64_t /*address*/) const { return {}; }
  /// For MapShared(), of an allocation that has Export::kDescriptor.
  virtual absl::StatusOr<Fd> ExportDescriptor(uint64_t /*address*/) {
    return absl::UnimplementedError("host memory has no descriptor");
  }
  virtual absl::StatusOr<bool> IsCapturing(Stream /*stream*/) { return false; }
  /// Whether kernels of this process take turns with those of others, as they do without MPS.
  virtual bool is_time_sliced() const { return false; }

  virtual NicAccess nic_access() const { return {}; }
  /// Makes the GPU current on this thread, for libraries that call CUDA themselves. Dropping the
  /// result undoes that, and must happen on the same thread, in reverse order of binding.
  [[nodiscard]] virtual std::shared_ptr<void> BindThread() { return nullptr; }
  /// A dma-buf of mapped shared memory, where nic_access() offers that. Both ends of the range are
  /// multiples of kWindowAlignment.
  virtual absl::StatusOr<Fd> ExportDmaBuf(void* /*start*/, uint64_t /*bytes*/) {
    return absl::UnimplementedError("host memory has no dma-buf");
  }
  /// Returns when all devices see what NICs have written so far. It needs NicAccess::can_flush.
  virtual absl::Status FlushNicWrites() { return absl::OkStatus(); }

  /// A stream that does not synchronise with any other.
  virtual absl::StatusOr<std::shared_ptr<void>> CreateStream() = 0;
  /// Either side may be host memory, which must stay valid until the stream is synchronised.
  virtual absl::Status Copy(void* to, const void* from, uint64_t bytes, Stream stream) = 0;
  virtual absl::Status Fill(void* to, uint8_t value, uint64_t bytes, Stream stream) = 0;
  /// Refuses a stream that is being captured.
  virtual absl::Status Synchronize(Stream stream) = 0;

  /// Loads the kernels of Run() for groups like this one, which takes some MiB of the device.
  virtual absl::Status LoadKernels(const WindowLayout& /*layout*/) { return absl::OkStatus(); }
  /// Runs a command on the stream. Its buffers are addresses, and it has passed CheckCommand().
  absl::Status Run(const View& view, const Command& command, int sms, Stream stream);
  /// The two steps of Run(), for a caller that repeats the second. The CPU has one block, whatever
  /// `sms` is.
  virtual absl::StatusOr<Prepared> Prepare(const View& view, const Command& command, int sms);
  virtual absl::Status RunPrepared(const View& view, const Command& command,
                                   const Prepared& prepared, Stream stream) = 0;
  /// Run() for the send half of a low-latency combine whose rows are signalled, on `signals.sms`.
  virtual absl::Status RunSignalled(const View& view, const Command& command,
                                    const RowSignals& signals, Stream stream) = 0;
  /// Holds the stream until all rows of a combine are signalled, as signal_gate.h says.
  virtual absl::Status Gate(const View& view, const Command& command, const RowSignals& signals,
                            Stream stream) = 0;
  /// Hands a command to a persistent kernel, and holds the stream as doorbell_kernel.h says. The
  /// persistent kernel checks the command, and puts any refusal on the board.
  virtual absl::Status Ring(const View& view, const Ringing& ringing, Stream stream) = 0;
  virtual absl::Status Stage(const StagePlan& plan, Stream stream) = 0;
  virtual absl::Status Tally(const TallyJob& job, Stream stream) = 0;

  /// The last work that the stream has captured, if that is one node on which nothing depends yet.
  virtual std::optional<GraphNode> LastCaptured(Stream /*stream*/) { return std::nullopt; }
  /// Run() and Ring(), in the place of a kernel that LastCaptured() has given.
  virtual absl::Status RunInstead(const View&, const Command&, int /*sms*/, GraphNode) {
    return absl::UnimplementedError("the CPU has no graphs");
  }
  virtual absl::Status RingInstead(const View&, const Ringing&, GraphNode) {
    return absl::UnimplementedError("the CPU has no graphs");
  }

  /// Starts the persistent kernels, which a process can have once at a time. `regions` has up to
  /// kMaxRegions entries and is copied. `board` is the host's address of view.board.
  virtual absl::StatusOr<std::unique_ptr<Server>> Serve(const View& view, Board& board,
                                                        std::span<const Region> regions,
                                                        const ServeOptions& options) = 0;
};

/// What a window starts from, beside its first sequence number.
struct WindowStart {
  /// Each node's first rank, and then the number of ranks. A group of one node needs none.
  std::span<const int> node_starts;
  /// Ranks to go without, under the policy `mask`.
  std::span<const int> masked;
  /// For Control::origin, which keeps the low 31 bits.
  uint32_t origin = 0;
};

/// Sets all control words of the rank's window, empties its inboxes, and waits for both. No kernel
/// of the group may run meanwhile. The window's failure count and ring cursors restart from 0, so
/// the board's failures and rings must too.
absl::Status InitializeWindow(Backend& backend, const View& view, uint64_t first_sequence,
                              const WindowStart& start = {});

}  // namespace expertd
