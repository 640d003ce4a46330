#include "tests/daemon/program.h"

#include <gtest/gtest.h>
#include <spawn.h>
#include <sys/mman.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "tests/support/process.h"

namespace expertd::test {
namespace {

using Folder = std::filesystem::directory_iterator;

std::string ReadFile(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

/// The first word of a field of /proc/PID/status, or "0" if the process is gone.
std::string StatusField(const std::string& process, const std::string& name) {
  const std::string status = ReadFile(process + "/status");
  const size_t at = status.find("\n" + name + ":");
  std::string word = "0";
  if (at != std::string::npos) std::istringstream(status.substr(at + name.size() + 2)) >> word;
  return word;
}

}  // namespace

Program::Program(const std::vector<std::string>& words)
    : output_(memfd_create("output", MFD_CLOEXEC)) {
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(),
                         [](const std::string& word) { return const_cast<char*>(word.c_str()); });
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, output_.get(), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, output_.get(), STDERR_FILENO);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  EXPECT_EQ(posix_spawnp(&pid_, arguments[0], &actions, &attributes, arguments.data(), environ), 0)
      << words[0];
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
}

Program::~Program() {
  if (pid_ <= 0) return;
  kill(pid_, SIGKILL);
  Wait().IgnoreError();
}

absl::Status Program::Wait() {
  if (pid_ <= 0) return absl::FailedPreconditionError("it is not running");
  const std::optional<absl::Status> end = Reap(pid_, absl::Minutes(1));
  if (!end) return absl::DeadlineExceededError("it has not ended: " + Output());
  pid_ = -1;
  return end->ok() ? *end : absl::UnknownError(absl::StrCat(end->message(), ": ", Output()));
}

std::string Program::Output() const {
  return ReadFile(absl::StrCat("/proc/self/fd/", output_.get()));
}

Usage UsageOf(pid_t pid) {
  const std::string process = absl::StrCat("/proc/", pid);
  Usage usage;
  usage.fds = static_cast<int>(std::distance(Folder(process + "/fd"), Folder()));
  usage.threads = std::stoi(StatusField(process, "Threads"));
  usage.mappings = static_cast<int>(std::ranges::count(ReadFile(process + "/maps"), '\n'));
  usage.resident_kib = std::stoll(StatusField(process, "VmRSS"));
  usage.shared_kib = std::stoll(StatusField(process, "RssShmem"));
  usage.children = static_cast<int>(ChildrenOf(pid).size());
  clockid_t clock{};
  timespec time{};
  EXPECT_TRUE(clock_getcpuclockid(pid, &clock) == 0 && clock_gettime(clock, &time) == 0);
  usage.cpu = absl::DurationFromTimespec(time);
  return usage;
}

std::vector<pid_t> ChildrenOf(pid_t pid) {
  std::vector<pid_t> children;
  for (const auto& other : Folder("/proc")) {
    pid_t child = 0;
    if (absl::SimpleAtoi(other.path().filename().string(), &child) &&
        StatusField(other.path(), "PPid") == std::to_string(pid)) {
      children.push_back(child);
    }
  }
  return children;
}

bool IsRunning(pid_t pid) {
  const std::string state = StatusField(absl::StrCat("/proc/", pid), "State");
  return state != "0" && state != "Z";
}

}  // namespace expertd::test
