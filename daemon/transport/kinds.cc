#include "daemon/transport/kinds.h"

#include <algorithm>

#include "daemon/transport/fabric/fabric.h"
#include "daemon/transport/gin/gin.h"
#include "daemon/transport/mlx5/mlx5.h"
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

const TransportKind* FindTransport(std::string_view name) {
  const auto kind = std::ranges::find(TransportKinds(), name, &TransportKind::name);
  return kind == TransportKinds().end() ? nullptr : &*kind;
}

absl::Status CheckTransportOptions(const TransportOptions& options) {
  for (const TransportKind& kind : TransportKinds()) EXPERTD_RETURN_IF_ERROR(kind.check(options));
  return absl::OkStatus();
}

}  // namespace expertd
