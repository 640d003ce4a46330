#include "daemon/transport/mlx5/network.h"

#include <unistd.h>

#include <bit>

#include "absl/strings/str_cat.h"
#include "base/clock.h"
#include "daemon/transport/common/endpoint_address.h"
#include "daemon/transport/common/options.h"
#include "daemon/transport/common/topology.h"

namespace expertd::mlx5 {
namespace {

constexpr const char* kUntried = "this transport has not run on a NIC, only against a model of one";
constexpr absl::Duration kGreetingPoll = absl::Milliseconds(1);

/// The start of an endpoint address.
struct Whereto {
  verbs::Address port;
  /// The number of the queue pair for hails.
  uint32_t hailer;
  int32_t rail;
};

/// What an endpoint address says of a window.
struct Keys {
  uint64_t window;
  uint32_t payload;
  uint32_t signals;
};

absl::StatusOr<uint32_t> Depth(const TransportOptions& options) {
  EXPERTD_ASSIGN_OR_RETURN(const uint32_t depth,
                           NumberOption(options, kDepthOption, 256, kFewestSlots, kMaxSlots));
  if (std::has_single_bit(depth)) return depth;
  return absl::InvalidArgumentError(
      absl::StrCat("--", kDepthOption, " takes a power of two, not ", depth));
}

absl::StatusOr<verbs::Adapter> OpenAdapter(Backend& backend, const TransportOptions& options,
                                           const std::string& host, int turn) {
  EXPERTD_ASSIGN_OR_RETURN(
      const auto adapters,
      verbs::Adapter::Open(options, Whereabouts::Of(backend.nic_access().pci_address, host, turn)));
  // A kernel's signal vouches only for the puts of its own queue, so there is no striping.
  EXPERTD_RETURN_IF_ERROR(Devx::Check(adapters[0]));
  return adapters[0];
}

}  // namespace

absl::Status Network::Check(const TransportOptions& options) { return Depth(options).status(); }

absl::StatusOr<std::string> Network::Probe(Backend& backend, const TransportOptions& options) {
  EXPERTD_RETURN_IF_ERROR(Check(options));
  EXPERTD_ASSIGN_OR_RETURN(const verbs::Adapter adapter, OpenAdapter(backend, options, "", 0));
  return absl::StrCat(adapter.route.name(), "; ", kUntried);
}

absl::StatusOr<std::unique_ptr<Network>> Network::Open(const TransportContext& context,
                                                       Poster& poster) {
  const View& view = context.view;
  EXPERTD_ASSIGN_OR_RETURN(const uint32_t depth, Depth(context.options));
  EXPERTD_ASSIGN_OR_RETURN(verbs::Adapter adapter, OpenAdapter(context.backend, context.options,
                                                               context.host, Rails::RailOf(view)));
  std::unique_ptr<Network> self(new Network(context, poster, std::move(adapter)));
  EXPERTD_RETURN_IF_ERROR(self->RegisterMemory());
  EXPERTD_RETURN_IF_ERROR(self->CreateQueues(depth));
  EXPERTD_RETURN_IF_ERROR(self->hailer_.Open());
  self->port_ = {
      .peers = self->memory_->peers(),
      .traffic = self->memory_->traffic(),
      .window = {reinterpret_cast<uint64_t>(view.window(view.rank)), self->payload_.region->lkey},
      .sink = {reinterpret_cast<uint64_t>(&self->sink_), self->sink_region_.region->lkey}};
  return self;
}

int Network::QueueOf(int peer, int lane) const {
  return (peer < view().first_local() ? peer : peer - view().locals()) * kLanes + lane;
}

int Network::PeerOf(int queue) const {
  const int index = queue / kLanes;
  return index < view().first_local() ? index : index + view().locals();
}

/// Peers reach only signals and mailboxes. Ordering is not relaxed: a signal must follow its puts.
absl::Status Network::RegisterMemory() {
  using verbs::Registration;
  constexpr uint64_t kFirstSignal = offsetof(Control, signals);
  std::byte* window = view().window(view().rank);
  EXPERTD_ASSIGN_OR_RETURN(payload_,
                           Registration::OfWindow(adapter_, context_.backend, window, kControlBytes,
                                                  view().layout.network_end()));
  EXPERTD_ASSIGN_OR_RETURN(
      signals_,
      Registration::OfWindow(adapter_, context_.backend, window, kFirstSignal,
                             kFirstSignal + sizeof(Control::signals), IBV_ACCESS_REMOTE_ATOMIC));
  EXPERTD_ASSIGN_OR_RETURN(
      sink_region_, Registration::OfHost(adapter_, std::as_writable_bytes(std::span(&sink_, 1))));
  return absl::OkStatus();
}

absl::Status Network::CreateQueues(uint32_t depth) {
  const int queues = (view().ranks() - view().locals()) * kLanes;
  EXPERTD_ASSIGN_OR_RETURN(memory_,
                           QueueMemory::Create(context_.backend, view().ranks(), queues, depth));
  EXPERTD_ASSIGN_OR_RETURN(devx_, Devx::Open(adapter_, context_.backend, *memory_));
  EXPERTD_ASSIGN_OR_RETURN(registers_, poster_.MapRegisters(devx_->page(), getpagesize()));
  for (int queue = 0; queue < queues; ++queue) {
    EXPERTD_ASSIGN_OR_RETURN(QueuePair pair, devx_->Create(memory_->places(queue), depth));
    pairs_.push_back(std::move(pair));
  }
  return absl::OkStatus();
}

std::string Network::endpoint_address() const {
  AddressWriter writer;
  writer.Put(Whereto{address_, hailer_.number(), Rails::RailOf(view())})
      .Put(Keys{port_.window.address, payload_.region->rkey, signals_.region->rkey});
  for (int peer = 0; peer < view().ranks(); ++peer) {
    for (int lane = 0; lane < kLanes; ++lane) {
      writer.Put<uint32_t>(view().is_local(peer) ? 0 : pairs_[QueueOf(peer, lane)].number);
    }
  }
  return writer.endpoint_address();
}

absl::StatusOr<Peer> Network::ConnectTo(int peer, std::string_view endpoint_address, int turn) {
  AddressReader reader(endpoint_address);
  const auto whereto = reader.Take<Whereto>();
  const auto keys = reader.Take<Keys>();
  std::array<uint32_t, kLanes> numbers{};
  for (int rank = 0; rank <= view().rank; ++rank) numbers = reader.Take<decltype(numbers)>();
  Peer connected{.window = {keys.window, keys.payload},
                 .signals = {keys.window + offsetof(Control, signals), keys.signals},
                 .connected = true};
  auto* doorbell = At<uint64_t>(registers_.get(), devx_->doorbell_offset());
  for (int lane = 0; lane < kLanes; ++lane) {
    if (numbers[lane] == 0) return absl::InvalidArgumentError("it has no queue pair for this rank");
    const int queue = QueueOf(peer, lane);
    EXPERTD_RETURN_IF_ERROR(devx_->Connect(pairs_[queue], address_, whereto.port, numbers[lane],
                                           verbs::TimeoutExponent(adapter_.route, context_.board),
                                           turn + lane));
    connected.queues[lane] = SendQueue(memory_->rings(queue, pairs_[queue].number, doorbell));
  }
  EXPERTD_RETURN_IF_ERROR(hailer_.AddPeer(peer, whereto.port, whereto.hailer));
  return connected;
}

absl::Status Network::Connect(std::span<const std::string> endpoint_addresses,
                              absl::Time deadline) {
  Rails rails(view());
  for (int peer = 0; peer < view().ranks(); ++peer) {
    if (view().is_local(peer) || endpoint_addresses[peer].empty()) continue;
    rails.Add(peer, AddressReader(endpoint_addresses[peer]).Take<Whereto>().rail);
  }
  const std::vector<int> order = rails.InOrder();
  std::vector<Peer> peers(view().ranks());
  // Most rows travel within a rail. So the peers of this one take a bond's ports in turn, and
  // neighbouring ranks, which may share the bond, begin on different ports.
  for (int turn = Rails::RailOf(view()); const int peer : order) {
    const absl::StatusOr<Peer> connected = ConnectTo(peer, endpoint_addresses[peer], turn++);
    if (!connected.ok()) {
      return {
          connected.status().code(),
          Unreachable(peer, std::string(connected.status().message())).append(rails.HintFor(peer))};
    }
    peers[peer] = *connected;
  }
  EXPERTD_RETURN_IF_ERROR(memory_->WritePeers(peers));

  Causes lost = AwaitHails(order, deadline);
  if (lost.empty()) {
    EXPERTD_ASSIGN_OR_RETURN(lost, Greet(order, deadline));
  }
  for (auto& [peer, cause] : lost) cause = Unreachable(peer, cause);
  // The supervisor tries again after this kind of error, as the peer may have just died.
  if (!lost.empty()) return absl::DeadlineExceededError(rails.Explain(lost));

  reported_.resize(view().ranks());
  // A peer whose answer was lost still hails.
  watch_.emplace(
      *memory_, [this](int queue, std::string_view cause) { ReportError(queue, cause); },
      [this] { hailer_.Answer(); });
  return absl::OkStatus();
}

/// Waits until each peer has said that its queue pairs are connected.
Network::Causes Network::AwaitHails(std::span<const int> peers, absl::Time deadline) {
  for (;; absl::SleepFor(kGreetingPoll)) {
    const bool late = SteadyNow() >= deadline;
    Causes silent;
    for (const int peer : peers) {
      if (!hailer_.Exchange(peer) && !IsGoneByBoard(context_.board, peer)) silent[peer] = kNoAnswer;
    }
    hailer_.Answer();
    if (silent.empty() || late) return silent;
  }
}

/// Waits for every queue even after one has failed, since it matters which others do.
absl::StatusOr<Network::Causes> Network::Greet(std::span<const int> peers, absl::Time deadline) {
  EXPERTD_RETURN_IF_ERROR(
      poster_.Greet(port_, view().ranks(), Greeting::Of(view()), memory_->stream()));
  for (Causes failed;; absl::SleepFor(kGreetingPoll)) {
    const bool late = SteadyNow() >= deadline;
    hailer_.Answer();
    EXPERTD_ASSIGN_OR_RETURN(const std::vector<Completion> entries, memory_->ReadCompletions());
    bool pending = false;
    for (const int peer : peers) {
      const bool gone = IsGoneByBoard(context_.board, peer);
      if (gone) failed.erase(peer);
      if (gone || failed.contains(peer)) continue;
      for (int queue = QueueOf(peer, 0); queue < QueueOf(peer, kLanes); ++queue) {
        if (IsError(entries[queue].tail)) {
          failed[peer] = ErrorWatch::CauseOf(*memory_, queue, entries[queue]);
        } else if (Widen(0, entries[queue].tail) == 0) {
          pending = true;
          if (late) failed.emplace(peer, kNoAnswer);
        }
      }
    }
    if (!pending || late) return failed;
  }
}

std::string Network::Unreachable(int peer, std::string_view cause) const {
  std::string message = CannotReach(view().rank, peer, adapter_.route.name(), cause);
  const std::vector<std::string> events = adapter_.TakeEvents();
  if (!events.empty()) absl::StrAppend(&message, "; the NIC last reported: ", events.back());
  return message;
}

void Network::ReportError(int queue, std::string_view cause) {
  const int peer = PeerOf(queue);
  if (reported_[peer]) return;
  reported_[peer] = true;
  context_.on_link_error(peer, absl::UnavailableError(Unreachable(peer, cause)));
}

absl::Status Network::Flush(absl::Time deadline) const {
  const absl::Duration limit = std::max(deadline - SteadyNow(), absl::ZeroDuration());
  EXPERTD_RETURN_IF_ERROR(poster_.Flush(port_, view().ranks(), absl::ToInt64Nanoseconds(limit),
                                        memory_->flush_result(), memory_->stream()));
  EXPERTD_ASSIGN_OR_RETURN(const int late, memory_->ReadFlushResult());
  if (late < 0) return absl::OkStatus();
  return absl::DeadlineExceededError(
      absl::StrCat(adapter_.route.name(), " has not delivered all that was sent to rank ", late));
}

std::string Network::description() const {
  const int ports = devx_->bonded_ports();
  const std::string bond = ports > 1 ? absl::StrCat(", a bond of ", ports, " ports") : "";
  return absl::StrCat(adapter_.route.name(), bond, ", ", payload_.means, ", ", memory_->depth(),
                      " slots a queue; ", kUntried);
}

std::vector<LinkCounters> Network::counters() const {
  std::vector<LinkCounters> counters(view().ranks());
  const auto traffic = memory_->ReadTraffic();
  for (size_t peer = 0; traffic.ok() && peer < counters.size(); ++peer) {
    const Traffic& sent = (*traffic)[peer];
    counters[peer] = {sent.put_bytes, sent.puts, sent.signals};
  }
  return counters;
}

}  // namespace expertd::mlx5
