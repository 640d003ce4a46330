// A worker that runs one layer again and again, checks every value, and does as a Script says.
// Its argument is the path of the script's file.

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>

#include <csignal>
#include <iostream>

#include "absl/time/clock.h"
#include "tests/recovery/layer.h"
#include "tests/recovery/script.h"

namespace expertd::test {
namespace {

using Order = Script::Order;

constexpr int64_t kMessageBytes = 64;

class Worker {
 public:
  Worker(Script& script, Group group) : script_(script), group_(std::move(group)) {}

  absl::Status Run() {
    EXPERTD_ASSIGN_OR_RETURN(const auto layer, Layer::Create(group_, script_.options.backend));
    EXPERTD_ASSIGN_OR_RETURN(message_, group_.Allocate(kMessageBytes));
    script_.joined_ns = NowNs();
    for (;; absl::SleepFor(absl::Milliseconds(script_.pause_ms.load()))) {
      if (const Order order = script_.order; order != Order::kNone) {
        if (order == Order::kLeave) return group_.Leave();
        Note(Obey(order));
        script_.order = Order::kNone;
      } else if (script_.recovers && (failed_ || group_.Waiting() != 0)) {
        Note(Reset(0));
      } else if (!failed_ && script_.steps_of_epoch < script_.step_limit) {
        Note(Step(*layer));
      }
    }
  }

  static void Tell(Script& script, const absl::Status& status) {
    std::cerr << absl::FormatTime("%H:%M:%E3S ", absl::Now(), absl::UTCTimeZone()) << status
              << '\n';
    script.message[std::string(status.message()).copy(script.message, sizeof script.message - 1)] =
        '\0';
    script.code = static_cast<int32_t>(status.code());
    script.blamed = expertd_last_error()->rank;
    ++script.errors;
  }

 private:
  void Note(const absl::Status& status) {
    if (status.ok()) return;
    failed_ = true;
    Tell(script_, status);
  }

  absl::Status Obey(Order order) {
    const auto rank = static_cast<int>(script_.argument);
    if (order == Order::kReset) return Reset(script_.argument);
    if (order == Order::kMask) return group_.Mask(rank);
    const expertd_pipe_args args{.peer = rank, .buffer = message_, .bytes = kMessageBytes};
    EXPERTD_RETURN_IF_ERROR(order == Order::kSend ? group_.Send(args) : group_.Receive(args));
    return group_.Quiet();
  }

  absl::Status Reset(int64_t wait_ms) {
    EXPERTD_RETURN_IF_ERROR(group_.Reset(wait_ms));
    failed_ = false;
    script_.steps_of_epoch = 0;
    ++script_.resets;
    return absl::OkStatus();
  }

  absl::Status Step(Layer& layer) {
    EXPERTD_ASSIGN_OR_RETURN(const Layer::Outcome outcome, layer.Step(script_.steps_of_epoch));
    if (!outcome.difference.ok()) {
      std::cerr << "step " << script_.steps_of_epoch << " without " << outcome.missing
                << " is wrong: " << outcome.difference << '\n';
      ++script_.wrong;
    }
    if (script_.missing != outcome.missing) script_.missing_changed_ns = NowNs();
    script_.missing = outcome.missing;
    ++script_.steps_of_epoch;
    ++script_.steps;
    return absl::OkStatus();
  }

  Script& script_;
  Group group_;
  void* message_ = nullptr;
  bool failed_ = false;
};

int Main(const char* path) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  void* shared =
      mmap(nullptr, sizeof(Script), PROT_READ | PROT_WRITE, MAP_SHARED, open(path, O_RDWR), 0);
  if (shared == MAP_FAILED) return 2;
  Script& script = *static_cast<Script*>(shared);
  expertd_join_options options = script.options;
  options.socket = script.socket;
  options.group = "g";
  absl::StatusOr<Group> group = Group::Join(options);
  const absl::Status status = group.ok() ? Worker(script, *std::move(group)).Run() : group.status();
  if (!status.ok()) Worker::Tell(script, status);
  return status.ok() ? 0 : 1;
}

}  // namespace
}  // namespace expertd::test

int main(int argc, char** argv) { return argc == 2 ? expertd::test::Main(argv[1]) : 2; }
