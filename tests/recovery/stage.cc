#include "tests/recovery/stage.h"

#include <sys/mman.h>

#include <csignal>
#include <cstdlib>
#include <new>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "tests/daemon/stub.h"
#include "tests/support/eventually.h"

namespace expertd::test {
namespace {

/// A failure's cause is at the start of a log, and what has come of it at the end.
std::string Abridged(const std::string& text) {
  constexpr size_t kHead = 12'000;
  constexpr size_t kTail = 3000;
  if (text.size() <= kHead + kTail) return text;
  return absl::StrCat(text.substr(0, kHead), "\n[...]\n", text.substr(text.size() - kTail));
}

std::string Describe(const Actor& actor) {
  return absl::StrFormat(
      "pid %d, %s, %s; %d steps, %d since reset %d, the last without %#x; %d wrong; order %d",
      actor.pid(), IsRunning(actor.pid()) ? "alive" : "dead",
      actor->joined_ns != 0 ? "joined" : "not joined", actor->steps.load(),
      actor->steps_of_epoch.load(), actor->resets.load(), actor->missing.load(),
      actor->wrong.load(), static_cast<int>(actor->order.load()));
}

}  // namespace

bool Soon(const std::function<bool()>& condition) {
  return Eventually(condition, absl::Minutes(1));
}

Actor::Actor(const std::function<void(Script&)>& set_up)
    : file_(memfd_create("script", MFD_CLOEXEC)) {
  if (ftruncate(file_.get(), sizeof(Script)) != 0) throw std::bad_alloc();
  script_ = new (mmap(nullptr, sizeof(Script), PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), 0))
      Script{};
  set_up(*script_);
  program_ = std::make_unique<Program>(std::vector{
      ProgramPath("recovery_worker"), absl::StrFormat("/proc/%d/fd/%d", getpid(), file_.get())});
}

Actor::~Actor() { munmap(script_, sizeof(Script)); }

void Actor::Signal(int number) const {
  if (pid() > 0) kill(pid(), number);
}

void Actor::Tell(Script::Order order, int64_t argument) const {
  script_->argument = argument;
  script_->order = order;
}

absl::Status Actor::AwaitError() const {
  if (!Soon([this] { return script_->errors != 0; })) return absl::OkStatus();
  return {static_cast<absl::StatusCode>(script_->code.load()), script_->message};
}

absl::StatusOr<std::unique_ptr<Stage>> Stage::Start(const StageOptions& options) {
  std::unique_ptr<Stage> stage(new Stage(options));
  EXPERTD_ASSIGN_OR_RETURN(stage->cluster_, Cluster::Start(options.nodes, options.cluster));
  stage->actors_.resize(static_cast<size_t>(options.nodes) * options.ranks_each);
  for (int rank = 0; rank < stage->ranks(); ++rank) stage->Cast(rank);
  for (const std::unique_ptr<Actor>& actor : stage->actors_) {
    Soon([&] { return (*actor)->joined_ns != 0 || (*actor)->errors != 0; });
    if ((*actor)->joined_ns == 0)
      return absl::InternalError("a worker has not joined\n" + stage->Log());
  }
  // A short timeout must not have to cover the start of workers.
  EXPERTD_RETURN_IF_ERROR(stage->SetTimeout(options.timeout));
  return stage;
}

absl::Status Stage::SetTimeout(absl::Duration timeout) const {
  v1::SetTimeoutRequest request;
  request.set_group("g");
  request.set_timeout_ms(absl::ToInt64Milliseconds(timeout));
  EXPERTD_RETURN_IF_ERROR(Stub(cluster_->node(0).socket()).Call(request).status());
  for (int rank = 0; rank < ranks(); ++rank) {
    if (Soon([&] { return Group(node_of(rank)).ranks(rank).timeout_ms() == request.timeout_ms(); }))
      continue;
    return absl::InternalError(absl::StrCat("the timeout has not reached rank ", rank));
  }
  return absl::OkStatus();
}

void Stage::Cast(int rank) {
  if (actors_[rank] != nullptr && (*actors_[rank])->wrong != 0) {
    wrong_before_ += (*actors_[rank])->wrong;
    Mark(absl::StrCat("replace rank ", rank, ", which has said:\n",
                      Abridged(actors_[rank]->program().Output())));
  }
  actors_[rank] = nullptr;
  actors_[rank] = std::make_unique<Actor>([&](Script& script) {
    cluster_->node(node_of(rank)).socket().copy(script.socket, sizeof script.socket - 1);
    script.options = {.rank = rank,
                      .ranks = ranks(),
                      .backend = options_.backend,
                      .placement = options_.placement,
                      .sms = 2,
                      .slot_bytes = 64 << 10,
                      .heap_bytes = 1 << 20,
                      .timeout_ms = 60'000,
                      .policy = options_.policy,
                      .pipe_bytes = 256,
                      .regroup_ms = absl::ToInt64Milliseconds(options_.regroup)};
    script.recovers = options_.recovers;
    script.step_limit = options_.steps ? INT64_MAX : 0;
    script.pause_ms = 5;
  });
}

