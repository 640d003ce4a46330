#include "daemon/transport/mlx5/error_watch.h"

#include <infiniband/mlx5dv.h>

#include <set>

#include "absl/strings/str_format.h"
#include "base/clock.h"

namespace expertd::mlx5 {
namespace {

constexpr absl::Duration kInterval = absl::Milliseconds(20);

const char* Meaning(uint8_t syndrome) {
  switch (syndrome) {
    case MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR:
      return "retry exceeded: the peer's NIC does not answer";
    case MLX5_CQE_SYNDROME_WR_FLUSH_ERR:
      return "a request failed, and those flushed behind it have overwritten the cause";
    case MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR: return "a request has a bad length";
    case MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR: return "the NIC cannot perform a request";
    case MLX5_CQE_SYNDROME_LOCAL_PROT_ERR: return "the NIC may not read this rank's memory";
    case MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR: return "the peer's NIC refuses access to its window";
    case MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR: return "the peer's NIC calls a request invalid";
    case MLX5_CQE_SYNDROME_REMOTE_OP_ERR: return "the peer's NIC failed to perform a request";
    default: return "a request failed";
  }
}

}  // namespace

std::string ErrorWatch::CauseOf(const QueueMemory& memory, int queue, const Completion& entry) {
  // The copy that showed the error may have read the syndrome before the NIC wrote it.
  const auto again = memory.ReadCompletions();
  const Completion& whole = again.ok() ? (*again)[queue] : entry;
  return absl::StrFormat("%s (syndrome 0x%02x, vendor 0x%02x)", Meaning(whole.syndrome),
                         whole.syndrome, whole.vendor_syndrome);
}

ErrorWatch::ErrorWatch(const QueueMemory& memory, Report report, std::function<void()> chore)
    : memory_(memory),
      report_(std::move(report)),
      chore_(std::move(chore)),
      thread_([this] { Run(); }) {}

ErrorWatch::~ErrorWatch() {
  stopping_.Notify();
  thread_.join();
}

void ErrorWatch::Run() const {
  std::set<int> reported;
  while (!stopping_.WaitFor(kInterval)) {
    chore_();
    // A GPU that cannot be read cannot run kernels either, which the engine reports.
    const auto entries = memory_.ReadCompletions();
    if (!entries.ok()) return;
    for (int queue = 0; queue < std::ssize(*entries); ++queue) {
      if (!IsError((*entries)[queue].tail) || !reported.insert(queue).second) continue;
      report_(queue, CauseOf(memory_, queue, (*entries)[queue]));
    }
  }
}

}  // namespace expertd::mlx5
