#include "daemon/transport/fabric/fabric.h"
#include "daemon/transport/gin/gin.h"
#include "daemon/transport/mlx5/mlx5.h"
#include "daemon/transport/transport.h"
#include "daemon/transport/verbs/verbs.h"

namespace expertd {

std::span<const TransportKind> TransportKinds() {
  static const std::vector<TransportKind> kinds = {
      fabric::Kind(),
      mlx5::Kind(),
      verbs::Kind(),
#ifdef EXPERTD_GIN
      gin::Kind(),
#endif
  };
  return kinds;
}

absl::Status CheckTransportOptions(const TransportOptions& options) {
  for (const TransportKind& kind : TransportKinds()) EXPERTD_RETURN_IF_ERROR(kind.check(options));
  return absl::OkStatus();
}

}  // namespace expertd
