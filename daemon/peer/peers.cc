#include "daemon/peer/peers.h"

#include <fcntl.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server_builder.h>
#include <poll.h>

#include <atomic>
#include <map>
#include <optional>
#include <set>
#include <thread>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "absl/synchronization/mutex.h"
#include "base/clock.h"
#include "daemon/common/secret.h"
#include "daemon/common/tcp_port.h"
#include "daemon/peer/credentials.h"
#include "expertd/v1/peer.grpc.pb.h"
#include "proto/call_watch.h"
#include "proto/channel.h"

namespace expertd {
namespace {

using Stub = v1::PeerService::Stub;

constexpr absl::Duration kExchangeLimit = absl::Seconds(2);
/// Added to the call's deadline, so that the rendezvous times out first and names who is missing.
constexpr absl::Duration kEnrolSlack = absl::Seconds(5);
constexpr absl::Duration kChannelIdleLimit = absl::Minutes(1);
/// A failing channel is replaced at this age. gRPC would reconnect by itself, but its timers stall
/// after the wall clock has been set back.
constexpr absl::Duration kFailedChannelLife = absl::Seconds(1);
constexpr int kMaxMessageBytes = 16 << 20;
/// The limit on connections that are not authenticated yet.
constexpr size_t kMaxStrangers = 256;

/// Trusts the connection that gRPC's peer() names, such as "ipv4:10.0.0.2:4711" or
/// "ipv6:%5Bfe80::2%25eth0%5D:4711".
void Trust(TcpPort& port, const std::string& peer) {
  const size_t first = peer.find(':') + 1;
  const size_t last = peer.rfind(':');
  const std::string host =
      absl::StrReplaceAll(peer.substr(first, last - first),
                          {{"%5B", ""}, {"%5D", ""}, {"[", ""}, {"]", ""}, {"::ffff:", ""}});
  if (int number = 0; absl::SimpleAtoi(peer.substr(last + 1), &number)) {
    port.Trust(host.substr(0, host.find('%')), number);
  }
}

/// gRPC tells a failed handshake from an absent peer only in its text.
absl::Status WithTlsRemedy(const absl::Status& status) {
  if (!absl::IsUnavailable(status)) return status;
  // Drop gRPC's preamble: a group keeps only 256 bytes of the reason for a peer's silence.
  const absl::string_view cause =
      absl::StripPrefix(status.message(), "failed to connect to all addresses; last error: ");
  const char* remedy = nullptr;
  if (absl::StrContains(cause, "not in peer certificate")) {
    remedy = "add that name to the certificate, or set --peer-tls-name to one that it has";
  } else if (absl::StrContains(cause, "handshake failed")) {
    remedy = "the peer needs TLS too, with a current certificate that --peer-ca has signed";
  }
  return remedy == nullptr ? status : absl::UnavailableError(absl::StrCat(cause, "; ", remedy));
}

absl::StatusOr<Address> Advertised(const Settings& settings, Address local) {
  const std::string& text = settings.peer_advertise;
  if (!text.empty()) {
    auto whole = ParseAddress("--peer-advertise", text, 1);
    if (whole.ok()) return whole;
    auto host = ParseAddress("--peer-advertise", absl::StrCat(text, ":", local.port), 1);
    return host.ok() ? host : whole;
  }
  if (local.host == "0.0.0.0" || local.host == "::") local.host = HostName();
  return local;
}

absl::StatusOr<std::unique_ptr<TcpPort>> Bind(const Address& local, int preferred_port) {
  // Either wildcard takes both kinds of address, on a machine that has both.
  const bool any = local.host == "0.0.0.0" || local.host == "::";
  auto port = TcpPort::Bind(any ? "::" : local.host, local.port, preferred_port);
  if (any && !port.ok()) port = TcpPort::Bind("0.0.0.0", local.port, preferred_port);
  if (port.ok()) return port;
  return absl::UnavailableError(absl::StrCat("cannot listen at --peer-listen ", local.ToString(),
                                             ": ", port.status().message()));
}

class Service final : public v1::PeerService::Service {
 public:
  Service(const Credentials& credentials, TcpPort& port) : credentials_(credentials), port_(port) {}

  void Serve(Peers::Host& host) { host_ = &host; }

  grpc::Status Enrol(grpc::ServerContext* context, const v1::Envelope* request,
                     v1::Envelope* reply) override {
    v1::Enrolment claim;
    if (const auto status = Admit(*context, "Enrol", *request, claim); !status.ok()) return status;
    const auto table = host_.load()->Enrol(claim, [context] { return context->IsCancelled(); });
    if (table.ok()) *reply = credentials_.Seal("Enrol reply", request->nonce(), *table);
    return ToGrpc(table.status());
  }

