#include "daemon/engine/engine.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/synchronization/blocking_counter.h"
#include "absl/synchronization/notification.h"
#include "daemon/common/log.h"
#include "daemon/engine/reply.h"

namespace expertd {
namespace {

constexpr int kMaxQueuedJobs = 256;
constexpr uint64_t kMaxQueuedWriteBytes = 64 << 20;

absl::StatusOr<Mapping> OpenBuffer(Backend& backend, const v1::RegisterRequest& request,
                                   std::span<const Fd> fds) {
  if (!fds.empty()) {
    const int fd = fds[0].get();
    return backend.MapShared({&fd, 1}, request.bytes());
  }
  IpcHandle handle{.offset = request.ipc().offset()};
  const std::string& bytes = request.ipc().handle();
  if (bytes.size() != handle.handle.size()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("an IPC handle has %d bytes, not %d", handle.handle.size(), bytes.size()));
  }
  std::ranges::copy(bytes, handle.handle.begin());
  return backend.OpenIpc(handle, request.bytes());
}

}  // namespace

// A supervisor that ends a rank has already set its own reason, which stays.
Engine::~Engine() { device_.page().SetAbort(Abort::kEngineLost); }

absl::Status Engine::Start() {
  for (Lane& lane : lanes_) {
    EXPERTD_ASSIGN_OR_RETURN(lane.stream, device_.backend().CreateStream());
  }
  const absl::MutexLock lock(&mutex_);
  table_.SetHeap(device_.view());
  return absl::OkStatus();
}

void Engine::Handle(wire::Request& request, std::vector<Fd> fds) {
  const uint64_t id = request.id();
  switch (request.kind_case()) {
    case wire::Request::kLaunch: {
      const absl::Status accepted = Launch(id, *request.mutable_launch());
      if (!accepted.ok() || !request.launch().wait()) SendReply(link_, id, accepted);
      break;
    }
    case wire::Request::kQuiet: Quiet(id); break;
    default:
      changes_.Post([this, request, files = std::make_shared<std::vector<Fd>>(std::move(fds))] {
        Change(request, *files);
      });
  }
}

void Engine::Change(const wire::Request& request, std::vector<Fd>& fds) {
  wire::Reply reply;
  std::vector<int> lent;
  absl::Status status;
  switch (request.kind_case()) {
    case wire::Request::kPrepare: status = Prepare(request.prepare().epoch(), reply); break;
    case wire::Request::kConnect: status = Connect(request.connect(), reply); break;
    case wire::Request::kRest: status = Rest(); break;
    case wire::Request::kAddRegion: status = AddRegion(request.add_region(), fds, reply); break;
    case wire::Request::kRemoveRegion: status = RemoveRegion(request.remove_region()); break;
    case wire::Request::kLendRegion:
      if (const auto file = region_files_.find(request.lend_region());
          file != region_files_.end()) {
        lent.push_back(file->second.get());
      }
      break;
    default: status = absl::InternalError("the engine did not expect this request");
  }
  fds.clear();
  SendReply(link_, request.id(), status, std::move(reply), lent);
}

absl::Status Engine::Prepare(const v1::Epoch& epoch, wire::Reply& reply) {
  EXPERTD_RETURN_IF_ERROR(Rest());
  EXPERTD_RETURN_IF_ERROR(EndOnError(device_.Initialize(epoch)));
  EXPERTD_ASSIGN_OR_RETURN(*reply.mutable_card(), network_.Open(epoch.number()));
  return absl::OkStatus();
}

absl::Status Engine::Connect(const wire::Connect& request, wire::Reply& reply) {
  EXPERTD_RETURN_IF_ERROR(network_.Connect(request));
  if (const Transport* transport = network_.transport()) reply.set_link(transport->description());
  {
    const absl::MutexLock lock(&mutex_);
    running_ = true;
  }
  return StartServer();
}

absl::Status Engine::Rest() {
  bool ran = false;
  {
    const absl::MutexLock lock(&mutex_);
    ran = std::exchange(running_, false);
  }
  if (ran) EXPERTD_RETURN_IF_ERROR(WhileIdle([] {}));
  network_.Close();
  return absl::OkStatus();
}

