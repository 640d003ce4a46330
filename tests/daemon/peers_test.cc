// How groups form across daemons, and whom a daemon trusts.

#include <csignal>
#include <filesystem>
#include <fstream>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "kernels/abi/limits.h"
#include "proto/fd_socket.h"
#include "tests/daemon/fixture.h"
#include "tests/daemon/program.h"
#include "tests/daemon/tcp.h"
#include "tests/support/cluster.h"

namespace expertd::test {
namespace {

using Flags = std::vector<std::string>;
using Joining = std::future<absl::StatusOr<Rank>>;

Joining StartJoinAt(const Daemon& daemon, const v1::JoinRequest& request) {
  return std::async(std::launch::async, [&daemon, request]() -> absl::StatusOr<Rank> {
    Rank rank{std::make_unique<Stub>(daemon.socket())};
    EXPERTD_ASSIGN_OR_RETURN(rank.joined, rank.stub->Call(request));
    return rank;
  });
}

class PeersTest : public DaemonTest {
 protected:
  void SetUp() override {
    ASSERT_OK_AND_ASSIGN(cluster_, Cluster::Start(2, {.flags = {"--log-level", "debug"}}));
  }
  void TearDown() override {
    EXPECT_OK(cluster_->Stop());
    if (HasFailure()) ADD_FAILURE() << cluster_->Log();
  }

  Joining StartJoinOn(int node, int rank, int ranks, const std::string& text = "") const {
    return StartJoinAt(cluster_->node(node), JoinOf("g", rank, ranks, text));
  }

  /// `nodes` has each rank's.
  absl::StatusOr<std::vector<Rank>> JoinOn(const std::vector<int>& nodes,
                                           const std::string& text = "") const {
    const int ranks = static_cast<int>(nodes.size());
    std::vector<Joining> joins(ranks);
    for (int rank = 0; rank < ranks; ++rank)
      joins[rank] = StartJoinOn(nodes[rank], rank, ranks, text);
    std::vector<Rank> joined;
    for (Joining& join : joins) {
      EXPERTD_ASSIGN_OR_RETURN(joined.emplace_back(), join.get());
    }
    return joined;
  }

  v1::StatusResponse StatusOn(int node) const {
    return Stub(cluster_->node(node).socket())
        .Call(v1::StatusRequest())
        .value_or(v1::StatusResponse());
  }

