#include "tests/protocol/local_group.h"

#include <gtest/gtest.h>

#include "absl/time/clock.h"
#include "kernels/cpu/run_across_nodes.h"
#include "kernels/host/commands.h"
#include "kernels/host/failures.h"

namespace expertd::test {

LocalRank::LocalRank(const View& view, const LocalOptions& options, Network* network)
    : view_(view), grid_(options.grid), network_(network) {
  view_.board = &board_;
  traffic_.seed = (options.seed * kMaxRanks + view.rank) << 32;
  board_.timeout_ns = absl::ToInt64Nanoseconds(options.timeout);
}

std::byte* LocalRank::Allocate(uint64_t bytes, bool in_window) {
  if (!in_window) return blocks_.emplace_back(bytes, std::byte{kPoison}).data();
  std::byte* memory = view_.heap() + heap_used_;
  heap_used_ += AlignUp(bytes, kHeapAlignment);
  if (heap_used_ > view_.layout.heap_bytes) throw std::bad_alloc();
  std::memset(memory, kPoison, bytes);
  return memory;
}

void LocalRank::Run(Command command) {
  ASSERT_EQ(CheckCommand(view_, command), absl::OkStatus());
  if (served_) return RingInWindow(command);
  const Geometry geometry = GeometryToRun(view_, command, grid_.blocks);
  LaunchGrid(grid_, view_, traffic_, [&](GridTeam& team) {
    if (team.block() == team.blocks() - 1) absl::SleepFor(last_block_delay_);
    RunOn(team, command, geometry);
  });
}

bool LocalRank::RunOn(GridTeam& team, const Command& command, const Geometry& geometry) {
  if (network_ == nullptr) return expertd::Run(team, view_, command, geometry, team.memory().block);
  NetworkPort port{network_};
  return RunAcrossNodes(team, port, view_, command, geometry, team.memory().relay_block);
}

void LocalRank::Ring(const Command& command, Protocol protocol) {
  Launch(Ringing{.command = command, .protocol = protocol, .fingerprint = 1});
}

void LocalRank::RingInWindow(const Command& command) {
  Command referenced = command;
  for (uint64_t& buffer : referenced.buffers) {
    if (buffer == 0) continue;
    buffer = MakeReference(kHeapRegion, buffer - reinterpret_cast<uint64_t>(view_.heap()));
  }
  Launch(RingingOf(view_, referenced, command));
}

void LocalRank::Launch(const Ringing& ringing) {
  RingState state{};
  LaunchGrid({1, 1, grid_.lanes}, view_, traffic_,
             [&](GridTeam& team) { DoorbellKernel(team, view_, ringing, state).Run(); });
}

std::string LocalRank::TakeError() {
  const std::optional<Failure> failure = TakeFailure(board_);
  return failure ? std::string(FailureStatus(*failure, {"test", rank()}).message()) : "";
}

LocalRank::Serving::Serving(LocalRank& rank, absl::Duration park_after) : rank_(rank) {
  rank.served_ = true;
  StoreRelaxed(rank.board_.draining, 0);
  for (const Protocol protocol : {kHighThroughput, kLowLatency}) {
    const uint64_t first = GenerationOf(LoadRelaxed(rank.doorbell(protocol).bell));
    threads_.emplace_back([=, this](const std::stop_token& stop) {
      const View& view = rank_.view_;
      const Region regions[] = {{},
                                {reinterpret_cast<uint64_t>(view.heap()), view.layout.heap_bytes}};
      Service service{.protocol = protocol,
                      .generation = first,
                      .park_after_ns = static_cast<uint64_t>(absl::ToInt64Nanoseconds(park_after)),
                      .regions = regions,
                      .region_count = 2,
                      .kept = &kept_[protocol]};
      while (!stop.stop_requested()) {
        if (LoadAcquire(rank_.doorbell(protocol).wake) < WakeOf(service.generation)) {
          std::this_thread::yield();
          continue;
        }
        ++generations_;
        LaunchGrid(rank_.grid_, view, rank_.traffic_, [&](GridTeam& team) {
          ServeWith(team, view, service, team.memory().serve, [&](const Admitted& admitted) {
            return rank_.RunOn(team, admitted.command, admitted.geometry);
          });
        });
        ++service.generation;
      }
    });
  }
}

LocalRank::Serving::~Serving() {
  rank_.served_ = false;
  StoreRelaxed(rank_.board_.draining, 1);
}

LocalGroup::LocalGroup(const LocalOptions& options) {
  WindowLayout layout =
      MakeWindowLayout(options.ranks, options.slot_bytes, options.heap_bytes).value();
  EXPECT_EQ(AddPipes(layout, options.pipe_bytes, 0), absl::OkStatus());
  for (const int size : options.nodes) node_starts_.push_back(node_starts_.back() + size);
  if (options.nodes.empty()) node_starts_.push_back(options.ranks);
  layout.nodes = static_cast<int>(node_starts_.size()) - 1;
  layout.policy = options.policy;
  layout.high_throughput_only = options.high_throughput_only;

  const std::unique_ptr<Backend> backend = Backend::Open(BackendKind::kCpu).value();
  std::vector<View> views;
  for (int node = 0; node < layout.nodes; ++node) {
    const int first = node_starts_[node];
    const int end = node_starts_[node + 1];
    View view{nullptr, layout.bytes(), layout, first, nullptr, first, options.ranks - end};
    windows_.push_back(backend->Allocate((end - first) * layout.bytes()).value());
    view.SetWindows(windows_.back().get());
    for (; view.rank < end; ++view.rank) {
      EXPECT_EQ(InitializeWindow(*backend, view, options.first_sequence, {node_starts_}),
                absl::OkStatus());
      views.push_back(view);
    }
  }
  if (layout.nodes > 1) network_ = std::make_unique<Network>(views, options.seed);
  for (const View& view : views) ranks_.emplace_back(view, options, network_.get());
}

void LocalGroup::OnEachRank(const std::function<void(LocalRank&)>& body) {
  std::vector<std::jthread> threads;
  for (LocalRank& rank : ranks_) threads.emplace_back([&] { body(rank); });
}

}  // namespace expertd::test