absl::Status Engine::Launch(uint64_t id, v1::LaunchRequest& request) {
  const absl::MutexLock lock(&mutex_);
  if (!running_) {
    return absl::UnavailableError(absl::StrFormat(
        "the engine of rank %d runs nothing until the group is reset", device_.view().rank));
  }
  EXPERTD_ASSIGN_OR_RETURN(Job job, PrepareJob(device_, table_, request));
  Lane& lane = lanes_[job.command.lane];
  if (lane.jobs >= kMaxQueuedJobs || lane.write_bytes + job.write_bytes > kMaxQueuedWriteBytes) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the queue of lane %d is full: it takes %d commands and %d bytes of writes; call Quiet",
        job.command.lane, kMaxQueuedJobs, kMaxQueuedWriteBytes));
  }
  ++lane.jobs;
  lane.write_bytes += job.write_bytes;
  lane.queue.Post([this, &lane, id, wait = request.wait(), job = std::move(job)] {
    wire::Reply reply;
    const absl::Status status = EndOnError(RunJob(device_, job, lane.stream.get(), reply));
    --lane.jobs;
    lane.write_bytes -= job.write_bytes;
    if (wait) SendReply(link_, id, status, std::move(reply));
  });
  return absl::OkStatus();
}

void Engine::Quiet(uint64_t id) {
  const auto busy = std::make_shared<std::atomic<int>>(kLanes);
  for (Lane& lane : lanes_) {
    lane.queue.Post([this, id, busy] {
      if (--*busy != 0) return;
      SendReply(link_, id,
                broken_ ? absl::UnavailableError("the engine has ended, as its device failed")
                        : absl::OkStatus());
    });
  }
}

absl::Status Engine::AddRegion(const wire::Region& request, std::vector<Fd>& fds,
                               wire::Reply& reply) {
  absl::StatusOr<uint32_t> region;
  EXPERTD_RETURN_IF_ERROR(WhileIdle([&] {
    const absl::StatusOr<Mapping> mapping = OpenBuffer(device_.backend(), request.memory(), fds);
    const absl::MutexLock lock(&mutex_);
    region = mapping.ok() ? table_.Add(*mapping, request.memory().bytes(), request.number())
                          : mapping.status();
  }));
  EXPERTD_RETURN_IF_ERROR(region.status());
  if (!fds.empty()) region_files_[*region] = std::move(fds[0]);
  reply.set_region(*region);
  return absl::OkStatus();
}

absl::Status Engine::RemoveRegion(uint32_t region) {
  Mapping mapping;
  {
    const absl::MutexLock lock(&mutex_);
    EXPERTD_ASSIGN_OR_RETURN(mapping, table_.Remove(region));
  }
  region_files_.erase(region);
  return WhileIdle([&] { mapping.reset(); });
}

absl::Status Engine::WhileIdle(absl::FunctionRef<void()> change) {
  struct Pause {
    absl::BlockingCounter running{kLanes};
    absl::Notification over;
  };
  const auto pause = std::make_shared<Pause>();
  for (Lane& lane : lanes_) {
    lane.queue.Post([pause] {
      pause->running.DecrementCount();
      pause->over.WaitForNotification();
    });
  }
  pause->running.Wait();
  server_.reset();
  change();
  absl::Status restarted = EndOnError(StartServer());
  pause->over.Notify();
  return restarted;
}

absl::Status Engine::StartServer() {
  std::optional<ServeOptions> options = device_.serve_options();
  const absl::MutexLock lock(&mutex_);
  if (!options || !running_) return absl::OkStatus();
  if (Transport* transport = network_.transport()) transport->Configure(*options);
  EXPERTD_ASSIGN_OR_RETURN(server_, device_.backend().Serve(device_.view(), device_.page().board(),
                                                            table_.regions(), *options));
  return absl::OkStatus();
}

absl::Status Engine::EndOnError(const absl::Status& status) {
  if (status.ok()) return status;
  const std::string message = absl::StrCat("the engine of rank ", device_.view().rank,
                                           " has ended, as its device failed: ", status.message());
  if (!broken_.exchange(true)) Log(LogLevel::kError, message);
  device_.page().SetAbort(Abort::kEngineLost);
  link_.CloseReceiving();
  return absl::UnavailableError(message);
}

}  // namespace expertd