  grpc::Status Exchange(grpc::ServerContext* context, const v1::Envelope* request,
                        v1::Envelope* reply) override {
    v1::Report report;
    if (const auto status = Admit(*context, "Exchange", *request, report); !status.ok())
      return status;
    *reply = credentials_.Seal("Exchange reply", request->nonce(), host_.load()->Exchange(report));
    return grpc::Status::OK;
  }

 private:
  grpc::Status Admit(const grpc::ServerContext& context, const char* method,
                     const v1::Envelope& request, google::protobuf::MessageLite& body) {
    const absl::Status status = credentials_.Unseal(method, request, body);
    if (!status.ok()) {
      denials_.Log(LogLevel::kWarning,
                   absl::StrCat("denied ", context.peer(), ": ", status.message()));
      return ToGrpc(status);
    }
    if (!credentials_.IsFresh(request)) {
      return {grpc::UNAUTHENTICATED, "the request is too old, or the clocks of the daemons differ",
              credentials_.TellTime(request)};
    }
    Trust(port_, context.peer());
    if (host_ == nullptr) return {grpc::UNAVAILABLE, "the daemon is starting"};
    return grpc::Status::OK;
  }

  const Credentials& credentials_;
  TcpPort& port_;
  std::atomic<Peers::Host*> host_ = nullptr;
  RefusalLog denials_;
};

class GrpcPeers final : public Peers {
 public:
  GrpcPeers(Credentials credentials, std::string nonce_stem, std::unique_ptr<TcpPort> port,
            Address address)
      : credentials_(std::move(credentials)),
        nonce_stem_(std::move(nonce_stem)),
        port_(std::move(port)),
        address_(std::move(address)),
        service_(credentials_, *port_),
        completer_([this] { Complete(); }) {}
  ~GrpcPeers() override { GrpcPeers::Stop(); }

  /// gRPC gets its connections from the port, since its own listener ends for good at the first
  /// moment without a free descriptor.
  absl::Status Listen() {
    grpc::ServerBuilder builder;
    acceptor_ = builder.experimental().AddExternalConnectionAcceptor(
        grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
        ServerCredentials());
    builder.SetMaxReceiveMessageSize(kMaxMessageBytes).RegisterService(&service_);
    server_ = builder.BuildAndStart();
    if (server_ == nullptr) return absl::UnavailableError("cannot start the peer service");
    const auto visit = [this, given = false](int socket) mutable -> int16_t {
      if (std::exchange(given, true)) return 0;
      grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters connection;
      // Newer releases drop a connection that names no listener, though they do not use it.
      connection.listener_fd = port_->listener();
      connection.fd = fcntl(socket, F_DUPFD_CLOEXEC, 0);
      if (connection.fd < 0) return 0;
      acceptor_->HandleNewConnection(&connection);
      return POLLRDHUP;
    };
    port_->Serve(visit, kMaxStrangers);
    return absl::OkStatus();
  }

  void Serve(Host& host) override { service_.Serve(host); }

  void Stop() override {
    {
      const absl::MutexLock lock(&mutex_);
      if (std::exchange(stopped_, true)) return;
      for (Call* call : calls_) call->context.TryCancel();
      queue_.Shutdown();
    }
    completer_.join();
    if (server_ == nullptr) return;
    port_->StopServing();
    server_->Shutdown(GrpcDeadline(absl::Milliseconds(100)));
  }

  const Address& address() const override { return address_; }
  int port() const override { return port_->port(); }

