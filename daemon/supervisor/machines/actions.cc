#include "daemon/supervisor/machines/actions.h"

#include "absl/strings/str_cat.h"
#include "daemon/supervisor/machines/explain.h"

namespace expertd {

void Accuse(Turn& turn, v1::Finding finding) {
  GroupState& state = turn.state;
  finding.set_unheard(state.silent(FaultOf(finding).rank));
  if (!state.Add(finding) || state.masks()) return;
  turn.actions.emplace_back(action::Log{
      LogLevel::kError,
      absl::StrCat("group ", Quoted(state.name()), " is broken: ", ExplainFinding(state, finding)),
      "broken"});
}

}  // namespace expertd
