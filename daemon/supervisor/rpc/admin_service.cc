#include "daemon/supervisor/rpc/admin_service.h"

#include <unistd.h>

#include <algorithm>
#include <functional>
#include <tuple>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "daemon/admin/activity.h"
#include "daemon/admin/trace.h"
#include "kernels/abi/atomics.h"
#include "proto/channel.h"

namespace expertd {
namespace {

/// gRPC limits the length of a status message, and nobody may fill the log with one name.
std::string Abridged(const std::string& group) { return group.substr(0, 256); }
std::string Named(const std::string& group) { return "group " + Quoted(Abridged(group)); }

/// Clients take UNAVAILABLE and DEADLINE_EXCEEDED to mean that this daemon has not answered.
grpc::Status Answer(const absl::Status& status) {
  const bool misleads = absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status);
  return ToGrpc(misleads ? absl::AbortedError(status.message()) : status);
}

absl::StatusOr<std::string> NameOfOnly(const std::vector<v1::GroupStatus>& groups) {
  constexpr size_t kMaxNamed = 8;
  if (groups.empty()) return absl::NotFoundError("the daemon has no group");
  if (groups.size() == 1) return groups[0].name();
  std::string message = absl::StrCat("the daemon has ", groups.size(), " groups; name one");
  for (size_t i = 0; i < std::min(groups.size(), kMaxNamed); ++i)
    absl::StrAppend(&message, i == 0 ? ": " : ", ", Quoted(groups[i].name()));
  return absl::InvalidArgumentError(groups.size() > kMaxNamed ? message + ", ..." : message);
}

/// Each follower has a thread, which looks this often whether its caller has gone.
constexpr int kMaxFollowers = 64;
constexpr absl::Duration kFollowerLook = absl::Seconds(5);

grpc::Status SendEvents(EventLog& log, const grpc::ServerContext& context,
                        const v1::EventsRequest& request,
                        grpc::ServerWriter<v1::EventsResponse>& writer) {
  const bool follows = !request.no_follow();
  uint64_t position = request.has_after() ? request.after() : log.last();
  v1::EventsResponse response;
  if (follows)
    *response.add_events() = MarkPosition(v1::EVENT_KIND_FOLLOWING, position, "events follow");
  while (!context.IsCancelled() && (response.events().empty() || writer.Write(response))) {
    response.Clear();
    const bool closed = log.closed();
    std::vector<v1::Event> batch =
        log.Read(position, follows ? kFollowerLook : absl::ZeroDuration());
    if (batch.empty() && !follows) return grpc::Status::OK;
    if (batch.empty() && closed) return {grpc::UNAVAILABLE, "the daemon has stopped"};
    for (v1::Event& event : batch) {
      position = event.sequence();
      if (request.group().empty() || event.group().empty() || event.group() == request.group())
        *response.add_events() = std::move(event);
    }
  }
  return grpc::Status::CANCELLED;
}

}  // namespace

absl::Status Admin::Start() {
  const NodeView node = {.groups = [this] { return registry_.Describe(); },
                         .ranks = [this] { return *Ranks(""); },
                         .draining = [this] { return registry_.draining(); },
                         .reload_refused = [this] { return !reload_error().empty(); }};
  if (!settings_.trace_dir.empty()) {
    EXPERTD_ASSIGN_OR_RETURN(trace_files_, TraceFiles::Start(settings_.trace_dir, node));
  }
  if (!settings_.metrics.empty()) {
    EXPERTD_ASSIGN_OR_RETURN(
        metrics_, MetricsServer::Bind(settings_.metrics, state_file_.state().metrics_port));
    metrics_->Serve(node);
    Log(LogLevel::kInfo, absl::StrCat("metrics are at http://", metrics_->address(), "/metrics"));
  }
  return absl::OkStatus();
}

void Admin::SetReloadError(absl::string_view error) {
  const absl::MutexLock lock(&mutex_);
  reload_error_ = std::string(error);
  // It may quote a file that is not text, and Protobuf refuses what is not UTF-8.
  std::ranges::replace_if(reload_error_, std::not_fn(absl::ascii_isascii), '?');
}

