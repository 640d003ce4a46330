#include "daemon/transport/gin/network.h"

#include <algorithm>
#include <bit>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/clock.h"
#include "daemon/transport/common/greeting.h"
#include "daemon/transport/gin/greeting.h"
#include "daemon/transport/verbs/adapter.h"

namespace expertd::gin {
namespace {

/// After an error, a peer whose operations stand still this long is the one that is lost.
constexpr absl::Duration kStandstill = absl::Milliseconds(500);

absl::StatusOr<NodeTable> ReadNodes(Backend& backend, const View& view) {
  NodeTable nodes{};
  EXPERTD_ASSIGN_OR_RETURN(const auto stream, backend.CreateStream());
  EXPERTD_RETURN_IF_ERROR(backend.Copy(&nodes, view.window(view.rank) + offsetof(Control, nodes),
                                       sizeof nodes, stream.get()));
  EXPERTD_RETURN_IF_ERROR(backend.Synchronize(stream.get()));
  return nodes;
}

/// NCCL too takes the ports nearest the GPU.
std::vector<std::string> NearestNics(Backend& backend) {
  std::vector<std::string> names;
  const auto adapters = verbs::Adapter::Open({}, Whereabouts::Of(backend.nic_access().pci_address));
  if (!adapters.ok()) return names;
  for (const verbs::Adapter& adapter : *adapters) names.push_back(adapter.route.port.nic);
  return names;
}

}  // namespace

absl::StatusOr<Communicator::Plan> PlanFor(Backend& backend, int window_fd, uint64_t window_bytes,
                                           int ranks) {
  EXPERTD_ASSIGN_OR_RETURN(const auto device, gpu::Device::Open(backend.device()));
  // NCCL registers the allocation around an address, so the window gets a range of its own.
  EXPERTD_ASSIGN_OR_RETURN(Mapping window, backend.MapShared({&window_fd, 1}, window_bytes));
  return Communicator::Plan{.window = std::move(window),
                            .window_bytes = window_bytes,
                            .signals = GinGreeting::Signals(ranks),
                            .counters = GinGreeting::Counters(ranks),
                            .select_device = [ordinal = device->ordinal()] {
                              return gpu::Device::Check(cudaSetDevice(ordinal), "select the GPU");
                            }};
}

absl::StatusOr<std::unique_ptr<Network>> Network::Connect(
    const TransportContext& context, const Library& library,
    std::span<const std::string> endpoint_addresses, absl::Time deadline) {
  const View& view = context.view;
  EXPERTD_ASSIGN_OR_RETURN(const Settings settings, Settings::From(context.options));
  EXPERTD_ASSIGN_OR_RETURN(const Members members, Members::From(endpoint_addresses));
  const auto self = std::ranges::find(members.ranks, view.rank);
  if (std::ssize(endpoint_addresses) != view.ranks() || self == members.ranks.end()) {
    return absl::InvalidArgumentError(absl::StrCat(
        "gin needs ", view.ranks(), " endpoint addresses, with that of rank ", view.rank));
  }
  EXPERTD_ASSIGN_OR_RETURN(Communicator::Plan plan, PlanFor(context.backend, context.window_fd,
                                                            view.window_bytes, view.ranks()));
  plan.ids = members.ids;
  if (settings.queue_depth > Settings().queue_depth)
    plan.queue_depth = static_cast<int>(std::bit_ceil(settings.queue_depth));
  plan.member = static_cast<int>(self - members.ranks.begin());

  std::unique_ptr<Network> network(new Network(context));
  EXPERTD_ASSIGN_OR_RETURN(network->communicator_,
                           Communicator::Create(library, std::move(plan), deadline));
  EXPERTD_ASSIGN_OR_RETURN(const auto device, gpu::Device::Open(context.backend.device()));
  EXPERTD_ASSIGN_OR_RETURN(
      network->links_,
      LinkTable::Create(context.backend, device, network->communicator_->net(),
                        GinCredits::ForDepth(settings.queue_depth), view.ranks(), members.ranks));
  EXPERTD_RETURN_IF_ERROR(network->Greet(members.ranks, deadline));
  network->watcher_ = std::thread(&Network::Watch, network.get());
  return network;
}

absl::Status Network::Greet(std::span<const int> members, absl::Time deadline) const {
  const View& view = context_.view;
  const Greeter greeter{.step =
                            [&](bool post) {
                              return links_->Greet(GinGreeting::Of(view), post,
                                                   std::max(deadline, SteadyNow() + kStandstill));
                            },
                        .nodes = [&] { return ReadNodes(context_.backend, view); },
                        .nccl_error = [&] { return communicator_->error(); },
                        .nics = [&] { return NearestNics(context_.backend); }};
  return ProveLinks(view, context_.board, members, greeter, deadline);
}

Network::~Network() {
  stopping_.Notify();
  if (watcher_.joinable()) watcher_.join();
}

std::vector<int> Network::Behind(const std::vector<LinkTable::Peer>& peers) const {
  std::vector<int> behind;
  for (int rank = 0; rank < std::ssize(peers); ++rank) {
    const bool gone = IsGoneByBoard(context_.board, rank);
    if (!gone && peers[rank].finished < peers[rank].posted) behind.push_back(rank);
  }
  return behind;
}

absl::Status Network::Flush(absl::Time deadline) const {
  // Nobody reads a put that has no signal behind it, and a finished signal has arrived.
  for (;; absl::SleepFor(absl::Milliseconds(1))) {
    EXPERTD_ASSIGN_OR_RETURN(const auto peers,
                             links_->Survey(std::max(deadline, SteadyNow() + kStandstill)));
    const std::vector<int> behind = Behind(peers);
    if (behind.empty()) return absl::OkStatus();
    if (SteadyNow() > deadline) {
      return absl::DeadlineExceededError(
          absl::StrCat("gin has not delivered all to rank ", absl::StrJoin(behind, ", ")));
    }
  }
}

/// NCCL's error names no peer, and with GDAKI the others stay within reach.
void Network::Watch() {
  const int ranks = context_.view.ranks();
  std::vector<LinkTable::Peer> before(ranks);
  std::vector<bool> reported(ranks);
  while (!stopping_.WaitFor(kStandstill)) {
    const absl::Status error = communicator_->error();
    if (error.ok()) continue;
    const auto now = links_->Survey(SteadyNow() + kStandstill);
    if (!now.ok()) continue;
    for (const int peer : Behind(before)) {
      if (reported[peer] || (*now)[peer].finished != before[peer].finished) continue;
      reported[peer] = true;
      context_.on_link_error(peer, absl::UnavailableError(absl::StrCat(
                                       "gin does not reach rank ", peer, ": ", error.message())));
    }
    before = *now;
  }
}

}  // namespace expertd::gin
