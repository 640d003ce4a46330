#include "daemon/engine/engine.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/clock.h"
#include "daemon/common/log.h"
#include "daemon/engine/reply.h"

namespace expertd {
namespace {

constexpr int kMaxQueuedJobs = 256;
constexpr uint64_t kMaxQueuedWriteBytes = 64 << 20;

/// How long closing mappings in the background may stall one lane while the other is busy.
constexpr absl::Duration kClosingPatience = absl::Milliseconds(50);

absl::StatusOr<Mapping> OpenWhole(Backend& backend, const v1::IpcHandle& ipc,
                                  std::span<const Fd> fds, uint64_t bytes) {
  if (!fds.empty()) {
    if (bytes % fds.size() == 0) return backend.MapShared(Numbers(fds), bytes / fds.size());
    return absl::InvalidArgumentError(
        absl::StrFormat("%d descriptors of one size cannot hold %d bytes", fds.size(), bytes));
  }
  IpcHandle handle{};
  if (ipc.handle().size() != handle.handle.size()) {
    return absl::InvalidArgumentError(absl::StrFormat("an IPC handle has %d bytes, not %d",
                                                      handle.handle.size(), ipc.handle().size()));
  }
  std::ranges::copy(ipc.handle(), handle.handle.begin());
  return backend.OpenIpc(handle);
}

}  // namespace

// If the supervisor has ended the rank, it has already set an abort reason, which is kept.
Engine::~Engine() { device_.page().SetAbort(Abort::kEngineLost); }

absl::Status Engine::Start() {
  for (Lane& lane : lanes_) {
    EXPERTD_ASSIGN_OR_RETURN(lane.stream, device_.backend().CreateStream());
  }
  const absl::MutexLock lock(&mutex_);
  table_.SetOwn(device_.view());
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
    case wire::Request::kQuiesce: status = Quiesce(); break;
    case wire::Request::kAddRegion: status = Register(request.add_region(), fds, reply); break;
    case wire::Request::kRemoveRegion: status = Unregister(request.remove_region()); break;
    case wire::Request::kShare: status = Share(request.share(), fds); break;
    case wire::Request::kUnshare: status = Unshare(request.unshare(), reply); break;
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
  EXPERTD_RETURN_IF_ERROR(Quiesce());
  EXPERTD_RETURN_IF_ERROR(EndOnError(device_.Initialize(epoch)));
  EXPERTD_ASSIGN_OR_RETURN(*reply.mutable_endpoint_address(), network_.Open(epoch.number()));
  return absl::OkStatus();
}

absl::Status Engine::Connect(const wire::Connect& request, wire::Reply& reply) {
  EXPERTD_RETURN_IF_ERROR(network_.Connect(request));
  if (const Transport* transport = network_.transport()) reply.set_link(transport->description());
  EXPERTD_RETURN_IF_ERROR(StartServer());
  const absl::MutexLock lock(&mutex_);
  running_ = true;
  return absl::OkStatus();
}

absl::Status Engine::Quiesce() {
  {
    const absl::MutexLock lock(&mutex_);
    running_ = false;
  }
  BetweenJobs(absl::InfiniteDuration(), [&] {
    server_.reset();
    return true;
  });
  {
    const absl::MutexLock lock(&mutex_);
    for (uint32_t region = kFirstSharedRegion; region < kEndOfSharedRegions; ++region)
      table_.Retire(region);
  }
  CloseRetired(absl::InfiniteDuration());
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

absl::Status Engine::Register(const wire::Region& request, std::vector<Fd>& fds,
                              wire::Reply& reply) {
  uint32_t region = 0;
  {
    const absl::MutexLock lock(&mutex_);
    EXPERTD_ASSIGN_OR_RETURN(region, table_.NextRegistered(request.number()));
  }
  EXPERTD_RETURN_IF_ERROR(Open(region, request.memory().ipc(), fds, request.memory().bytes()));
  if (!fds.empty()) region_files_[region] = std::move(fds[0]);
  reply.set_region(region);
  return absl::OkStatus();
}

absl::Status Engine::Unregister(uint32_t region) {
  {
    const absl::MutexLock lock(&mutex_);
    if (region >= kFirstSharedRegion || !table_.Retire(region)) {
      return absl::NotFoundError(absl::StrFormat("region %d is not a registered buffer", region));
    }
  }
  region_files_.erase(region);
  CloseRetired(absl::InfiniteDuration());
  return absl::OkStatus();
}

absl::Status Engine::Share(const v1::ShareRequest& request, std::span<const Fd> fds) {
  {
    const absl::MutexLock lock(&mutex_);
    EXPERTD_RETURN_IF_ERROR(table_.CheckFreeToShare(request.region()));
  }
  return Open(request.region(), request.ipc(), fds, request.bytes());
}

absl::Status Engine::Unshare(const v1::UnshareRequest& request, wire::Reply& reply) {
  for (const uint32_t region : request.regions()) {
    {
      const absl::MutexLock lock(&mutex_);
      if (region < kFirstSharedRegion || !table_.Retire(region)) continue;
    }
    if (server_ != nullptr) EXPERTD_RETURN_IF_ERROR(EndOnError(server_->SetRegion(region, {})));
  }
  reply.set_closed(CloseRetired(kClosingPatience));
  return absl::OkStatus();
}

absl::Status Engine::Open(uint32_t region, const v1::IpcHandle& ipc, std::span<const Fd> fds,
                          uint64_t bytes) {
  EXPERTD_ASSIGN_OR_RETURN(const Mapping whole, OpenWhole(device_.backend(), ipc, fds, bytes));
  const auto start = reinterpret_cast<uint64_t>(whole.get());
  const uint64_t size =
      fds.empty() ? Max(device_.backend().Describe(start).end, start) - start : bytes;
  {
    const absl::MutexLock lock(&mutex_);
    if (ipc.offset() > size || bytes > size - ipc.offset()) {
      table_.Retire(whole);
      changes_.Post([this] { CloseRetired(kClosingPatience); });
      return absl::InvalidArgumentError(absl::StrFormat(
          "the buffer of %d bytes passes the end of its allocation of %d", bytes, size));
    }
    table_.Add(region, Mapping(whole, whole.get() + ipc.offset()), bytes);
  }
  if (server_ == nullptr) return absl::OkStatus();
  return EndOnError(server_->SetRegion(region, {start + ipc.offset(), bytes}));
}

bool Engine::CloseRetired(absl::Duration patience) {
  {
    const absl::MutexLock lock(&mutex_);
    if (!table_.has_retired()) return true;
  }
  const auto close = [&] {
    std::vector<RegionTable::Retired> retired;
    {
      const absl::MutexLock lock(&mutex_);
      retired = table_.TakeRetired();
    }
    for (const auto& [region, mapping] : retired) {
      if (server_ != nullptr) EndOnError(server_->SetRegion(region, {})).IgnoreError();
    }
  };
  return BetweenJobs(patience, [&] {
    if (server_ != nullptr) return server_->WhileIdle(patience, close);
    close();
    return true;
  });
}

bool Engine::BetweenJobs(absl::Duration patience, absl::FunctionRef<bool()> change) {
  struct Pause {
    std::atomic<int> running = kLanes;
    Notification begun;
    Notification over;
  };
  const auto pause = std::make_shared<Pause>();
  for (Lane& lane : lanes_) {
    lane.queue.Post([pause] {
      if (--pause->running == 0) pause->begun.Notify();
      pause->over.WaitFor(absl::InfiniteDuration());
    });
  }
  const bool changed = pause->begun.WaitFor(patience) && change();
  pause->over.Notify();
  return changed;
}

absl::Status Engine::StartServer() {
  std::optional<ServeOptions> options = device_.serve_options();
  if (!options) return absl::OkStatus();
  std::vector<Region> regions;
  {
    const absl::MutexLock lock(&mutex_);
    regions.assign(table_.regions().begin(), table_.regions().end());
  }
  if (Transport* transport = network_.transport()) transport->Configure(*options);
  EXPERTD_ASSIGN_OR_RETURN(
      server_, device_.backend().Serve(device_.view(), device_.page().board(), regions, *options));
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