  std::unique_ptr<Cluster> cluster_;
};

TEST_F(PeersTest, EachRunOfRanksOnADaemonIsANode) {
  ASSERT_OK_AND_ASSIGN(const auto ranks,
                       JoinOn({0, 1, 1, 0}, absl::StrCat("protocol_version: ", kProtocolVersion)));
  const v1::JoinResponse& joined = ranks[2].joined;
  EXPECT_EQ(joined.layout().nodes(), 3);
  EXPECT_EQ(joined.first_local_rank(), 1);
  EXPECT_EQ(joined.node_names(3), "node0");
  EXPECT_NE(joined.transport(), "");
  EXPECT_TRUE(absl::StrContains(joined.transport_reason(), "the best that all ranks have"));
  ASSERT_OK_AND_ASSIGN(const GroupFds fds,
                       FetchGroupFds(cluster_->node(1).socket(), joined.fd_token()));
  EXPECT_EQ(fds.windows.size(), 2);
  EXPECT_TRUE(Meet(ranks));

  const v1::GroupStatus group = StatusOn(1).groups(0);
  EXPECT_EQ(group.transport(), joined.transport());
  EXPECT_EQ(group.nodes(2).address(), cluster_->address(0));
  EXPECT_NE(group.ranks(1).link(), "");
}

TEST_F(PeersTest, RanksThatFailTogetherAllHearOfADisagreement) {
  for (const std::vector<int>& nodes : {std::vector{0, 0, 0}, {0, 1, 1}}) {
    std::vector<Joining> joins(3);
    for (int rank = 0; rank < 3; ++rank) {
      const char* odd = rank == 1 ? " slot_bytes: 131072" : "";
      joins[rank] = StartJoinOn(nodes[rank], rank, 3, absl::StrCat("fail_together: true", odd));
    }
    for (Joining& join : joins) {
      EXPECT_TRUE(Fails(join.get(), Code::kInvalidArgument, {"`slot_bytes`", "rank 1 has 131072"}));
    }
  }
  ASSERT_OK_AND_ASSIGN(const auto ranks, JoinOn({0, 1, 1}, "fail_together: true"));
  EXPECT_TRUE(Meet(ranks));
}

TEST_F(PeersTest, ANameServesAgainAndAGroupOnOneNodeHasNoTransport) {
  for (const std::vector<int>& nodes : {std::vector{0, 1}, {1, 1}, {1, 0, 0}}) {
    ASSERT_OK_AND_ASSIGN(const auto ranks, JoinOn(nodes));
    EXPECT_EQ(ranks[0].joined.transport().empty(), nodes[0] == nodes[1]);
    EXPECT_TRUE(Meet(ranks));
    for (const Rank& rank : ranks) ASSERT_OK(rank.Call<v1::LeaveRequest>());
  }
  EXPECT_TRUE(
      Eventually([&] { return StatusOn(0).groups().empty() && StatusOn(1).groups().empty(); }));
}

TEST_F(PeersTest, ConflictsNameBothSides) {
  Joining first = StartJoinOn(0, 0, 2);
  ASSERT_TRUE(Eventually([&] { return absl::StrContains(cluster_->node(0).Log(), "is claimed"); }));
  const auto join = [&](const std::string& text) { return StartJoinOn(1, 1, 2, text).get(); };
  EXPECT_TRUE(Fails(join("ranks: 3"), {"`ranks`", "rank 0 has 2", "rank 1 has 3"}));
  EXPECT_TRUE(Fails(join("rank: 0"), Code::kAlreadyExists, {"of node node0", "of node node1"}));
  EXPECT_TRUE(Fails(join("policy: POLICY_MASK"), {"rank 0 has fail", "rank 1 has mask"}));
  EXPECT_TRUE(Fails(join("pipe_bytes: 256"), {"`pipe_bytes`", "rank 1 has 256"}));
  EXPECT_TRUE(Fails(join("transport: 'pigeon'"), Code::kInvalidArgument, {"pigeon", "fabric"}));
  EXPECT_TRUE(Fails(join("rendezvous: 'unix:/tmp/x'"), Code::kInvalidArgument, {"HOST:PORT"}));
  ASSERT_OK_AND_ASSIGN(const Rank second, join(""));
  EXPECT_OK(first.get());
}

TEST_F(PeersTest, OnlyADaemonThatStillAnswersKeepsItsRanksFromASpare) {
  ASSERT_OK_AND_ASSIGN(cluster_, Cluster::Start(3, {}));
  ASSERT_OK_AND_ASSIGN(const auto ranks, JoinOn({0, 1}));
  EXPECT_TRUE(Fails(StartJoinOn(2, 1, 2).get(), Code::kAlreadyExists, {"taken by node node1"}));
  // The claim comes within the second that it takes to find a daemon silent.
  kill(cluster_->node(1).pid(), SIGSTOP);
  EXPECT_TRUE(Fails(StartJoinOn(2, 1, 2, "timeout_ms: 300").get(), Code::kDeadlineExceeded,
                    {"rank 1 (node node1"}));
  kill(cluster_->node(1).pid(), SIGCONT);
}

TEST_F(PeersTest, ATimeoutNamesWhatIsMissing) {
  EXPECT_TRUE(Fails(StartJoinOn(1, 1, kMaxRanks, "timeout_ms: 300").get(), Code::kDeadlineExceeded,
                    {"rank 0, rank 2,", "and 1007 more have not joined"}));
  ASSERT_OK(cluster_->node(0).Stop());
  EXPECT_TRUE(Fails(StartJoinOn(1, 1, 2, "timeout_ms: 300").get(), Code::kDeadlineExceeded,
                    {"rendezvous " + cluster_->address(0), "does not answer"}));
}

TEST_F(PeersTest, WhatARankHasSentOutlastsItsDaemon) {
  ASSERT_OK_AND_ASSIGN(const auto ranks, JoinOn({0, 1}, "pipe_bytes: 4194304"));
  const auto pipe = [&](int rank, const char* operation, const char* buffer) {
    return absl::StrCat("wait: true command { operation: ", operation, " peer: ", 1 - rank,
                        " bytes: 4194304 ", buffer, " { region: 1 } } ");
  };
  const std::string end = "{ buffer { region: 1 offset: 4194300 } ";
  ASSERT_OK(ranks[0].Call<v1::LaunchRequest>(pipe(0, "OPERATION_SEND", "x") + "writes " + end +
                                             "data: 'last' }"));
  ASSERT_OK(ranks[0].Call<v1::LeaveRequest>());
  ASSERT_OK(cluster_->node(0).Stop());

  ASSERT_OK_AND_ASSIGN(const auto received,
                       ranks[1].Call<v1::LaunchRequest>(pipe(1, "OPERATION_RECEIVE", "out") +
                                                        "reads " + end + "bytes: 4 }"));
  EXPECT_FALSE(received.has_failure()) << received.failure().message();
  EXPECT_EQ(received.reads(0), "last");
  ASSERT_OK_AND_ASSIGN(const auto barrier, ranks[1].Call<v1::BarrierRequest>());
  EXPECT_TRUE(absl::StrContains(barrier.failure().message(), "rank 0 (node node0, pid"))
      << barrier.failure().message();
}

class TrustTest : public DaemonTest {
 protected:
  std::string PathOf(const std::string& name) const {
    return std::filesystem::path(socket()).replace_filename(name);
  }