std::string Admin::reload_error() const {
  const absl::MutexLock lock(&mutex_);
  return reload_error_;
}

absl::Duration Admin::uptime() const {
  return absl::FromChrono(std::chrono::steady_clock::now() - started_);
}

absl::StatusOr<std::vector<v1::GroupStatus>> Admin::Groups(const std::string& name) const {
  std::vector<v1::GroupStatus> groups = registry_.Describe();
  if (name.empty()) return groups;
  std::erase_if(groups, [&](const v1::GroupStatus& group) { return group.name() != name; });
  if (groups.empty()) return absl::NotFoundError("there is no " + Named(name));
  return groups;
}

absl::StatusOr<std::vector<RankBoard>> Admin::Ranks(const std::string& group) const {
  std::vector<RankBoard> ranks;
  for (const std::shared_ptr<Member>& member : registry_.Members()) {
    const JoinPlan& plan = member->plan();
    Board& board = member->page().board();
    // Nothing has been copied for a rank that is still joining.
    if ((!group.empty() && plan.request.group() != group) || LoadRelaxed(board.copy.version) == 0)
      continue;
    v1::RankStatus status;
    member->Describe(status);
    ranks.push_back({.group = plan.request.group(),
                     .rank = plan.rank(),
                     .ranks = plan.request.ranks(),
                     .device = status.device(),
                     .has_engine = !member->engine_exited(),
                     .board = std::shared_ptr<Board>(member, &board)});
  }
  if (ranks.empty() && !group.empty()) EXPERTD_RETURN_IF_ERROR(Groups(group).status());
  std::ranges::sort(ranks, {},
                    [](const RankBoard& rank) { return std::tie(rank.group, rank.rank); });
  return ranks;
}

int Admin::CountFollower(uid_t uid, int change) {
  const absl::MutexLock lock(&mutex_);
  return followers_[uid] += change;
}

grpc::Status AdminService::Status(grpc::ServerContext* /*context*/,
                                  const v1::StatusRequest* request, v1::StatusResponse* response) {
  absl::StatusOr<std::vector<v1::GroupStatus>> groups = admin_.Groups(request->group());
  if (!groups.ok()) return Answer(groups.status());
  for (v1::GroupStatus& group : *groups) *response->add_groups() = std::move(group);
  response->set_version(EXPERTD_VERSION);
  response->set_protocol_version(kProtocolVersion);
  response->set_pid(getpid());
  response->set_uptime_ms(absl::ToInt64Milliseconds(admin_.uptime()));
  response->set_draining(registry_.draining());
  response->set_node(registry_.node_name());
  response->set_peer_address(registry_.peer_address());
  response->set_reload_error(admin_.reload_error());
  if (admin_.metrics_ != nullptr) response->set_metrics_address(admin_.metrics_->address());
  return grpc::Status::OK;
}

grpc::Status AdminService::Why(grpc::ServerContext* /*context*/, const v1::WhyRequest* request,
                               v1::WhyResponse* response) {
  const absl::StatusOr<std::string> name =
      request->group().empty() ? NameOfOnly(registry_.Describe()) : request->group();
  absl::StatusOr<v1::WhyResponse> why = name.ok() ? registry_.Why(*name) : name.status();
  if (why.ok()) response->Swap(&*why);
  return Answer(why.status());
}

grpc::Status AdminService::Activity(grpc::ServerContext* /*context*/,
                                    const v1::ActivityRequest* request,
                                    v1::ActivityResponse* response) {
  // Engines copy at once, and only stuck ones make the call last.
  const absl::Duration now = admin_.uptime();
  const absl::StatusOr<std::vector<RankBoard>> ranks = admin_.Ranks(request->group());
  if (!ranks.ok()) return Answer(ranks.status());
  *response = GatherActivity(*ranks);
  response->set_uptime_us(absl::ToInt64Microseconds(now));
  return grpc::Status::OK;
}

