#include "daemon/transport/gin/communicator.h"

#include <atomic>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "base/clock.h"

namespace expertd::gin {
namespace {

constexpr absl::Duration kSetupPoll = absl::Milliseconds(2);
constexpr absl::Duration kErrorPoll = absl::Milliseconds(100);

/// Sessions that have been told to close, and have not.
std::atomic<int> closing_sessions = 0;

ncclDevCommRequirements Requirements(const Communicator::Plan& plan) {
#ifdef NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER
  ncclDevCommRequirements wanted = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
#else
  ncclDevCommRequirements wanted{};
#endif
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 29, 7)
  wanted.ginConnectionType = NCCL_GIN_CONNECTION_FULL;
  wanted.ginQueueDepth = plan.queue_depth;
#else
  wanted.ginForceEnable = true;
#endif
  wanted.ginContextCount = Communicator::kContexts;
  wanted.ginSignalCount = plan.signals;
  wanted.ginCounterCount = plan.counters;
  return wanted;
}

}  // namespace

/// All that the thread touches.
class Communicator::Session {
 public:
  Session(const Library& library, Plan plan) : nccl_(library), plan_(std::move(plan)) {}

  void Run() {
    SetStatus(Open());
    opened_.Notify();
    while (!closing_.WaitFor(kErrorPoll)) {
      if (status().ok()) SetStatus(nccl_.Check(AsyncError(), "go on"));
    }
    Close();
    --closing_sessions;
    closed_.Notify();
  }

  absl::Status AwaitOpened(absl::Time deadline) const {
    if (opened_.WaitUntil(deadline)) return status();
    return absl::DeadlineExceededError(absl::StrCat(
        "NCCL cannot ", step_.load(), " in time; a rank may have ended, or NCCL_SOCKET_IFNAME may ",
        "have to name an interface that all nodes reach"));
  }

  void AwaitClosed() {
    ++closing_sessions;
    closing_.Notify();
    closed_.WaitFor(plan_.close_limit);
  }

  const NcclNet& net() const { return net_; }

  absl::Status status() const {
    const absl::MutexLock lock(&mutex_);
    return status_;
  }

 private:
  void SetStatus(absl::Status status) {
    const absl::MutexLock lock(&mutex_);
    status_ = std::move(status);
  }

  ncclResult_t AsyncError() const {
    ncclResult_t error = ncclSuccess;
    const ncclResult_t result = nccl_.ncclCommGetAsyncError(comm_, &error);
    return result == ncclSuccess ? error : result;
  }

  /// The communicator is non-blocking, so that it can be aborted in the middle of a call.
  template <class Call>
  absl::Status Step(const char* what, Call call) {
    step_ = what;
    ncclResult_t result = call();
    if (result == ncclSuccess) result = AsyncError();
    for (; result == ncclInProgress; result = AsyncError()) {
      if (closing_.WaitFor(kSetupPoll)) return absl::CancelledError();
    }
    return nccl_.Check(result, what);
  }

  absl::Status Open() {
    EXPERTD_RETURN_IF_ERROR(plan_.select_device());
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    // Nobody knows who takes part until the ids are exchanged, so each rank makes one. Using them
    // all ends the thread that NCCL starts for each.
    const int members = static_cast<int>(plan_.ids.size());
    EXPERTD_RETURN_IF_ERROR(Step("create a communicator", [&] {
      return nccl_.ncclCommInitRankScalable(&comm_, members, plan_.member, members,
                                            plan_.ids.data(), &config);
    }));
    EXPERTD_RETURN_IF_ERROR(Step("register the window", [&] {
      return nccl_.ncclCommWindowRegister(comm_, plan_.window.get(), plan_.window_bytes,
                                          &net_.window, NCCL_WIN_DEFAULT);
    }));
    if (net_.window == nullptr) {
      return absl::FailedPreconditionError("NCCL has no GIN on this network: it made no window");
    }
    const ncclDevCommRequirements wanted = Requirements(plan_);
    EXPERTD_RETURN_IF_ERROR(
        Step("start GIN", [&] { return nccl_.ncclDevCommCreate(comm_, &wanted, &net_.comm); }));
    complete_ = true;
    return absl::OkStatus();
  }

  /// ncclCommDestroy may wait for peers. An abort does not, but leaves windows allocated.
  void Close() {
    if (complete_) {
      nccl_.ncclDevCommDestroy(comm_, &net_.comm);
      nccl_.ncclCommWindowDeregister(comm_, net_.window);
    }
    if (comm_ != nullptr) nccl_.ncclCommAbort(comm_);
    plan_.window.reset();
    plan_.select_device = nullptr;
  }

  const Library nccl_;
  Plan plan_;
  ncclComm_t comm_ = nullptr;
  NcclNet net_{};
  bool complete_ = false;
  std::atomic<const char*> step_ = "start";
  Notification opened_;
  Notification closing_;
  Notification closed_;
  mutable absl::Mutex mutex_;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
};

absl::StatusOr<std::unique_ptr<Communicator>> Communicator::Create(const Library& library,
                                                                   Plan plan, absl::Time deadline) {
  // On a busy GPU the last one may outlast its `close_limit`, and still close.
  while (closing_sessions != 0 && SteadyNow() < deadline) absl::SleepFor(kSetupPoll);
  if (closing_sessions != 0) {
    return absl::FailedPreconditionError(
        "NCCL is stuck in closing this rank's last communicator; leave the group and join again");
  }
  const auto session = std::make_shared<Session>(library, std::move(plan));
  std::thread(&Session::Run, session).detach();
  std::unique_ptr<Communicator> communicator(new Communicator(session));
  EXPERTD_RETURN_IF_ERROR(session->AwaitOpened(deadline));
  return communicator;
}

Communicator::~Communicator() { session_->AwaitClosed(); }

const NcclNet& Communicator::net() const { return session_->net(); }

absl::Status Communicator::error() const { return session_->status(); }

}  // namespace expertd::gin
