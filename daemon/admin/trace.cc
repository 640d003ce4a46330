#include "daemon/admin/trace.h"

#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "daemon/common/json_text.h"
#include "kernels/abi/atomics.h"
#include "kernels/host/failures.h"

namespace expertd {
namespace {

struct Track {
  const RankBoard* rank;
  std::vector<PastCommand> commands;
};

/// How far the clock of `track` is ahead of that of `base`. Ranks end an operation at about the
/// same time, so this is the median difference of their ends.
uint64_t ClockAhead(const Track& track, const Track& base) {
  const auto meets = [](const PastCommand& command) {
    return command.op <= Op::kCombine && command.phase != Phase::kSend && !command.failed;
  };
  std::map<std::pair<int, uint64_t>, uint64_t> ends;
  for (const PastCommand& command : base.commands) {
    if (meets(command)) ends[{command.lane, command.sequence}] = command.ended_ns;
  }
  std::vector<int64_t> differences;
  for (const PastCommand& command : track.commands) {
    const auto end = ends.find({command.lane, command.sequence});
    if (meets(command) && end != ends.end()) {
      differences.push_back(static_cast<int64_t>(command.ended_ns - end->second));
    }
  }
  if (differences.empty()) return 0;
  std::ranges::sort(differences);
  return differences[differences.size() / 2];
}

/// Puts the tracks of one group on one clock, on which the first command begins at 0.
void Align(std::span<Track> tracks) {
  const Track& base = *std::ranges::max_element(
      tracks, {}, [](const Track& track) { return track.commands.size(); });
  std::map<std::string, uint64_t> ahead = {{base.rank->device, 0}};
  uint64_t first = ~uint64_t{0};
  for (const Track& track : tracks) {
    if (track.commands.empty()) continue;
    if (!ahead.contains(track.rank->device)) ahead[track.rank->device] = ClockAhead(track, base);
    for (const PastCommand& command : track.commands) {
      first = std::min(first, command.began_ns - ahead[track.rank->device]);
    }
  }
  for (Track& track : tracks) {
    const uint64_t origin = first + ahead[track.rank->device];
    for (PastCommand& command : track.commands) {
      command.began_ns -= origin;
      command.ended_ns -= origin;
    }
  }
}

std::string Microseconds(uint64_t ns) { return absl::StrFormat("%d.%03d", ns / 1000, ns % 1000); }

std::string Slice(int process, const PastCommand& command) {
  constexpr std::array kHalves = {"", " (send half)", " (receive half)"};
  return absl::StrFormat(R"({"ph":"X","pid":%d,"tid":%d,"name":"%s%s%s","ts":%s,"dur":%s,)"
                         R"("args":{"sequence":%d,"tokens":%d,"failed":%s}})",
                         process, process * kLanes + command.lane, command.failed ? "failed " : "",
                         std::string(OpName(command.op)), kHalves[static_cast<int>(command.phase)],
                         Microseconds(command.began_ns),
                         Microseconds(command.ended_ns - command.began_ns), command.sequence,
                         command.tokens, command.failed ? "true" : "false");
}

/// A command is recorded only when it ends, so a wait in progress is drawn after the last record.
std::string OpenWait(int process, const Track& track, int lane) {
  const Board::Lane& progress = track.rank->board->lanes[lane];
  const uint64_t waiting_for = LoadRelaxed(progress.waiting_for);
  if (waiting_for == 0 || waiting_for > static_cast<uint64_t>(track.rank->ranks)) return "";
  uint64_t after = 0;
  for (const PastCommand& command : track.commands) after = std::max(after, command.ended_ns);
  return absl::StrFormat(
      R"({"ph":"X","pid":%d,"tid":%d,"name":"still waits for rank %d","ts":%s,"dur":%s,)"
      R"("args":{"sequence":%d}})",
      process, process * kLanes + lane, waiting_for - 1, Microseconds(after),
      Microseconds(LoadRelaxed(progress.waited_ns)),
      ProgressSequence(LoadRelaxed(progress.posted)));
}

void ForEachEvent(int process, const Track& track, absl::FunctionRef<void(std::string)> visit) {
  visit(absl::StrFormat(R"({"ph":"M","pid":%d,"name":"process_name","args":{"name":%s}})", process,
                        JsonText(absl::StrCat(track.rank->group, ": rank ", track.rank->rank))));
  for (int lane = 0; lane < kLanes; ++lane) {
    visit(absl::StrFormat(
        R"({"ph":"M","pid":%d,"tid":%d,"name":"thread_name","args":{"name":"lane %d"}})", process,
        process * kLanes + lane, lane));
    if (std::string wait = OpenWait(process, track, lane); !wait.empty()) visit(std::move(wait));
  }
  for (const PastCommand& command : track.commands) visit(Slice(process, command));
}

}  // namespace

void WriteTrace(std::span<const RankBoard> ranks,
                absl::FunctionRef<bool(absl::string_view)> write) {
  constexpr size_t kPieceBytes = 256 << 10;
  // Keeps thread ids apart from process ids: a thread with a process's id shows as its main thread.
  constexpr int kFirstProcess = 100'000;
  std::vector<Track> tracks;
  ForEachRecords(ranks, [&](const RankBoard& rank, const RecordsRead& read) {
    tracks.push_back({&rank, PastCommands(read.copy->records)});
  });
  for (auto first = tracks.begin(); first != tracks.end();) {
    const auto end = std::find_if(
        first, tracks.end(), [&](const Track& t) { return t.rank->group != first->rank->group; });
    Align({first, end});
    first = end;
  }

  std::string piece = R"({"displayTimeUnit":"ns","traceEvents":[)";
  const char* separator = "\n";
  bool wanted = true;
  for (int i = 0; i < std::ssize(tracks) && wanted; ++i) {
    ForEachEvent(kFirstProcess + i, tracks[i], [&](const std::string& event) {
      absl::StrAppend(&piece, std::exchange(separator, ",\n"), event);
      if (piece.size() >= kPieceBytes && wanted) wanted = write(std::exchange(piece, {}));
    });
  }
  if (wanted) write(piece + "\n]}\n");
}

}  // namespace expertd