  absl::StatusOr<v1::Table> Enrol(const std::string& rendezvous, v1::Enrolment claim,
                                  IsCancelled is_cancelled) override {
    const absl::Time deadline = SteadyNow() + absl::Milliseconds(claim.patience_ms());
    for (bool told = false;; absl::SleepFor(kCancelCheck)) {
      claim.set_patience_ms(absl::ToInt64Milliseconds(deadline - SteadyNow()));
      absl::StatusOr<v1::Table> table;
      bool again = false;
      Notification over;
      const auto call = Begin<v1::Table>(rendezvous, "Enrol", &Stub::AsyncEnrol, claim,
                                         deadline + kEnrolSlack, [&](auto result, bool corrected) {
                                           again = corrected && !told;
                                           told = corrected;
                                           table = std::move(result);
                                           over.Notify();
                                         });
      if (call == nullptr) return absl::UnavailableError("the daemon is stopping");
      while (!over.WaitFor(kCancelCheck)) {
        if (is_cancelled()) call->context.TryCancel();
      }
      if (again) continue;
      const absl::Status& status = table.status();
      const std::string where = "the rendezvous " + rendezvous;
      if (absl::IsUnauthenticated(status)) {
        return absl::UnauthenticatedError(
            absl::StrCat(where, " is refused or refuses: ", status.message()));
      }
      const bool answered = !absl::IsUnavailable(status) && SteadyNow() < deadline + kEnrolSlack;
      if (table.ok() || answered) return table;
      if (is_cancelled()) return absl::CancelledError("the join was cancelled");
      if (SteadyNow() >= deadline) {
        return absl::DeadlineExceededError(
            absl::StrCat(where, " does not answer: ", status.message()));
      }
    }
  }

  void Exchange(const std::string& address, const v1::Report& report, OnReport done) override {
    Exchange(address, std::make_shared<v1::Report>(report), std::move(done), /*told=*/false);
  }

 private:
  using Reader = grpc::ClientAsyncResponseReader<v1::Envelope>;
  using Method = std::unique_ptr<Reader> (Stub::*)(grpc::ClientContext*, const v1::Envelope&,
                                                   grpc::CompletionQueue*);

  struct Call {
    std::string address;
    std::shared_ptr<Stub> stub;
    grpc::ClientContext context;
    std::optional<CallWatch::Limit> limit;
    std::unique_ptr<Reader> reader;
    v1::Envelope reply;
    grpc::Status status;
    std::function<void()> done;
    /// Keeps the call alive until it completes.
    std::shared_ptr<Call> self;
  };

  struct Channel {
    /// Null after the channel has failed, until the next call opens another.
    std::shared_ptr<Stub> stub;
    absl::Time opened;
    absl::Time used;
    /// As for Credentials::Seal().
    absl::Duration lead;
  };

  /// `told` marks the one retry that follows a correction of the callee's time.
  void Exchange(const std::string& address, const std::shared_ptr<const v1::Report>& report,
                OnReport done, bool told) {
    Begin<v1::Report>(
        address, "Exchange", &Stub::AsyncExchange, *report, SteadyNow() + kExchangeLimit,
        [this, address, report, told, done = std::move(done)](const auto& result, bool corrected) {
          corrected && !told ? Exchange(address, report, done, true) : done(result);
        });
  }

  std::shared_ptr<grpc::ServerCredentials> ServerCredentials() const {
    if (!credentials_.tls()) return grpc::InsecureServerCredentials();
    grpc::SslServerCredentialsOptions options(
        GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
    options.pem_root_certs = credentials_.authority;
    options.pem_key_cert_pairs.push_back({credentials_.key, credentials_.certificate});
    return grpc::SslServerCredentials(options);
  }

  std::shared_ptr<Stub> StubFor(const std::string& address) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const absl::Time now = SteadyNow();
    if (!channels_.contains(address)) {
      std::erase_if(channels_,
                    [&](const auto& old) { return now - old.second.used > kChannelIdleLimit; });
    }
    Channel& channel = channels_[address];
    if (channel.stub == nullptr) {
      grpc::ChannelArguments arguments;
      arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
      arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 250);
      arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1000);
      arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
      arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
      arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
      arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
      if (!credentials_.tls_name.empty()) arguments.SetSslTargetNameOverride(credentials_.tls_name);
      const auto security = credentials_.tls()
                                ? grpc::SslCredentials({credentials_.authority, credentials_.key,
                                                        credentials_.certificate})
                                : grpc::InsecureChannelCredentials();
      channel.opened = now;
      // With an explicit scheme, gRPC cannot mistake a host named "unix" for a socket path.
      channel.stub = std::make_shared<Stub>(
          grpc::CreateCustomChannel("dns:///" + address, security, arguments));
    }
    channel.used = now;
    return channel.stub;
  }

  absl::Duration LeadOf(const std::string& address) ABSL_LOCKS_EXCLUDED(mutex_) {
    const absl::MutexLock lock(&mutex_);
    const auto channel = channels_.find(address);
    return channel == channels_.end() ? absl::ZeroDuration() : channel->second.lead;
  }