absl::Status Stage::AwaitSteps(uint64_t without) {
  constexpr int kSteps = 3;
  std::vector<int64_t> since(ranks(), -1);
  int laggard = 0;
  const bool reached = Soon([&] {
    laggard = -1;
    for (int rank = 0; rank < ranks(); ++rank) {
      if ((without & Bit(rank)) != 0) continue;
      const Actor& actor = *actors_[rank];
      if (since[rank] < 0 || actor->missing != without) since[rank] = actor->steps;
      if (actor->steps < since[rank] + kSteps) laggard = rank;
    }
    return laggard < 0;
  });
  if (reached) return absl::OkStatus();
  return absl::DeadlineExceededError(absl::StrFormat(
      "rank %d takes no steps without just the ranks %#x; its last went without %#x", laggard,
      without, (*actors_[laggard])->missing.load()));
}

absl::Status Stage::Reset(uint64_t without, int64_t wait_ms) {
  std::vector<int64_t> before;
  for (int rank = 0; rank < ranks(); ++rank) {
    before.push_back((*actors_[rank])->resets);
    if ((without & Bit(rank)) == 0) actors_[rank]->Tell(Script::Order::kReset, wait_ms);
  }
  for (int rank = 0; rank < ranks(); ++rank) {
    const Actor& actor = *actors_[rank];
    if ((without & Bit(rank)) != 0) continue;
    if (!Soon([&] { return actor->order == Script::Order::kNone; }))
      return absl::InternalError("a reset hangs");
    if (actor->resets == before[rank]) return actor.AwaitError();
  }
  return absl::OkStatus();
}

int64_t Stage::wrong() const {
  int64_t sum = wrong_before_;
  for (const std::unique_ptr<Actor>& actor : actors_) sum += (*actor)->wrong;
  return sum;
}

v1::StatusResponse Stage::Status(int node) const {
  return Stub(cluster_->node(node).socket())
      .Call(v1::StatusRequest())
      .value_or(v1::StatusResponse());
}

v1::GroupStatus Stage::Group(int node) const {
  const v1::StatusResponse status = Status(node);
  v1::GroupStatus group = status.groups().empty() ? v1::GroupStatus() : status.groups(0);
  while (group.ranks_size() < ranks()) group.add_ranks();
  return group;
}

pid_t Stage::EnginePid(int rank) const { return Group(node_of(rank)).ranks(rank).engine_pid(); }

void Stage::KillDaemon(int node) {
  const v1::GroupStatus group = Group(node);
  cluster_->node(node).Kill();
  for (const v1::RankStatus& rank : group.ranks()) {
    if (rank.engine_pid() > 0) kill(rank.engine_pid(), SIGKILL);
  }
}

void Stage::Mark(const std::string& what) {
  constexpr size_t kKept = 3;
  if (marks_.size() == kKept) marks_.pop_front();
  double load = 0;
  getloadavg(&load, 1);
  Moment& moment = marks_.emplace_back();
  moment.line =
      absl::StrFormat("%s, load %.1f: %s\n",
                      absl::FormatTime("%H:%M:%E3S", absl::Now(), absl::UTCTimeZone()), load, what);
  for (int node = 0; node < cluster_->size(); ++node)
    moment.logged.push_back(cluster_->node(node).Log().size());
}

std::string Stage::ViewOf(int node) const {
  v1::WhyRequest request;
  request.set_group("g");
  absl::StatusOr<v1::WhyResponse> why = Stub(cluster_->node(node).socket()).Call(request);
  if (!why.ok()) return why.status().ToString() + "\n";
  std::string view;
  for (const v1::RankStatus& rank : why->group().ranks())
    absl::StrAppend(&view, rank.ShortDebugString(), "\n");
  why->mutable_group()->clear_ranks();
  return absl::StrCat(view, why->ShortDebugString(), "\n");
}

std::string Stage::Log() const {
  std::string log;
  for (const Moment& moment : marks_) log += moment.line;
  for (int node = 0; node < cluster_->size(); ++node) {
    const size_t start = marks_.empty() ? 0 : marks_.front().logged[node];
    absl::StrAppend(&log, "--- node", node, "\n",
                    Abridged(cluster_->node(node).Log().substr(start)), "--- as node", node,
                    " sees it\n", ViewOf(node));
  }
  for (int rank = 0; rank < ranks(); ++rank) {
    absl::StrAppend(&log, "--- rank ", rank, ": ", Describe(*actors_[rank]), "\n",
                    Abridged(actors_[rank]->program().Output()));
  }
  return log;
}

}  // namespace expertd::test
