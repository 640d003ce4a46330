#include "daemon/transport/proxy/proxy.h"

#include <sys/eventfd.h>
#include <sys/mman.h>

#include <cerrno>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "daemon/transport/common/endpoint_address.h"
#include "daemon/transport/common/gpu_memory.h"
#include "daemon/transport/common/greeting.h"
#include "daemon/transport/common/options.h"
#include "daemon/transport/proxy/proxy_thread.h"
#include "daemon/transport/proxy/waker.h"

namespace expertd::proxy {
namespace {

/// Changes whenever mail.h or an endpoint address does.
constexpr uint32_t kMailVersion = 2;
/// Extra time for a proxy thread to notice that its greetings have timed out.
constexpr absl::Duration kGrace = absl::Seconds(1);

struct EndpointAddress {
  int rank;
  bool bounces;
  /// The rank's place on its node.
  int rail;
  std::vector<std::string_view> nics;
};

class Proxy final : public Transport, Links::Listener {
 public:
  Proxy(TransportContext context, Nics nics)
      : context_(std::move(context)), nics_(std::move(nics)) {}

  ~Proxy() override {
    Set(closing_, true);
    for (const auto& thread : threads_) thread->Close();
    waker_.reset();
    threads_.clear();
    const auto binding = context_.backend.BindThread();
    nics_.clear();
  }

