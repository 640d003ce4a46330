#include "tests/simulation/kernels.h"

namespace expertd::simulation {

using Order = action::Board;

Kernels::Kernels(World& world, const Network& network, Audit& audit)
    : world_(world), network_(network), audit_(audit) {
  for (int site = 0; site < world.sites(); ++site) all_ |= world.ranks_of(site);
}

void Kernels::Advance() {
  posted_.clear();
  halfway_.clear();
  for (int number = 0; number < world_.ranks(); ++number) {
    Rank& rank = world_.rank(number);
    if (!rank.half_posted) continue;
    halfway_.push_back(number);
    if (rank.worker != Rank::Worker::kRunning || !IsAwake(rank, world_.now())) continue;
    rank.half_posted.reset();
    rank.lane.finished = rank.lane.posted;
    halfway_.pop_back();
  }
  for (int number = 0; number < world_.ranks(); ++number) {
    const Rank& rank = world_.rank(number);
    if (rank.in_operation && IsAwake(rank, world_.now())) Advance(number);
  }
}

void Kernels::Advance(int number) {
  Rank& rank = world_.rank(number);
  if (rank.expelled || rank.has_verdict || !rank.engine_lives) return End(rank, false);
  RankSet coming = Posted(rank.epoch, rank.next_sequence - 1) & ~rank.shunned_by &
                   ~network_.cut_off(world_.site_of(number));
  for (const int other : halfway_) {
    const Rank& source = world_.rank(other);
    if (source.next_sequence == rank.next_sequence && !(*source.half_posted)[number])
      coming[other] = false;
  }
  rank.arrived |= coming;
  const RankSet lacking = all_ & ~rank.arrived;
  const bool breaks = !world_.scenario().masks && (lacking & rank.gone).any();
  const RankSet awaited = lacking & (breaks ? rank.gone : ~rank.gone);
  if (awaited.none()) return End(rank, true);

  // Each awaited peer has a thread, and any of those may be the one that writes the board.
  int peer = world_.Below(world_.ranks());
  while (!awaited[peer]) peer = (peer + 1) % world_.ranks();
  const absl::Duration waited = world_.now() - rank.since;
  rank.lane.waiting_for = peer + 1;
  rank.lane.waited_ns = absl::ToInt64Nanoseconds(waited);
  if (!breaks && waited < 2 * world_.scenario().timeout + Seconds(1)) return;
  if (!breaks) audit_.OnGiveUp(number, peer);
  rank.failure = Fault{breaks ? Cause::kPeerLeft : Cause::kTimeout, peer, number,
                       absl::ToInt64Milliseconds(waited)};
  End(rank, false);
}

const RankSet& Kernels::Posted(uint64_t epoch, uint64_t sequence) {
  const auto [entry, fresh] = posted_.try_emplace({epoch, sequence});
  for (int number = 0; fresh && number < world_.ranks(); ++number) {
    const Rank& rank = world_.rank(number);
    entry->second[number] = rank.epoch == epoch && rank.next_sequence > sequence;
  }
  return entry->second;
}

void Kernels::Begin(int number) {
  Rank& rank = world_.rank(number);
  if (rank.expelled || !rank.engine_lives) return End(rank, false);
  rank.lane.posted = rank.lane.finished = PackProgress(Op::kDispatch, rank.next_sequence++);
  rank.in_operation = true;
  rank.since = world_.now();
  rank.arrived.reset();
}

void Kernels::BeginHalfway(int number) {
  Rank& rank = world_.rank(number);
  if (rank.worker != Rank::Worker::kRunning || rank.in_operation || !IsAwake(rank, world_.now()))
    return;
  const uint64_t finished = rank.lane.finished;
  Begin(number);
  if (!rank.in_operation) return;
  rank.lane.finished = finished;
  RankSet& reached = rank.half_posted.emplace();
  for (int other = 0; other < world_.ranks(); ++other) reached[other] = world_.OneIn(2);
}

void Kernels::End(Rank& rank, bool succeeds) {
  rank.in_operation = false;
  rank.lane.waiting_for = 0;
  rank.has_stepped |= succeeds;
  if (!succeeds) rank.worker = Rank::Worker::kFailed;
  rank.acts_at = world_.now() + world_.Between({}, Milliseconds(100));
}

void Kernels::Write(const action::Board& order) {
  Rank& rank = world_.rank(order.rank);
  if (std::holds_alternative<Order::Expel>(order.write)) rank.expelled = true;
  if (std::holds_alternative<Order::Clear>(order.write)) ClearBoard(order.rank);
  if (std::holds_alternative<Order::Verdict>(order.write)) rank.has_verdict = true;
  if (const auto* waiting = std::get_if<Order::Waiting>(&order.write))
    rank.waiting = waiting->ranks;
  if (const auto* gone = std::get_if<Order::Gone>(&order.write)) {
    rank.gone[gone->peer] = true;
    if (world_.scenario().masks) world_.rank(gone->peer).shunned_by[order.rank] = true;
  }
}

void Kernels::ClearBoard(int number) {
  Rank& rank = world_.rank(number);
  for (int other = 0; other < world_.ranks(); ++other) {
    if (rank.gone[other]) world_.rank(other).shunned_by[number] = false;
  }
  rank.gone.reset();
  rank.lane = {};
  rank.expelled = rank.has_verdict = false;
  rank.failure.reset();
}

}  // namespace expertd::simulation
