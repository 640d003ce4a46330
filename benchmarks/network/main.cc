// Times a decode pair on two nodes that share one GPU, over a network that takes no time, and from
// that estimates a cluster's. Every result is checked to the bit. It prints tables in Markdown.
#include <algorithm>
#include <cstdlib>
#include <deque>
#include <future>

#include "absl/strings/str_format.h"
#include "benchmarks/network/pair.h"
#include "kernels/abi/geometry.h"
#include "kernels/cuda/device.h"
#include "kernels/host/commands.h"

namespace expertd::bench {
namespace {

using gpu::Device;

constexpr int kRanks = 4;
constexpr int kMaxTokensOfRank = 128;
constexpr std::array kBatches = {1, 16, kMaxTokensOfRank};
constexpr Shape kDecode{Layout::kExpert, Format::kCastFp8, 7168, 256, 8, kMaxTokensOfRank};

struct Case {
  const char* name;
  Network network;
  bool relays;
};

constexpr Case kCases[] = {{"One node", Network::kNone, false},
                           {"Direct, signals in GPU memory", Network::kInstant, false},
                           {"Direct, through the proxy's rings", Network::kProxy, false},
                           {"Relays, through the proxy's rings", Network::kProxy, true}};

/// Microseconds for a pair: without and with hooks, by batch.
using Times = std::array<std::array<double, kBatches.size()>, 2>;

/// A graph of one rank's pairs, and the events that time it.
class Replay {
 public:
  static constexpr int kPairs = 100;

  explicit Replay(Stream stream) : stream_(static_cast<cudaStream_t>(stream)) {}
  Replay(const Replay&) = delete;
  ~Replay() {
    cudaGraphExecDestroy(executable_);
    cudaGraphDestroy(graph_);
    for (cudaEvent_t event : events_) cudaEventDestroy(event);
  }

  absl::Status Capture(const Pair& pair, bool hooks) {
    for (cudaEvent_t& event : events_) cudaEventCreate(&event);
    cudaStreamBeginCapture(stream_, cudaStreamCaptureModeThreadLocal);
    absl::Status status;
    for (int i = 0; i < kPairs; ++i) status.Update(pair.Run(hooks));
    cudaStreamEndCapture(stream_, &graph_);
    cudaGraphInstantiate(&executable_, graph_);
    cudaGraphUpload(executable_, stream_);
    status.Update(Device::Check(cudaGetLastError(), "capture a graph"));
    return status;
  }

  /// The second of two runs is timed, since the ranks start the first at different times.
  void Launch(bool timed) const {
    if (timed) cudaEventRecord(events_[0], stream_);
    cudaGraphLaunch(executable_, stream_);
    if (timed) cudaEventRecord(events_[1], stream_);
  }

  absl::StatusOr<double> MicrosecondsOfPair() const {
    float ms = 0;
    cudaEventElapsedTime(&ms, events_[0], events_[1]);
    EXPERTD_RETURN_IF_ERROR(Device::Check(cudaGetLastError(), "replay a graph"));
    return 1000.0 * ms / kPairs;
  }

