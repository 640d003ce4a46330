#include "tests/soak/footprint.h"

#include <unistd.h>

#include <filesystem>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

#if EXPERTD_CUDA
#include "kernels/cuda/device.h"
#endif

namespace expertd::test {
namespace {

/// For each process, and for the GPU. Over ten million operations it is a fifth of a byte each.
constexpr int64_t kSlackKib = 2048;

/// The pages of windows become resident as batches reach them, and their number is fixed.
int64_t PrivateKib(const Usage& usage) { return usage.resident_kib - usage.shared_kib; }

bool IsWorker(pid_t pid) {
  return std::filesystem::read_symlink(absl::StrCat("/proc/", pid, "/exe")) ==
         std::filesystem::read_symlink("/proc/self/exe");
}

struct Totals {
  int processes = 0;
  int64_t private_kib = 0;
  int fds = 0;
  int threads = 0;
};

Totals TotalsOf(const Footprint& footprint, const std::string& role) {
  Totals totals;
  for (const auto& [pid, process] : footprint.processes) {
    if (process.role != role) continue;
    ++totals.processes;
    totals.private_kib += PrivateKib(process.usage);
    totals.fds += process.usage.fds;
    totals.threads += process.usage.threads;
  }
  return totals;
}

}  // namespace

absl::StatusOr<Footprint> MeasureFootprint([[maybe_unused]] bool cuda) {
  Footprint footprint;
  for (const pid_t child : ChildrenOf(getppid())) {
    footprint.processes[child] = {IsWorker(child) ? "worker" : "daemon", UsageOf(child)};
    for (const pid_t engine : ChildrenOf(child)) {
      footprint.processes[engine] = {"engine", UsageOf(engine)};
    }
  }
#if EXPERTD_CUDA
  if (cuda) {
    size_t unused = 0;
    size_t total = 0;
    EXPERTD_RETURN_IF_ERROR(
        gpu::Device::Check(cudaMemGetInfo(&unused, &total), "ask for the GPU's memory"));
    footprint.gpu_kib = static_cast<int64_t>((total - unused) >> 10);
  }
#endif
  return footprint;
}

absl::Status CheckFlat(const Footprint& early, const Footprint& late) {
  std::string grown;
  for (const auto& [pid, process] : late.processes) {
    const std::string name = absl::StrCat("\n  the ", process.role, " with pid ", pid);
    if (!early.processes.contains(pid)) {
      absl::StrAppend(&grown, name, " is new");
      continue;
    }
    const Usage& before = early.processes.at(pid).usage;
    if (const int64_t kib = PrivateKib(process.usage) - PrivateKib(before); kib > kSlackKib) {
      absl::StrAppend(&grown, name, " has ", kib, " KiB more");
    }
    if (const int fds = process.usage.fds - before.fds; fds > 0) {
      absl::StrAppend(&grown, name, " has ", fds, " more descriptors");
    }
  }
  if (const int64_t kib = late.gpu_kib - early.gpu_kib; kib > kSlackKib) {
    absl::StrAppend(&grown, "\n  the GPU has ", kib, " KiB more");
  }
  if (grown.empty()) return absl::OkStatus();
  return absl::ResourceExhaustedError("memory is not flat:" + grown);
}

std::string DescribeGrowth(const Footprint& early, const Footprint& late) {
  std::string text;
  for (const char* role : {"worker", "engine", "daemon"}) {
    const Totals before = TotalsOf(early, role);
    const Totals after = TotalsOf(late, role);
    absl::StrAppendFormat(
        &text,
        "%ss: %d, with %d then %d KiB resident, %d then %d descriptors, %d then %d threads\n", role,
        after.processes, before.private_kib, after.private_kib, before.fds, after.fds,
        before.threads, after.threads);
  }
  if (late.gpu_kib != 0) {
    absl::StrAppendFormat(&text, "GPU: %d then %d KiB\n", early.gpu_kib, late.gpu_kib);
  }
  return text;
}

}  // namespace expertd::test
