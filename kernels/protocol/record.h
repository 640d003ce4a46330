// Records commands for traces and metrics. This code touches only the rank's own window, awaits no
// reply and has no fence. Every instruction in the last block adds to a decode call's latency.
#pragma once

#include "kernels/protocol/work.h"

namespace expertd {

/// The start of a command, on all threads of a block. A block barrier must follow before `start`,
/// which is the block's shared memory, is used.
template <class Team>
EXPERTD_HD void BeginRecord(Team& team, const View& view, int lane, RecordStart& start) {
  if (team.thread() != team.threads() - 1) return;
  start = {LoadRelaxed<Scope::kGpu>(view.records().next[lane]), team.Now()};
}

/// Counts what a dispatch has delivered: rows(e) for each of the rank's `local` experts, of the
/// group's `experts`. One block calls this, ideally the first to finish, which delays nothing.
template <class Team, class Rows>
EXPERTD_HD void RecordExperts(Team& team, const View& view, const RecordStart& start, int experts,
                              int local, Rows rows) {
  if (start.number == 0) return;
  Records& records = view.records();
  ForEachOnLastThreads(team, local, [&](int expert) {
    if (expert == 0) StoreRelaxed<Scope::kGpu>(records.experts, experts);
    Accumulate(records.expert_tokens[expert], rows(expert));
  });
}

/// The end of a command, on all threads of the last block to finish. The last thread writes the
/// record, while the first threads close the command.
template <class Team>
EXPERTD_HD void EndRecord(Team& team, const View& view, const RecordStart& start, int lane,
                          uint64_t sequence, const RecordedCommand& command) {
  if (team.thread() != team.threads() - 1 || start.number == 0) return;
  Records& records = view.records();
  const uint64_t now = team.Now();
  const uint64_t tag = start.number % (1 << Record::kTagBits);
  Record& record = records.kept[lane][start.number % Records::kKept];
  StoreRelaxed<Scope::kGpu>(record.began_ns, start.began_ns);
  StoreRelaxed<Scope::kGpu>(record.sequence, sequence << Record::kTagBits | tag);
  StoreRelaxed<Scope::kGpu>(record.ended_ns, now);
  StoreRelaxed<Scope::kGpu>(record.command, command.Pack() << Record::kTagBits | tag);
  StoreRelaxed<Scope::kGpu>(records.next[lane], start.number + 1);

  OpTotals& totals = records.totals[static_cast<uint32_t>(command.op) % Records::kOps];
  Accumulate(totals.busy_ns, now - start.began_ns);
  if (command.phase == Phase::kSend) return;
  Accumulate(command.failed ? totals.failures : totals.successes, 1);
  Accumulate(totals.tokens, command.tokens);
}

}  // namespace expertd