 private:
  cudaStream_t stream_;
  cudaGraph_t graph_ = nullptr;
  cudaGraphExec_t executable_ = nullptr;
  std::array<cudaEvent_t, 2> events_{};
};

/// The median over rounds of the slowest rank's time.
absl::StatusOr<double> TimeOnGpu(const Rig& rig, std::span<const Pair> pairs, bool hooks) {
  std::deque<Replay> replays;
  for (int rank = 0; rank < kRanks; ++rank) {
    EXPERTD_RETURN_IF_ERROR(replays.emplace_back(rig.stream(rank)).Capture(pairs[rank], hooks));
  }
  std::array<double, 7> rounds{};
  for (double& slowest : rounds) {
    for (const bool timed : {false, true}) {
      for (const Replay& replay : replays) replay.Launch(timed);
    }
    for (int rank = 0; rank < kRanks; ++rank) {
      EXPERTD_RETURN_IF_ERROR(rig.Finish(rank));
      EXPERTD_ASSIGN_OR_RETURN(const double us, replays[rank].MicrosecondsOfPair());
      slowest = std::max(slowest, us);
    }
  }
  std::ranges::sort(rounds);
  return rounds[rounds.size() / 2];
}

absl::Status OnEachRank(std::span<const Pair> pairs,
                        absl::FunctionRef<absl::Status(const Pair&)> act) {
  std::vector<std::future<absl::Status>> results;
  for (const Pair& pair : pairs)
    results.push_back(std::async(std::launch::async, act, std::cref(pair)));
  absl::Status status;
  for (auto& result : results) status.Update(result.get());
  return status;
}

absl::StatusOr<Times> Measure(Backend& backend, const Case& measured) {
  const bool on_gpu = backend.device() != "cpu";
  Shape shape = kDecode;
  if (!on_gpu) shape.hidden = 256;
  EXPERTD_ASSIGN_OR_RETURN(const uint64_t slot_bytes, SlotBytesFor(shape, kRanks));
  const int sms = std::min(32, backend.max_sms() / kRanks);
  EXPERTD_ASSIGN_OR_RETURN(
      const auto rig,
      Rig::Create(backend, {kRanks, measured.network, measured.relays, slot_bytes, sms}));
  Times times{};
  for (size_t size = 0; size < kBatches.size(); ++size) {
    reference::Batch batch =
        MakeBatch(std::bit_cast<expertd_shape>(shape), std::vector(kRanks, kBatches[size]),
                  reference::Routing::kUniform, 1);
    batch.node_starts = rig->node_starts();
    std::vector<Pair> pairs;
    for (int rank = 0; rank < kRanks; ++rank) {
      EXPERTD_ASSIGN_OR_RETURN(Pair pair, Pair::Create(*rig, batch, rank));
      pairs.push_back(std::move(pair));
    }
    for (const bool hooks : {false, true}) {
      EXPERTD_RETURN_IF_ERROR(OnEachRank(pairs, &Pair::Poison));
      if (on_gpu) {
        EXPERTD_ASSIGN_OR_RETURN(times[hooks][size], TimeOnGpu(*rig, pairs, hooks));
      } else {
        EXPERTD_RETURN_IF_ERROR(
            OnEachRank(pairs, [&](const Pair& pair) { return pair.Run(hooks); }));
      }
      EXPERTD_RETURN_IF_ERROR(OnEachRank(pairs, &Pair::Check));
    }
  }
  return times;
}

/// Adds two crossings and all of the wire's time to a measured pair, as if nothing overlapped.
void PrintEstimates(double measured_us) {
  // From pplx-garden's page on fabric-lib: dispatch and combine of 128 tokens on ConnectX-7.
  constexpr struct {
    int ranks;
    double deep_ep;
    double pplx;
  } kPublished[] = {{16, 123.9 + 203.0, 110.2 + 185.5},
                    {32, 159.1 + 285.0, 153.9 + 266.3},
                    {64, 177.9 + 325.0, 187.5 + 309.1}};
  absl::PrintF(
      "\n| Ranks | On the wire | expertd, by the model | DeepEP, published | pplx, published "
      "|\n|---|---|---|---|---|\n");
  for (const auto& [ranks, deep_ep, pplx] : kPublished) {
    const View view{.layout = {ranks, SlotBytesFor(kDecode, ranks).value(), 0, ranks / 8}};
    double wire_ns = 0;
    for (const Op op : {Op::kDispatch, Op::kCombine}) {
      const Command command{.op = op, .shape = kDecode};
      const auto row_bytes =
          static_cast<int>(Geometry::For(view, command).inbox.row_stride * sizeof(Unit));
      wire_ns += static_cast<double>(
          NetworkModel(view.layout, command, row_bytes).direct_wire_ns(kMaxTokensOfRank));
    }
    const double estimate = measured_us + (wire_ns + 2 * NetworkModel::kCrossingNs) / 1000;
    absl::PrintF("| %d | %.0f | %.0f | %.0f | %.0f |\n", ranks, wire_ns / 1000, estimate, deep_ep,
                 pplx);
  }
}

absl::Status CheckOnCpu() {
  EXPERTD_ASSIGN_OR_RETURN(const auto cpu, Backend::Open(BackendKind::kCpu));
  for (const Case& checked : kCases) {
    if (checked.network == Network::kInstant) continue;
    EXPERTD_RETURN_IF_ERROR(Measure(*cpu, checked).status());
    absl::PrintF("%s: right on the CPU\n", checked.name);
  }
  return absl::OkStatus();
}

absl::Status Main() {
  // Two ranks whose streams shared a hardware queue would wait for each other.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);  // NOLINT(concurrency-mt-unsafe)
  const auto gpu = Backend::Open(BackendKind::kCuda);
  if (!gpu.ok()) {
    absl::PrintF("timing skipped: %s\n", gpu.status().message());
    return CheckOnCpu();
  }
  absl::PrintF(
      "%s, microseconds at 1 / 16 / 128 tokens\n\n| | Without hooks | With hooks "
      "|\n|---|---|---|\n",
      (*gpu)->name());
  double direct_us = 0;
  for (const Case& measured : kCases) {
    EXPERTD_ASSIGN_OR_RETURN(const Times times, Measure(**gpu, measured));
    absl::PrintF("| %s |", measured.name);
    for (const auto& [one, some, many] : times)
      absl::PrintF(" %.1f / %.1f / %.1f |", one, some, many);
    absl::PrintF("\n");
    if (measured.network == Network::kInstant) direct_us = times[1].back();
  }
  PrintEstimates(direct_us);
  return absl::OkStatus();
}

}  // namespace
}  // namespace expertd::bench

int main() {
  const absl::Status status = expertd::bench::Main();
  if (!status.ok()) absl::FPrintF(stderr, "%s\n", status.ToString());
  return status.ok() ? 0 : 1;
}
