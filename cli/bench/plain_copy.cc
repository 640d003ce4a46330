#include "cli/bench/plain_copy.h"

#include <algorithm>

#include "cli/bench/batches.h"
#include "cli/bench/sampling.h"

namespace expertd::cli {

absl::StatusOr<Stopwatch> PlainCopyStopwatch(Member& member, uint64_t bytes) {
  if (member.rank() != 0) return [] { return 0.0; };

  // Copies rotate as the operations' inputs do, unless one alone overflows any cache.
  constexpr uint64_t kBeyondCaches = uint64_t{256} << 20;
  const bool large = bytes >= kBeyondCaches;
  const int places = large ? 1 : kInputSets;
  const uint64_t stride = AlignUp(std::max<uint64_t>(bytes, 1), kHeapAlignment);
  Backend& backend = member.backend();
  const Stream stream = member.stream();
  EXPERTD_ASSIGN_OR_RETURN(const Mapping memory, backend.Allocate(2 * places * stride));
  // This also takes the page faults out of the first samples.
  EXPERTD_RETURN_IF_ERROR(backend.Fill(memory.get(), 0x5A, 2 * places * stride, stream));

  const Call copy = [=, &backend](int index) {
    std::byte* from = memory.get() + 2 * stride * (index % places);
    return backend.Copy(from + stride, from, bytes, stream);
  };
  if (!member.on_gpu()) return HostStopwatch(copy);
  // Not in a graph, whose copy nodes need not take cudaMemcpy's path.
  return StreamStopwatch(member, large ? kInputSets : 7 * kInputSets, copy);
}

}  // namespace expertd::cli
