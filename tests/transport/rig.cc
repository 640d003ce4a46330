#include "tests/transport/rig.h"

#include <algorithm>
#include <numeric>
#include <thread>

#include "base/clock.h"
#include "kernels/cpu/backend.h"
#include "kernels/cpu/team.h"
#include "kernels/net/ring_port.h"

namespace expertd::test {

void InParallel(int count, const std::function<void(int)>& body) {
  std::vector<std::jthread> threads;
  for (int index = 0; index < count; ++index) threads.emplace_back(body, index);
}

Rig::Rig(RigShape shape)
    : shape_(std::move(shape)),
      backend_(cpu::OpenBackend()),
      layout_{.ranks = std::reduce(shape_.nodes.begin(), shape_.nodes.end()),
              .slot_bytes = shape_.slot_bytes,
              .nodes = static_cast<int32_t>(shape_.nodes.size()),
              .pipe_bytes = 4096,
              .pipe_depth = 2},
      ranks_(layout_.ranks) {}

absl::Status Rig::Map() {
  int first = 0;
  for (const int count : shape_.nodes) {
    std::vector<int> fds;
    for (Rank& rank : std::span(ranks_).subspan(first, count)) {
      EXPERTD_ASSIGN_OR_RETURN(rank.window, backend_->CreateShared(layout_.bytes()));
      fds.push_back(rank.window.get());
    }
    EXPERTD_ASSIGN_OR_RETURN(const Mapping windows, backend_->MapShared(fds, layout_.bytes()));
    for (int index = first; index < first + count; ++index) {
      Rank& rank = ranks_[index];
      rank.windows = windows;
      rank.view = {nullptr, layout_.bytes(),        layout_, index, rank.board.get(),
                   first,   ranks() - first - count};
      rank.view.SetWindows(windows.get());
    }
    first += count;
  }
  return absl::OkStatus();
}

absl::Status Rig::Reset(Rank& rank) {
  EXPERTD_RETURN_IF_ERROR(InitializeWindow(*backend_, rank.view, 0));
  std::construct_at(rank.board.get());
  rank.board->timeout_ns = absl::ToInt64Nanoseconds(shape_.timeout);
  for (int ring = 0; ring < kRings; ++ring) {
    rank.board->rings[ring].taken = shape_.first_entry;
    rank.view.control(rank.view.rank).ring_cursors[ring] = {shape_.first_entry, shape_.first_entry};
  }
  return absl::OkStatus();
}

absl::Status Rig::Start(const Opener& open, absl::Duration limit) {
  if (ranks_[0].windows == nullptr) EXPERTD_RETURN_IF_ERROR(Map());
  std::vector<std::string> endpoint_addresses(ranks());
  for (int index = 0; index < ranks(); ++index) {
    if (std::ranges::count(shape_.masked, index) != 0) continue;
    Rank& rank = ranks_[index];
    EXPERTD_RETURN_IF_ERROR(Reset(rank));
    const auto on_link_error = [this, &rank](int peer, const absl::Status& status) {
      const std::scoped_lock lock(mutex_);
      rank.errors.emplace_back(peer, status.message());
    };
    const auto warn = [this, &rank](const std::string& warning) {
      const std::scoped_lock lock(mutex_);
      rank.warnings.push_back(warning);
    };
    EXPERTD_ASSIGN_OR_RETURN(rank.transport, open({*backend_,
                                                   rank.view,
                                                   *rank.board,
                                                   rank.window.get(),
                                                   {},
                                                   "127.0.0.1",
                                                   on_link_error,
                                                   {},
                                                   warn}));
    endpoint_addresses[index] = rank.transport->endpoint_address();
  }
  std::vector<absl::Status> results(ranks());
  InParallel(ranks(), [&](int index) {
    if (ranks_[index].transport == nullptr) return;
    results[index] = transport(index).Connect(endpoint_addresses, SteadyNow() + limit);
  });
  for (const absl::Status& result : results) EXPERTD_RETURN_IF_ERROR(result);
  return absl::OkStatus();
}

void Rig::CloseAll() {
  InParallel(ranks(), [&](int rank) { Close(rank); });
}

Rig::LinkErrors Rig::link_errors(int rank) const {
  const std::scoped_lock lock(mutex_);
  return ranks_[rank].errors;
}

std::vector<std::string> Rig::warnings(int rank) const {
  const std::scoped_lock lock(mutex_);
  return ranks_[rank].warnings;
}

bool Rig::Put(int rank, const expertd::Put& put) const {
  cpu::Team team(nullptr);
  return !RingPort::Put(team, view(rank), put);
}

bool Rig::Raise(int rank, int peer, uint64_t value, int lane, Signal kind) const {
  cpu::Team team(nullptr);
  return !RingPort::Raise(team, view(rank), {lane, peer, SignalIndex(lane, kind, rank), value, 0});
}

bool Rig::Quiet(int rank) const {
  cpu::Team team(nullptr);
  return !RingPort::Quiet(team, view(rank), 0);
}

uint64_t Rig::ReadSignal(int rank, int source, int lane, Signal kind) const {
  return RingPort::ReadSignal(view(rank), lane, source, SignalIndex(lane, kind, source));
}

bool Rig::AwaitSignal(int rank, int source, uint64_t value, int lane, Signal kind) const {
  cpu::Team team(nullptr);
  return !Await(team, view(rank), lane, source,
                [&] { return ReadSignal(rank, source, lane, kind) >= value; });
}

}  // namespace expertd::test