  Flags Secret(const std::string& name, const std::string& text) const {
    std::ofstream(PathOf(name)) << text;
    return {"--peer-secret-file", PathOf(name)};
  }

  /// A certificate that is its own authority.
  Flags Certificate(const std::string& name, const std::string& subject = "IP:127.0.0.1") const {
    EXPECT_OK(
        Program({"openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256",
                 "-nodes", "-subj", "/CN=" + name, "-addext", "subjectAltName=" + subject,
                 "-keyout", PathOf(name + ".key"), "-out", PathOf(name)})
            .Wait());
    return {"--peer-cert",         PathOf(name), "--peer-key",
            PathOf(name + ".key"), "--peer-ca",  PathOf(name)};
  }

  /// Has a rank on a daemon with `guest` flags wait at one with `host` flags, and returns its
  /// error.
  static absl::Status Visit(Flags host, Flags guest) {
    for (Flags* flags : {&host, &guest})
      flags->insert(flags->end(), {"--peer-listen", "127.0.0.1:0"});
    EXPERTD_ASSIGN_OR_RETURN(const auto first, Daemon::Start(host));
    EXPERTD_ASSIGN_OR_RETURN(const auto second, Daemon::Start(guest));
    EXPERTD_ASSIGN_OR_RETURN(const std::string address, first->AwaitPeerAddress());
    return StartJoinAt(*second, JoinOf("g", 1, 2,
                                       absl::StrCat("rendezvous: '", address, "' timeout_ms: 500")))
        .get()
        .status();
  }

