#include "daemon/init.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <optional>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "base/fd.h"
#include "daemon/common/log.h"
#include "daemon/common/process.h"
#include "daemon/run_supervisor.h"

namespace expertd {
namespace {

// The supervisor's environment variables. An init outlives upgrades, so releases must share them.
/// The pid of the init, which is the supervisor's parent.
constexpr char kInitVariable[] = "EXPERTD_INIT";
constexpr char kProgramVariable[] = "EXPERTD_INIT_PROGRAM";
/// The descriptors of an empty file for ReportStart(), and of an earlier supervisor's file or -1.
constexpr char kReceiptVariable[] = "EXPERTD_INIT_RECEIPT";
constexpr char kRecallVariable[] = "EXPERTD_INIT_RECALL";
constexpr char kReloadErrorVariable[] = "EXPERTD_INIT_RELOAD_ERROR";

/// The least time between two starts, so that a crash loop does not occupy a core.
constexpr absl::Duration kLeastLife = absl::Milliseconds(200);
/// The init gives up after this many failed starts in a row, which take at least 10 s.
constexpr int kMaxFailures = 50;
/// The exit status of a child that cannot run the program, as in a shell.
constexpr int kCannotRun = 127;

std::string Variable(const char* name) {
  const char* value = IsUnderInit() ? std::getenv(name) : nullptr;
  return value == nullptr ? "" : value;
}

Fd TakeDescriptor(const char* name) {
  int fd = -1;
  return Fd(absl::SimpleAtoi(Variable(name), &fd) ? fd : -1);
}

class Init {
 public:
  explicit Init(char** argv) : argv_(argv) {}

  absl::StatusOr<int> Run() {
    setenv(kInitVariable, std::to_string(getpid()).c_str(), 1);
    setenv(kProgramVariable, path_.c_str(), 1);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    // Each supervisor inherits the mask, so a signal that comes early waits for it.
    const sigset_t signals = BlockSignals();

    EXPERTD_RETURN_IF_ERROR(Start());
    for (;;) {
      const int signal = sigwaitinfo(&signals, nullptr);
      if (signal == SIGINT || signal == SIGTERM) stop_ = signal;
      if (signal > 0 && signal != SIGCHLD) kill(supervisor_, signal);
      int status = 0;
      for (pid_t ended = 0; (ended = waitpid(-1, &status, WNOHANG)) > 0;) {
        if (ended != supervisor_) continue;
        if (!ChooseNext(status)) return WEXITSTATUS(status);
        absl::SleepFor(started_ + kLeastLife - SteadyNow());
        EXPERTD_RETURN_IF_ERROR(Start());
      }
    }
  }

 private:
  /// A supervisor's binary and its saved settings files. Both survive changes to the files on disk.
  struct Origin {
    Fd program;
    Fd receipt;
  };

  absl::Status Start() {
    present_.program = Fd(recall_ ? fcntl(good_->program.get(), F_DUPFD_CLOEXEC, 0)
                                  : open(path_.c_str(), O_PATH | O_CLOEXEC));
    present_.receipt = Fd(memfd_create("expertd-settings", MFD_CLOEXEC));
    if (!present_.receipt.valid()) return absl::ErrnoToStatus(errno, "cannot start a supervisor");
    const int recalled = recall_ ? good_->receipt.get() : -1;
    setenv(kReceiptVariable, std::to_string(present_.receipt.get()).c_str(), 1);
    setenv(kRecallVariable, std::to_string(recalled).c_str(), 1);
    setenv(kReloadErrorVariable, recall_ ? reload_error_.c_str() : "", 1);

    started_ = SteadyNow();
    supervisor_ = fork();
    if (supervisor_ < 0) return absl::ErrnoToStatus(errno, "cannot start a supervisor");
    if (supervisor_ == 0) {
      // fork() does not copy the log's thread, so the child makes only system calls.
      prctl(PR_SET_PDEATHSIG, SIGTERM);
      for (const int fd : {present_.receipt.get(), recalled}) fcntl(fd, F_SETFD, 0);
      recall_ ? fexecve(present_.program.get(), argv_, environ) : execv(path_.c_str(), argv_);
      _exit(kCannotRun);
    }
    if (stop_ != 0) kill(supervisor_, stop_);
    return absl::OkStatus();
  }

  /// Takes the wait status of the supervisor that has ended. Returns whether to start another.
  bool ChooseNext(int status) {
    const bool exited = WIFEXITED(status);
    const bool has_run = lseek(present_.receipt.get(), 0, SEEK_END) > 0;
    if (has_run) {
      good_ = std::move(present_);
      failures_ = 0;
      if (!recall_) reload_error_.clear();
    }
    if (exited && WEXITSTATUS(status) == kHandedOver) {
      Log(LogLevel::kInfo, "the supervisor has handed over; starting another");
      recall_ = false;
      return true;
    }
    if (exited && (has_run || !good_ || ++failures_ == kMaxFailures)) return false;

    const std::string how =
        exited && WEXITSTATUS(status) == kCannotRun ? "could not be run" : DescribeExit(status);
    if (!has_run && !recall_ && good_) {
      reload_error_ = absl::StrCat("the new supervisor ", how, " at its start; see the log");
    }
    recall_ = good_ && (has_run || !recall_);
    Log(LogLevel::kError,
        absl::StrCat("the supervisor ", how, "; starting another",
                     recall_ ? " with the program and the settings that have last run" : ""));
    return true;
  }

  char** const argv_;
  const std::string path_ = InstalledProgram();
  pid_t supervisor_ = 0;
  absl::Time started_;
  Origin present_;
  /// The origin of the last supervisor that got as far as serving.
  std::optional<Origin> good_;
  /// Whether the supervisor starts from `good_`, and not from what is installed.
  bool recall_ = false;
  std::string reload_error_;
  int failures_ = 0;
  /// The signal that has asked the daemon to stop, or 0.
  int stop_ = 0;
};

}  // namespace

absl::StatusOr<int> RunInit(char** argv) { return Init(argv).Run(); }

bool IsUnderInit() {
  const char* init = std::getenv(kInitVariable);
  return init != nullptr && init == std::to_string(getppid());
}

std::string InstalledProgram() {
  if (std::string told = Variable(kProgramVariable); !told.empty()) return told;
  std::error_code ignored;
  return std::filesystem::read_symlink("/proc/self/exe", ignored);
}

absl::Status RecallFiles(SettingFiles& files) {
  const Fd recalled = TakeDescriptor(kRecallVariable);
  if (!recalled.valid()) return absl::OkStatus();
  // fexecve() has named this process after the descriptor's number, so restore the name.
  prctl(PR_SET_NAME, std::filesystem::path(InstalledProgram()).filename().c_str());
  return files.Restore(recalled.get());
}

std::string InheritedReloadError() { return Variable(kReloadErrorVariable); }

void ReportStart(const SettingFiles& files) {
  const Fd receipt = TakeDescriptor(kReceiptVariable);
  if (!receipt.valid()) return;
  if (const absl::Status status = files.Save(receipt.get()); !status.ok()) {
    Log(LogLevel::kError, status.message());
  }
}

}  // namespace expertd
