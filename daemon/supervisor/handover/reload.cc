#include "daemon/supervisor/handover/reload.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>

#include <array>
#include <cerrno>
#include <csignal>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"

namespace expertd {
namespace {

/// A successor that takes longer to start would come too late to adopt the engines.
constexpr absl::Duration kLimit = absl::Seconds(10);
constexpr size_t kMaxOutputBytes = 64 << 10;
constexpr size_t kMaxReasonBytes = 1024;

}  // namespace

void Reload::Begin(const std::vector<int>& held_ports) {
  End();
  if (const absl::Status status = Spawn(held_ports); !status.ok()) Finish(status);
}

absl::Status Reload::Spawn(const std::vector<int>& held_ports) {
  timer_ = Fd(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC));
  std::array<int, 2> ends{};
  if (!timer_.valid() || pipe2(ends.data(), O_CLOEXEC) != 0) {
    return absl::ErrnoToStatus(errno, "cannot try the program");
  }
  pipe_ = Fd(ends[0]);
  const Fd output(ends[1]);

  std::vector<std::string> words = command_;
  words.insert(words.begin() + 1, {kRehearsalArgument, absl::StrJoin(held_ports, ",")});
  std::vector<char*> argv(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) argv[i] = words[i].data();
  posix_spawn_file_actions_t actions;
  posix_spawnattr_t attributes;
  posix_spawn_file_actions_init(&actions);
  posix_spawnattr_init(&attributes);
  const absl::Cleanup destroy = [&] {
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
  };
  posix_spawn_file_actions_adddup2(&actions, output.get(), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, output.get(), STDERR_FILENO);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  pid_t pid = 0;
  const int error = posix_spawn(&pid, argv[0], &actions, &attributes, argv.data(), environ);
  if (error != 0) return absl::ErrnoToStatus(error, "cannot run " + command_[0]);
  group_ = pid;

  const itimerspec limit{.it_value = absl::ToTimespec(kLimit)};
  timerfd_settime(timer_.get(), 0, &limit, nullptr);
  EXPERTD_RETURN_IF_ERROR(loop_.Watch(pipe_.get(), EPOLLIN, [this] { Read(); }));
  return loop_.Watch(timer_.get(), EPOLLIN, [this] {
    Finish(absl::DeadlineExceededError(
        absl::StrCat(command_[0], " has not started within ", absl::FormatDuration(kLimit))));
  });
}

void Reload::Read() {
  std::array<char, 4096> bytes;
  const ssize_t count = read(pipe_.get(), bytes.data(), bytes.size());
  if (count > 0) output_.append(bytes.data(), count);
  if (count == 0) group_ = 0;
  if (count <= 0 || output_.size() > kMaxOutputBytes) Finish(Result());
}

absl::StatusOr<Successor> Reload::Result() const {
  if (std::optional<Successor> successor = Successor::Find(output_)) return *std::move(successor);
  absl::string_view said = absl::StripAsciiWhitespace(output_);
  said = absl::StripSuffix(said, "\nRun with --help for more information.");
  if (said.empty()) return absl::AbortedError(command_[0] + " has ended without a word");
  return absl::AbortedError(absl::StrCat(
      command_[0],
      " would not start: ", absl::StrReplaceAll(said.substr(0, kMaxReasonBytes), {{"\n", ". "}})));
}

void Reload::Finish(const absl::StatusOr<Successor>& result) {
  End();
  on_result_(result);
}

void Reload::End() {
  if (group_ != 0) kill(-std::exchange(group_, 0), SIGKILL);
  for (Fd* fd : {&pipe_, &timer_}) {
    if (fd->valid()) loop_.Forget(fd->get());
    *fd = Fd();
  }
  output_.clear();
}

}  // namespace expertd
