// How a member comes to be, and how its engine starts, meets, is replaced and ends.

#include <sys/socket.h>

#include <cerrno>

#include "absl/strings/str_format.h"
#include "daemon/common/process.h"
#include "daemon/common/secret.h"
#include "daemon/supervisor/engines/member.h"
#include "daemon/supervisor/machines/names.h"
#include "proto/convert.h"
#include "proto/lifeline.h"

namespace expertd {
namespace {

/// For a device that hangs. The join's own timeout is for peers, and may be far shorter than it
/// takes to create a CUDA context.
constexpr absl::Duration kStartLimit = absl::Minutes(2);
constexpr absl::Duration kAdoptLimit = absl::Seconds(2);

wire::Open OpenRequest(const JoinPlan& plan, const EngineHost& host) {
  wire::Open open;
  *open.mutable_join() = plan.asked;
  const auto& options = host.settings.transport_options;
  open.mutable_transport_options()->insert(options.begin(), options.end());
  open.set_host(host.address);
  open.set_adopt_within_ms(absl::ToInt64Milliseconds(host.settings.adopt_within));
  open.set_probe(!plan.asked.rendezvous().empty());
  return open;
}

}  // namespace

struct Member::Parts {
  JoinPlan plan;
  std::string session;
  std::shared_ptr<const Connection> connection;
  Fd board_file;
  BoardPage page;
  Ledger ledger;
  wire::SavedMember saved;
};

Member::Member(Parts parts, const EngineHost& host)
    : host_(host),
      plan_(std::move(parts.plan)),
      name_(RankOfGroup(plan_.rank(), plan_.request.group())),
      session_(std::move(parts.session)),
      connection_(std::move(parts.connection)),
      adopted_(!parts.saved.session().empty()),
      worker_(OpenProcess(connection_->peer.pid)),
      board_file_(std::make_shared<Fd>(std::move(parts.board_file))),
      page_(std::move(parts.page)),
      maps_(adopted_ && plan_.request.protocol_version() != 0),
      ledger_(std::move(parts.ledger)),
      saved_(std::move(parts.saved)),
      settled_(plan_) {}

absl::StatusOr<std::shared_ptr<Member>> Member::Create(JoinPlan plan,
                                                       std::shared_ptr<const Connection> connection,
                                                       const EngineHost& host) {
  EXPERTD_ASSIGN_OR_RETURN(std::string session, NewSecret());
  EXPERTD_ASSIGN_OR_RETURN(Fd board_file, BoardPage::CreateFile());
  EXPERTD_ASSIGN_OR_RETURN(BoardPage page, BoardPage::Map(board_file.get()));
  EXPERTD_ASSIGN_OR_RETURN(Ledger ledger, Ledger::Create());
  page.SetTimeout(plan.timeout());
  wire::SavedMember saved;
  saved.set_protocol_version(kProtocolVersion);
  *saved.mutable_open() = OpenRequest(plan, host);
  saved.set_pid(connection->peer.pid);
  saved.set_uid(connection->peer.uid);
  std::shared_ptr<Member> member(
      new Member({std::move(plan), std::move(session), std::move(connection), std::move(board_file),
                  std::move(page), std::move(ledger), std::move(saved)},
                 host));
  EXPERTD_RETURN_IF_ERROR(member->StartEngine());
  return member;
}

absl::StatusOr<Member::Adopted> Member::Adopt(Doors::Door door, const EngineHost& host) {
  const auto process = std::make_shared<EngineProcess>(std::move(door.socket), "an adopted rank");
  process->door.name = door.name;
  wire::Request request;
  request.mutable_adopt();
  EXPERTD_ASSIGN_OR_RETURN(auto answer, process->client.Call(request, {}, kAdoptLimit));
  std::vector<Fd>& fds = answer.fds;
  if (fds.size() < 4) return absl::InternalError("an engine has sent too few descriptors");
  process->pid = answer.reply.pid();
  Ledger ledger(std::move(fds[1]));
  wire::SavedMember saved;
  if (!ledger.Read(saved).ok() || saved.session().empty()) {
    process->client.Close();
    host.doors.Remove(door.name);
    absl::Status watched = host.children.Adopt(process->pid, [process](const std::string&) {});
    host.children.Dismiss(process->pid);
    return watched.ok() ? absl::NotFoundError("an engine had no member") : watched;
  }
  if (saved.protocol_version() != kProtocolVersion) {
    return absl::FailedPreconditionError(
        absl::StrFormat("engine %d has protocol version %d, and this supervisor has version %d",
                        process->pid, saved.protocol_version(), kProtocolVersion));
  }

  EXPERTD_ASSIGN_OR_RETURN(JoinPlan plan, SettleJoin(saved.open().join()));
  EXPERTD_ASSIGN_OR_RETURN(BoardPage page, BoardPage::Map(fds[0].get()));
  const std::shared_ptr<Member> member(
      new Member({std::move(plan), saved.session(),
                  std::make_shared<Connection>(ucred{.pid = saved.pid(), .uid = saved.uid()}),
                  std::move(fds[0]), std::move(page), std::move(ledger), saved},
                 host));
  {
    const absl::MutexLock lock(&member->mutex_);
    Heap::Ranges buffers;
    for (int i = 0; i + 1 < saved.buffers_size(); i += 2)
      buffers[saved.buffers(i)] = saved.buffers(i + 1);
    EXPERTD_RETURN_IF_ERROR(member->TakeTerms(saved.settle(), std::move(buffers)));
    for (const wire::Region& region : saved.regions()) {
      Registered& kept = member->registered_[region.number()] = {region.memory()};
      request.set_lend_region(region.number());
      if (auto lent = process->client.Call(request, {}, kAdoptLimit);
          lent.ok() && !lent->fds.empty()) {
        kept.file = std::make_shared<Fd>(std::move(lent->fds[0]));
      }
    }
    const absl::MutexLock engine_lock(&member->engine_mutex_);
    member->engine_ = process;
  }
  EXPERTD_RETURN_IF_ERROR(host.children.Adopt(process->pid, member->ExitHandler(process)));
  const auto& starts = saved.settle().node_starts();
  return Adopted{member,
                 Ledger(std::move(fds[2])),
                 {std::make_move_iterator(fds.begin() + 3), std::make_move_iterator(fds.end())},
                 *std::prev(std::ranges::upper_bound(starts, member->rank()))};
}

std::shared_ptr<EngineProcess> Member::engine() const {
  const absl::MutexLock lock(&engine_mutex_);
  return engine_;
}

absl::Status Member::StartEngine() {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) {
    return absl::ErrnoToStatus(errno, "cannot create a socket for an engine");
  }
  const auto process = std::make_shared<EngineProcess>(Fd(ends[0]), name_);
  const Fd theirs(ends[1]);
  const absl::MutexLock lock(&engine_mutex_);
  if (cancelled_) return absl::CancelledError(name_ + " has left");
  if (host_.settings.adopt_within > absl::ZeroDuration()) {
    EXPERTD_ASSIGN_OR_RETURN(process->door, host_.doors.Create());
  }
  const absl::StatusOr<pid_t> pid = host_.children.Spawn(theirs.get(), ExitHandler(process));
  if (!pid.ok()) {
    host_.doors.Remove(process->door.name);
    return pid.status();
  }
  process->pid = *pid;
  engine_ = process;
  return absl::OkStatus();
}