  /// If the call was refused for its timestamp, stores the callee's lead and returns true.
  bool CorrectLead(const Call& call, const std::string& nonce) ABSL_LOCKS_EXCLUDED(mutex_) {
    if (call.status.error_code() != grpc::UNAUTHENTICATED) return false;
    const auto lead = credentials_.LearnLead(call.status.error_details(), nonce);
    if (!lead) return false;
    const absl::MutexLock lock(&mutex_);
    Channel& channel = channels_[call.address];
    channel.lead = *lead;
    channel.used = SteadyNow();
    return true;
  }

  void GiveUpIfFailed(const Call& call) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const auto found = channels_.find(call.address);
    if (found == channels_.end() || found->second.stub != call.stub) return;
    Channel& channel = found->second;
    // Replace a timed-out connection, which may stay silent for minutes after its link is back.
    const grpc::StatusCode code = call.status.error_code();
    if (code == grpc::DEADLINE_EXCEEDED ||
        (code == grpc::UNAVAILABLE && SteadyNow() - channel.opened > kFailedChannelLife)) {
      channel.stub = nullptr;
    }
  }

  /// Returns null, and never calls `done`, after Stop(). The second argument of `done` is the
  /// result of CorrectLead().
  template <class Response>
  std::shared_ptr<Call> Begin(const std::string& address, const std::string& name, Method method,
                              const google::protobuf::MessageLite& request, absl::Time deadline,
                              std::function<void(absl::StatusOr<Response>, bool)> done) {
    const std::string nonce = absl::StrCat(nonce_stem_, next_nonce_++);
    const v1::Envelope sealed = credentials_.Seal(name, nonce, request, LeadOf(address));
    auto call = std::make_shared<Call>();
    call->address = address;
    call->limit.emplace(watch_, call->context, deadline - SteadyNow());
    call->done = [this, name, nonce, done = std::move(done), &ended = *call] {
      if (!ended.status.ok())
        return done(WithTlsRemedy(FromGrpc(ended.status)), CorrectLead(ended, nonce));
      // With our own nonce in place, the proof verifies only for a reply to this very call.
      ended.reply.set_nonce(nonce);
      Response response;
      const absl::Status status = credentials_.Unseal(name + " reply", ended.reply, response);
      status.ok() ? done(std::move(response), false) : done(status, false);
    };
    const absl::MutexLock lock(&mutex_);
    if (stopped_) return nullptr;
    call->self = call;
    call->stub = StubFor(address);
    call->reader = (*call->stub.*method)(&call->context, sealed, &queue_);
    call->reader->Finish(&call->reply, &call->status, call.get());
    calls_.insert(call.get());
    return call;
  }

  void Complete() {
    void* tag = nullptr;
    for (bool ok = false; queue_.Next(&tag, &ok);) {
      std::shared_ptr<Call> call;
      {
        const absl::MutexLock lock(&mutex_);
        call = std::move(static_cast<Call*>(tag)->self);
        calls_.erase(call.get());
        call->status = call->limit->Amend(call->status);
        GiveUpIfFailed(*call);
      }
      call->done();
    }
  }

  const Credentials credentials_;
  const std::string nonce_stem_;
  std::atomic<uint64_t> next_nonce_ = 0;
  const std::unique_ptr<TcpPort> port_;
  const Address address_;
  Service service_;
  std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> acceptor_;
  std::unique_ptr<grpc::Server> server_;
  grpc::CompletionQueue queue_;
  CallWatch watch_;

  absl::Mutex mutex_;
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
  std::map<std::string, Channel> channels_ ABSL_GUARDED_BY(mutex_);
  std::set<Call*> calls_ ABSL_GUARDED_BY(mutex_);
  std::thread completer_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Peers>> Peers::Start(const Settings& settings, int preferred_port) {
  EXPERTD_ASSIGN_OR_RETURN(Credentials credentials, Credentials::Load(settings));
  EXPERTD_ASSIGN_OR_RETURN(std::string nonce_stem, NewSecret());
  EXPERTD_ASSIGN_OR_RETURN(Address local, ParseAddress("--peer-listen", settings.peer_listen, 0));
  EXPERTD_ASSIGN_OR_RETURN(std::unique_ptr<TcpPort> port, Bind(local, preferred_port));
  local.port = port->port();
  EXPERTD_ASSIGN_OR_RETURN(Address address, Advertised(settings, local));
  auto peers = std::make_unique<GrpcPeers>(std::move(credentials), std::move(nonce_stem),
                                           std::move(port), std::move(address));
  EXPERTD_RETURN_IF_ERROR(peers->Listen());
  return peers;
}

}  // namespace expertd
