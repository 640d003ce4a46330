#include "daemon/admin/history.h"

#include "base/clock.h"

namespace expertd {

void ForEachRecords(std::span<const RankBoard> ranks,
                    absl::FunctionRef<void(const RankBoard&, const RecordsRead&)> visit) {
  std::vector<uint64_t> tickets;
  for (const RankBoard& rank : ranks) tickets.push_back(AskForCopy(rank.board->copy));
  const absl::Time deadline = SteadyNow() + absl::Seconds(1);
  for (size_t i = 0; i < ranks.size(); ++i) {
    const RankBoard& rank = ranks[i];
    visit(rank, ReadCopy(rank.board->copy, tickets[i],
                         rank.has_engine ? deadline : absl::InfinitePast()));
  }
}

std::vector<PastCommand> PastCommands(const Records& records) {
  constexpr uint64_t kTags = uint64_t{1} << Record::kTagBits;
  // The oldest record may have been half overwritten while the engine copied the records.
  constexpr uint64_t kTrusted = Records::kKept - 1;
  std::vector<PastCommand> commands;
  for (int lane = 0; lane < kLanes; ++lane) {
    const uint64_t next = records.next[lane];
    for (uint64_t number = next > kTrusted ? next - kTrusted : 1; number < next; ++number) {
      const Record& record = records.kept[lane][number % Records::kKept];
      const auto command = RecordedCommand::Unpack(record.command / kTags);
      const bool whole = record.sequence % kTags == number % kTags &&
                         record.command % kTags == number % kTags &&
                         record.began_ns <= record.ended_ns;
      if (whole && command.op >= Op::kBarrier && command.op <= Op::kReceive &&
          command.phase <= Phase::kReceive) {
        commands.push_back(
            {command, lane, record.sequence / kTags, record.began_ns, record.ended_ns});
      }
    }
  }
  return commands;
}

}  // namespace expertd