Children::OnExit Member::ExitHandler(const std::shared_ptr<EngineProcess>& process) {
  return [self = shared_from_this(), process](const std::string& how) {
    const pid_t pid = self->engine_pid();
    self->page_.SetAbort(Abort::kEngineLost);
    self->host_.doors.Remove(process->door.name);
    self->host_.on_exit(*self, pid, how);
  };
}

absl::StatusOr<wire::Opened> Member::Open() {
  wire::Request request;
  {
    const absl::MutexLock lock(&mutex_);
    *request.mutable_open() = saved_.open();
    // A later engine takes the same device, and the transport is chosen by then.
    saved_.mutable_open()->set_probe(false);
  }
  const std::shared_ptr<EngineProcess> process = engine();
  const Fd door = std::move(process->door.socket);
  std::vector<int> fds = {board_file_->get(), ledger_.fd()};
  if (door.valid()) fds.push_back(door.get());
  EXPERTD_ASSIGN_OR_RETURN(auto answer, process->client.Call(std::move(request), fds, kStartLimit));
  const absl::MutexLock lock(&mutex_);
  *saved_.mutable_opened() = answer.reply.opened();
  return answer.reply.opened();
}

absl::Status Member::TakeTerms(const wire::Settle& terms, Heap::Ranges buffers) {
  EXPERTD_ASSIGN_OR_RETURN(settled_,
                           SettleJoin(plan_.asked, terms.layout().nodes(), terms.transport()));
  heap_ = Heap(settled_.layout.heap_bytes, std::move(buffers));
  *saved_.mutable_settle() = terms;
  saved_.mutable_settle()->set_create(false);
  return absl::OkStatus();
}