  absl::Status Open(const Settings& settings) {
    const auto binding = context_.backend.BindThread();
    EXPERTD_RETURN_IF_ERROR(ChoosePath(settings.memory));
    EXPERTD_RETURN_IF_ERROR(MapMail());
    for (int index = 0; index < settings.threads; ++index) {
      std::shared_ptr<void> stream;
      if (path_ == Path::kBounced) {
        EXPERTD_ASSIGN_OR_RETURN(stream, context_.backend.CreateStream());
      }
      Fd wake(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
      if (!wake.valid()) return absl::ErrnoToStatus(errno, "cannot create an eventfd");
      std::vector<Channel*> channels;
      for (const auto& nic : nics_) channels.push_back(&nic->channel(index));
      Links::Listener& listener = *this;
      threads_.push_back(std::make_unique<ProxyThread>(
          index, settings.threads, context_.backend, std::move(channels),
          WindowAccess(context_.backend, context_.view, context_.board, mail_.get(), path_, stream),
          listener, std::move(wake)));
    }
    return absl::OkStatus();
  }

  std::string endpoint_address() const override {
    AddressWriter writer;
    writer.Put(kMailVersion).Put<uint8_t>(path_ == Path::kBounced).Put<uint8_t>(rail());
    writer.Put<uint8_t>(nics_.size());
    for (const auto& nic : nics_) writer.PutText(nic->endpoint_address());
    return writer.endpoint_address();
  }

  absl::Status Connect(std::span<const std::string> endpoint_addresses,
                       absl::Time deadline) override {
    EXPERTD_ASSIGN_OR_RETURN(std::vector<EndpointAddress> peers, Read(endpoint_addresses));
    Rails rails(context_.view);
    for (const EndpointAddress& peer : peers) rails.Add(peer.rank, peer.rail);
    const auto binding = context_.backend.BindThread();
    for (const int rank : rails.InOrder()) {
      const EndpointAddress& peer = *std::ranges::find(peers, rank, &EndpointAddress::rank);
      EXPERTD_RETURN_IF_ERROR(ConnectTo(peer, std::string(rails.HintFor(rank))));
    }
    StartThreads(deadline);
    // The supervisor tries again after this kind of error, as the peer may have just died.
    for (const auto& thread : threads_) {
      if (thread->AwaitGreetings(deadline + kGrace)) continue;
      return absl::DeadlineExceededError(
          Unreachable(context_.view.rank, 0, "the proxy is stuck in a call of the NIC or the GPU"));
    }
    const absl::MutexLock lock(&mutex_);
    connected_ = ungreeted_.empty();
    return connected_ ? absl::OkStatus() : absl::DeadlineExceededError(rails.Explain(ungreeted_));
  }

  std::string description() const override {
    const absl::MutexLock lock(&mutex_);
    return absl::StrCat(NamesOf(nics_), "; ", registration_, "; ", threads_.size(), " proxy thread",
                        threads_.size() == 1 ? "" : "s", cpus_.empty() ? "" : " on CPUs ", cpus_);
  }

  std::vector<LinkCounters> counters() const override {
    std::vector<LinkCounters> all(context_.view.ranks());
    const absl::MutexLock lock(&mutex_);
    for (int peer = 0; started_ && peer < context_.view.ranks(); ++peer) {
      all[peer] = threads_[peer % threads_.size()]->links().counters(peer);
    }
    return all;
  }

 private:
  template <class T>
  void Set(T& guarded, T value) {
    const absl::MutexLock lock(&mutex_);
    guarded = std::move(value);
  }

  int rail() const { return Rails::RailOf(context_.view); }

  absl::Status ChoosePath(Settings::Memory memory) {
    const absl::StatusOr<std::string> direct = memory == Settings::Memory::kBounce
                                                   ? absl::CancelledError("it was asked for")
                                                   : RegisterWindow();
    if (direct.ok()) {
      registration_ = *direct + (path_ == Path::kFlushed ? ", flushed before each signal" : "");
    } else if (memory == Settings::Memory::kDirect) {
      return absl::FailedPreconditionError(
          absl::StrCat(NamesOf(nics_), " cannot reach the window: ", direct.status().message()));
    } else {
      path_ = Path::kBounced;
      registration_ = absl::StrCat("host bounce buffer (", direct.status().message(), ")");
      if (memory == Settings::Memory::kAuto && nics_[0]->is_rdma()) {
        context_.warn(absl::StrCat("rows go through host memory, which is slow, as ",
                                   NamesOf(nics_),
                                   " cannot reach the window: ", direct.status().message()));
      }
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::string> RegisterWindow() {
    const View& view = context_.view;
    if (!access_.direct) return absl::FailedPreconditionError("the GPU has no GPUDirect RDMA");
    const Visibility visibility = VisibilityOf(access_, view);
    if (visibility == Visibility::kNever) {
      return absl::FailedPreconditionError("the GPU neither orders nor flushes a NIC's writes");
    }
    if (visibility == Visibility::kAfterFlush) path_ = Path::kFlushed;
    std::string means;
    for (const auto& nic : nics_) {
      EXPERTD_ASSIGN_OR_RETURN(
          means, nic->RegisterWindow(context_.backend, view.window(view.rank), kControlBytes,
                                     view.layout.network_end()));
    }
    return means;
  }

  absl::Status MapMail() {
    const uint64_t bytes = MailLayout{context_.view.ranks()}.bytes(path_ == Path::kBounced);
    void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) {
      return absl::ErrnoToStatus(errno, absl::StrCat("cannot map ", bytes, " bytes for the proxy"));
    }
    mail_ = Mapping(static_cast<std::byte*>(start), [bytes](std::byte* at) { munmap(at, bytes); });
    if (path_ == Path::kBounced) {
      EXPERTD_ASSIGN_OR_RETURN(pinned_, context_.backend.Pin(start, bytes));
    }
    for (const auto& nic : nics_) EXPERTD_RETURN_IF_ERROR(nic->RegisterMail({mail_.get(), bytes}));
    return absl::OkStatus();
  }

  /// Parses the endpoint addresses of the unmasked ranks of other nodes.
  absl::StatusOr<std::vector<EndpointAddress>> Read(
      std::span<const std::string> endpoint_addresses) const {
    const View& view = context_.view;
    if (std::ssize(endpoint_addresses) != view.ranks()) {
      return absl::InvalidArgumentError(absl::StrCat("there are ", endpoint_addresses.size(),
                                                     " endpoint addresses for ", view.ranks(),
                                                     " ranks"));
    }
    std::vector<EndpointAddress> peers;
    for (int peer = 0; peer < view.ranks(); ++peer) {
      if (view.is_local(peer) || endpoint_addresses[peer].empty()) continue;
      AddressReader reader(endpoint_addresses[peer]);
      const bool same_version = reader.Take<uint32_t>() == kMailVersion;
      EndpointAddress& endpoint_address = peers.emplace_back(
          EndpointAddress{peer, reader.Take<uint8_t>() != 0, reader.Take<uint8_t>()});
      endpoint_address.nics.resize(reader.Take<uint8_t>());
      for (std::string_view& nic : endpoint_address.nics) nic = reader.TakeText();
      if (!reader.ok() || !same_version || endpoint_address.nics.empty()) {
        return absl::FailedPreconditionError(
            Unreachable(peer, 0, "it runs another transport, or another version of it"));
      }
    }
    return peers;
  }

  absl::Status ConnectTo(const EndpointAddress& peer, const std::string& hint) {
    const size_t stripes = Min(nics_.size(), peer.nics.size());
    for (size_t nic = 0; nic < stripes; ++nic) {
      const absl::Status status = nics_[nic]->Connect(peer.rank, peer.nics[nic]);
      if (status.ok()) continue;
      return {status.code(),
              Unreachable(peer.rank, 1U << nic, absl::StrCat(status.message(), hint))};
    }
    threads_[peer.rank % threads_.size()]->links().Add(peer.rank, peer.bounces, stripes);
    return absl::OkStatus();
  }

  void StartThreads(absl::Time deadline) {
    std::vector<int> eventfds;
    for (const auto& thread : threads_) eventfds.push_back(thread->eventfd());
    if (access_.gpu < 0) waker_ = std::make_unique<Waker>(context_.board, eventfds);
    for (const auto& thread : threads_) {
      thread->Start(deadline);
      Set(cpus_, PinNear(thread->handle(), nics_[0]->device()));
    }
    Set(started_, true);
  }

  std::string Unreachable(int peer, uint32_t nics, const std::string& cause) const {
    return CannotReach(context_.view.rank, peer, NamesOf(nics_, nics), cause);
  }

  void OnLost(int peer, uint32_t nics, const std::string& cause) override {
    std::string message = Unreachable(peer, nics, cause);
    {
      const absl::MutexLock lock(&mutex_);
      if (closing_ || (peer == context_.view.rank && std::exchange(halted_, true))) return;
      if (!news_.empty()) {
        const absl::Duration age = absl::Trunc(SteadyNow() - news_time_, absl::Milliseconds(100));
        absl::StrAppend(&message, "; ", absl::FormatDuration(age), " ago, ", news_);
      }
      if (!connected_) {
        ungreeted_.emplace(peer, std::move(message));
        return;
      }
    }
    context_.on_link_error(peer, absl::UnavailableError(message));
  }

  void OnNews(int nic, const std::string& news) override {
    const std::string text = absl::StrCat(nics_[nic]->name(), " reported: ", news);
    context_.warn(text);
    const absl::MutexLock lock(&mutex_);
    news_ = text;
    news_time_ = SteadyNow();
  }

  const TransportContext context_;
  const NicAccess access_ = context_.backend.nic_access();
  Path path_ = Path::kDirect;
  std::string registration_;

  mutable absl::Mutex mutex_;
  std::string cpus_;
  bool started_ = false;
  /// Until this is set, a lost link goes to `ungreeted_` and fails Connect().
  bool connected_ = false;
  std::map<int, std::string> ungreeted_;
  /// The latest event that a NIC has reported.
  std::string news_;
  absl::Time news_time_;
  bool halted_ = false;
  bool closing_ = false;

  // Each member uses those above it, so the order of destruction matters.
  Mapping mail_;
  Mapping pinned_;
  Nics nics_;
  std::vector<std::unique_ptr<ProxyThread>> threads_;
  std::unique_ptr<Waker> waker_;
};

}  // namespace

absl::StatusOr<Settings> Settings::From(const TransportOptions& options,
                                        const std::string& prefix) {
  EXPERTD_ASSIGN_OR_RETURN(const std::string threads,
                           ChoiceOption(options, prefix + "-threads", {"1", "2", "4"}));
  EXPERTD_ASSIGN_OR_RETURN(const std::string memory,
                           ChoiceOption(options, prefix + "-memory", {"auto", "direct", "bounce"}));
  static_assert(kRingsOfLane % 4 == 0);
  return Settings{std::stoi(threads), memory == "auto"     ? Memory::kAuto
                                      : memory == "direct" ? Memory::kDirect
                                                           : Memory::kBounce};
}

Whereabouts WhereaboutsOf(const TransportContext& context) {
  return Whereabouts::Of(context.backend.nic_access().pci_address, context.host,
                         context.view.rank - context.view.first_local());
}

std::string NamesOf(const Nics& nics, uint32_t which) {
  std::vector<std::string> names;
  for (size_t nic = 0; nic < nics.size(); ++nic) {
    std::string name = nics[nic]->name();
    if ((which == 0 || (which >> nic & 1) != 0) && std::ranges::count(names, name) == 0) {
      names.push_back(std::move(name));
    }
  }
  return absl::StrJoin(names, " and ");
}

absl::StatusOr<std::unique_ptr<Transport>> Open(const TransportContext& context,
                                                const Settings& settings, Nics nics) {
  auto proxy = std::make_unique<Proxy>(context, std::move(nics));
  EXPERTD_RETURN_IF_ERROR(proxy->Open(settings));
  return proxy;
}

}  // namespace expertd::proxy
