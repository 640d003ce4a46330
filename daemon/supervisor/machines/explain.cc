#include "daemon/supervisor/machines/explain.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"

namespace expertd {

std::string Printable(absl::string_view text) {
  std::string printable(text.substr(0, sizeof(Board::detail)));
  std::ranges::replace_if(
      printable, [](unsigned char c) { return !absl::ascii_isprint(c); }, '?');
  return printable;
}

v1::Finding FindingOfFailure(const GroupState& state, int rank, const Fault& fault) {
  // The fault comes from a board, which the worker can write, so check its ranks.
  const int blamed = InRange(fault.rank, state.ranks()) ? fault.rank : rank;
  const int finder = InRange(fault.subject, state.ranks()) ? static_cast<int>(fault.subject) : rank;
  const Cause cause = std::min(fault.cause, Cause::kMasked);
  const uint64_t waited_ns = static_cast<uint32_t>(fault.found) * uint64_t{1'000'000};
  const bool explained = cause == Cause::kPeerLeft && state.gone(blamed);
  v1::Finding finding = MakeFinding(
      Revocation::For(cause, blamed, finder, waited_ns),
      explained ? absl::StrCat("rank ", blamed, ": ", ExplainAbsence(state, blamed)) : "");
  if (!state.masks()) return finding;
  return MakeFinding(Revocation::For(Cause::kMasked, rank, rank),
                     "its own kernel has given up: " + ExplainFinding(state, finding));
}

std::string ExplainFinding(const GroupState& state, const v1::Finding& finding) {
  const Fault fault = FaultOf(finding);
  const std::string culprit = state.Name(fault.rank);
  std::string text;
  switch (fault.cause) {
    case Cause::kMasked:
      return finding.detail().empty() ? culprit + " is masked" : finding.detail();
    case Cause::kTimeout:
      text = absl::StrFormat("rank %d has waited %s for %s", fault.subject,
                             absl::FormatDuration(absl::Milliseconds(fault.found)), culprit);
      break;
    case Cause::kLinkDown:
      text = absl::StrFormat("the network fails between rank %d and %s", fault.subject, culprit);
      break;
    case Cause::kCorrupt: text = culprit + " has published routing that is out of range"; break;
    case Cause::kEngineSilent: text = "the engine of " + culprit + " does not answer"; break;
    case Cause::kEngineLost: text = "the engine of " + culprit + " has ended"; break;
    case Cause::kOutOfStep: text = culprit + " has left out an operation after an overflow"; break;
    default: text = culprit + " is gone";
  }
  return finding.detail().empty() ? text : absl::StrCat(text, "; ", finding.detail());
}

std::string ExplainHoldUp(const GroupState& state, int culprit) {
  return absl::StrCat("it may be held up by ", state.Name(culprit),
                      state.stopped(culprit) ? ", whose worker is stopped" : ", which is lost");
}

void MarkBystander(const GroupState& state, int culprit, v1::Finding& finding) {
  finding.set_bystander(true);
  finding.set_detail(absl::StrCat(finding.detail(), "; ", ExplainHoldUp(state, culprit)));
}

std::string ExplainAbsence(const GroupState& state, int rank) {
  const v1::RankReport& report = state.rank(rank);
  if (report.newcomer() && report.stage() != v1::STAGE_VACANT)
    return "its replacement waits for a reset";
  if (state.unused(rank)) return "no worker has come for it yet";
  if (report.stage() == v1::STAGE_VACANT) return "its worker " + report.reason();
  if (const v1::Finding* accusation = state.accusation(rank))
    return ExplainFinding(state, *accusation);
  if (const auto& silence = state.contact(state.site_of(rank)).silence)
    return "its daemon does not answer: " + silence->why;
  if (report.stage() == v1::STAGE_WAITING) return "it waits for a reset";
  return report.reason().empty() ? "it has taken no part in the last reset"
                                 : "it " + report.reason();
}

absl::Status FailedMeeting(const GroupState& state, Purpose purpose, int rank, int other) {
  return absl::UnavailableError(absl::StrFormat("the %s of %s failed over %s: %s", NameOf(purpose),
                                                RankOfGroup(rank, state.name()), state.Name(other),
                                                ExplainAbsence(state, other)));
}

absl::Status LateForMeeting(const GroupState& state, Purpose purpose, int rank,
                            absl::Duration timeout, std::span<const int> late, const char* what) {
  std::string why = ListRanks(late, [&](int other) {
    const bool vacant = state.stage(other) == v1::STAGE_VACANT;
    return state.Name(other) + (vacant                ? ", which has no worker,"
                                : state.silent(other) ? ", whose daemon does not answer,"
                                                      : "");
  });
  why = absl::StrReplaceAll(why, {{",,", ","}});
  absl::StrAppend(&why, late.size() == 1 ? " has not " : " have not ", what);
  // Give only the first silent daemon's reason, as a group may span a hundred daemons.
  const auto silent = std::ranges::find_if(late, [&](int other) { return state.silent(other); });
  if (silent != late.end()) {
    absl::StrAppend(&why, "; calling the daemon of rank ", *silent, ": ",
                    state.contact(state.site_of(*silent)).silence->why);
  }
  if (late.empty()) why = "no other rank has called reset";
  if (state.barred(rank)) why = "the operator has masked it; see `expertctl unmask`";
  if (state.rank(rank).newcomer()) {
    why.insert(0,
               "it is to replace a worker of the earlier group of that name, which did not leave "
               "or reset: ");
  }
  return TimedOut(purpose, rank, state.name(), timeout, why);
}

absl::Status GroupHasEnded(const GroupState& state, int rank) {
  return absl::AbortedError(RankOfGroup(rank, state.name()) +
                            " is in a group that has ended, or that has given its node's place to "
                            "another; leave and join again");
}

}  // namespace expertd