  static testing::AssertionResult Admitted(const absl::Status& status) {
    return Fails(status, {"rank 0 has not joined"});
  }
};

TEST_F(TrustTest, DaemonsMustShareTheSecretHoweverItsFileEnds) {
  const Flags clean = Secret("clean", "correct horse battery");
  EXPECT_TRUE(Admitted(Visit(clean, Secret("notepad",
                                           "\xEF\xBB\xBF"
                                           "correct horse battery\r\n"))));
  EXPECT_TRUE(Fails(Visit(clean, Secret("other", "another horse battery")), Code::kUnauthenticated,
                    {"--peer-secret-file"}));
  EXPECT_TRUE(Fails(Visit(clean, {"--peer-insecure"}), Code::kUnauthenticated));
}

TEST_F(TrustTest, MutualTlsAdmitsOnlyCertificatesOfTheAuthority) {
  const Flags ours = Certificate("ours");
  Flags stranger = Certificate("stranger");
  stranger.back() = ours.back();
  EXPECT_TRUE(Admitted(Visit(ours, ours)));
  EXPECT_TRUE(Fails(Visit(ours, stranger), {"does not answer"}));
  EXPECT_TRUE(Fails(Visit(stranger, ours), {"handshake failed", "--peer-ca"}));
  EXPECT_TRUE(Fails(Visit(ours, {"--peer-insecure"}), {"does not answer"}));
}

class TlsNameTest : public TrustTest {
 protected:
  /// Joins a rank on each of two daemons, which advertise an IP address and have a certificate for
  /// only the name "localhost". They meet at the first under that name. Returns the second's error.
  absl::Status Form(const Flags& more, int timeout_ms) const {
    Flags flags = Certificate("ours", "DNS:localhost,DNS:*.pods.example");
    flags.insert(flags.end(), {"--peer-listen", "127.0.0.1:0"});
    flags.insert(flags.end(), more.begin(), more.end());
    EXPERTD_ASSIGN_OR_RETURN(const auto first, Daemon::Start(flags));
    EXPERTD_ASSIGN_OR_RETURN(const auto second, Daemon::Start(flags));
    EXPERTD_ASSIGN_OR_RETURN(const std::string address, first->AwaitPeerAddress());
    const std::string terms = absl::StrCat(
        "rendezvous: 'localhost", address.substr(address.find(':')), "' timeout_ms: ", timeout_ms);
    Joining other = StartJoinAt(*first, JoinOf("g", 0, 2, terms));
    const auto joined = StartJoinAt(*second, JoinOf("g", 1, 2, terms)).get();
    other.wait();
    return joined.status();
  }
};

TEST_F(TlsNameTest, TakesThePlaceOfAnAddressThatTheCertificateLacks) {
  EXPECT_OK(Form({"--peer-tls-name", "any.pods.example"}, 60'000));
}

TEST_F(TlsNameTest, MustBeInTheCertificate) {
  const Flags ours = Certificate("ours");
  Flags guest = ours;
  guest.insert(guest.end(), {"--peer-tls-name", "other.example"});
  EXPECT_TRUE(Fails(Visit(ours, guest), {"other.example", "certificate", "--peer-tls-name"}));
}

TEST_F(TlsNameTest, IsTheRemedyInTheErrorOfAJoinWhoseHandshakesFail) {
  EXPECT_TRUE(Fails(Form({}, 3000), {"127.0.0.1", "certificate", "--peer-tls-name"}));
}

TEST_F(TrustTest, HandshakesThatFailCannotFloodTheLog) {
  Flags flags = Certificate("ours");
  flags.insert(flags.end(), {"--peer-listen", "127.0.0.1:0"});
  ASSERT_OK_AND_ASSIGN(const auto daemon, Daemon::Start(flags));
  ASSERT_OK_AND_ASSIGN(const std::string address, daemon->AwaitPeerAddress());
  for (int i = 0; i < 200; ++i) Hear(Dial(address, "GET / HTTP/1.0\r\n\r\n"));
  ASSERT_OK(daemon->Stop());
  EXPECT_TRUE(daemon->Logs("gRPC: "));
  EXPECT_LT(std::ranges::count(daemon->Log(), '\n'), 50);
}

TEST_F(TrustTest, ThePeerServiceIsOffUnlessAskedForAndSecured) {
  EXPECT_TRUE(Fails(Join(JoinOf("g", 0, 2, "rendezvous: 'self'")), Code::kFailedPrecondition,
                    {"--peer-listen"}));
  const auto start = [](Flags flags) {
    flags.insert(flags.end(), {"--peer-listen", "127.0.0.1:0"});
    EXPERTD_ASSIGN_OR_RETURN(const auto daemon, Daemon::Start(flags));
    return daemon->AwaitPeerAddress().status();
  };
  EXPECT_TRUE(Fails(start({}), {"--peer-secret-file", "--peer-insecure"}));
  EXPECT_TRUE(Fails(start(Secret("blank", "\n")), {"is empty"}));
  EXPECT_TRUE(
      Fails(start({"--peer-secret-file", PathOf("none")}), {"cannot read", "No such file"}));
  EXPECT_TRUE(Fails(start({"--peer-cert", PathOf("blank")}), {"go together"}));
  EXPECT_TRUE(Fails(start({"--peer-insecure", "--peer-tls-name", "a"}), {"needs --peer-cert"}));
  Flags wildcard = Certificate("wildcard");
  wildcard.insert(wildcard.end(), {"--peer-tls-name", "*.pods.example"});
  EXPECT_TRUE(Fails(start(wildcard), {"no wildcard"}));
  Flags mixed = Certificate("one");
  mixed[3] = Certificate("other")[3];
  EXPECT_TRUE(Fails(start(mixed), {"are no pair"}));
}

}  // namespace
}  // namespace expertd::test
