#include "daemon/peer/peers.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server_builder.h>

#include <atomic>
#include <map>
#include <set>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "base/clock.h"
#include "daemon/common/secret.h"
#include "daemon/peer/credentials.h"
#include "expertd/v1/peer.grpc.pb.h"
#include "proto/channel.h"

namespace expertd {
namespace {

using Stub = v1::PeerService::Stub;

constexpr absl::Duration kExchangeLimit = absl::Seconds(2);
/// The rendezvous applies a claim's patience itself, and its error names who is missing.
constexpr absl::Duration kEnrolSlack = absl::Seconds(5);
constexpr absl::Duration kChannelIdleLimit = absl::Minutes(1);
constexpr int kMaxMessageBytes = 16 << 20;

class Service final : public v1::PeerService::Service {
 public:
  explicit Service(const Credentials& credentials) : credentials_(credentials) {}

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
    // Strangers cannot fill the log.
    const int64_t second = absl::ToUnixSeconds(absl::Now());
    if (!status.ok() && last_denial_.exchange(second) != second) {
      Log(LogLevel::kWarning, absl::StrCat("denied ", context.peer(), ": ", status.message()));
    }
    if (status.ok() && host_ == nullptr) return {grpc::UNAVAILABLE, "the daemon is starting"};
    return ToGrpc(status);
  }

  const Credentials& credentials_;
  std::atomic<Peers::Host*> host_ = nullptr;
  std::atomic<int64_t> last_denial_ = 0;
};

class GrpcPeers final : public Peers {
 public:
  GrpcPeers(Credentials credentials, std::string nonce_stem)
      : credentials_(std::move(credentials)),
        nonce_stem_(std::move(nonce_stem)),
        service_(credentials_),
        completer_([this] { Complete(); }) {}
  ~GrpcPeers() override { GrpcPeers::Stop(); }

  absl::Status Listen(const Settings& settings) {
    EXPERTD_ASSIGN_OR_RETURN(Address local, ParseAddress("--peer-listen", settings.peer_listen, 0));
    grpc::ServerBuilder builder;
    builder.AddListeningPort(local.ToString(), ServerCredentials(), &local.port);
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    builder.SetMaxReceiveMessageSize(kMaxMessageBytes).RegisterService(&service_);
    server_ = builder.BuildAndStart();
    if (server_ == nullptr) {
      return absl::UnavailableError(
          absl::StrCat("cannot listen at --peer-listen ", settings.peer_listen,
                       ": the port is taken, or the address is not this machine's",
                       credentials_.tls() ? ", or --peer-cert and --peer-key are no pair" : ""));
    }
    EXPERTD_ASSIGN_OR_RETURN(address_, Advertised(settings, local));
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
    server_->Shutdown(absl::ToChronoTime(absl::Now() + absl::Milliseconds(100)));
  }

  const Address& address() const override { return address_; }

  absl::StatusOr<v1::Table> Enrol(const std::string& rendezvous, v1::Enrolment claim,
                                  IsCancelled is_cancelled) override {
    const absl::Time deadline = absl::Now() + absl::Milliseconds(claim.patience_ms());
    for (;; absl::SleepFor(kCancelCheck)) {
      claim.set_patience_ms(absl::ToInt64Milliseconds(deadline - absl::Now()));
      absl::StatusOr<v1::Table> table;
      absl::Notification over;
      const auto call = Begin<v1::Table>(rendezvous, "Enrol", &Stub::AsyncEnrol, claim,
                                         deadline + kEnrolSlack, [&](auto result) {
                                           table = std::move(result);
                                           over.Notify();
                                         });
      if (call == nullptr) return absl::UnavailableError("the daemon is stopping");
      while (!over.WaitForNotificationWithTimeout(kCancelCheck)) {
        if (is_cancelled()) call->context.TryCancel();
      }
      const absl::Status& status = table.status();
      const std::string where = "the rendezvous " + rendezvous;
      if (absl::IsUnauthenticated(status)) {
        return absl::UnauthenticatedError(
            absl::StrCat(where, " is refused or refuses: ", status.message()));
      }
      const bool answered = !absl::IsUnavailable(status) && absl::Now() < deadline + kEnrolSlack;
      if (table.ok() || answered) return table;
      if (is_cancelled()) return absl::CancelledError("the join was cancelled");
      if (absl::Now() >= deadline) {
        return absl::DeadlineExceededError(
            absl::StrCat(where, " does not answer: ", status.message()));
      }
    }
  }