absl::StatusOr<Fd> Member::Settle(const wire::Settle& terms) {
  wire::Request request;
  *request.mutable_settle() = terms;
  {
    const absl::MutexLock lock(&mutex_);
    EXPERTD_RETURN_IF_ERROR(TakeTerms(terms, heap_.buffers()));
    request.mutable_settle()->set_serves(settled_.request.placement() == v1::PLACEMENT_DAEMON);
  }
  EXPERTD_ASSIGN_OR_RETURN(auto answer, engine()->client.Call(std::move(request), {}, kStartLimit));
  return answer.fds.empty() ? Fd() : std::move(answer.fds[0]);
}

absl::Status Member::Map(const NodeFiles& files) {
  wire::Request request;
  request.mutable_map();
  std::vector<int> fds = Numbers(files.windows);
  fds.insert(fds.begin(), files.ledger);
  return engine()->client.Call(std::move(request), fds, kStartLimit).status();
}

absl::StatusOr<std::string> Member::Prepare(const v1::Epoch& epoch, absl::Duration limit) {
  wire::Request request;
  *request.mutable_prepare()->mutable_epoch() = epoch;
  EXPERTD_ASSIGN_OR_RETURN(auto answer, engine()->client.Call(std::move(request), {}, limit));
  return std::move(*answer.reply.mutable_card());
}

absl::Status Member::Connect(std::vector<std::string> cards, absl::Duration limit) {
  wire::Request request;
  wire::Connect& connect = *request.mutable_connect();
  for (std::string& card : cards) connect.add_cards(std::move(card));
  // The transport's own error says more than that the engine is late.
  connect.set_patience_ms(absl::ToInt64Milliseconds(limit / 2));
  EXPERTD_ASSIGN_OR_RETURN(const auto answer, engine()->client.Call(std::move(request), {}, limit));
  const absl::MutexLock lock(&mutex_);
  saved_.set_link(answer.reply.link());
  return absl::OkStatus();
}

absl::Status Member::Enter(const SharedFds& windows, v1::JoinResponse& response) {
  if (plan_.request.protocol_version() != 0) {
    SharedFds fds = windows;
    fds.push_back(board_file_);
    EXPERTD_ASSIGN_OR_RETURN(*response.mutable_fd_token(), fd_tokens_.Offer(std::move(fds)));
    maps_ = true;
  }
  response.set_session(session_);
  response.set_timeout_ms(absl::ToInt64Milliseconds(page_.timeout()));
  const absl::MutexLock lock(&mutex_);
  *response.mutable_layout() = ToProto(settled_.layout);
  response.set_placement(settled_.request.placement());
  response.set_placement_reason(settled_.placement_reason);
  response.set_sms(saved_.opened().sms());
  if (!cancelled_) saved_.set_session(session_);
  Save();
  return absl::OkStatus();
}

absl::Status Member::Rest(absl::Duration limit) {
  wire::Request request;
  request.mutable_rest();
  return engine()->client.Call(std::move(request), {}, limit).status();
}

absl::StatusOr<bool> Member::Revive(const NodeFiles& files) {
  const absl::MutexLock revival(&revival_);
  if (!engine_exited()) return false;
  EXPERTD_RETURN_IF_ERROR(StartEngine());
  const auto restore = [&]() -> absl::Status {
    EXPERTD_RETURN_IF_ERROR(Open().status());
    absl::ReleasableMutexLock lock(&mutex_);
    const wire::Settle terms = saved_.settle();
    const std::map<uint32_t, Registered> regions = registered_;
    lock.Release();
    EXPERTD_RETURN_IF_ERROR(Settle(terms).status());
    EXPERTD_RETURN_IF_ERROR(Map(files));
    for (const auto& [number, memory] : regions) {
      EXPERTD_RETURN_IF_ERROR(AddRegion(memory, number).status());
    }
    return absl::OkStatus();
  };
  if (absl::Status status = restore(); !status.ok()) {
    Dismiss();
    return status;
  }
  return true;
}

void Member::Cancel(bool unmapped) {
  cancelled_ = true;
  if (unmapped) maps_ = false;
  page_.SetAbort(Abort::kCancelled);
  fd_tokens_.Clear();
  // The successor of a daemon that is stopping must not wait for this engine.
  host_.doors.Remove(engine()->door.name);
  const absl::MutexLock lock(&mutex_);
  saved_.clear_session();
  Save();
}

void Member::Dismiss() {
  const std::shared_ptr<EngineProcess> process = engine();
  process->client.Close();
  if (!process->exited.HasBeenNotified()) host_.children.Dismiss(process->pid);
}

bool Member::WorkerLives() const {
  if (connection_->peer.pid != 0) return !HasEnded(worker_);
  return !maps_ || IsHeld(board_file_->get(), Lifeline::kWorker);
}

bool Member::Departing() const { return cancelled_ || connection_->closed || !WorkerLives(); }

bool Member::Harmless() const { return engine_exited() && !(maps_ && WorkerLives()); }

}  // namespace expertd
