#include "tests/simulation/daemon.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "daemon/supervisor/machines/succession.h"

namespace expertd::simulation {
namespace {

using Worker = Rank::Worker;

/// As in daemon/peer/peers.cc.
constexpr absl::Duration kCallLimit = Seconds(2);
/// What it takes a daemon to send a report. It sends one after another.
constexpr absl::Duration kSendTime = absl::Microseconds(50);

/// As in daemon/supervisor/group/pulse_watch.cc, for a worker in another PID namespace.
std::optional<absl::Duration> SeenStopped(const Rank& rank, absl::Time now) {
  if (!rank.stopped_since || rank.hung_until <= now) return absl::ZeroDuration();
  if (now - *rank.stopped_since < Seconds(1)) return std::nullopt;
  return now - *rank.stopped_since;
}

}  // namespace

struct Daemon::Trade {
  Daemon& caller;
  uint64_t run;
  action::Call call;
  absl::Time deadline;
  bool ended = false;
};

Daemon::Daemon(Surroundings around, int site, const v1::Table& table)
    : around_(around), world_(around.world), site_(site) {
  Start(table);
  ranks_ = state()->own_ranks();
  std::map<int, int> workers;
  for (const int number : ranks_) {
    Rank& rank = world_.rank(number);
    rank.worker = Worker::kJoining;
    rank.attached = rank.engine_lives = true;
    workers[number] = ++rank.pid;
  }
  // Every daemon must exist before the first call.
  After({}, [this, workers] {
    Perform(machine_->Attach(workers, /*newcomers=*/false, world_.now()));
    const absl::Duration timeout = world_.scenario().timeout;
    for (const int rank : ranks_)
      Perform(
          machine_->Meet(rank, {Purpose::kJoin, timeout, world_.now() + timeout}, world_.now()));
  });
}

void Daemon::Start(v1::Table table) {
  machine_.emplace(std::move(table), site_, world_.now());
  After(world_.Between(Milliseconds(1), Milliseconds(10)), [this] { Tick(); });
}

void Daemon::Stop() {
  machine_.reset();
  doom_.reset();
  ++run_;
  for (const int number : ranks_) {
    Rank& rank = world_.rank(number);
    if (rank.worker == Worker::kResetting) rank.worker = Worker::kFailed;
    if (rank.worker == Worker::kJoining) rank.worker = Worker::kNone, rank.engine_lives = false;
  }
}

void Daemon::Restart() {
  if (up_ || world_.now() < down_until_) return;
  world_.Note(absl::StrCat("site ", site_, " has a new supervisor"));
  up_ = true;
  node_lost_ = false;
  ++restarts_;
  std::vector<int> adopted;
  for (const int number : ranks_) {
    Rank& rank = world_.rank(number);
    rank.attached &= rank.engine_lives;
    if (rank.attached) {
      adopted.push_back(number);
    } else {
      rank.worker = Worker::kNone;
      rank.in_operation = false;
    }
  }
  if (adopted.empty()) return file_.reset();
  Start(file_->table);
  Perform(machine_->Restore(file_->checkpoint, {}, adopted, "", world_.now()));
}

void Daemon::After(absl::Duration delay, std::function<void()> event) {
  world_.After(delay, [this, run = run_, event = std::move(event)]() mutable {
    if (run != run_) return;
    answers() ? event() : After(paused_until_ - world_.now(), std::move(event));
  });
}

void Daemon::Handle(const std::function<Actions(GroupMachine&)>& event) {
  if (!machine_) return;
  if (!answers()) return After({}, [this, event] { Handle(event); });
  Observe();
  Perform(event(*machine_));
}

void Daemon::Tick() {
  const uint64_t run = run_;
  Observe();
  Perform(machine_->Tick(world_.now()));
  for (const int number : ranks_) {
    const Rank& rank = world_.rank(number);
    if (rank.worker == Worker::kNone) Vacate(number, v1::ABSENCE_WORKER_LOST);
    if (rank.worker == Worker::kJoining || rank.worker == Worker::kResetting)
      around_.audit.OnMeeting(number);
  }
  if (run != run_) return;
  const auto attached = [this](int rank) { return world_.rank(rank).attached; };
  if (!state()->ended() || std::ranges::any_of(ranks_, attached))
    return After(machine_->tick_interval(), [this] { Tick(); });
  world_.Note(absl::StrCat("site ", site_, " forgets the group"));
  file_.reset();
  Stop();
}

void Daemon::Join(int number) {
  if (answers() && !machine_) ClaimSite();
  Rank& rank = world_.rank(number);
  if (!answers() || !machine_ || state()->ended() || rank.attached) return;
  around_.kernels.ClearBoard(number);
  around_.audit.OnJoin(number);
  rank.worker = Worker::kJoining;
  rank.attached = rank.engine_lives = true;
  rank.hung_until = rank.engine_stopped_until = absl::InfinitePast();
  rank.since = world_.now();
  const absl::Duration timeout = world_.scenario().timeout;
  Handle([&](GroupMachine& machine) {
    return machine.Attach({{number, ++rank.pid}}, /*newcomers=*/true, world_.now());
  });
  Handle([&](GroupMachine& machine) {
    return machine.Meet(number, {Purpose::kJoin, timeout, world_.now() + timeout}, world_.now());
  });
}

void Daemon::ClaimSite() {
  Daemon& other = around_.daemons[world_.Below(world_.sites())];
  if (!other.answers() || !other.machine_ || !around_.network.Carry(site_, other.site_)) return;
  v1::Site site;
  site.set_daemon(absl::StrCat(site_, ".", restarts_));
  site.set_name(absl::StrCat("n", site_));
  const absl::Time now = world_.now();
  const Succession succession = JudgeClaim(*other.state(), site_, site.daemon(), now, now);
  if (succession == Succession::kUnconfirmed)
    other.Handle([&](GroupMachine& machine) { return machine.Ask(site_, Milliseconds(25), now); });
  if (succession == Succession::kHeld || succession == Succession::kUnconfirmed) return;
  if (succession == Succession::kFree) {
    // The wall clocks of nodes differ, and are set back.
    const uint64_t stamp = 1 + world_.Below(1'000'000);
    other.Handle([&](GroupMachine& machine) { return machine.Cede(site_, site, stamp, now); });
  }
  if (other.machine_) Start(other.state()->table());
}

void Daemon::Reset(int number, absl::Duration wait) {
  if (!answers() || !machine_) return;
  if (state()->ended()) return EndWorker(number, /*orderly=*/true);
  world_.rank(number).worker = Worker::kResetting;
  const absl::Time now = world_.rank(number).since = world_.now();
  const absl::Duration timeout = world_.scenario().timeout + wait;
  Handle([&](GroupMachine& machine) {
    return machine.Meet(number, {Purpose::kReset, timeout, now + timeout, now + wait}, now);
  });
}

void Daemon::EndWorker(int number, bool orderly) {
  Rank& rank = world_.rank(number);
  if (rank.worker == Worker::kNone) return;
  // The supervisor ends the engine of a worker that has not finished its join.
  if (rank.worker == Worker::kJoining) rank.engine_lives = false;
  rank.worker = Worker::kNone;
  rank.in_operation = false;
  if (!machine_) return;
  After({}, [=, this, pid = rank.pid] {
    if (world_.rank(number).pid != pid) return;
    Vacate(number, orderly ? v1::ABSENCE_LEFT : v1::ABSENCE_WORKER_LOST);
  });
}

void Daemon::Vacate(int number, v1::Absence absence) {
  Rank& rank = world_.rank(number);
  if (!machine_ || !std::exchange(rank.attached, false)) return;
  rank.engine_lives = false;
  Handle(
      [&](GroupMachine& machine) { return machine.Vacate(number, absence, "went", world_.now()); });
}

void Daemon::KillEngine(int number) {
  Rank& rank = world_.rank(number);
  if (!std::exchange(rank.engine_lives, false) || !machine_) return;
  rank.engine_stopped_until = absl::InfinitePast();
  After({}, [=, this, pid = rank.pid] {
    if (world_.rank(number).pid != pid || !world_.rank(number).attached) return;
    Handle([&](GroupMachine& machine) { return machine.LoseEngine(number, world_.now()); });
  });
}

void Daemon::Crash(int actions, absl::Duration downtime) {
  if (!up_) return;
  if (actions > 0) {
    doom_ = {actions, downtime};
    // It does not outlast the episode if it has nothing to do.
    return After(Milliseconds(500), [=, this] { Crash(0, downtime); });
  }
  world_.Note(absl::StrCat("the supervisor of site ", site_, " dies"));
  Stop();
  up_ = false;
  paused_until_ = absl::InfinitePast();
  down_until_ = std::max(down_until_, world_.now() + downtime);
  world_.At(down_until_, [this] { Restart(); });
}

void Daemon::Pause(absl::Duration duration) {
  paused_until_ = std::max(paused_until_, world_.now() + duration);
}

void Daemon::LoseNode(absl::Duration downtime) {
  up_ = node_lost_ = true;
  Crash(0, downtime);
  file_.reset();
  for (const int number : ranks_) {
    Rank& rank = world_.rank(number);
    rank.worker = Worker::kNone;
    rank.attached = rank.engine_lives = rank.in_operation = false;
  }
}

void Daemon::Observe() {
  for (const int number : ranks_) {
    const Rank& rank = world_.rank(number);
    if (!rank.attached) continue;
    machine_->Observe(number,
                      {.lanes = {rank.lane},
                       .failure = rank.failure,
                       .timeout = world_.scenario().timeout,
                       .engine_stopped = rank.engine_stopped_until > world_.now(),
                       .worker_stopped = SeenStopped(rank, world_.now())},
                      world_.now());
  }
}

void Daemon::NoteEpoch() {
  if (state() == nullptr) return;
  const v1::Epoch& epoch = state()->epoch();
  if (std::exchange(noted_epoch_, epoch.number()) == epoch.number()) return;
  world_.Note(absl::StrCat("site ", site_, " is in epoch ", epoch.number(), ", without ranks ",
                           absl::StrJoin(epoch.absent(), " ")));
}

void Daemon::Perform(Actions actions) {
  NoteEpoch();
  for (auto& action : actions) {
    if (doom_ && --doom_->first == 0) return Crash(0, doom_->second);
    std::visit([this](auto& one) { Perform(one); }, action);
  }
}

void Daemon::Perform(action::Board& order) {
  around_.audit.OnWrite(*state(), order);
  around_.kernels.Write(order);
}

void Daemon::Perform(action::Save& save) {
  const auto generation = &v1::Site::generation;
  if (!file_ || !std::ranges::equal(file_->table.sites(), state()->table().sites(), {}, generation,
                                    generation)) {
    file_ = {state()->table()};
  }
  file_->checkpoint = std::move(save.checkpoint);
}

void Daemon::Perform(action::Call& call) {
  ++calls_;
  Daemon& callee = around_.daemons[call.ticket.site];
  const auto trade =
      std::make_shared<Trade>(Trade{*this, run_, std::move(call), world_.now() + kCallLimit});
  sent_at_ = std::max(sent_at_, world_.now()) + kSendTime;
  const std::optional<absl::Duration> delay = around_.network.Carry(site_, callee.site_);
  if (!delay || sent_at_ + *delay > trade->deadline) TimeOut(trade);
  if (delay) world_.At(sent_at_ + *delay, [&callee, trade] { callee.Receive(trade); });
}

void Daemon::Receive(const std::shared_ptr<Trade>& trade) {
  if (node_lost_) return TimeOut(trade);
  if (up_ && !answers()) {
    if (paused_until_ > trade->deadline) TimeOut(trade);
    return world_.At(paused_until_, [this, trade] { Receive(trade); });
  }
  const v1::Report& report = trade->call.report;
  Handle([&](GroupMachine& machine) { return machine.OnReport(report, world_.now()); });
  if (!up_) return Answer(trade, absl::UnavailableError("connection refused"));
  if (machine_) return Answer(trade, machine_->Answer(report));
  v1::Report unknown;
  unknown.set_unknown(true);
  Answer(trade, std::move(unknown));
}

void Daemon::Answer(const std::shared_ptr<Trade>& trade, absl::StatusOr<v1::Report> answer) {
  Daemon& caller = trade->caller;
  const std::optional<absl::Duration> delay = around_.network.Carry(site_, caller.site_);
  if (!delay || world_.now() + *delay > trade->deadline) return TimeOut(trade);
  if (trade->run != caller.run_ || std::exchange(trade->ended, true)) return;
  caller.After(*delay, [&caller, trade, answer = std::move(answer)] {
    caller.Observe();
    caller.Perform(caller.machine_->OnAnswer(trade->call.ticket, answer, caller.world_.now()));
  });
}

void Daemon::TimeOut(const std::shared_ptr<Trade>& trade) {
  Daemon& caller = trade->caller;
  if (trade->run != caller.run_ || std::exchange(trade->ended, true)) return;
  caller.After(trade->deadline - world_.now(), [&caller, ticket = trade->call.ticket] {
    caller.Handle([&](GroupMachine& machine) {
      return machine.OnAnswer(ticket, absl::DeadlineExceededError("no answer"),
                              caller.world_.now());
    });
  });
}

void Daemon::Perform(action::Task& task) {
  const Rank& rank = world_.rank(task.rank);
  const absl::Duration work = world_.Between(absl::Microseconds(200), Milliseconds(8));
  const absl::Duration stopped = rank.engine_stopped_until - world_.now();
  After(std::max(work, stopped), [this, task = std::move(task), pid = rank.pid] {
    const Rank& then = world_.rank(task.rank);
    const bool meets = then.worker == Worker::kJoining || then.worker == Worker::kResetting;
    if (then.pid != pid || !meets) return;
    absl::StatusOr<std::string> result = RunTask(task);
    Observe();
    Perform(machine_->OnTaskDone(task.rank, std::move(result), world_.now()));
  });
}

absl::StatusOr<std::string> Daemon::RunTask(const action::Task& task) {
  Rank& rank = world_.rank(task.rank);
  if (task.kind == action::Task::Kind::kQuiesce) {
    rank.engine_lives = true;
    return std::string();
  }
  if (!rank.engine_lives) return absl::UnavailableError("the engine has ended");
  if (task.kind == action::Task::Kind::kPrepare) {
    around_.audit.OnPrepare(task.rank, task.epoch);
    rank.epoch = task.epoch.number();
    rank.next_sequence = task.epoch.first_sequence();
    rank.has_stepped = false;
    rank.half_posted.reset();
    return std::to_string(rank.epoch);
  }
  around_.audit.OnConnect(task.rank, task.endpoint_addresses);
  const RankSet& cut_off = around_.network.cut_off(site_);
  for (int other = 0; other < world_.ranks(); ++other) {
    if (cut_off[other] && !task.endpoint_addresses[other].empty())
      return absl::UnavailableError("no link");
  }
  return std::string();
}

void Daemon::Perform(action::Finish& finish) {
  Rank& rank = world_.rank(finish.rank);
  if (rank.worker == Worker::kNone) return;
  world_.Note(finish.status.ok() ? absl::StrCat("rank ", finish.rank, " runs in epoch ", rank.epoch)
                                 : std::string(finish.status.message()));
  rank.acts_at = world_.now() + world_.Between({}, Milliseconds(100));
  if (finish.status.ok()) {
    rank.worker = Worker::kRunning;
    around_.audit.OnRun(finish.rank);
  } else if (rank.worker == Worker::kJoining) {
    EndWorker(finish.rank, /*orderly=*/true);
  } else {
    rank.worker = Worker::kFailed;
    if (absl::IsDeadlineExceeded(finish.status)) around_.audit.OnResetTimedOut(finish.rank);
  }
}

void Daemon::Perform(action::Log& line) {
  world_.Note(absl::StrCat("site ", site_, ": ", line.message));
}

}  // namespace expertd::simulation