grpc::Status AdminService::Trace(grpc::ServerContext* /*context*/, const v1::TraceRequest* request,
                                 grpc::ServerWriter<v1::TraceResponse>* writer) {
  const absl::StatusOr<std::vector<RankBoard>> ranks = admin_.Ranks(request->group());
  if (!ranks.ok()) return Answer(ranks.status());
  WriteTrace(*ranks, [writer](absl::string_view piece) {
    v1::TraceResponse response;
    response.set_piece(std::string(piece));
    return writer->Write(response);
  });
  return grpc::Status::OK;
}

grpc::Status AdminService::Events(grpc::ServerContext* context, const v1::EventsRequest* request,
                                  grpc::ServerWriter<v1::EventsResponse>* writer) {
  const uid_t uid = caller_.uid;
  const grpc::Status status =
      admin_.CountFollower(uid, 1) <= kMaxFollowers
          ? SendEvents(registry_.events(), *context, *request, *writer)
          : grpc::Status(grpc::RESOURCE_EXHAUSTED,
                         absl::StrFormat("uid %d follows this daemon's events %d times already",
                                         uid, kMaxFollowers));
  admin_.CountFollower(uid, -1);
  return status;
}

grpc::Status AdminService::Change(grpc::ServerContext& context, const std::string& what,
                                  LogFields fields, absl::FunctionRef<absl::Status()> change) {
  if (context.IsCancelled()) return grpc::Status::CANCELLED;
  const uid_t uid = caller_.uid;
  const bool permitted = std::ranges::count(admin_.settings_.admin_uids, uid) != 0;
  const absl::Status status =
      permitted ? change()
                : absl::PermissionDeniedError(absl::StrFormat(
                      "uid %d may look but not change; run this as a user of expertd's --admin-uid",
                      uid));
  fields.insert(fields.end(), {{"event", "admin"}, {"uid", int64_t{uid}}});
  const std::string line = absl::StrFormat("uid %d (pid %d) asked to %s: %s", uid, caller_.pid,
                                           what, status.ok() ? "done" : status.message());
  if (permitted) {
    Log(status.ok() ? LogLevel::kInfo : LogLevel::kWarning, line, fields);
  } else {
    admin_.denials_.Log(LogLevel::kWarning, line, fields);
  }
  return Answer(status);
}

grpc::Status AdminService::SetTimeout(grpc::ServerContext* context,
                                      const v1::SetTimeoutRequest* request,
                                      v1::SetTimeoutResponse* /*response*/) {
  const std::string& group = request->group();
  const absl::Duration timeout = absl::Milliseconds(request->timeout_ms());
  return Change(
      *context,
      absl::StrCat("set the timeout of ", Named(group), " to ", absl::FormatDuration(timeout)),
      {{"group", Abridged(group)}}, [&] { return registry_.SetTimeout(group, timeout); });
}

grpc::Status AdminService::Mask(grpc::ServerContext* context, const v1::MaskRequest* request,
                                v1::MaskResponse* /*response*/) {
  const std::string& group = request->group();
  return Change(*context, absl::StrCat("mask rank ", request->rank(), " of ", Named(group)),
                {{"group", Abridged(group)}, {"rank", request->rank()}},
                [&] { return registry_.Mask(group, request->rank()); });
}

grpc::Status AdminService::Unmask(grpc::ServerContext* context, const v1::UnmaskRequest* request,
                                  v1::UnmaskResponse* /*response*/) {
  const std::string& group = request->group();
  return Change(*context, absl::StrCat("unmask rank ", request->rank(), " of ", Named(group)),
                {{"group", Abridged(group)}, {"rank", request->rank()}},
                [&] { return registry_.Unmask(group, request->rank()); });
}

grpc::Status AdminService::Drain(grpc::ServerContext* context, const v1::DrainRequest* request,
                                 v1::DrainResponse* /*response*/) {
  return Change(*context, request->cancel() ? "accept joins again" : "drain", {}, [&] {
    absl::Status status;
    // The file's lock keeps it in step with the registry when two callers race.
    admin_.state_file_.Update([&](StateFile::State& state) {
      status = registry_.Drain(!request->cancel());
      if (status.ok()) state.drained = !request->cancel();
    });
    return status;
  });
}

}  // namespace expertd