  void Exchange(const std::string& address, const v1::Report& report, OnReport done) override {
    Begin<v1::Report>(address, "Exchange", &Stub::AsyncExchange, report,
                      absl::Now() + kExchangeLimit, std::move(done));
  }

 private:
  using Reader = grpc::ClientAsyncResponseReader<v1::Envelope>;
  using Method = std::unique_ptr<Reader> (Stub::*)(grpc::ClientContext*, const v1::Envelope&,
                                                   grpc::CompletionQueue*);

  struct Call {
    std::shared_ptr<Stub> stub;
    grpc::ClientContext context;
    std::unique_ptr<Reader> reader;
    v1::Envelope reply;
    grpc::Status status;
    std::function<void()> done;
    /// Keeps the call until it has ended.
    std::shared_ptr<Call> self;
  };

  struct Channel {
    std::shared_ptr<Stub> stub;
    absl::Time used;
  };

  static absl::StatusOr<Address> Advertised(const Settings& settings, Address local) {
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

  std::shared_ptr<grpc::ServerCredentials> ServerCredentials() const {
    if (!credentials_.tls()) return grpc::InsecureServerCredentials();
    grpc::SslServerCredentialsOptions options(
        GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
    options.pem_root_certs = credentials_.authority;
    options.pem_key_cert_pairs.push_back({credentials_.key, credentials_.certificate});
    return grpc::SslServerCredentials(options);
  }

  std::shared_ptr<Stub> StubFor(const std::string& address) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const absl::Time now = absl::Now();
    if (!channels_.contains(address)) {
      std::erase_if(channels_,
                    [&](const auto& old) { return now - old.second.used > kChannelIdleLimit; });
      grpc::ChannelArguments arguments;
      arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
      arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 250);
      arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1000);
      arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
      arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
      arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
      arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
      const auto security = credentials_.tls()
                                ? grpc::SslCredentials({credentials_.authority, credentials_.key,
                                                        credentials_.certificate})
                                : grpc::InsecureChannelCredentials();
      // The scheme keeps a host that is named "unix" from meaning anything else.
      channels_[address].stub = std::make_shared<Stub>(
          grpc::CreateCustomChannel("dns:///" + address, security, arguments));
    }
    channels_[address].used = now;
    return channels_[address].stub;
  }

  /// Returns null, and never calls `done`, after Stop().
  template <class Response>
  std::shared_ptr<Call> Begin(const std::string& address, const std::string& name, Method method,
                              const google::protobuf::MessageLite& request, absl::Time deadline,
                              std::function<void(absl::StatusOr<Response>)> done) {
    const std::string nonce = absl::StrCat(nonce_stem_, next_nonce_++);
    const v1::Envelope sealed = credentials_.Seal(name, nonce, request);
    auto call = std::make_shared<Call>();
    call->context.set_deadline(absl::ToChronoTime(deadline));
    call->done = [this, name, nonce, done = std::move(done), &ended = *call] {
      if (!ended.status.ok()) return done(FromGrpc(ended.status));
      // The proof then holds only for a reply to this very call.
      ended.reply.set_nonce(nonce);
      Response response;
      const absl::Status status = credentials_.Unseal(name + " reply", ended.reply, response);
      status.ok() ? done(std::move(response)) : done(status);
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
        // A connection that has fallen silent may stay so for minutes after its link is back.
        if (call->status.error_code() == grpc::DEADLINE_EXCEEDED) {
          std::erase_if(channels_, [&](const auto& old) { return old.second.stub == call->stub; });
        }
      }
      call->done();
    }
  }

  const Credentials credentials_;
  const std::string nonce_stem_;
  std::atomic<uint64_t> next_nonce_ = 0;
  Address address_;
  Service service_;
  std::unique_ptr<grpc::Server> server_;
  grpc::CompletionQueue queue_;

  absl::Mutex mutex_;
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
  std::map<std::string, Channel> channels_ ABSL_GUARDED_BY(mutex_);
  std::set<Call*> calls_ ABSL_GUARDED_BY(mutex_);
  std::thread completer_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Peers>> Peers::Start(const Settings& settings) {
  EXPERTD_ASSIGN_OR_RETURN(Credentials credentials, Credentials::Load(settings));
  EXPERTD_ASSIGN_OR_RETURN(std::string nonce_stem, NewSecret());
  auto peers = std::make_unique<GrpcPeers>(std::move(credentials), std::move(nonce_stem));
  EXPERTD_RETURN_IF_ERROR(peers->Listen(settings));
  return peers;
}

}  // namespace expertd
