#include "daemon/supervisor/registry.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "daemon/supervisor/machines/blame.h"
#include "daemon/supervisor/machines/names.h"
#include "proto/convert.h"

namespace expertd {
namespace {

/// A worker's death closes its connection too, and either may be seen first.
constexpr char kLostWorker[] = "ended or closed its connection without leaving";

}  // namespace

Registry::Registry(const Settings& settings, Children& children,
                   const AdoptionSockets& adoption_sockets, Peers* peers, std::string id)
    : host_{settings, children, adoption_sockets, peers == nullptr ? "" : peers->address().host,
            [this](Member& member, pid_t pid, const std::string& how) {
              OnEngineExit(member, pid, how);
            }},
      peers_(peers) {
  site_.set_daemon(std::move(id));
  if (peers != nullptr) site_.set_address(peers->address().ToString());
  site_.set_name(settings.node_name.empty() ? HostName() : settings.node_name);
  watchdog_ = std::thread([this] { Watch(); });
}

Registry::~Registry() {
  if (peers_ != nullptr) peers_->Stop();
  {
    const absl::MutexLock lock(&mutex_);
    destroyed_ = true;
    changed_.SignalAll();
  }
  watchdog_.join();
}

void Registry::AdoptEngines() {
  std::map<std::string, std::pair<wire::SavedGroup, std::vector<Member::Adopted>>> by_table;
  for (AdoptionSockets::AdoptionSocket& adoption_socket : host_.adoption_sockets.ConnectAll()) {
    absl::StatusOr<Member::Adopted> adopted = Member::Adopt(std::move(adoption_socket), host_);
    wire::SavedGroup saved;
    const absl::Status status = adopted.ok() ? adopted->group_file.Read(saved) : adopted.status();
    if (status.ok()) {
      auto& [group, members] = by_table[saved.table().id()];
      group = std::move(saved);
      members.push_back(*std::move(adopted));
    } else if (!absl::IsNotFound(status)) {
      Log(LogLevel::kError, absl::StrCat("cannot adopt an engine: ", status.message()));
    }
  }
  const absl::MutexLock lock(&mutex_);
  for (auto& [id, found] : by_table) {
    auto& [saved, members] = found;
    const std::string& name = saved.table().terms().group();
    for (const Member::Adopted& one : members) by_session_[one.member->session()] = one.member;
    if (saved.table().sites_size() > 1 && peers_ == nullptr) {
      for (const Member::Adopted& one : members) {
        End(*one.member, v1::ABSENCE_WORKER_LOST,
            "was cancelled, as its group spans nodes and the new supervisor has no --peer-listen");
      }
      continue;
    }
    Log(LogLevel::kInfo,
        absl::StrFormat("adopted %d engines of group %s", members.size(), Quoted(name)),
        {{"group", name}, {"event", "adopted"}});
    groups_[name] = std::make_shared<Group>(saved.table(), saved.report().site(), peers_,
                                            std::move(members[0].group_file), events_);
    groups_[name]->Restore(saved, std::move(members));
  }
  changed_.SignalAll();
}

void Registry::Leave(Member& member) {
  {
    const absl::MutexLock lock(&mutex_);
    End(member, v1::ABSENCE_LEFT, "left");
  }
  member.AwaitEngineExit();
  // Remove the group now if it has finished, since the worker may reuse its name at once.
  const absl::MutexLock lock(&mutex_);
  RemoveFinished();
}

void Registry::Disconnect(const Connection& connection) {
  const absl::MutexLock lock(&mutex_);
  for (auto next = by_session_.begin(); next != by_session_.end();) {
    const std::shared_ptr<Member> member = (next++)->second;
    if (&member->connection() == &connection) {
      End(*member, v1::ABSENCE_WORKER_LOST, kLostWorker);
    }
  }
}

absl::Status Registry::Drain(bool drain, bool for_good) {
  const absl::MutexLock lock(&mutex_);
  if (stopping_ && !drain) return absl::FailedPreconditionError("the daemon is stopping");
  draining_ = drain;
  stopping_ |= for_good;
  return absl::OkStatus();
}

bool Registry::draining() const {
  const absl::MutexLock lock(&mutex_);
  return draining_;
}

void Registry::Close() {
  const absl::MutexLock lock(&mutex_);
  closed_ = stopping_ = draining_ = true;
  // Abort all ranks first, so that each reports the shutdown and not the loss of a peer.
  for (const auto& [session, member] : by_session_) member->page().SetAbort(Abort::kCancelled);
  while (!by_session_.empty()) {
    const std::shared_ptr<Member> member = by_session_.begin()->second;
    End(*member, v1::ABSENCE_WORKER_LOST, "was cancelled, as the daemon is stopping");
  }
}

absl::StatusOr<std::shared_ptr<Member>> Registry::Find(const std::string& session) const {
  const absl::MutexLock lock(&mutex_);
  if (const auto found = by_session_.find(session); found != by_session_.end())
    return found->second;
  if (closed_) return CheckOpen();
  return absl::UnauthenticatedError(
      "`session` is unknown: it is not from Join, or its rank has left, or the connection that "
      "joined has closed");
}

absl::StatusOr<std::shared_ptr<Group>> Registry::FindGroup(const std::string& name) const {
  const absl::MutexLock lock(&mutex_);
  if (const auto found = groups_.find(name); found != groups_.end()) return found->second;
  // gRPC limits the length of a status message.
  const std::string quoted = Quoted(name.substr(0, 256));
  if (!forming_.contains(name)) return absl::NotFoundError("there is no group " + quoted);
  return absl::FailedPreconditionError("group " + quoted +
                                       " still waits for some of its ranks to join");
}

std::vector<std::shared_ptr<Member>> Registry::Members() const {
  const absl::MutexLock lock(&mutex_);
  std::vector<std::shared_ptr<Member>> members;
  members.reserve(by_session_.size());
  for (const auto& [session, member] : by_session_) members.push_back(member);
  return members;
}

std::vector<v1::GroupStatus> Registry::Describe() const {
  const absl::MutexLock lock(&mutex_);
  std::map<std::string, v1::GroupStatus> by_name;
  for (const auto& [name, forming] : forming_) {
    const JoinPlan& terms = forming.pending.terms();
    v1::GroupStatus& status = by_name[name];
    status.set_name(name);
    status.set_backend(terms.request.backend());
    *status.mutable_layout() = ToProto(terms.layout);
    for (int rank = 0; rank < terms.layout.ranks; ++rank) {
      status.add_ranks()->set_rank(rank);
      status.mutable_ranks(rank)->set_state(v1::RANK_STATE_MISSING);
    }
    for (const auto& [rank, member] : forming.members) {
      member->Describe(*status.mutable_ranks(rank));
      status.mutable_ranks(rank)->set_state(v1::RANK_STATE_JOINING);
      for (int lane = 0; lane < kLanes; ++lane) status.mutable_ranks(rank)->add_lanes();
    }
  }
  for (const auto& [name, group] : groups_) by_name[name] = group->Describe();
  std::vector<v1::GroupStatus> groups;
  groups.reserve(by_name.size());
  for (auto& [name, status] : by_name) groups.push_back(std::move(status));
  return groups;
}

absl::StatusOr<v1::WhyResponse> Registry::Why(const std::string& group) const {
  const absl::StatusOr<std::shared_ptr<Group>> found = FindGroup(group);
  if (found.ok()) return (*found)->Why();
  for (const v1::GroupStatus& forming : Describe()) {
    if (forming.name() != group) continue;
    v1::WhyResponse response;
    *response.mutable_group() = forming;
    for (const v1::RankStatus& rank : forming.ranks()) {
      if (rank.state() != v1::RANK_STATE_MISSING) continue;
      v1::Culprit& culprit = *response.add_culprits();
      culprit.set_rank(rank.rank());
      culprit.set_reason("it has not joined on this node");
    }
    return response;
  }
  return found.status();
}

absl::Status Registry::SetTimeout(const std::string& group, absl::Duration timeout) const {
  EXPERTD_ASSIGN_OR_RETURN(const auto found, FindGroup(group));
  if (timeout < absl::Milliseconds(1))
    return absl::InvalidArgumentError("a timeout must be at least 1ms");
  found->SetTimeout(timeout);
  return absl::OkStatus();
}

absl::Status Registry::Mask(const std::string& group, int rank) const {
  EXPERTD_ASSIGN_OR_RETURN(const auto found, FindGroup(group));
  return found->Bar(rank, true);
}

absl::Status Registry::Unmask(const std::string& group, int rank) const {
  EXPERTD_ASSIGN_OR_RETURN(const auto found, FindGroup(group));
  return found->Bar(rank, false);
}

std::shared_ptr<Group> Registry::GroupOf(const Member& member) const {
  const auto found = groups_.find(member.plan().request.group());
  return found != groups_.end() && found->second->Holds(member) ? found->second : nullptr;
}

void Registry::End(Member& member, v1::Absence absence, const std::string& reason) {
  const auto held = by_session_.extract(member.session());
  if (held.empty()) return;
  const LogLevel level = absence == v1::ABSENCE_LEFT        ? LogLevel::kInfo
                         : absence == v1::ABSENCE_WITHDRAWN ? LogLevel::kDebug
                                                            : LogLevel::kWarning;
  Log(level, absl::StrFormat("%s (pid %d) %s", member.name(), member.connection().peer.pid, reason),
      {{"group", member.plan().request.group()}, {"rank", member.rank()}, {"event", "left"}});
  member.Cancel(/*by_worker=*/absence != v1::ABSENCE_WORKER_LOST);
  if (const std::shared_ptr<Group> group = GroupOf(member)) {
    const auto retire = [group, leaver = held.mapped(), absence, reason] {
      group->Retire(*leaver, absence, reason);
    };
    group->spans() ? background_.Start(retire) : retire();
  } else {
    member.Dismiss();
    if (const auto forming = forming_.find(member.plan().request.group());
        forming != forming_.end()) {
      forming->second.pending.Remove(member.rank(), reason);
      forming->second.members.erase(member.rank());
      if (forming->second.members.empty()) forming_.erase(forming);
    }
  }
  RemoveFinished();
  changed_.SignalAll();
}

void Registry::OnEngineExit(Member& member, pid_t pid, const std::string& how) {
  const absl::MutexLock lock(&mutex_);
  Log(member.cancelled() ? LogLevel::kDebug : LogLevel::kError,
      absl::StrFormat("the engine of %s (pid %d) %s", member.name(), pid, how),
      {{"group", member.plan().request.group()},
       {"rank", member.rank()},
       {"event", "engine_ended"}});
  const std::shared_ptr<Group> group = GroupOf(member);
  const bool revive = group != nullptr && group->LoseEngine(member);
  member.MarkEngineExited();
  if (revive) {
    background_.Start([group, lost = member.shared_from_this()] {
      const absl::Status status = group->Revive(*lost);
      if (status.ok() || lost->cancelled()) return;
      Log(LogLevel::kError,
          absl::StrCat("cannot restart the engine of ", lost->name(), ": ", status.message()));
    });
  }
  RemoveFinished();
  changed_.SignalAll();
}

void Registry::RemoveFinished() {
  std::erase_if(groups_, [](const auto& group) { return group.second->Finished(); });
}

void Registry::Watch() {
  for (absl::Duration pause; const auto groups = AwaitTick(pause);) {
    pause = kIdleTick;
    for (const std::shared_ptr<Group>& group : *groups) pause = std::min(pause, group->Tick());
  }
}

std::optional<std::vector<std::shared_ptr<Group>>> Registry::AwaitTick(absl::Duration pause) {
  const absl::MutexLock lock(&mutex_);
  RemoveFinished();
  background_.Tidy();
  const bool idle = groups_.empty() && forming_.empty() && background_.empty();
  if (!destroyed_) changed_.WaitFor(mutex_, idle ? absl::InfiniteDuration() : pause);
  if (destroyed_) return std::nullopt;
  for (auto next = by_session_.begin(); next != by_session_.end();) {
    const std::shared_ptr<Member> member = (next++)->second;
    if (member->WorkerHasDied()) End(*member, v1::ABSENCE_WORKER_LOST, kLostWorker);
  }
  std::vector<std::shared_ptr<Group>> groups;
  groups.reserve(groups_.size());
  for (const auto& [name, group] : groups_) groups.push_back(group);
  return groups;
}

}  // namespace expertd
