#include "daemon/admin/trace_files.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <set>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "base/clock.h"
#include "base/status.h"
#include "daemon/admin/trace.h"
#include "daemon/common/log.h"
#include "kernels/abi/atomics.h"

namespace expertd {
namespace {

constexpr char kPrefix[] = "expertd-trace-";
constexpr size_t kKeptFiles = 16;
constexpr absl::Duration kInterval = absl::Milliseconds(100);
/// Lets the other ranks fail too, so that one file shows them all.
constexpr absl::Duration kSettle = absl::Milliseconds(300);
constexpr absl::Duration kLinger = absl::Seconds(1);
constexpr absl::Duration kRest = absl::Seconds(10);

/// Names sort by time. The group's name is percent-encoded, to be safe in a path or a shell.
std::string FileName(const std::string& group) {
  constexpr size_t kMaxBytes = 100;
  std::string safe;
  for (size_t i = 0; i < group.size() && safe.size() < kMaxBytes; ++i) {
    const auto byte = static_cast<unsigned char>(group[i]);
    const bool plain = absl::ascii_isalnum(byte) || byte == '-' || byte == '_';
    safe += plain ? std::string(1, group[i]) : absl::StrFormat("%%%02X", byte);
  }
  return absl::StrFormat("%s%s-%s.json", kPrefix,
                         absl::FormatTime("%Y%m%dT%H%M%E6SZ", WallNow(), absl::UTCTimeZone()),
                         safe);
}

uint64_t CountFailures(const Board& board) {
  uint64_t count = 0;
  for (const Board::Entry& entry : board.failures) count = Max(count, LoadRelaxed(entry.number));
  return count;
}

}  // namespace

absl::Status TraceFiles::MakeFolder(const std::string& folder) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error || access(folder.c_str(), W_OK | X_OK) != 0) {
    return absl::ErrnoToStatus(error ? error.value() : errno,
                               "cannot write to the --trace-dir " + folder);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<TraceFiles>> TraceFiles::Start(const std::string& folder,
                                                              NodeView node) {
  EXPERTD_RETURN_IF_ERROR(MakeFolder(folder));
  std::unique_ptr<TraceFiles> files(new TraceFiles(folder, std::move(node)));
  files->thread_ = std::thread(&TraceFiles::Run, files.get());
  return files;
}

TraceFiles::~TraceFiles() {
  stop_.Notify();
  thread_.join();
}

void TraceFiles::Notice() {
  const absl::MutexLock lock(&mutex_);
  Look(SteadyNow());
}

void TraceFiles::Run() {
  for (bool last = false; !last;) {
    last = stop_.WaitFor(kInterval);
    std::vector<std::vector<RankBoard>> due;
    {
      const absl::MutexLock lock(&mutex_);
      const absl::Time now = SteadyNow();
      Look(now);
      due = TakeDue(now, last);
    }
    for (const std::vector<RankBoard>& ranks : due) {
      const std::string& group = ranks[0].group;
      const absl::StatusOr<std::string> path = Write(ranks);
      Log(path.ok() ? LogLevel::kInfo : LogLevel::kError,
          path.ok() ? absl::StrFormat("the trace of group %s is in %s", Quoted(group), *path)
                    : std::string(path.status().message()),
          {{"group", group}, {"event", "trace"}});
      RemoveOldFiles();
    }
  }
}

std::vector<std::vector<RankBoard>> TraceFiles::TakeDue(absl::Time now, bool all) {
  const auto gone = [now](const auto& rank) { return now - rank.second.seen > kLinger; };
  std::vector<std::vector<RankBoard>> due;
  for (auto& [name, group] : groups_) {
    const bool owed = group.due != absl::InfiniteFuture();
    if (owed && (all || now >= group.due || std::ranges::any_of(group.ranks, gone))) {
      due.emplace_back();
      for (const auto& [rank, watched] : group.ranks) due.back().push_back(watched.rank);
      group.due = absl::InfiniteFuture();
      group.rested = now + kRest;
    }
    std::erase_if(group.ranks, gone);
  }
  std::erase_if(groups_, [](const auto& group) { return group.second.ranks.empty(); });
  return due;
}

void TraceFiles::Look(absl::Time now) {
  // Schedules a trace file if the count has changed, other than back to 0 at a reset.
  const auto note = [now](Group& group, uint64_t& count, uint64_t latest) {
    if (std::exchange(count, latest) == latest || latest == 0) return;
    group.due = std::min(group.due, std::max(now + kSettle, group.rested));
  };
  for (RankBoard& rank : node_.ranks()) {
    Watched& watched = groups_[rank.group].ranks[rank.rank];
    watched.rank = std::move(rank);
    watched.seen = now;
  }
  for (auto& [name, group] : groups_) {
    for (auto& [rank, watched] : group.ranks) {
      note(group, watched.failures, CountFailures(*watched.rank.board));
    }
  }
  for (const v1::GroupStatus& status : node_.groups()) {
    const auto group = groups_.find(status.name());
    if (group != groups_.end()) note(group->second, group->second.masks, status.events().masks());
  }
}

absl::StatusOr<std::string> TraceFiles::Write(const std::vector<RankBoard>& ranks) const {
  std::string path = folder_ / FileName(ranks[0].group);
  // The file is renamed once complete. Mode "x" refuses a symlink planted at the temporary name.
  const std::string part = path + ".part";
  FILE* file = std::fopen(part.c_str(), "wxe");
  if (file == nullptr) return absl::ErrnoToStatus(errno, "cannot create " + part);
  bool written = true;
  WriteTrace(ranks, [&](absl::string_view piece) {
    return written = std::fwrite(piece.data(), 1, piece.size(), file) == piece.size();
  });
  if (std::fclose(file) == 0 && written && std::rename(part.c_str(), path.c_str()) == 0)
    return path;
  absl::Status status = absl::ErrnoToStatus(errno, "cannot write " + path);
  unlink(part.c_str());
  return status;
}

void TraceFiles::RemoveOldFiles() const {
  std::set<std::filesystem::path> files;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder_, error), end; !error && entry != end;
       entry.increment(error)) {
    if (entry->path().filename().string().starts_with(kPrefix)) files.insert(entry->path());
  }
  for (; files.size() > kKeptFiles; files.erase(files.begin())) unlink(files.begin()->c_str());
}

}  // namespace expertd
