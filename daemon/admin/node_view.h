#pragma once

#include <functional>
#include <vector>

#include "daemon/admin/history.h"
#include "expertd/v1/admin.pb.h"

namespace expertd {

/// All that metrics and trace files need of the supervisor. Any thread may call these.
struct NodeView {
  /// In order of name.
  std::function<std::vector<v1::GroupStatus>()> groups;
  /// In order of group and rank.
  std::function<std::vector<RankBoard>()> ranks;
  std::function<bool()> draining;
  std::function<bool()> reload_refused;
};

}  // namespace expertd
